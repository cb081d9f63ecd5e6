"""Running each token through its chosen experts, at the cost of those experts alone.

`jax.lax.ragged_dot` would multiply every token by every expert on a GPU. Here the choices are
sorted by expert and cut into tiles of one expert each. A loop runs as many tiles as the routing
needs, so there is no capacity and no token is dropped. The loop copies each tile's weights. To
spare most of those copies, a GPU runs the first tile of every expert in one batched product.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from dlmjax.models.mesh import current_mesh, spec, split_by_row, weight_spec

Tokens = Float[Array, "tokens width"]
Chosen = Int[Array, "tokens chosen"]
Shares = Float[Array, "tokens chosen"]


class ExpertWeights(NamedTuple):
    gate: Float[Array, "experts hidden width"]
    up: Float[Array, "experts hidden width"]
    down: Float[Array, "experts width hidden"]


class Tiling(NamedTuple):
    first_rows: tuple[int, ...]
    """The sizes that the experts' first tiles may have, largest first. Empty: only the loop."""
    rows: int
    """In each tile of the loop."""
    per_trip: int
    """Tiles in one trip of the loop."""
    on_cpu: bool = False

    def looped(self, counts: Int[Array, " experts"], first: Any) -> Int[Array, " experts"]:
        """How many tiles the loop runs for each expert."""
        return -(-jnp.maximum(counts - first, 0) // self.rows)

    def trips(self, counts: Int[Array, " experts"], first: Any) -> Int[Array, ""]:
        return -(-self.looped(counts, first).sum() // self.per_trip)

    def rows_run(self, counts: Int[Array, " experts"], first: Any) -> Int[Array, ""]:
        return len(counts) * first + self.trips(counts, first) * self.per_trip * self.rows

    def choose_first(self, counts: Int[Array, " experts"]) -> Int[Array, ""]:
        """Which of `first_rows`: the largest that runs at most 1.5 rows for each choice."""
        fits = [2 * self.rows_run(counts, first) <= 3 * counts.sum() for first in self.first_rows]
        return jnp.array([*fits[:-1], True]).argmax()


def gpu_tiling(load: float) -> Tiling:
    """`load` is the mean number of tokens for an expert. Tiles of half that pad by at most half."""
    rows = max(int(load) // 16, 1) * 8
    return Tiling((2 * rows, rows), rows, 32)


def cpu_tiling(load: float) -> Tiling:
    """A tile's weights cost about 8 rows to copy. This timed size balances that and padding.

    One tile a trip is too little work to share between cores.
    """
    return Tiling((), max(2 ** round(math.log2(3.5 * load**0.5)), 8), 8, on_cpu=True)


def run_experts(x: Tokens, chosen: Chosen, shares: Shares, weights: ExpertWeights) -> Tokens:
    """The sum of the chosen experts' outputs times their `shares`, in float32. −1 chooses none.

    Where the experts are split over devices, the tokens go to them: those are far smaller.
    """
    total = len(weights.gate)

    def on_device(x: Tokens, chosen: Chosen, shares: Shares, weights: Any, own: Array) -> Array:
        load = chosen.size / total
        return _mixture(x, shares, weights, chosen - own[0], load)[None]

    arguments = x, chosen, shares, weights, jnp.arange(total)
    if (mesh := current_mesh()) is None:
        return on_device(*arguments)[0]
    wide: Any = weight_spec(mesh, "expert_gate", weights.gate.shape)
    by_expert, by_hidden, _ = wide
    rows = spec("expert_rows" if by_expert else "rows")
    down: Any = PartitionSpec(by_expert, None, by_hidden)
    in_specs = rows, rows, rows, ExpertWeights(wide, wide, down), PartitionSpec(by_expert)
    partial_sums = PartitionSpec(tuple(filter(None, (by_expert, by_hidden))), *rows)
    split = jax.shard_map(on_device, in_specs=in_specs, out_specs=partial_sums, check_vma=False)
    return split_by_row(split(*arguments).sum(axis=0))


def _for_each_platform(run: Callable[[Tiling], Any], load: float) -> Any:
    on_cpu, on_gpu = (functools.partial(run, each(load)) for each in (cpu_tiling, gpu_tiling))
    return jax.lax.platform_dependent(cpu=on_cpu, default=on_gpu)


def _tile_outputs(
    tiling: Tiling,
    x: Float[Array, "tiles rows width"],
    shares: Float[Array, "tiles rows"],
    weights: ExpertWeights,
) -> Float[Array, "tiles rows width"]:
    # The weights are on the left, since a CPU repacks the right operand on every call.
    precision = "highest" if x.dtype == jnp.float32 else None
    product = functools.partial(jnp.einsum, "toi,tri->tor", precision=precision)
    if tiling.on_cpu:  # it copies every tile's weights anyway, and is faster at one tall product
        gate, up = jnp.split(product(jnp.concatenate(weights[:2], axis=1), x), 2, axis=1)
    else:
        gate, up = product(weights.gate, x), product(weights.up, x)
    hidden = (jax.nn.silu(gate) * up * shares[:, None]).astype(x.dtype)
    columns = jnp.matmul(weights.down, hidden, precision=precision)
    # XLA would otherwise fold the transpose into the product, and swap its operands.
    return (jax.lax.optimization_barrier(columns) if tiling.on_cpu else columns).mT


def _over_tiles(
    step: Callable[..., Any], carry: Any, chosen: Chosen, total: int, tiling: Tiling
) -> Any:
    """Fold `step(carry, choices, experts)` over batches of tiles.

    `choices` is `[tiles, rows]`: indices into the flattened `chosen`, out of range for padding.
    `experts` has each tile's expert, or is None for one tile of every expert in order.
    """
    flat = jnp.where((chosen >= 0) & (chosen < total), chosen, total).ravel()
    order = jnp.argsort(flat)
    counts = jnp.bincount(flat, length=total + 1)[:total]
    ends = jnp.cumsum(counts)
    starts = ends - counts

    def choices_at(first: Array, end: Array, rows: int) -> Array:
        places = first[:, None] + jnp.arange(rows)
        return jnp.where(places < end[:, None], order.at[places].get(mode="clip"), flat.size)

    def first_tiles(rows: int, carry: Any) -> Any:
        return step(carry, choices_at(starts, ends, rows), None)

    done: Any = 0
    if tiling.first_rows:
        which = tiling.choose_first(counts)
        branches = [functools.partial(first_tiles, rows) for rows in tiling.first_rows]
        carry, done = jax.lax.switch(which, branches, carry), jnp.array(tiling.first_rows)[which]
    tiles = tiling.looped(counts, done)
    last = jnp.cumsum(tiles)
    most_trips = -(-(flat.size // tiling.rows + total) // tiling.per_trip)
    numbers = jnp.arange(most_trips * tiling.per_trip)
    experts = jnp.minimum(jnp.sum(last <= numbers[:, None], axis=1), total - 1)
    first = starts[experts] + done + (numbers - (last - tiles)[experts]) * tiling.rows
    choices = choices_at(first, ends[experts], tiling.rows)
    plan = [each.reshape(most_trips, -1, *each.shape[1:]) for each in (choices, experts)]

    def trip(number: Array, carry: Any) -> Any:
        return step(carry, *(each[number] for each in plan))

    return jax.lax.fori_loop(0, tiling.trips(counts, done), trip, carry)


def _tile_inputs(
    x: Tokens, shares: Shares, weights: ExpertWeights, choices: Array, experts: Array | None
) -> tuple[Array, Array, ExpertWeights]:
    def rows(array: Array, indices: Array) -> Array:
        return jnp.take(array, indices, axis=0, mode="clip")

    if experts is not None:
        weights = ExpertWeights(*(rows(each, experts) for each in weights))
    padded_shares = jnp.ravel(shares).at[choices].get(mode="fill", fill_value=0)
    return rows(x, choices // shares.shape[1]), padded_shares, weights


def _sum_by_token(by_choice: Float[Array, "choices width"], tokens: int) -> Tokens:
    """In each token's own order of choices, so that its batch cannot change the rounding."""
    return by_choice.reshape(tokens, -1, by_choice.shape[-1]).sum(axis=1, dtype=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _mixture(
    x: Tokens, shares: Shares, weights: ExpertWeights, chosen: Chosen, load: float
) -> Tokens:
    def run(tiling: Tiling) -> Tokens:
        def step(outputs: Array, choices: Array, experts: Array | None) -> Array:
            y = _tile_outputs(tiling, *_tile_inputs(x, shares, weights, choices, experts))
            if tiling.on_cpu:  # it adds in the experts' order, whatever the batch
                return outputs.at[choices // chosen.shape[1]].add(y, mode="drop")
            return outputs.at[choices].set(y, mode="drop")

        rows, dtype = (len(x), jnp.float32) if tiling.on_cpu else (chosen.size, x.dtype)
        outputs = jnp.zeros((rows, x.shape[1]), dtype)
        return _sum_by_token(_over_tiles(step, outputs, chosen, len(weights.gate), tiling), len(x))

    return _for_each_platform(run, load)


def _forward(*arguments: Any) -> tuple[Tokens, Any]:
    """JAX cannot differentiate a loop of unknown length, so `_backward` runs the tiles again."""
    *inputs, load = (
        jax.custom_derivatives.custom_vjp_primal_tree_values(arguments[:4]) + arguments[4:]
    )
    wants_weights = () if any(each.perturbed for each in arguments[2]) else None
    return _mixture(*inputs, load), (*inputs, wants_weights)


def _backward(load: float, kept: Any, dy: Tokens) -> tuple[Any, ...]:
    x, shares, weights, chosen, wants_weights = kept

    def step(tiling: Tiling, sums: Any, choices: Array, experts: Array | None) -> Any:
        inputs = _tile_inputs(x, shares, weights, choices, experts)
        _, pullback = jax.vjp(functools.partial(_tile_outputs, tiling), *inputs)
        dy_tile = jnp.take(dy, choices // chosen.shape[1], axis=0, mode="clip").astype(x.dtype)
        *by_choice, by_tile = pullback(dy_tile)
        pairs = zip(sums[:2], by_choice, strict=True)
        dx, dshares = (total.at[choices].set(new, mode="drop") for total, new in pairs)
        at = slice(None) if experts is None else experts
        return dx, dshares, sums[2] and jax.tree.map(lambda a, b: a.at[at].add(b), sums[2], by_tile)

    zeros = (
        jnp.zeros((chosen.size, x.shape[1]), x.dtype),
        jnp.zeros(chosen.size, shares.dtype),
        None if wants_weights is None else jax.tree.map(jnp.zeros_like, weights),
    )

    def run(tiling: Tiling) -> Any:
        return _over_tiles(
            functools.partial(step, tiling), zeros, chosen, len(weights.gate), tiling
        )

    dx, dshares, dweights = _for_each_platform(run, load)
    return _sum_by_token(dx, len(x)).astype(x.dtype), dshares.reshape(shares.shape), dweights, None


_mixture.defvjp(_forward, _backward, symbolic_zeros=True)
