"""One position's logits in groups, so that a search reads sums of groups and then one group.

Each pass over a batch's logits moves gigabytes. Code here reduces elementwise expressions of the
logits, which XLA fuses, and never writes another array of their size.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

GROUP = 128

Scalar = Float[Array, ""]
Token = Int[Array, ""]


class SpecialTokens(NamedTuple):
    mask_id: int
    end_ids: tuple[int, ...]


class Tokens(NamedTuple):
    """Some tokens of the vocabulary, with their logits."""

    ids: Int[Array, "*tokens"]
    logits: Float[Array, "*tokens"]

    @classmethod
    def in_groups(cls, logits: Float[Array, " vocab"]) -> Tokens:
        padded = jnp.pad(logits, (0, -logits.size % GROUP), constant_values=-jnp.inf)
        return cls(jnp.arange(padded.size).reshape(-1, GROUP), padded.reshape(-1, GROUP))

    def groups(self, numbers: Int[Array, "*groups"]) -> Tokens:
        return Tokens(numbers[..., None] * GROUP + jnp.arange(GROUP), self.logits[numbers])

    def at(self, ids: Int[Array, "*tokens"]) -> Tokens:
        return Tokens(ids, self.logits[ids // GROUP, ids % GROUP])


@jax.custom_jvp
def sums(*arrays: Float[Array, "*batch n"]) -> tuple[Float[Array, "*batch"], ...]:
    """The sum of each array over its last axis. On a GPU they take one pass together."""

    def together(*arrays: Array) -> tuple[Array, ...]:
        add = functools.partial(jax.tree.map, operator.add)
        return jax.lax.reduce(arrays, (jnp.float32(0),) * len(arrays), add, [arrays[0].ndim - 1])

    return jax.lax.platform_dependent(*arrays, cpu=_each_sum, default=together)


def _each_sum(*arrays: Array) -> tuple[Array, ...]:
    return tuple(array.sum(-1) for array in arrays)


sums.defjvp(lambda arrays, tangents: (sums(*arrays), _each_sum(*tangents)))


def first_past(weights: Float[Array, " n"], target: Scalar) -> tuple[Int[Array, ""], Scalar]:
    """The first index at which the running sum exceeds `target`, and what is left of it there.

    It never lands on a weight of 0, even when rounding puts `target` past the total.
    """
    running, indices = jnp.cumsum(weights), jnp.arange(weights.size)
    last = jnp.where(weights > 0, indices, 0).max()
    index = jnp.where((running > target) & (weights > 0), indices, last).min()
    return index, target - (running[index] - weights[index])
