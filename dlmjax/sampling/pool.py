"""Keeping full batches of one program's jobs on the devices until all are done.

Between chunks a row's state lives on the host, so any rows can form the next batch, and a batch
that fails costs nothing. Two batches take turns: the host retires and refills one while the other
runs.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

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


@dataclasses.dataclass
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
class Pool:
    network: Transformer
    mesh: Mesh
    program: Program
    params: Params
    sizer: BatchSizer
    size: int
    """Rows in a batch. It is halved whenever memory runs out."""
    skips_committed: bool = False
    """Whether exact steps form logits only where some mask is left."""
    tokens_run: int = 0
    """Token positions sent through the model, padding and idle rows included."""

    def __post_init__(self) -> None:
        self.params = jax.device_put(self.params, NamedSharding(self.mesh, PartitionSpec()))

    def run(self, queue: Iterator[Job]) -> Iterator[Job]:
        """Yield each job when its row is done."""
        waiting: list[Job] = []
        running: collections.deque[tuple[list[Job], State]] = collections.deque()
        in_cohorts = self.program.cache == "prefix"
        while True:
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
        network, program, config = self.network, self.program, self.network.config
        idle = self.size - len(batch)
        states = [job.row for job in batch] + [batch[0].row] * idle
        rows = jax.tree.map(lambda *fields: np.array(fields), *states)
        rows.done[len(batch) :] = True
        width = max(job.width for job in batch)
        lengths = np.array([len(job.ids) for job in batch] + [1] * idle, np.int32)
        ends = lengths + np.array([job.length for job in batch] + [1] * idle, np.int32)
        ids = pad_rows([job.ids for job in batch], self.size, width)
        canvas = width + (0 if config.family.causal else program.window)
        blocks_left = program.window // program.block_length - rows.block
        steps_left = int(np.max(blocks_left * rows.settings.steps - rows.step))

        with jax.set_mesh(self.mesh):
            by_row = row_sharding(self.mesh)
            state = jax.device_put(rows._replace(prompts=Prompts(ids, lengths, ends)), by_row)
            self.tokens_run += self._passes * canvas
            if config.family.causal:
                state = self._finish_blocks(stages.prefill(network, state, program), steps_left, 1)
            elif program.cache:
                state, _ = stages.full_step(network, state, self.params, program)
                span = sizing.short_span(program, int(rows.block.min()))
                state = self._finish_blocks(state, int(rows.settings.steps.max()) - 1, span)
            else:
                steps = min(
                    steps_left, sizing.chunk_steps(config, self.mesh, self._passes * canvas)
                )
                self.tokens_run += self._passes * canvas * (steps - 1)
                masks = sizing.masked_positions(rows) if self.skips_committed else None
                masks = jax.device_put(masks, by_row)
                for _ in range(steps):
                    state, _ = stages.full_step(network, state, self.params, program, masks)
        return state._replace(prompts=None, cache=None)

    def _finish_blocks(self, state: State, most_steps: int, span: int) -> State:
        """Cached steps, until no row has a use for this cache."""
        for _ in range(most_steps):
            before = state.step if self.program.cache else ~state.done
            state, _ = stages.cached_step(self.network, state, self.params, self.program, span)
            self.tokens_run += self._passes * span
            # Read a step late, so that the device has work queued while the host waits.
            if not jax.device_get(before).any():
                break
        return state

    @property
    def _passes(self) -> int:
        return self.size * (1 + self.program.guided)

    def _collect(self, batch: list[Job], rows: State) -> None:
        leaves, structure = jax.tree.flatten(jax.device_get(rows))
        for job, fields in zip(batch, zip(*leaves, strict=True), strict=False):
            before, job.row = job.row, jax.tree.unflatten(structure, fields)
            forwards = int(job.row.forwards - before.forwards)
            if self.network.config.family.causal:
                job.tokens_needed += len(job.ids) + forwards - 1
            else:
                block = int(before.block)
                job.tokens_needed += tokens_in_block(job.cell, len(job.ids), block, forwards)
