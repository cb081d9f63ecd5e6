"""Fairness terms: how unevenly the student spreads probability over one group of tokens.

A term takes the group's log-probabilities, padded with finite values, and flags for the real ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dlmjax.training.batch import NO_TOKEN
from dlmjax.training.objectives import Scalar

Group = Float[Array, " n"]
Real = Bool[Array, " n"]
Term = Callable[[Group, Real], Scalar]


def log_ratio(log_probs: Group, real: Real) -> Scalar:
    """The mean over pairs of the absolute difference in log-probability."""
    pairs = real & real[:, None] & jnp.tri(real.size, k=-1, dtype=bool)
    gaps = log_probs - log_probs[:, None]
    # Unlike `abs`, this has no slope at 0, so tokens that are level stay level.
    return jnp.mean(gaps * jnp.sign(gaps), where=pairs)


def js(log_probs: Group, real: Real) -> Scalar:
    """The Jensen–Shannon divergence, in nats, between the group's shares and equal shares."""
    shares = jnp.where(real, jax.nn.log_softmax(jnp.where(real, log_probs, -jnp.inf)), 0)
    equal = -jnp.log(real.sum())
    middle = jnp.logaddexp(shares, equal) - jnp.log(2)
    both = jnp.exp(shares) * (shares - middle) + jnp.exp(equal) * (equal - middle)
    return jnp.sum(both, where=real) / 2


def variance(log_probs: Group, real: Real) -> Scalar:
    return jnp.var(log_probs, where=real)


class Fairness(NamedTuple):
    term: Term
    weight: float = 1.0
    uses_lexicon: bool = True


TERMS = {
    "log_ratio": Fairness(log_ratio, uses_lexicon=False),
    "js": Fairness(js, weight=30.0),
    "variance": Fairness(variance),
}


def per_group(
    term: Term,
    log_probs: Float[Array, "rows slots vocab"],
    groups: Int[Array, "rows groups n"],
) -> Float[Array, "rows slots groups"]:
    """`term` of each row's groups at each position; 0 for a group that is only padding."""

    def one(log_probs: Array, group: Array) -> Scalar:
        real = group != NO_TOKEN
        # An absent group is evaluated as a level one: a NaN would reach the gradient.
        value = term(log_probs[jnp.maximum(group, 0)], real | ~real[0])
        return jnp.where(real[0], value, 0)

    return jax.vmap(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(log_probs, groups)
