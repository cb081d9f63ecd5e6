"""The built-in remasking rules and schedules. They use nothing that a user's cannot."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int

from dlmjax.sampling.protocol import Rule, Schedule, Step

Scores = Float[Array, " block"]
Count = Int[Array, ""]


def low_confidence(step: Step) -> Scores:
    return step.confidence


def low_entropy(step: Step) -> Scores:
    return -step.entropy


def margin(step: Step) -> Scores:
    top = step.probs.max(-1, keepdims=True)
    is_top = step.probs == top
    second = jnp.where(is_top, 0, step.probs).max(-1)
    return jnp.where(is_top.sum(-1) > 1, 0, top[:, 0] - second)


def noise(step: Step) -> Scores:
    return jax.random.uniform(step.key, step.masked.shape)


def left_to_right(step: Step) -> Scores:
    return -jnp.arange(step.masked.size, dtype=float)


def end_penalty(step: Step) -> Scores:
    return step.confidence - step.params["penalty"] * jnp.isin(step.tokens, step.end_ids)


def even(step: Step) -> Count:
    return step.masked.size // step.steps


def dream(step: Step) -> Count:
    return jnp.floor(step.masked.sum() * _share_due(step)).astype(int)


def cosine(step: Step) -> Count:
    """MaskGIT's schedule (Chang et al., 2022): slow at first, then faster."""
    still_masked = step.masked.size * jnp.cos(jnp.pi / 2 * (step.index + 1) / step.steps)
    return step.masked.sum() - jnp.round(still_masked).astype(int)


def coin_tosses(step: Step) -> Count:
    """With `noise` as the score, exactly the positions that win their own toss are committed."""
    return jnp.sum(step.masked & (1 - noise(step) <= _share_due(step)))


def _share_due(step: Step) -> Float[Array, ""]:
    """1 − t(i+1)/t(i) for t(i) = 1 − 0.999 i/S, in a form that loses nothing to cancellation."""
    return 999 / (1000 * step.steps - 999 * step.index)


def within_entropy_bound(step: Step) -> Count:
    """The longest run of best positions whose entropies, less the largest, sum to at most `bound`.

    Ben-Hamu et al., 2025.
    """
    order = jnp.argsort(jnp.where(step.masked, step.rank, step.masked.size))
    entropy = step.entropy[order]
    return jnp.sum(jnp.cumsum(entropy) - jax.lax.cummax(entropy) <= step.params["bound"])


def remdm_remask(step: Step) -> Bool[Array, " block"]:
    """ReMDM-cap (Wang et al., 2025): each token is masked again with probability up to `eta`."""
    return ~step.masked & (noise(step) < _remdm_chance(step))


def _remdm_chance(step: Step) -> Float[Array, ""]:
    return jnp.minimum(step.params["eta"], (step.steps - step.index - 1) / step.index.clip(1))


def remdm_count(step: Step) -> Count:
    """Commit extra tokens in place of those masked again, and so keep the even pace."""
    due = even(step) * (step.index + 1) - jnp.sum(~step.masked)
    return due + remdm_remask(step).sum()


def edit(step: Step, threshold: Float[Array, ""]) -> Int[Array, " block"]:
    """LLaDA2.1's editing, as a `rewrite`: a likely enough draw replaces the committed token."""
    return jnp.where(step.drawn_prob > threshold, step.drawn, step.tokens)


def subset_log_prob(step: Step) -> Float[Array, ""]:
    """`noise` makes every set of as many positions equally likely."""
    taken, left = step.commit.sum(), jnp.sum(step.masked & ~step.commit)
    return gammaln(taken + 1.0) + gammaln(left + 1.0) - gammaln(taken + left + 1.0)


def coin_tosses_log_prob(step: Step) -> Float[Array, ""]:
    return _tosses_log_prob(step, step.masked, step.commit, _share_due(step))


def remdm_log_prob(step: Step) -> Float[Array, ""]:
    return _tosses_log_prob(step, ~step.masked, remdm_remask(step), _remdm_chance(step))


def _tosses_log_prob(step: Step, tossed: Array, won: Array, chance: Array) -> Float[Array, ""]:
    counts = tossed & (step.index < step.steps - 1)  # the last step ignores the tosses
    return jnp.log(jnp.where(counts, jnp.where(won, chance, 1 - chance), 1)).sum()


_on_masks = functools.partial(Rule, reads_committed=False)

_RULES = {
    "low_confidence": _on_masks(low_confidence),
    "low_entropy": _on_masks(low_entropy),
    "margin": _on_masks(margin),
    "random": _on_masks(noise, needs_model=False, log_prob=subset_log_prob),
    "origin": _on_masks(
        noise, Schedule(coin_tosses), needs_model=False, log_prob=coin_tosses_log_prob
    ),
    "left_to_right": _on_masks(left_to_right, needs_model=False),
    "end_penalty": _on_masks(end_penalty, params={"penalty": 0.5}),
    "entropy_bounded": _on_masks(
        low_entropy, Schedule(within_entropy_bound, needs_model=True), params={"bound": 0.1}
    ),
    "remdm": Rule(
        low_confidence,
        Schedule(remdm_count),
        remdm_remask,
        params={"eta": 0.05},
        log_prob=remdm_log_prob,
    ),
}
RULES = {name: rule.labelled(name, rule.params) for name, rule in _RULES.items()}
SCHEDULES = {
    count.__name__: Schedule(count).labelled(count.__name__, {}) for count in (even, dream, cosine)
}
