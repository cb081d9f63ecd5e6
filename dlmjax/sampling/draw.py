"""Top-p, top-k and drawing a token, in passes over the vocabulary that never sort it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Vocab = Float[Array, " vocab"]
Scalar = Float[Array, ""]

_GROUP = 128


def nucleus(
    probs: Vocab, top_p: Scalar, top_k: Int[Array, ""] | None = None
) -> Bool[Array, " vocab"]:
    """The smallest set of likeliest tokens whose mass exceeds `top_p`; ties go to the lowest id.

    Of those, none is kept that is less likely than the `top_k`-th.
    """
    top_p = jnp.where(top_p < 1, top_p, jnp.inf)  # rounding can take the whole mass past 1

    # Positive floats order like their bits, so the least probability kept is found bit by bit.
    def try_bit(bits: Array, bit: Array) -> tuple[Array, None]:
        floor = jax.lax.bitcast_convert_type(bits | bit, jnp.float32)
        enough = jnp.where(probs >= floor, probs, 0).sum() > top_p
        if top_k is not None:
            enough |= jnp.sum(probs >= floor) >= top_k
        return jnp.where(enough, bits | bit, bits), None

    bits, _ = jax.lax.scan(try_bit, jnp.int32(0), 1 << jnp.arange(29, -1, -1, dtype=jnp.int32))
    floor = jax.lax.bitcast_convert_type(bits, jnp.float32)
    above, tied = probs > floor, probs == floor
    last_tie = first_past(jnp.where(tied, probs, 0), top_p - jnp.where(above, probs, 0).sum())
    return above | (tied & (jnp.arange(probs.size) <= last_tie)) | (floor == 0)


def draw_token(logits: Vocab, temperature: Scalar, uniform: Scalar) -> Int[Array, ""]:
    """Inverts the distribution function, so one random number serves the whole vocabulary."""
    gap = logits - logits.max()
    greedy = temperature == 0
    weights = jnp.where(greedy, gap == 0, jnp.exp(gap / jnp.where(greedy, 1, temperature)))
    return first_past(weights, jnp.where(greedy, 0, uniform), relative=True)


def first_past(weights: Vocab, target: Scalar, relative: bool = False) -> Int[Array, ""]:
    """The first index at which the running sum exceeds `target`, or that share of the total.

    It finds the group, then the index within it, since a long running sum is slow and drifts.
    """
    groups = jnp.pad(weights, (0, -weights.size % _GROUP)).reshape(-1, _GROUP)
    sums = groups.sum(-1)
    group, rest = _search(sums, target * sums.sum() if relative else target)
    return group * _GROUP + _search(groups[group], rest)[0]


def _search(weights: Float[Array, " n"], target: Scalar) -> tuple[Int[Array, ""], Scalar]:
    """Never lands on a weight of 0, even when rounding puts `target` past the total."""
    running, indices = jnp.cumsum(weights), jnp.arange(weights.size)
    last = jnp.where(weights > 0, indices, 0).max()
    index = jnp.where((running > target) & (weights > 0), indices, last).min()
    return index, target - (running[index] - weights[index])
