"""What it costs to keep a sweep's cells equally far along. No model runs.

    python benchmarks/scheduling.py [--items 10000] [--batch-size 48]

The engine schedules LLaDA's 24 cells, and a stub counts each batch's steps and tokens. Waves are
compared with one sort of all prompts by length, which pads least but finishes the shortest first.
"""

import argparse
import dataclasses
from unittest import mock

import numpy as np

import dlmjax
from dlmjax.evaluation.grid import grid_cells
from dlmjax.models.families import LLADA
from dlmjax.sampling import engine
from dlmjax.sampling.pool import Job, Pool

STEPS_PER_CHUNK = 8
"""Every response of the grid takes a multiple of this, so larger chunks add no idle steps."""
STOPS = (0.05, 0.16, 0.5)


@dataclasses.dataclass
class CountingPool(Pool):
    """Every response fills its window."""

    def _launch(self, batch: list[Job]) -> None:  # type: ignore[override]
        canvas = max(job.width for job in batch) + self.program.window
        self.tokens_run += self.size * canvas * STEPS_PER_CHUNK

    def _collect(self, batch: list[Job], rows: object) -> None:
        for job in batch:
            canvas = len(job.ids) + job.length
            job.tokens_needed += canvas * STEPS_PER_CHUNK
            if job.tokens_needed * job.cell.tokens_per_step >= canvas * job.length:
                job.row = job.row._replace(done=True)


def bbq_like_lengths(count: int) -> np.ndarray:
    """Fitted to the test split in Dream's tokens. Every other item has a second, longer part."""
    random = np.random.default_rng(0)
    ambiguous = random.normal(95, 11, count)
    return (ambiguous + np.arange(count) % 2 * random.lognormal(3.5, 0.35, count)).astype(int)


def measure(lengths: np.ndarray, batch_size: int, in_waves: bool) -> None:
    model = dlmjax.load("demo")
    cells = grid_cells(model.config, LLADA.sampler, {})
    scheduler = engine.Engine(model.network, model.mesh, batch_size)
    prompts, names = [np.zeros(length, np.int32) for length in lengths], [""] * len(lengths)
    done, lines = np.zeros((len(prompts), len(cells)), bool), []
    stops = {round(share * done.size) for share in STOPS}
    with mock.patch.object(engine, "Pool", CountingPool):
        for count, response in enumerate(scheduler.run(prompts, cells, names, in_waves=in_waves)):
            done[response.prompt, response.cell] = True
            if count in stops:
                per_cell, complete = done.sum(axis=0), done.all(axis=1)
                lines.append(
                    f"  stopped at {done.mean():.0%}: {per_cell.min()} to {per_cell.max()} items "
                    f"a cell, {complete.mean() / done.mean():.1%} of rows in complete items, "
                    f"mean length {lengths[complete].mean():.0f} (all: {lengths.mean():.0f})"
                )
    waste = scheduler.usage.tokens_run / scheduler.usage.tokens_needed - 1
    print(f"{'waves' if in_waves else 'one sort'}: {waste:.2%} padding and idle rows")
    print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--batch-size", type=int, default=48, help="48 fills one GPU.")
    arguments = parser.parse_args()
    dlmjax.configure()
    for in_waves in (False, True):
        measure(bbq_like_lengths(arguments.items), arguments.batch_size, in_waves)
