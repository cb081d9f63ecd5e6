"""One denoising step of one row, given the logits of its block."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from dlmjax.models.config import Config
from dlmjax.sampling.decide import Flags, conclude, initial_state, rank_masked, scheduled
from dlmjax.sampling.draw import Draw, draw
from dlmjax.sampling.protocol import Step
from dlmjax.sampling.rows import GIVEN, UNCOMMITTED, Knobs, Program, Row

_RULE_STREAM, _TOKEN_STREAM, _ORDER_STREAM = range(3)


def denoise(
    row: Row,
    logits: Float[Array, "asked vocab"],
    program: Program,
    config: Config,
    asked: Int[Array, " asked"] | None = None,
) -> Row:
    """Draw tokens, commit the best of them, and move on to the row's next step.

    `logits` are the block's, or only those of its `asked` positions, which include every mask.
    """
    positions = row.block * program.block_length + jnp.arange(program.block_length)
    old_tokens, old_steps = row.tokens[positions], row.commit_step[positions]
    step = _next_step_with_work(row, old_steps == UNCOMMITTED, program, config)

    with jax.named_scope("draw"):
        uniform = jax.random.uniform(_key(row, step.index, _TOKEN_STREAM), positions.shape)
        here = slice(None) if asked is None else asked
        committed = jnp.where(step.masked, -1, old_tokens)
        drawn = _draw(logits, uniform[here], committed[here], row.knobs, program, config)
        if asked is not None:
            slots = jnp.zeros_like(positions).at[asked].set(jnp.arange(asked.size))
            drawn = jax.tree.map(lambda x: x[slots], drawn)
        step = step.replace(
            tokens=jnp.where(step.masked, drawn.token, old_tokens),
            probs=drawn.probs,
            confidence=drawn.confidence,
            entropy=drawn.entropy,
        )
    with jax.named_scope("choose"):
        step, scores_ok = _rank(row, step, program)
        if program.thresholded:
            commit = _confident(step, drawn.token_prob, row.knobs)
        else:
            commit = scheduled(step, program.schedule, row.knobs.schedule_params)
        commit, remask, state = conclude(step, commit, program.rule)

    changes = [commit, remask & (old_steps != GIVEN)]
    new_tokens = jnp.select(changes, [step.tokens, config.mask_id], old_tokens)
    new_steps = jnp.select(changes, [row.earlier_steps + step.index, UNCOMMITTED], old_steps)
    row = row._replace(
        tokens=row.tokens.at[positions].set(new_tokens),
        commit_step=row.commit_step.at[positions].set(new_steps),
        state=state,
        forwards=row.forwards + 1,
        finite=drawn.is_finite.all() & scores_ok,
    )
    return _move_on(row, step, program)


def _key(row: Row, index: Int[Array, ""], stream: int) -> PRNGKeyArray:
    key = jax.random.wrap_key_data(row.key, impl="threefry2x32")
    return jax.random.fold_in(key, 3 * (row.earlier_steps + index) + stream)


def _next_step_with_work(row: Row, masked: Flags, program: Program, config: Config) -> Step:
    """Steps that commit nothing leave the canvas as it is, so this forward serves the next one."""
    knobs, end_ids = row.knobs, jnp.array(config.end_ids, jnp.int32)

    def step_at(index: Int[Array, ""]) -> Step:
        key = _key(row, index, _RULE_STREAM)
        return Step(masked, index, knobs.steps, key, knobs.rule_params, row.state, end_ids)

    def count_at(index: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.asarray(
            program.schedule.count(step_at(index).replace(params=knobs.schedule_params))
        )

    if not program.skips_empty_steps:
        return step_at(row.step)
    indices, last = jnp.arange(program.block_length), knobs.steps - 1
    has_work = (indices >= row.step) & (indices < last) & (jax.vmap(count_at)(indices) > 0)
    return step_at(jnp.where(has_work, indices, last).min())


def _draw(
    logits: Float[Array, "block vocab"],
    uniform: Float[Array, " block"],
    committed: Int[Array, " block"],
    knobs: Knobs,
    program: Program,
    config: Config,
) -> Draw:
    at_position = functools.partial(
        draw,
        config=config,
        temperature=knobs.temperature,
        top_p=knobs.top_p if program.truncates else None,
        top_k=knobs.top_k,
        top_k_bound=program.top_k_bound,
        tempered_confidence=knobs.tempered_confidence,
        end_tokens_last=knobs.end_tokens_last & program.rule.needs_model,
    )
    drawn = jax.vmap(at_position)(logits, uniform, committed)
    if program.rounds_confidence:
        drawn = drawn._replace(token_prob=_rounded(drawn.token_prob))
    if program.rounds_confidence and program.rule.needs_model:
        probs, confidence = _rounded(drawn.probs), _rounded(drawn.confidence)
        drawn = drawn._replace(probs=probs, confidence=confidence, entropy=entr(probs).sum(-1))
    return drawn


def _rank(row: Row, step: Step, program: Program) -> tuple[Step, Bool[Array, ""]]:
    """The step with its `rank`, and whether the rule's scores were usable."""
    knobs, rule = row.knobs, program.rule
    held_back = knobs.end_tokens_last & rule.needs_model & jnp.isin(step.tokens, step.end_ids)
    scores = jnp.asarray(rule.score(step), jnp.float32)
    if program.rounds_confidence and rule.needs_model:
        scores = _rounded(scores)
    scores_ok = jnp.all(jnp.isfinite(scores) | ~step.masked)
    # Adding Gumbel noise and taking the best n draws n positions without replacement.
    gumbel = jax.random.gumbel(_key(row, step.index, _ORDER_STREAM), scores.shape)
    scores = jnp.where(held_back, -jnp.inf, scores + knobs.order_temperature * gumbel)
    return step.replace(rank=rank_masked(scores, step.masked)), scores_ok


def _confident(step: Step, drawn_prob: Float[Array, " block"], knobs: Knobs) -> Flags:
    """The positions that pass the threshold, end tokens among them, or else the best one."""
    passing = step.masked & (drawn_prob >= knobs.threshold)
    return jnp.where(passing.any(), passing, step.masked & (step.rank == 0))


def _move_on(row: Row, step: Step, program: Program) -> Row:
    """To the next step, to the next block with masks in it, or to being done."""
    positions = jnp.arange(program.window)
    first_masked = jnp.where(row.commit_step == UNCOMMITTED, positions, program.window).min()
    block = first_masked // program.block_length
    is_new = block > row.block
    # A rule that masks tokens again can undo an end token until its block is over.
    settled = block * program.block_length if program.rule.remask else first_masked
    has_ended = jnp.any(jnp.isin(row.tokens, step.end_ids) & (positions < settled))
    steps_taken = step.index + 1 if program.thresholded else step.steps
    fresh_state = initial_state(program.rule, program.block_length)
    return row._replace(
        block=block,
        step=jnp.where(is_new, 0, step.index + 1),
        earlier_steps=row.earlier_steps + jnp.where(is_new, steps_taken, 0),
        state=jax.tree.map(lambda new, old: jnp.where(is_new, new, old), fresh_state, row.state),
        done=(first_masked == program.window) | (row.knobs.stop_at_end & has_ended) | ~row.finite,
    )


def _rounded(x: Array) -> Array:
    # XLA may drop a cast there and back, but not this.
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
