"""Drawing one position's token, and the probabilities that rules rank it by."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dlmjax.sampling.truncation import Cutoff, TopK, find_cutoff
from dlmjax.sampling.vocabulary import GROUP, Scalar, SpecialTokens, Token, Tokens, first_past, sums


class Softmax(NamedTuple):
    """Of the logits at a temperature, over the tokens that `cutoff` keeps. Not normalised."""

    top: Scalar
    """Subtracted from the logits, so that the exponentials stay in range."""
    temperature: Scalar
    cutoff: Cutoff | None

    def log_weights(self, tokens: Tokens) -> Float[Array, "*tokens"]:
        scaled = (tokens.logits - self.top) / self.temperature
        return jnp.where(self.cutoff.keeps(tokens), scaled, -jnp.inf) if self.cutoff else scaled


class Draw(NamedTuple):
    token: Token
    log_prob: Scalar
    """Of the draw, which is 0 if it was not random."""
    token_prob: Scalar
    """The token's probability in the distribution to rank by, with its end tokens."""
    probs: Float[Array, " vocab"]
    """The distribution to rank by. It costs a pass only if a rule reads it."""
    confidence: Scalar
    entropy: Scalar
    is_finite: Bool[Array, ""]


def draw(
    logits: Float[Array, " vocab"],
    uniform: Scalar,
    committed: Token,
    special: SpecialTokens,
    *,
    temperature: Scalar,
    top_p: Scalar | None,
    top_k: Int[Array, ""] | None,
    top_k_bound: int,
    tempered_confidence: Bool[Array, ""],
    end_tokens_last: Bool[Array, ""],
) -> Draw:
    """Draw any token but the mask, by inverting the distribution function at `uniform`.

    `confidence` is in the `committed` token, or in the drawn one if that is negative. `top_k`
    needs a `top_p`, which may be 1, and does not exceed `top_k_bound`.
    """
    vocab, is_greedy = Tokens.in_groups(logits), temperature == 0
    temperature = jnp.where(is_greedy, 1, temperature)

    def without(
        ids: tuple[Token | int, ...], tokens: Tokens, applies: Array | bool = True
    ) -> Tokens:
        listed = sum((tokens.ids == each for each in ids), jnp.zeros_like(tokens.ids)) > 0
        return tokens._replace(logits=jnp.where(listed & applies, -jnp.inf, tokens.logits))

    masks, ends = (special.mask_id,), special.end_ids
    peaks = jax.lax.stop_gradient(without(masks, vocab).logits).max(-1)
    peaks = jax.lax.optimization_barrier(peaks)  # or each use would make its own pass
    group, best = peaks.argmax(), peaks.max()
    likeliest = group * GROUP + without(masks, vocab.groups(group)).logits.argmax()
    top = jax.lax.stop_gradient(jnp.maximum(best, logits[special.mask_id]))

    cutoff = None
    if top_p is not None:
        largest = None
        if top_k is not None:
            with_mask = peaks.at[special.mask_id // GROUP].set(jnp.inf)
            largest = TopK(top_k, jax.lax.top_k(with_mask, min(top_k_bound + 1, peaks.size))[1])
        cutoff = find_cutoff(vocab, top, temperature, top_p, largest)
        # Where only the mask token is kept, the likeliest other token is taken.
        is_greedy |= ~cutoff.keeps(Tokens(likeliest, best))
    drawing = Softmax(best, temperature, cutoff)
    ranking = Softmax(
        top,
        jnp.where(tempered_confidence, temperature, 1),
        cutoff and cutoff.only_if(tempered_confidence),
    )

    def draw_weights(tokens: Tokens) -> Float[Array, "*tokens"]:
        return jnp.exp(drawing.log_weights(without(masks, tokens)))

    def entropy_terms(tokens: Tokens) -> tuple[Float[Array, "*tokens"], Float[Array, "*tokens"]]:
        logs = ranking.log_weights(tokens)
        return jnp.exp(logs), jnp.exp(logs) * jnp.where(logs > -jnp.inf, logs, 0)

    # Some tokens are added afterwards. The end tokens, so that one pass serves the draw and the
    # ranking; and the likeliest, in whose rounding the small terms would otherwise be lost.
    others = entropy_terms(without((*ends, likeliest), vocab))
    by_group, *of_others = sums(draw_weights(vocab), *others)
    group, rest = first_past(by_group, uniform * by_group.sum())
    sampled = group * GROUP + first_past(draw_weights(vocab.groups(group)), rest)[0]
    token = jnp.where(is_greedy, likeliest, sampled)
    log_total = jnp.log(jnp.where(is_greedy, 1, by_group.sum()))

    end_tokens, first = vocab.at(jnp.array(ends, jnp.int32)), vocab.at(likeliest)
    small = jnp.stack(of_others).sum(-1)
    words = small + jnp.stack(entropy_terms(without(ends, first)))
    small += jnp.stack(entropy_terms(without((likeliest,), end_tokens))).sum(-1)
    with_ends = small + jnp.stack(entropy_terms(first))
    drew_word = (end_tokens.ids != token).all()
    drops_ends = end_tokens_last & (committed < 0) & drew_word & (words[0] > 0)
    total, weighted_logs = jnp.where(drops_ends, words, with_ends)
    ranked = vocab.at(jnp.where(committed < 0, token, committed))
    weights = jnp.exp(ranking.log_weights(without(ends, vocab, drops_ends)))
    return Draw(
        token=token,
        log_prob=jnp.where(is_greedy, 0, drawing.log_weights(vocab.at(token)) - log_total),
        token_prob=jnp.exp(ranking.log_weights(vocab.at(token))) / with_ends[0],
        probs=weights.ravel()[: logits.size] / total,
        confidence=jnp.exp(ranking.log_weights(ranked)) / total,
        entropy=jnp.log(total) - weighted_logs / total,
        is_finite=jnp.isfinite(best) & jnp.isfinite(top),
    )


def to_bfloat16(x: Array) -> Array:
    """Rounded, but still in float32. XLA may drop a cast there and back, but not this."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
