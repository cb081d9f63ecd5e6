"""Keeping full batches of one program's jobs on the devices until all are done.

Between chunks a row's state lives on the host, so any rows can form the next batch, and a batch
that fails costs nothing. Two batches take turns: the host retires and refills one while the other
runs.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dlmjax.models.batch_sizer import BatchSizer
from dlmjax.models.mesh import row_sharding
from dlmjax.models.predict import pad_rows
from dlmjax.models.transformer import Transformer
from dlmjax.sampling import sizing, stages
from dlmjax.sampling.cells import tokens_in_block
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.state import Prompts, State

# With a prefix cache, rows in the same block run the fewest tokens, so batches are sorted from
# a cohort that moves together.
_PREFIX_COHORT_BATCHES = 8


@dataclasses.dataclass(eq=False)
class Job:
    prompt: int
    ids: np.ndarray
    width: int
    length: int
    """Of the response: the window, or a shorter template."""
    cell: Sampler
    row: State
    tokens_needed: int = 0
    """What the row would have sent through the model so far on its own, with no padding."""


@dataclasses.dataclass
class BasePool:
    network: Transformer
    mesh: Mesh
    program: Program
    params: Params
    sizer: BatchSizer
    size: int
    """Rows in a batch. It is halved whenever memory runs out."""
    should_stop: Callable[[], bool]
    tokens_run: int = 0
    """Token positions sent through the model, padding and idle rows included."""

    def __post_init__(self) -> None:
        self.params = jax.device_put(self.params, NamedSharding(self.mesh, PartitionSpec()))

    def run(self, queue: Iterator[Job]) -> Iterator[Job]:
        """Yield each job when its row is done."""
        raise NotImplementedError

    @property
    def prompts_at_once(self) -> int:
        """How many prompts are padded to one width."""
        return self.size

    @property
    def _passes(self) -> int:
        return self.size * (1 + self.program.guided)


@dataclasses.dataclass
class Pool(BasePool):
    skips_committed: bool = False
    """Whether exact steps form logits only where some mask is left."""

    def run(self, queue: Iterator[Job]) -> Iterator[Job]:
        waiting: list[Job] = []
        running: collections.deque[tuple[list[Job], State]] = collections.deque()
        in_cohorts = self.program.cache == "prefix"
        while not self.should_stop():
            if len(waiting) < self.size:
                wanted = self.size * (_PREFIX_COHORT_BATCHES if in_cohorts else 1)
                waiting += itertools.islice(queue, wanted - len(waiting))
            if in_cohorts:
                waiting.sort(key=lambda job: int(job.row.block))
            if not waiting and not running:
                return
            overlaps = len(running) == 1 and len(waiting) >= self.size and not in_cohorts
            try:
                if overlaps or not running:
                    batch, waiting = waiting[: self.size], waiting[self.size :]
                    running.append((batch, self._launch(batch)))
                    continue
                batch, rows = running.popleft()
                self._collect(batch, rows)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                # A larger batch was launched before the last halving.
                if len(batch) <= self.size:
                    self.size = self.sizer.halve(error)
            waiting += [job for job in batch if not job.row.done]
            yield from (job for job in batch if job.row.done)

    def _launch(self, batch: list[Job]) -> State:
        """Queue a chunk of steps, and return the rows as they will be after it."""
        program, rows = self.program, stack_rows(dict(enumerate(batch)), self.size)
        tokens, by_row = (
            self._passes * (rows.prompts.tokens.shape[1] + program.window),
            row_sharding(self.mesh),
        )
        steps = 1 if program.cache else sizing.chunk_steps(self.network.config, self.mesh, tokens)
        blocks_left = program.window // program.block_length - rows.block
        steps = min(steps, max(int(np.max(blocks_left * rows.settings.steps - rows.step)), 1))
        masks = sizing.masked_positions(rows) if self.skips_committed else None
        with jax.set_mesh(self.mesh):
            state, masks = jax.device_put((rows, masks), by_row)
            for _ in range(steps):
                state, _ = stages.full_step(self.network, state, self.params, program, masks)
                self.tokens_run += tokens
            if program.cache:
                most = rows.settings.steps + rows.settings.edit_steps * program.rewrites
                span = sizing.short_span(program, int(rows.block.min()))
                state = self._finish_blocks(state, int(most.max()) - 1, span)
        return state._replace(prompts=None, cache=None)

    def _finish_blocks(self, state: State, most_steps: int, span: int) -> State:
        """Cached steps, until every row has left the block that the cache is good for."""
        for _ in range(most_steps):
            before = state.step
            state, _ = stages.cached_step(self.network, state, self.params, self.program, span)
            self.tokens_run += self._passes * span
            # Read a step late, so that the device has work queued while the host waits.
            if not jax.device_get(before).any():
                break
        return state

    def _collect(self, batch: list[Job], rows: State) -> None:
        for job, row in zip(
            batch, unstack_rows(jax.device_get(rows), range(len(batch))), strict=True
        ):
            block, forwards = int(job.row.block), int(row.forwards - job.row.forwards)
            job.row = row
            job.tokens_needed += tokens_in_block(job.cell, len(job.ids), block, forwards)


def stack_rows(jobs: Mapping[int, Job], size: int) -> State:
    """A batch on the host with each job at its place, and rows that are done in the others."""
    filler = next(iter(jobs.values()))
    filled = [jobs.get(place, filler) for place in range(size)]
    rows = jax.tree.map(lambda *fields: np.array(fields), *(job.row for job in filled))
    rows.done[[place not in jobs for place in range(size)]] = True
    ids: Any = pad_rows([job.ids for job in filled], size, max(job.width for job in filled))
    sizes: Any = np.array([(len(job.ids), len(job.ids) + job.length) for job in filled], np.int32)
    return rows._replace(prompts=Prompts(ids, *sizes.T))


def unstack_rows(rows: State, places: Iterable[int]) -> Iterator[State]:
    leaves, structure = jax.tree.flatten(rows)
    return (jax.tree.unflatten(structure, [leaf[place] for leaf in leaves]) for place in places)
