"""Top-p and top-k, exactly, from a search for the last token kept. The vocabulary is not sorted."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dlmjax.sampling.vocabulary import GROUP, Scalar, Token, Tokens, first_past, sums

Distance = Int[Array, ""]

# Seven binades of `Cutoff.distance`, or 127 nats: any token further away has probability 0.
_DISTANCES = 7 * 2**23
# So a GPU's search takes six passes.
_BINS = 20


class Cutoff(NamedTuple):
    """Keeps the tokens nearer to the top logit than `limit`, and those at it up to `last_id`."""

    top: Scalar
    temperature: Scalar
    limit: Distance
    last_id: Token

    def distance(self, tokens: Tokens) -> Int[Array, "*tokens"]:
        """Rises as logits fall, at float32's resolution: positive floats order like their bits.

        It takes only additions, which round alike in every kernel.
        """
        return jax.lax.bitcast_convert_type(self.top - tokens.logits + self.temperature, jnp.int32)

    def mass(self, tokens: Tokens) -> Float[Array, "*tokens"]:
        return jnp.exp((tokens.logits - self.top) / self.temperature)

    def keeps(self, tokens: Tokens) -> Bool[Array, "*tokens"]:
        return self.distance(tokens) <= self.limit - (tokens.ids > self.last_id)

    def only_if(self, applies: Bool[Array, ""]) -> Cutoff:
        return self.for_a_pass(jnp.where(applies, self.limit, jnp.iinfo(jnp.int32).max))

    def for_a_pass(self, limit: Distance) -> Cutoff:
        """Behind a barrier, or XLA would store the values that several passes have in common."""
        return jax.lax.optimization_barrier(self._replace(limit=limit))


class TopK(NamedTuple):
    k: Int[Array, ""]
    groups: Int[Array, " groups"]
    """Groups that hold the `k` likeliest tokens."""


def find_cutoff(
    vocab: Tokens, top: Scalar, temperature: Scalar, top_p: Scalar, top_k: TopK | None = None
) -> Cutoff:
    """The smallest set of likeliest tokens whose mass exceeds `top_p`; ties go to the lowest id.

    Of those, none is kept that is less likely than the k-th. `top` is the largest logit.
    """
    vocab, top = jax.lax.stop_gradient((vocab, top))
    start = Cutoff(top, temperature, jax.lax.bitcast_convert_type(temperature, "i4"), jnp.int32(0))
    top_p = jnp.where(top_p < 1, top_p, jnp.inf)  # rounding can take the whole mass past 1
    searched, total, k = vocab, None, None
    if top_k is not None:
        searched, total, k = vocab.groups(top_k.groups), start.mass(vocab).sum(), top_k.k
    limit, total = jax.lax.platform_dependent(
        start, searched, top_p, total, k, cpu=bisect, default=search_by_histograms
    )
    cutoff = start.for_a_pass(limit)

    def nearer_and_tied(tokens: Tokens) -> list[Float[Array, "*tokens"]]:
        distance, mass = cutoff.distance(tokens), cutoff.mass(tokens)
        return [jnp.where(distance < limit, mass, 0), jnp.where(distance == limit, mass, 0)]

    nearer, tied = sums(*nearer_and_tied(vocab))
    group, rest = first_past(tied, top_p * total - nearer.sum())
    last_id = group * GROUP + first_past(nearer_and_tied(vocab.groups(group))[1], rest)[0]
    return start._replace(limit=limit, last_id=last_id)


def bisect(
    start: Cutoff, tokens: Tokens, top_p: Scalar, total: Scalar | None, k: Array | None
) -> tuple[Distance, Scalar]:
    """The least limit that keeps enough mass or `k` tokens, and the total mass if not given."""
    distance, mass = start.distance(tokens).ravel(), start.mass(tokens).ravel()
    whole = mass.sum() if total is None else total

    def halve(limit: Distance, stride: Distance) -> tuple[Distance, None]:
        within = distance < limit + stride
        enough = jnp.where(within, mass, 0).sum() > top_p * whole
        if k is not None:
            enough |= within.sum() >= k
        return jnp.where(enough, limit, limit + stride), None

    return jax.lax.scan(halve, start.limit, _strides(2))[0], whole


def search_by_histograms(
    start: Cutoff, tokens: Tokens, top_p: Scalar, total: Scalar | None, k: Array | None
) -> tuple[Distance, Scalar]:
    """`bisect` for a GPU, where reading the logits costs more than trying many limits on them."""
    flat = jax.tree.map(jnp.ravel, tokens)

    def narrow(limit: Distance, stride: Distance) -> tuple[Distance, Scalar]:
        cutoff = start.for_a_pass(limit)
        # The first bin takes all that is nearer, and the last all that is further.
        bins = jax.lax.div(cutoff.distance(flat) - limit, stride).clip(0, _BINS - 1)
        within = jnp.cumsum(_histogram(bins, cutoff.mass(flat)))
        whole = within[-1] if total is None else total
        enough = within > top_p * whole
        if k is not None:
            enough |= jnp.cumsum(_histogram(bins, jnp.ones(bins.shape))) >= k
        return limit + stride * jnp.sum(~enough[:-1]), whole

    limit, totals = jax.lax.scan(narrow, start.limit, _strides(_BINS))
    return limit, totals[-1]


def _histogram(bins: Int[Array, " n"], weights: Float[Array, " n"]) -> Float[Array, " bins"]:
    """One reduction whose partial results are the bins' sums and a weight not yet added to them.

    A scatter's atomic sums vary between runs, and a sum for each bin makes XLA store `weights`.
    """

    def merge(left: list[Array], right: list[Array]) -> list[Array]:
        where, weight, *totals = right
        added = (total + jnp.where(where == n, weight, 0) for n, total in enumerate(totals))
        return [*left[:2], *map(jnp.add, left[2:], added, strict=True)]

    operands = [bins, weights, *[jnp.zeros_like(weights)] * _BINS]
    zeros = [jnp.zeros((), each.dtype) for each in operands]
    where, weight, *totals = jax.lax.reduce(operands, zeros, merge, [0])
    return jnp.stack(totals) + weight * (jnp.arange(_BINS) == where)


def _strides(parts: int) -> Int[Array, " passes"]:
    return jnp.array([parts**n for n in range(math.ceil(math.log(_DISTANCES, parts)))][::-1])
