"""Backpropagation through one micro-batch, a layer at a time.

`jax.grad` of the whole network gives the same gradient. But under `jit` its compile time grows
with depth, and outside `jit` it traces every layer on every call. Here all layers share one forward
and one backward program, and the host only calls them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import optax
from jaxtyping import Array, Float

from dlmjax.models.config import Config
from dlmjax.models.linear import PROJECTED
from dlmjax.models.mesh import split_as_weights, split_by_row
from dlmjax.models.transformer import Hidden, Indices, Placement, narrowing
from dlmjax.training.batch import Batch
from dlmjax.training.fairness import Fairness, Term
from dlmjax.training.loss import head_loss
from dlmjax.training.objectives import Scalar
from dlmjax.training.optimizer import Sums
from dlmjax.training.parts import Part, Weights

Remat = Literal["cheap", "all"]
"""What a backward pass computes again: all but the projections, or each whole layer."""
_SAVED = {"cheap": jax.checkpoint_policies.save_only_these_names(PROJECTED), "all": None}


class _LayerInputs(NamedTuple):
    layer: Part
    weights: Weights
    x: Hidden
    placement: Placement
    keep: Indices | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    """A layer's `jax.vjp` function without the layer's inputs, which `jit` would copy to return."""

    arrays: list[Array]
    structure: Any = dataclasses.field(metadata={"static": True})
    places: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """Where each of the function's arrays is, among the inputs followed by `arrays`."""

    @classmethod
    def of(cls, pullback: Callable[..., Any], inputs: _LayerInputs) -> _Residuals:
        leaves, structure = jax.tree.flatten(pullback)
        known = [id(each) for each in jax.tree.leaves(inputs)]
        arrays = [leaf for leaf in leaves if id(leaf) not in known]
        known += map(id, arrays)
        return cls(arrays, structure, tuple(known.index(id(leaf)) for leaf in leaves))

    def pullback(self, inputs: _LayerInputs) -> Callable[..., Any]:
        arrays = jax.tree.leaves(inputs) + self.arrays
        return jax.tree.unflatten(self.structure, [arrays[place] for place in self.places])


def add_gradient(
    sums: Sums,
    parts: Sequence[Part],
    weights: Sequence[Weights],
    batch: Batch,
    targets: Any,
    *,
    config: Config,
    loss: Callable[..., Scalar],
    fairness: Fairness | None,
    remat: Remat,
) -> Sums:
    """`sums` with this micro-batch added. It donates their gradient, and does not block."""
    ends, gradient = (parts[-1], weights[-1]), list(sums.gradient)
    x, placement, keep = _embed(*ends, batch)
    *in_layers, at_end = narrowing(config, keep)
    tape = []
    for number, narrow in enumerate(in_layers):
        inputs = _LayerInputs(parts[number], weights[number], x, placement, narrow)
        x, residuals = _forward(inputs, remat)
        tape.append((inputs, residuals))

    term, term_weight = (fairness.term, fairness.weight) if fairness else (None, 0.0)
    scoring = targets, batch.weights, batch.groups, term_weight
    gradient[-1], dx, losses = _head(
        gradient[-1], sums.losses, *ends, x, at_end, scoring, loss, term
    )

    trains_embedding = bool(weights[-1])
    for number in reversed(range(len(tape))):
        needs_dx = number > 0 or trains_embedding
        gradient[number], dx = _backward(gradient[number], *tape.pop(), dx, needs_dx)
    if trains_embedding:
        gradient[-1] = _embed_backward(gradient[-1], *ends, batch, dx)
    return Sums(gradient, losses, sums.size)


@jax.jit
def _embed(ends: Part, weights: Weights, batch: Batch) -> tuple[Hidden, Placement, Indices]:
    network = ends.module(weights)
    x, placement = network.embed(batch.tokens, batch.lengths, batch.token_positions)
    return x, placement, split_by_row(network.predictors(batch.positions))


@functools.partial(jax.jit, static_argnums=1)
def _forward(inputs: _LayerInputs, remat: Remat) -> tuple[Hidden, _Residuals]:
    def run(weights: Weights, x: Hidden) -> Hidden:
        return split_by_row(inputs.layer.module(weights)(x, inputs.placement, inputs.keep)[0])

    # The two passes are separate programs, so the compiler has no common terms to merge.
    saving = jax.checkpoint(run, policy=_SAVED[remat], prevent_cse=False)
    y, pullback = jax.vjp(saving, inputs.weights, inputs.x)
    return y, _Residuals.of(pullback, inputs)


@functools.partial(jax.jit, static_argnums=(7, 8), donate_argnums=0)
def _head(
    total: Weights,
    losses: Float[Array, " 2"],
    ends: Part,
    weights: Weights,
    x: Hidden,
    keep: Indices | None,
    scoring: tuple[Any, Any, Any, float],
    loss: Callable[..., Scalar],
    term: Term | None,
) -> tuple[Weights, Hidden, Float[Array, " 2"]]:
    def run(weights: Weights, x: Hidden) -> tuple[Scalar, Float[Array, " 2"]]:
        network = ends.module(weights)
        return head_loss(network.unembedding, network.finish(x, keep), *scoring, loss, term)

    (gradient, dx), found = jax.grad(run, argnums=(0, 1), has_aux=True)(weights, x)
    return _add(total, gradient), split_by_row(dx), split_as_weights(losses + found)


@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
def _backward(
    total: Weights, inputs: _LayerInputs, residuals: _Residuals, dy: Hidden, needs_dx: bool
) -> tuple[Weights, Hidden | None]:
    gradient, dx = residuals.pullback(inputs)(dy)
    return _add(total, gradient), split_by_row(dx) if needs_dx else None


@functools.partial(jax.jit, donate_argnums=0)
def _embed_backward(
    total: Weights, ends: Part, weights: Weights, batch: Batch, dx: Hidden
) -> Weights:
    _, pullback = jax.vjp(lambda weights: _embed(ends, weights, batch)[0], weights)
    return _add(total, *pullback(dx))


def _add(total: Weights, gradient: Weights) -> Weights:
    return split_as_weights(optax.tree.add(total, gradient))
