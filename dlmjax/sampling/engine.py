"""The engine behind `generate`, sweeps and rollouts: prompts and cells in, responses out."""

import dataclasses
import functools
import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Int

from dlmjax.errors import DlmjaxError
from dlmjax.models.batch_limits import FINEST_WIDTH, width_multiple
from dlmjax.models.batch_sizer import BatchSizer
from dlmjax.models.config import Config
from dlmjax.models.devices import can_run_fp8
from dlmjax.models.lora import merged_if_small
from dlmjax.models.predict import round_up
from dlmjax.models.transformer import Transformer
from dlmjax.sampling import sizing
from dlmjax.sampling.canvas import has_exact_cache
from dlmjax.sampling.cells import canonical, row_key
from dlmjax.sampling.checking import fault_error
from dlmjax.sampling.job_order import prompt_ranks, start_order
from dlmjax.sampling.pool import BasePool, Job, Pool
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.slots import SlotPool
from dlmjax.sampling.state import State, masked_row, with_template


class Response(NamedTuple):
    prompt: int
    cell: int
    tokens: Int[np.ndarray, " length"]
    commit_step: Int[np.ndarray, " length"]
    forwards: int
    tokens_run: int
    """Token positions that the response needs run through the model, without any padding."""


@dataclasses.dataclass
class Usage:
    """Work done so far. `tokens_run` exceeds `tokens_needed` by the padding and the idle rows."""

    forwards: int = 0
    tokens_needed: int = 0
    tokens_run: int = 0


class Engine:
    def __init__(
        self,
        network: Transformer,
        mesh: Mesh,
        batch_size: int | None = None,
        forwards: float | None = None,
        runs_at_once: int = 1,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """By default `batch_size`, the rows in a batch, is chosen from free memory.

        A job that expects few `forwards` in all pads its prompts further, and so compiles less.
        One that expects very many compiles more, to form no logits for committed positions.
        Calls of `run` that take turns, `runs_at_once` of them, share the memory.
        `should_stop` is asked between batches. Once it holds, unfinished rows are dropped.
        """
        if batch_size is not None and batch_size < 1:
            raise DlmjaxError(f"batch_size must be 1 or more, not {batch_size}")
        self.network, self.mesh, self.batch_size = network, mesh, batch_size
        self.config = network.config
        self.usage, self._should_stop = Usage(), should_stop
        self._forwards, self._runs_at_once = forwards, runs_at_once
        self._multiple = width_multiple(self.config, mesh, forwards) if forwards else FINEST_WIDTH
        self._sizers: dict[Program, BatchSizer] = {}

    def run(
        self,
        prompts: Sequence[np.ndarray],
        cells: Sequence[Sampler],
        names: Sequence[str],
        seed: int = 0,
        wanted: Bool[np.ndarray, "prompts cells"] | None = None,
        templates: Sequence[np.ndarray] | None = None,
        in_waves: bool = False,
    ) -> Iterator[Response]:
        """Yield each `wanted` prompt's response in each resolved cell, as it finishes.

        A response's randomness depends only on the seed, its cell and its prompt's name. With
        `templates`, each response is its template with the gaps filled.

        Cells advance together. `in_waves` takes the prompts roughly in the order given, for a
        job that may be stopped; otherwise the shortest come first, which pads least.
        """
        if wanted is None:
            wanted = np.ones((len(prompts), len(cells)), bool)
        twins: dict[Sampler, list[int]] = {}
        for index, cell in enumerate(cells):
            twins.setdefault(canonical(cell), []).append(index)

        fresh = {
            cell: (
                masked_row(cell, self.config.mask_id, self.config.vocab_size),
                row_key(cell, seed),
            )
            for cell in twins
        }

        def job_for(index: int, width: int, cell: Sampler) -> Job:
            (row, key_for), length = fresh[cell], cell.window
            key: Any = key_for(names[index])
            if templates is not None:
                row = with_template(row, templates[index], cell.block_length)
                length = len(templates[index])
            return Job(index, prompts[index], width, length, cell, row._replace(key=key))

        lengths = np.array([len(ids) for ids in prompts])
        groups = [
            (group, np.stack([wanted[:, twins[cell]].any(axis=1) for cell in group], axis=1))
            for group in _batchable(list(twins))
        ]
        groups = [(group, due) for group, due in groups if due.any()]
        work = [
            (self._pool(group, lengths[due.any(axis=1)].tolist(), len(groups)), group, due)
            for group, due in groups
        ]
        if not work:
            return
        ranks, needed = np.zeros_like(lengths), wanted.any(axis=1)
        wave_rows = max(pool.size for pool, *_ in work) if in_waves else None
        ranks[needed] = prompt_ranks(lengths[needed].tolist(), wave_rows)

        def finished(pool: BasePool, group: list[Sampler], due: np.ndarray) -> Iterator[Job]:
            widths, own = np.zeros_like(lengths), due.any(axis=1)
            widths[own] = sizing.prompt_widths(
                lengths[own].tolist(), pool.prompts_at_once, self._multiple
            )
            steps = [cell.window // cell.tokens_per_step for cell in group]
            order = start_order(ranks, due, steps, pool.size)
            yield from pool.run(job_for(i, int(widths[i]), group[cell]) for i, cell in order)
            self.usage.tokens_run += pool.tokens_run

        # The pool that is furthest behind runs next. The others keep their unfinished rows.
        for job in heapq.merge(*(finished(*each) for each in work), key=lambda j: ranks[j.prompt]):
            response = response_of(job.row, job.cell, self.config, job.length)
            response = response._replace(prompt=job.prompt, tokens_run=job.tokens_needed)
            self.usage.tokens_needed += job.tokens_needed
            self.usage.forwards += response.forwards
            served = (twin for twin in twins[job.cell] if wanted[job.prompt, twin])
            yield from (response._replace(cell=twin) for twin in served)

    def _pool(self, cells: list[Sampler], lengths: list[int], pools: int) -> BasePool:
        program, config = Program.of(cells[0]), self.config
        network = self._fp8_network if program.fp8 else self._exact_network
        if program not in self._sizers:
            self._sizers[program] = BatchSizer.on(self.mesh)
            # Pools take turns, and each keeps an exact cache while it waits.
            self._sizers[program].room /= (
                pools * self._runs_at_once if has_exact_cache(config) else 1
            )
        sizer, dtype = self._sizers[program], network.embedding.weight.dtype
        size = sizing.batch_rows(
            program, config, dtype, sizer, lengths, len(cells), self.batch_size
        )
        common = network, self.mesh, program, Params.of(cells[0]), sizer, size, self._should_stop
        if has_exact_cache(config):
            return SlotPool(*common, width=round_up(max(lengths), self._multiple))
        skips = sizing.should_skip_committed(program, config, self.mesh, self._forwards or 0)
        return Pool(*common, skips_committed=skips)

    @functools.cached_property
    def _exact_network(self) -> Transformer:
        return merged_if_small(self.network).flattened()

    @functools.cached_property
    def _fp8_network(self) -> Transformer:
        if not can_run_fp8(self.mesh.local_devices[0]):
            raise DlmjaxError("fp8 needs a GPU of compute capability 8.9 or more, such as an H100")
        return self.network.with_fp8().flattened()


def response_of(row: State, cell: Sampler, config: Config, length: int | None = None) -> Response:
    """A finished row's tokens, up to its first end token or the `length` of its template."""
    if row.fault:
        raise fault_error(cell, int(row.fault))
    ends = np.flatnonzero(is_end(np.asarray(row.tokens), config) & cell.stop_at_end)
    kept = slice(ends[0] + 1 if ends.size else length)
    tokens, commit_step = np.array(row.tokens[kept]), np.array(row.commit_step[kept])
    return Response(-1, -1, tokens, commit_step, int(row.forwards), 0)


def is_end(tokens: Int[np.ndarray, " n"], config: Config) -> Bool[np.ndarray, " n"]:
    return (tokens[:, None] == config.end_ids).any(axis=1)  # much quicker than `np.isin`


def _batchable(cells: list[Sampler]) -> Iterable[list[Sampler]]:
    """Cells that can share batches. FP8 is first: its weights change the others' free memory."""
    groups: dict[Hashable, list[Sampler]] = {}
    for cell in sorted(cells, key=lambda cell: not cell.fp8):
        # Cached rows move a block at a time, so they must agree on the steps in one.
        pace = cell.tokens_per_step if cell.cache else 0
        groups.setdefault((Program.of(cell), cell.remasking, cell.schedule, pace), []).append(cell)
    return groups.values()
