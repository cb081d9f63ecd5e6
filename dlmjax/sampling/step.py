"""One denoising step of one row, given the logits of its block."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from dlmjax.models.config import Config
from dlmjax.sampling.draw import draw_token, nucleus
from dlmjax.sampling.protocol import Step
from dlmjax.sampling.rows import UNCOMMITTED, Knobs, Program, Row

Logits = Float[Array, "block vocab"]
Flags = Bool[Array, " block"]

_RULE_STREAM, _TOKEN_STREAM, _ORDER_STREAM = range(3)


def denoise(row: Row, logits: Logits, program: Program, config: Config) -> Row:
    """Draw tokens, commit the best of them, and move on to the row's next step."""
    positions = row.block * program.block_length + jnp.arange(program.block_length)
    masked = row.commit_step[positions] == UNCOMMITTED
    step = _next_step_with_work(row, masked, program)

    with jax.named_scope("draw"):
        uniform = jax.random.uniform(_key(row, step.index, _TOKEN_STREAM), masked.shape)
        drawn, scoring_logits = _draw(logits, uniform, row.knobs, program, config)
        step = step.replace(tokens=jnp.where(masked, drawn, row.tokens[positions]))
    with jax.named_scope("choose"):
        commit, scores_ok = _choose(row, step, scoring_logits, program, config)

    now = row.earlier_steps + step.index
    tokens = row.tokens.at[positions].set(jnp.where(commit, step.tokens, row.tokens[positions]))
    commit_step = row.commit_step.at[positions].max(jnp.where(commit, now, UNCOMMITTED))
    block_done = ~jnp.any(masked & ~commit)
    steps_taken = step.index + 1 if program.thresholded else step.steps
    finite = jnp.isfinite(logits.sum()) & scores_ok
    return row._replace(
        tokens=tokens,
        commit_step=commit_step,
        block=row.block + block_done,
        step=jnp.where(block_done, 0, step.index + 1),
        earlier_steps=row.earlier_steps + jnp.where(block_done, steps_taken, 0),
        forwards=row.forwards + 1,
        done=_is_settled(tokens, commit_step, row.knobs, config) | ~finite,
        finite=finite,
    )


def _key(row: Row, index: Int[Array, ""], stream: int) -> PRNGKeyArray:
    key = jax.random.wrap_key_data(row.key, impl="threefry2x32")
    return jax.random.fold_in(key, 3 * (row.earlier_steps + index) + stream)


def _next_step_with_work(row: Row, masked: Flags, program: Program) -> Step:
    """Steps that commit nothing leave the canvas as it is, so this forward serves the next one."""

    def step_at(index: Int[Array, ""]) -> Step:
        return Step(masked, index, row.knobs.steps, _key(row, index, _RULE_STREAM))

    if program.thresholded or program.schedule.needs_model:
        return step_at(row.step)
    indices, last = jnp.arange(program.block_length), row.knobs.steps - 1
    counts = jax.vmap(lambda index: program.schedule.count(step_at(index)))(indices)
    return step_at(
        jnp.where((indices >= row.step) & (counts > 0), indices, last).min().clip(max=last)
    )


def _draw(
    logits: Logits, uniform: Float[Array, " block"], knobs: Knobs, program: Program, config: Config
) -> tuple[Int[Array, " block"], Logits]:
    """The drawn tokens, and the logits of the distribution that positions are scored on."""
    tempered = logits / jnp.where(knobs.temperature > 0, knobs.temperature, 1)
    is_mask = jnp.arange(config.vocab_size) == config.mask_id
    drawable, temperature = jnp.where(is_mask, -jnp.inf, logits), knobs.temperature
    if program.truncates:
        kept = jax.vmap(nucleus, (0, None))(jax.nn.softmax(tempered), knobs.top_p)
        tempered = jnp.where(kept, tempered, -jnp.inf)
        # Where top-p keeps only the mask token, the likeliest other token is taken.
        has_choice = jnp.any(kept & ~is_mask, axis=-1)
        drawable = jnp.where(kept | ~has_choice[:, None], drawable, -jnp.inf)
        temperature = jnp.where(has_choice, temperature, 0)
    drawn = jax.vmap(draw_token)(drawable, jnp.broadcast_to(temperature, uniform.shape), uniform)
    return drawn, jnp.where(knobs.tempered_confidence, tempered, logits)


def _choose(
    row: Row, step: Step, logits: Logits, program: Program, config: Config
) -> tuple[Flags, Bool[Array, ""]]:
    """The positions to commit, and whether the rule's scores were usable."""
    knobs, rule = row.knobs, program.rule
    rounds = knobs.rounds_confidence & rule.needs_model
    ends_last = knobs.end_tokens_last & rule.needs_model
    held_back = ends_last & _is_end(step.tokens, config)
    # A position that is held back keeps its end tokens: top-p may have left it nothing else.
    removed = (ends_last & ~held_back)[:, None] & _is_end(jnp.arange(config.vocab_size), config)
    step = step.replace(
        probs=_rounded(jax.nn.softmax(jnp.where(removed, -jnp.inf, logits)), rounds)
    )

    scores = _rounded(rule.score(step).astype(jnp.float32), rounds)
    scores_ok = jnp.all(jnp.isfinite(scores) | ~step.masked)
    # Adding Gumbel noise and taking the best n draws n positions without replacement.
    gumbel = jax.random.gumbel(_key(row, step.index, _ORDER_STREAM), scores.shape)
    scores += knobs.order_temperature * gumbel
    rank = _rank(jnp.where(held_back, -jnp.inf, scores), step.masked)

    if program.thresholded:
        confidence = _rounded(step.replace(probs=jax.nn.softmax(logits)).confidence, rounds)
        confident = step.masked & (confidence >= knobs.threshold)
        return jnp.where(confident.any(), confident, step.masked & (rank == 0)), scores_ok
    is_last = step.index >= step.steps - 1
    return step.masked & (is_last | (rank < program.schedule.count(step))), scores_ok


def _rank(scores: Float[Array, " block"], masked: Flags) -> Int[Array, " block"]:
    """How many masked positions come before each one. Ties go to the leftmost."""
    to_the_left = jnp.tri(scores.size, k=-1, dtype=bool)
    before = (scores > scores[:, None]) | ((scores == scores[:, None]) & to_the_left)
    return jnp.sum(before & masked, axis=-1)


def _rounded(x: Array, to_bfloat16: Bool[Array, ""]) -> Array:
    # XLA may drop a cast there and back, but not this.
    return jnp.where(to_bfloat16, jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7), x)


def _is_end(tokens: Int[Array, " n"], config: Config) -> Bool[Array, " n"]:
    return jnp.isin(tokens, jnp.array(config.end_ids, jnp.int32))


def _is_settled(
    tokens: Int[Array, " window"], commit_step: Int[Array, " window"], knobs: Knobs, config: Config
) -> Bool[Array, ""]:
    """Whether the window is full, or everything up to an end token is committed."""
    positions = jnp.arange(tokens.size)
    first_masked = jnp.where(commit_step == UNCOMMITTED, positions, tokens.size).min()
    has_ended = jnp.any(_is_end(tokens, config) & (positions < first_masked))
    return (first_masked == tokens.size) | (knobs.stop_at_end & has_ended)
