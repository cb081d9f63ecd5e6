"""The optimiser's step and the sums of gradients for it. All run under the trainer's mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from dlmjax.models.mesh import split_as_weights
from dlmjax.training.objectives import Scalar
from dlmjax.training.parts import PACKED, Weights

Optimizer = Callable[[Any], optax.GradientTransformation] | None
"""A user's function of the learning rate, or None for AdamW."""


class Sums(NamedTuple):
    """Totals over rows, which add up across micro-batches and across processes."""

    gradient: list[Weights]
    losses: Float[Array, " 2"]
    """The objective and the fairness term."""
    size: Scalar


def schedule(peak: float, warmup: int, steps: int) -> optax.Schedule:
    """Linear warm-up, then linear decay to 0 just after the last step."""
    rise = optax.linear_schedule(peak / max(warmup, 1), peak, warmup - 1)
    fall = optax.linear_schedule(peak, 0.0, steps - warmup)
    return optax.join_schedules([rise, fall], [warmup])


def _build(own: Optimizer, rate: Any = 0.0, decay: Any = 0.0) -> optax.GradientTransformation:
    """Called inside `jit` on arrays, so that a new value compiles nothing."""

    def matrices(weights: list[Weights]) -> list[dict[str, bool]]:
        return [{name: name == PACKED or x.ndim > 1 for name, x in w.items()} for w in weights]

    return own(rate) if own else optax.adamw(rate, weight_decay=decay, mask=matrices)


@functools.partial(jax.jit, static_argnums=1)
def start(arrays: list[Weights], own: Optimizer = None) -> tuple[list[Weights], optax.OptState]:
    """A float32 copy to train, and its first state."""
    weights = jax.tree.map(lambda each: jnp.array(each, jnp.float32), arrays)
    return split_as_weights((weights, _build(own).init(weights)))


@jax.jit
def no_sums(weights: list[Weights], size: float) -> Sums:
    return split_as_weights(Sums(optax.tree.zeros_like(weights), jnp.zeros(2), jnp.float32(size)))


@functools.partial(jax.jit, static_argnums=4, donate_argnums=(0, 1))
def update(
    weights: list[Weights], state: Any, gradient: list[Weights], settings: Any, own: Optimizer
) -> tuple[list[Weights], optax.OptState]:
    """`settings` are the factor that averages and clips, the learning rate and the weight decay."""
    factor, *rates = settings
    changes, state = _build(own, *rates).update(optax.tree.scale(factor, gradient), state, weights)
    return split_as_weights((optax.apply_updates(weights, changes), state))
