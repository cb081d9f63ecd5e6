"""The built-in remasking rules and schedules."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dlmjax.sampling.protocol import Rule, Schedule, Step

Scores = Float[Array, " block"]
Count = Int[Array, ""]


def low_confidence(step: Step) -> Scores:
    return step.confidence


def low_entropy(step: Step) -> Scores:
    return jax.scipy.special.xlogy(step.probs, step.probs).sum(-1)


def margin(step: Step) -> Scores:
    top = step.probs.max(-1, keepdims=True)
    is_top = step.probs == top
    second = jnp.where(is_top, 0, step.probs).max(-1)
    return jnp.where(is_top.sum(-1) > 1, 0, top[:, 0] - second)


def noise(step: Step) -> Scores:
    return jax.random.uniform(step.key, step.masked.shape)


def even(step: Step) -> Count:
    return step.masked.size // step.steps


def dream(step: Step) -> Count:
    return jnp.floor(step.masked.sum() * _share_due(step)).astype(int)


def coin_tosses(step: Step) -> Count:
    """With `noise` as the score, exactly the positions that win their own toss are committed."""
    return jnp.sum(step.masked & (1 - noise(step) <= _share_due(step)))


def _share_due(step: Step) -> Float[Array, ""]:
    """1 − t(i+1)/t(i) for t(i) = 1 − 0.999 i/S, in a form that loses nothing to cancellation."""
    return 999 / (1000 * step.steps - 999 * step.index)


RULES = {
    "low_confidence": Rule(low_confidence),
    "low_entropy": Rule(low_entropy),
    "margin": Rule(margin),
    "random": Rule(noise, needs_model=False),
    "origin": Rule(noise, Schedule(coin_tosses), needs_model=False),
}
SCHEDULES = {"even": Schedule(even), "dream": Schedule(dream)}
