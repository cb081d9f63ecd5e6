"""A batch that stays on the devices, for models whose cache is exact for a row's whole life.

Each row has a slot in the cache. When enough rows have ended, new prompts are run and take their
slots, while the others carry on.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from dlmjax.models.config import Config
from dlmjax.models.flat import Flat
from dlmjax.models.mesh import row_sharding, split_by_row
from dlmjax.models.transformer import Transformer
from dlmjax.sampling import sizing, stages
from dlmjax.sampling.pool import BasePool, Job, stack_rows, unstack_rows
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.state import Cache, State

Places = Int[Array, "shards new_rows"]
Snapshot = tuple[State, list[Job | None]]
"""The rows after some step, and the job that each slot then had."""


@dataclasses.dataclass
class SlotPool(BasePool):
    width: int = 0
    """Of the longest prompt."""

    @property
    def prompts_at_once(self) -> int:
        return sizing.refill_rows(self.sizer, self.size, self.width)

    @functools.cached_property
    def _flat_network(self) -> Flat[Transformer]:
        return Flat.of(self.network)

    def run(self, queue: Iterator[Job]) -> Iterator[Job]:
        while True:
            self._jobs: list[Job | None] = [None] * self.size
            try:
                return (yield from self._run(queue))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                self.size = self.sizer.halve(error)
                queue = itertools.chain(filter(None, self._jobs), queue)

    def _run(self, queue: Iterator[Job]) -> Iterator[Job]:
        tokens = self._passes * self.program.block_length
        steps = sizing.chunk_steps(self.network.config, self.mesh, tokens)
        group = self.prompts_at_once
        state, earlier, has_more = None, None, True
        while not self.should_stop():
            with jax.set_mesh(self.mesh):
                while has_more and self._jobs.count(None) >= group:
                    state, has_more = self._refill(state, queue, group)
                if state is None or not any(self._jobs):
                    return
                state = self._advance(state, steps)
            self.tokens_run += tokens * steps
            # Read a chunk late, so that the device has work queued while the host waits.
            if earlier:
                yield from self._retire(earlier, group if has_more else 1)
            earlier = state._replace(cache=None, prompts=None, aligned=None), list(self._jobs)

    def _advance(self, state: State, steps: int) -> State:
        params, program, span = self.params, self.program, self.program.block_length
        # Gathering sharded weights a layer at a time needs a program for each layer.
        if self.sizer.limits.compiles_whole_steps and self.mesh.size == self.mesh.shape["data"]:
            rows = state._replace(cache=None)
            return whole_steps(self._flat_network, rows, state.cache, params, program, steps)
        for _ in range(steps):
            state, _ = stages.cached_step(self.network, state, params, program, span)
        return state

    def _refill(self, state: State | None, queue: Iterator[Job], group: int) -> tuple[Any, bool]:
        """Start up to `group` jobs, as many on each device. Also says if there may be more."""
        shards = self.sizer.shards
        per_device = self.size // shards
        # A place past a device's slots stands for none.
        places, jobs, has_more = np.full((shards, group // shards), per_device, np.int32), {}, True
        free = np.array([job is None for job in self._jobs]).reshape(shards, per_device)
        for turn, shard in itertools.product(range(group // shards), range(shards)):
            if free[shard].any() and (has_more := (job := next(queue, None)) is not None):
                places[shard, turn] = place = free[shard].argmax()
                free[shard, place], self._jobs[shard * per_device + place] = False, job
                jobs[shard * (group // shards) + turn] = job
        if not jobs:
            return state, has_more
        rows = stack_rows(jobs, group)
        rows, places = jax.device_put((rows, places), row_sharding(self.mesh))
        self.tokens_run += rows.prompts.tokens.size * (1 + self.program.guided)
        rows = stages.prefill(self.network, rows, self.program)
        state = state or empty_slots(rows, self.network.config, self.program, self.size, self.width)
        return put_rows(state, rows, places), has_more

    def _retire(self, snapshot: Snapshot, at_least: int) -> Iterator[Job]:
        """The jobs that were done then, once they are enough to repay fetching all the rows."""
        rows, jobs = snapshot
        done = np.flatnonzero(jax.device_get(rows.done)).tolist()
        done = [slot for slot in done if jobs[slot] and jobs[slot] is self._jobs[slot]]
        if done and len(done) + self._jobs.count(None) >= at_least:
            fetched = jax.device_get(rows._replace(rule_state=None))
            shift, program = self.network.config.family.shift, self.program
            for slot, row in zip(done, unstack_rows(fetched, done), strict=True):
                job, self._jobs[slot] = self._jobs[slot], None
                assert job
                tokens = len(job.ids) - shift + int(row.forwards) * program.block_length
                job.row, job.tokens_needed = row, tokens * (1 + program.guided)
                yield job


@functools.partial(jax.jit, static_argnames=("program", "steps"), donate_argnames="cache")
def whole_steps(
    flat: Flat[Transformer], rows: State, cache: Cache, params: Params, program: Program, steps: int
) -> State:
    """One program for a chunk: a GPU runs a short step faster than a host can queue its layers."""

    def step(_: Array, state: State) -> State:
        return stages.cached_step(flat.module(), state, params, program, program.block_length)[0]

    return jax.lax.fori_loop(0, steps, step, rows._replace(cache=cache))


def empty_slots(like: State, config: Config, program: Program, rows: int, width: int) -> State:
    """A batch of rows that are done, with room for prompts of `width` and their responses."""
    shape = rows * (1 + program.guided), width + stages.response_room(config, program)
    cache = Cache([_zeros(layer, *shape) for layer in like.cache.layers])
    return _idle(like._replace(cache=None), rows, width)._replace(cache=cache)


def put_rows(state: State, rows: State, places: Places) -> State:
    layers = zip(state.cache.layers, rows.cache.layers, strict=True)
    cache = Cache([_put_cache(old, new, places) for old, new in layers])
    return _put(state._replace(cache=None), rows._replace(cache=None), places)._replace(cache=cache)


@jax.jit
def _put(old: Any, new: Any, places: Places) -> Any:
    """Each device puts its own new rows into its own slots. They may be narrower than the slots."""

    def on_device(old: Array, new: Array, places: Array) -> Array:
        return old.at[places, *map(slice, new.shape[1:])].set(new, mode="drop")

    def put(old: Array, new: Array) -> Array:
        # Guidance has two rows of the cache for each slot.
        copies = len(new) // places.size
        old_slots, new_slots = (
            x.reshape(len(places), -1, copies, *x.shape[1:]) for x in (old, new)
        )
        return jax.vmap(on_device)(old_slots, new_slots, places).reshape(old.shape)

    return split_by_row(jax.tree.map(put, old, new))


_put_cache = jax.jit(_put, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _zeros(like: Any, rows: int, positions: int) -> Any:
    return split_by_row(
        jax.tree.map(lambda x: jnp.zeros_like(x, shape=(rows, positions, *x.shape[2:])), like)
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _idle(like: State, rows: int, width: int) -> State:
    idle = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), like)
    ones = jnp.ones(rows, jnp.int32)
    prompts = idle.prompts._replace(tokens=jnp.zeros((rows, width), jnp.int32), lengths=ones)
    return split_by_row(idle._replace(done=jnp.ones(rows, bool), prompts=prompts))
