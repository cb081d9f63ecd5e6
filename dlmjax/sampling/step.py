"""One denoising step of one row, given the logits of its block."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from dlmjax.sampling.draw import Draw, draw
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.protocol import Step
from dlmjax.sampling.state import UNCOMMITTED, Info, Settings, State
from dlmjax.sampling.user_code import call
from dlmjax.sampling.vocabulary import SpecialTokens

Flags = Bool[Array, " block"]

_RULE_STREAM, _TOKEN_STREAM, _ORDER_STREAM = range(3)


def denoise(
    row: State,
    logits: Float[Array, "formed vocab"],
    params: Params,
    program: Program,
    special: SpecialTokens,
    logit_positions: Int[Array, " formed"] | None = None,
) -> tuple[State, Info]:
    """Draw tokens, commit the best of them, and move on to the row's next step.

    `logits` are the block's, or only those at `logit_positions`, which include every mask.
    """
    rule = program.rule
    positions = row.block * program.block_length + jnp.arange(program.block_length)
    old_tokens, old_steps = row.tokens[positions], row.commit_step[positions]
    step = _next_step_with_work(row, old_steps == UNCOMMITTED, params, program, special)

    with jax.named_scope("draw"):
        uniform = jax.random.uniform(_key(row, step.index, _TOKEN_STREAM), positions.shape)
        committed = jnp.where(step.masked, -1, old_tokens)
        formed = slice(None) if logit_positions is None else logit_positions
        drawn = _draw(logits, uniform[formed], committed[formed], row.settings, program, special)
        if logit_positions is not None:
            slots = jnp.zeros_like(positions).at[formed].set(jnp.arange(len(logits)))
            drawn = jax.tree.map(lambda x: x[slots], drawn)
        step = step.replace(
            tokens=jnp.where(step.masked, drawn.token, old_tokens),
            probs=drawn.probs,
            confidence=drawn.confidence,
            entropy=drawn.entropy,
        )
    with jax.named_scope("choose"):
        scores = call(rule, "score", step).astype(jnp.float32)
        step = step.replace(rank=_rank(scores, step, row, program))
        is_last = step.index >= step.steps - 1
        if program.thresholded:
            passing = step.masked & (drawn.token_prob >= row.settings.threshold)
            commit = jnp.where(passing.any(), passing, step.rank == 0)
        else:
            count = call(program.schedule, "count", step.replace(params=params.schedule))
            commit = (step.rank < count) | is_last
        step = step.replace(commit=commit & step.masked)
        remask = jnp.zeros_like(commit)
        if rule.remask:
            remask = call(rule, "remask", step) & (old_steps >= 0) & ~is_last

    changes = [step.commit, remask]
    new_tokens = jnp.select(changes, [step.tokens, special.mask_id], old_tokens)
    new_steps = jnp.select(changes, [row.earlier_steps + step.index, UNCOMMITTED], old_steps)
    faults = [~drawn.is_finite.all(), jnp.any(step.masked & ~jnp.isfinite(scores))]
    row = row._replace(
        tokens=row.tokens.at[positions].set(new_tokens),
        commit_step=row.commit_step.at[positions].set(new_steps),
        rule_state=call(rule, "update", step) if rule.update else None,
        forwards=row.forwards + 1,
        fault=jnp.select(faults, list(range(1, len(faults) + 1))),
    )
    info = Info(jnp.array(True), positions, drawn.token, step.confidence, step.commit)
    return _move_on(row, step, program), info


def _key(row: State, index: Int[Array, ""], stream: int) -> PRNGKeyArray:
    key = jax.random.wrap_key_data(row.key, impl="threefry2x32")
    return jax.random.fold_in(key, 3 * (row.earlier_steps + index) + stream)


def _next_step_with_work(
    row: State, masked: Flags, params: Params, program: Program, special: SpecialTokens
) -> Step:
    """Steps that commit nothing leave the canvas as it is, so this forward serves the next one."""
    end_ids = jnp.array(special.end_ids, jnp.int32)

    def step_at(index: Int[Array, ""]) -> Step:
        key = _key(row, index, _RULE_STREAM)
        return Step(masked, index, row.settings.steps, key, params.rule, row.rule_state, end_ids)

    def count_at(index: Int[Array, ""]) -> Int[Array, ""]:
        return call(program.schedule, "count", step_at(index).replace(params=params.schedule))

    if not program.skips_empty_steps:
        return step_at(row.step)
    indices, last = jnp.arange(program.block_length), row.settings.steps - 1
    has_work = (indices >= row.step) & (indices < last) & (jax.vmap(count_at)(indices) > 0)
    return step_at(jnp.where(has_work, indices, last).min())


def _draw(
    logits: Float[Array, "block vocab"],
    uniform: Float[Array, " block"],
    committed: Int[Array, " block"],
    settings: Settings,
    program: Program,
    special: SpecialTokens,
) -> Draw:
    at_position = functools.partial(
        draw,
        special=special,
        temperature=settings.temperature,
        top_p=settings.top_p if program.truncates else None,
        top_k=settings.top_k,
        top_k_bound=program.top_k_bound,
        tempered_confidence=settings.tempered_confidence,
        end_tokens_last=settings.end_tokens_last & program.rule.needs_model,
    )
    drawn = jax.vmap(at_position)(logits, uniform, committed)
    if program.rounds_confidence:
        drawn = drawn._replace(token_prob=_to_bfloat16(drawn.token_prob))
    if program.rounds_confidence and program.rule.needs_model:
        probs, confidence = _to_bfloat16(drawn.probs), _to_bfloat16(drawn.confidence)
        drawn = drawn._replace(probs=probs, confidence=confidence, entropy=entr(probs).sum(-1))
    return drawn


def _rank(
    scores: Float[Array, " block"], step: Step, row: State, program: Program
) -> Int[Array, " block"]:
    """How many masked positions come before each one. Ties go to the leftmost."""
    if program.rule.needs_model:
        scores = _to_bfloat16(scores) if program.rounds_confidence else scores
        is_held_back = row.settings.end_tokens_last & jnp.isin(step.tokens, step.end_ids)
        scores = jnp.where(is_held_back, -jnp.inf, scores)
    # Adding Gumbel noise and taking the best n draws n positions without replacement.
    gumbel = jax.random.gumbel(_key(row, step.index, _ORDER_STREAM), scores.shape)
    scores += row.settings.order_temperature * gumbel
    to_the_left = jnp.tri(scores.size, k=-1, dtype=bool)
    before = (scores > scores[:, None]) | ((scores == scores[:, None]) & to_the_left)
    return jnp.sum(before & step.masked, axis=-1)


def _move_on(row: State, step: Step, program: Program) -> State:
    """To the next step, to the next block with masks in it, or to being done."""
    positions = jnp.arange(program.window)
    first_masked = jnp.where(row.commit_step == UNCOMMITTED, positions, program.window).min()
    block = first_masked // program.block_length
    is_new = block > row.block
    # A rule that masks tokens again can undo an end token until its block is over.
    settled = block * program.block_length if program.rule.remask else first_masked
    has_ended = jnp.any(jnp.isin(row.tokens, step.end_ids) & (positions < settled))
    done = (first_masked == program.window) | row.settings.stop_at_end & has_ended | (row.fault > 0)
    steps_taken = step.index + 1 if program.thresholded else step.steps
    if program.rule.init:
        fresh = call(program.rule, "init", program.block_length)
        kept = jax.tree.map(functools.partial(jnp.where, is_new), fresh, row.rule_state)
        row = row._replace(rule_state=kept)
    return row._replace(
        block=block,
        step=jnp.where(is_new | done, 0, step.index + 1),
        earlier_steps=row.earlier_steps + jnp.where(is_new, steps_taken, 0),
        done=done,
    )


def _to_bfloat16(x: Array) -> Array:
    # XLA may drop a cast there and back, but not this.
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
