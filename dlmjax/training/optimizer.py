"""AdamW, and the sums of gradients that feed it. Each function runs under the trainer's mesh."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dlmjax.models.mesh import weight_sharding
from dlmjax.training.objectives import Scalar

Weights = dict[str, Array]


class Sums(NamedTuple):
    """Totals over rows, which add up across micro-batches and across processes."""

    gradient: Weights
    parts: Float[Array, " 2"]
    """The objective and the fairness term."""
    size: Scalar


def _adamw(learning_rate: Any = 0, clip_norm: Any = 1, decay: Any = 0) -> Any:
    """Built inside `jit` from arrays, so that a new value compiles nothing."""

    def matrices(weights: Weights) -> dict[str, bool]:
        return {name: weight.ndim > 1 for name, weight in weights.items()}

    return optax.chain(
        optax.clip_by_global_norm(clip_norm),
        optax.adamw(learning_rate, weight_decay=decay, mask=matrices),
    )


def _laid_out(tree: Any) -> Any:
    """Whatever belongs to a weight is split as that weight is, and the rest is replicated."""
    mesh: Any = jax.sharding.get_abstract_mesh()

    def lay_out(path: tuple[Any, ...], x: Array) -> Array:
        name = getattr(path[-1], "key", None)
        spec = weight_sharding(mesh, name, x.shape).spec if name else PartitionSpec()
        return jax.lax.with_sharding_constraint(x, spec)

    return jax.tree.map_with_path(lay_out, tree)


@functools.partial(jax.jit, static_argnums=1)
def cast(weights: Weights, dtype: DTypeLike) -> Weights:
    return _laid_out({name: jnp.array(weight, dtype) for name, weight in weights.items()})


@jax.jit
def first_state(weights: Weights) -> optax.OptState:
    return _laid_out(_adamw().init(weights))


@jax.jit
def no_sums(weights: Weights, size: Any) -> Sums:
    return _laid_out(Sums(optax.tree.zeros_like(weights), jnp.zeros(2), size))


@functools.partial(jax.jit, donate_argnums=0)
def add(sums: Sums, gradient: Weights, parts: Float[Array, " 2"]) -> Sums:
    return _laid_out(Sums(optax.tree.add(sums.gradient, gradient), sums.parts + parts, sums.size))


norm = jax.jit(optax.tree.norm)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def update(
    weights: Weights, state: optax.OptState, sums: Sums, *settings: Any
) -> tuple[Weights, optax.OptState]:
    """`settings` are the learning rate, the norm to clip at and the weight decay."""
    mean = optax.tree.scale(1 / jnp.maximum(sums.size, 1), sums.gradient)
    changes, state = _adamw(*settings).update(mean, state, weights)
    return _laid_out((optax.apply_updates(weights, changes), state))
