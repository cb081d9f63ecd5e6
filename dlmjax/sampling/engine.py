"""The engine behind `generate`, sweeps and rollouts: it keeps full batches on the device.

Between chunks a row's state lives on the host, so any rows of one program can form the next
batch. Two batches take turns, and the host retires and refills one while the other runs.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import xxhash
from jax.sharding import Mesh
from jaxtyping import Bool, Int

from dlmjax.errors import DlmjaxError
from dlmjax.models.devices import compute_capability, is_out_of_memory
from dlmjax.models.mesh import row_sharding, row_shards
from dlmjax.models.predict import pad_rows, round_up
from dlmjax.models.transformer import Transformer
from dlmjax.sampling import chunks, sizing
from dlmjax.sampling.cells import canonical, most_steps, noise_seed
from dlmjax.sampling.rows import Program, Row, fresh_row
from dlmjax.sampling.sampler import Sampler
from dlmjax.terminal import notice


class Response(NamedTuple):
    prompt: int
    cell: int
    tokens: Int[np.ndarray, " length"]
    commit_step: Int[np.ndarray, " length"]
    forwards: int
    tokens_run: int


@dataclasses.dataclass
class Usage:
    """Token positions sent through the model, and how many were neither padding nor idle."""

    tokens_run: int = 0
    tokens_needed: int = 0
    forwards: int = 0


@dataclasses.dataclass
class _Job:
    prompt: int
    ids: np.ndarray
    width: int
    cells: list[int]
    row: Row


class Engine:
    def __init__(self, network: Transformer, mesh: Mesh, batch_size: int | None = None) -> None:
        """By default `batch_size`, the rows in a batch, is chosen from free memory."""
        if batch_size is not None and batch_size < 1:
            raise DlmjaxError(f"batch_size must be 1 or more, not {batch_size}")
        self.network, self.mesh, self.batch_size = network, mesh, batch_size
        self.config, self.dtype = network.config, network.embedding.weight.dtype
        self.usage = Usage()
        self._row_limits: dict[Program, int] = {}

    def run(
        self,
        prompts: Sequence[np.ndarray],
        cells: Sequence[Sampler],
        names: Sequence[str],
        seed: int = 0,
        wanted: Bool[np.ndarray, "prompts cells"] | None = None,
    ) -> Iterator[Response]:
        """Yield each `wanted` prompt's response in each resolved cell, as it finishes.

        A response's randomness depends only on the seed, its cell and its prompt's name.
        """
        if wanted is None:
            wanted = np.ones((len(prompts), len(cells)), bool)
        groups: dict[tuple[Program, int], dict[Sampler, list[int]]] = {}
        for index, cell in enumerate(map(canonical, cells)):
            # Cached rows move a block at a time, so they must agree on the steps in one.
            group = (Program.of(cell), cell.tokens_per_step if cell.cache else 0)
            groups.setdefault(group, {}).setdefault(cell, []).append(index)

        for (program, _), twins in groups.items():
            needed = np.flatnonzero(wanted[:, np.concatenate(list(twins.values()))].any(axis=1))
            if not needed.size:
                continue
            network = self._fp8_network if program.fp8 else self.network
            lengths = [len(prompts[index]) for index in needed]
            size = self._batch_rows(program, lengths)
            widths = sizing.prompt_widths(lengths, size)

            def jobs(needed: np.ndarray, widths: np.ndarray, twins: dict) -> Iterator[_Job]:
                # Slow cells first, so that the last batches empty quickly.
                slowest_first = sorted(twins, key=most_steps, reverse=True)
                for width, cell in itertools.product(np.unique(widths), slowest_first):
                    row, noise = fresh_row(cell, self.config.mask_id), noise_seed(cell, seed)
                    for index in needed[widths == width].tolist():
                        if due := [twin for twin in twins[cell] if wanted[index, twin]]:
                            key = xxhash.xxh3_64_digest(names[index].encode(), noise)
                            keyed = row._replace(key=np.frombuffer(key, "<u4"))
                            yield _Job(index, prompts[index], int(width), due, keyed)

            for job in self._work(network, program, jobs(needed, widths, twins), size):
                yield from self._responses(job, program)

    @functools.cached_property
    def _fp8_network(self) -> Transformer:
        if 0 < compute_capability(self.mesh.local_devices[0]) < 8.9:
            raise DlmjaxError("fp8 needs a GPU of compute capability 8.9 or more, such as an H100")
        return self.network.with_fp8()

    def _batch_rows(self, program: Program, lengths: list[int]) -> int:
        if self.batch_size:
            size = round_up(self.batch_size, row_shards(self.mesh))
        else:
            size = sizing.batch_rows(program, self.config, self.dtype, self.mesh, lengths)
        return min(size, self._row_limits.get(program, size))

    def _work(
        self, network: Transformer, program: Program, queue: Iterator[_Job], size: int
    ) -> Iterator[_Job]:
        """Run jobs until they are done, halving the batch if it does not fit in memory."""
        waiting: list[_Job] = []
        running: collections.deque[tuple[list[_Job], Row]] = collections.deque()
        while True:
            waiting += itertools.islice(queue, max(size - len(waiting), 0))
            if not waiting and not running:
                return
            batch: list[_Job] = []
            try:
                # Prefix batches wait for each other: rows in the same block run the fewest tokens.
                overlaps = len(waiting) >= size and len(running) < 2 and program.cache != "prefix"
                if overlaps or not running:
                    batch, waiting = waiting[:size], waiting[size:]
                    running.append((batch, self._launch(network, program, batch, size)))
                    continue
                batch, rows = running.popleft()
                rows = jax.device_get(rows)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                size = self._smaller(program, size, error)
                waiting = batch + waiting
                continue
            leaves, structure = jax.tree.flatten(rows)
            for job, fields in zip(batch, zip(*leaves, strict=True), strict=False):
                job.row = structure.unflatten(fields)
            waiting += [job for job in batch if not job.row.done]
            yield from (job for job in batch if job.row.done)

    def _launch(self, network: Transformer, program: Program, batch: list[_Job], size: int) -> Row:
        idle = size - len(batch)
        states = [job.row for job in batch] + [batch[0].row._replace(done=np.True_)] * idle
        rows = jax.tree.map(lambda *fields: np.array(fields), *states)
        width = max(job.width for job in batch)
        lengths = np.array([len(job.ids) for job in batch] + [1] * idle, np.int32)
        prompts = chunks.Prompts(pad_rows([job.ids for job in batch], size, width), lengths)
        canvas = width + (0 if self.config.family.causal else program.window)
        blocks_left = program.window // program.block_length - rows.block
        steps_left = int(np.max(blocks_left * rows.knobs.steps - rows.step))
        passes = size * (1 + program.guided)

        with jax.set_mesh(self.mesh):
            on_device = jax.device_put((prompts, rows), row_sharding(self.mesh))
            if not sizing.is_cached(program, self.config):
                steps = min(steps_left, sizing.chunk_steps(self.config, self.mesh, passes * canvas))
                self.usage.tokens_run += passes * canvas * steps
                return chunks.run_exact(network, *on_device, program, steps)
            steps = steps_left if self.config.family.causal else int(rows.knobs.steps.max())
            span = sizing.short_span(program, int(rows.block.min()))
            stepped, short_passes = chunks.run_cached(network, *on_device, program, steps, span)
            self.usage.tokens_run += passes * (canvas + span * short_passes)
            return stepped

    def _smaller(self, program: Program, size: int, error: Exception) -> int:
        if not is_out_of_memory(error):
            raise error
        shards = row_shards(self.mesh)
        if size <= shards:
            raise DlmjaxError(
                "out of memory with one row per device: try a shorter window"
            ) from error
        self._row_limits[program] = smaller = size // shards // 2 * shards
        notice(f"Out of memory with {size} rows in a batch; continuing with {smaller}.")
        return smaller

    def _responses(self, job: _Job, program: Program) -> Iterable[Response]:
        row = job.row
        if not row.finite:
            raise DlmjaxError(
                "the model's logits or the rule's scores are not finite, so nothing from this "
                "step was kept: check the weights and the adapter"
            )
        tokens, commit_step = np.array(row.tokens), np.array(row.commit_step)
        ends = np.flatnonzero(np.isin(tokens, self.config.end_ids) & row.knobs.stop_at_end)
        length = ends[0] + 1 if ends.size else program.window
        cost = self._tokens_needed(len(job.ids), commit_step, int(row.forwards), program)
        self.usage.tokens_needed += cost
        self.usage.forwards += int(row.forwards)
        return [
            Response(
                job.prompt, cell, tokens[:length], commit_step[:length], int(row.forwards), cost
            )
            for cell in job.cells
        ]

    def _tokens_needed(
        self, prompt_length: int, commit_step: np.ndarray, forwards: int, program: Program
    ) -> int:
        """What this response would send through the model on its own, with no padding."""
        if self.config.family.causal:
            return prompt_length + forwards - 1
        canvas = prompt_length + program.window
        if program.cache is None:
            return (1 + program.guided) * canvas * forwards
        total = 0
        for block, steps in enumerate(commit_step.reshape(-1, program.block_length)):
            if passes := np.unique(steps[steps >= 0]).size:
                after = program.window - block * program.block_length
                total += canvas + (passes - 1) * (
                    after if program.cache == "prefix" else len(steps)
                )
        return (1 + program.guided) * total
