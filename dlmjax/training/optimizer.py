"""AdamW, and the sums of gradients that feed it. Each function runs under the trainer's mesh.

Each program takes one part of the network, so none grows with depth.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from dlmjax.models.mesh import split_as_weights
from dlmjax.training.objectives import Scalar
from dlmjax.training.parts import Weights


class Sums(NamedTuple):
    """Totals over rows, which add up across micro-batches and across processes."""

    gradient: list[Weights]
    losses: Float[Array, " 2"]
    """The objective and the fairness term."""
    size: Scalar


def _adamw(learning_rate: Any = 0, decay: Any = 0) -> optax.GradientTransformation:
    """Built inside `jit` from arrays, so that a new value compiles nothing."""

    def matrices(weights: Weights) -> dict[str, bool]:
        return {name: weight.ndim > 1 for name, weight in weights.items()}

    return optax.adamw(learning_rate, weight_decay=decay, mask=matrices)


@jax.jit
def start(arrays: Weights) -> tuple[Weights, optax.OptState]:
    """A float32 copy to train, and its first state."""
    weights = {name: jnp.array(each, jnp.float32) for name, each in arrays.items()}
    return split_as_weights((weights, _adamw().init(weights)))


def no_sums(weights: Sequence[Weights], size: float) -> Sums:
    return Sums([_zeros(each) for each in weights], *_no_losses(size))


@jax.jit
def _zeros(weights: Weights) -> Weights:
    return split_as_weights(optax.tree.zeros_like(weights))


@jax.jit
def _no_losses(size: float) -> tuple[Float[Array, " 2"], Scalar]:
    return split_as_weights((jnp.zeros(2), jnp.float32(size)))


def squared_norm(gradient: Sequence[Weights]) -> Scalar:
    return functools.reduce(_add_squares, gradient, _no_losses(0.0)[1])


@jax.jit
def _add_squares(total: Scalar, gradient: Weights) -> Scalar:
    return split_as_weights(total + optax.tree.norm(gradient, squared=True))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def update(
    weights: Weights, state: optax.OptState, gradient: Weights, settings: Float[Array, " 3"]
) -> tuple[Weights, optax.OptState]:
    """`settings` are the factor that averages and clips, the learning rate and the weight decay."""
    factor, *rates = settings
    changes, state = _adamw(*rates).update(optax.tree.scale(factor, gradient), state, weights)
    return split_as_weights((optax.apply_updates(weights, changes), state))
