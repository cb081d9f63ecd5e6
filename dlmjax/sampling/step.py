"""One denoising step of one row, given the logits of its block."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from dlmjax.sampling.decision import Decision, decide
from dlmjax.sampling.draw import Draw, draw, to_bfloat16
from dlmjax.sampling.log_prob import log_prob_of_draws_and_order
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.protocol import Step
from dlmjax.sampling.state import UNCOMMITTED, Info, State
from dlmjax.sampling.user_code import call
from dlmjax.sampling.vocabulary import SpecialTokens

Logits = Float[Array, "formed vocab"]
Positions = Int[Array, " formed"]

_RULE_STREAM, _TOKEN_STREAM, _ORDER_STREAM = range(3)


def denoise(
    row: State,
    logits: Logits,
    params: Params,
    program: Program,
    special: SpecialTokens,
    logit_positions: Positions | None = None,
    with_info: bool = False,
) -> tuple[State, Info | None]:
    """Draw tokens, commit the best of them, and move on to the row's next step.

    `logits` are the block's, or only those at `logit_positions`, which include every mask.
    """
    rule = program.rule
    block = row.block * program.block_length + jnp.arange(program.block_length)
    step = _next_step_with_work(row, block, params, program, special)
    step = step.replace(logits=_at_every_position(logits, logit_positions, program))
    if rule.start:
        first = functools.partial(jnp.where, row.earlier_steps + row.step == 0)
        step = step.replace(state=jax.tree.map(first, call(rule, "start", step), step.state))

    with jax.named_scope("draw"):
        adjusted = call(rule, "adjust", step).astype(jnp.float32) if rule.adjust else logits
        committed = jnp.where(step.masked, -1, row.tokens[block])
        drawn = _draw(row, step.index, adjusted, committed, logit_positions, program, special)
        step = step.replace(
            drawn=drawn.token,
            drawn_prob=drawn.token_prob,
            tokens=jnp.where(step.masked, drawn.token, committed),
            probs=drawn.probs,
            confidence=drawn.confidence,
            entropy=drawn.entropy,
        )
    with jax.named_scope("decide"):
        order_key = _key(row, step.index, _ORDER_STREAM)
        decision = decide(step, params.schedule, order_key, row.settings, program)
        step = decision.step

    stepped = _write(row, block, decision, program, special)._replace(
        rule_state=call(rule, "update", step) if rule.update else step.state,
        forwards=row.forwards + 1,
        fault=_fault(logits, drawn, decision, program, special),
    )
    stepped = _move_on(stepped, jnp.any(stepped.tokens != row.tokens), decision, program)
    if not with_info:
        return stepped, None
    log_prob = log_prob_of_draws_and_order(
        decision, drawn.log_prob, params.schedule, row.settings, program
    )
    log_prob += _rules_own_log_prob(row, step, program) if rule.log_prob else 0
    fields = step.positions, step.drawn, step.confidence, step.commit, log_prob
    return stepped, Info(jnp.array(True), *fields)


def _key(row: State, index: Int[Array, ""], stream: int) -> PRNGKeyArray:
    key = jax.random.wrap_key_data(row.key, impl="threefry2x32")
    return jax.random.fold_in(key, 3 * (row.earlier_steps + index) + stream)


def _at_index(step: Step, row: State, index: Int[Array, ""]) -> Step:
    return step.replace(index=index, key=_key(row, index, _RULE_STREAM))


def _next_step_with_work(
    row: State,
    block: Int[Array, " block"],
    params: Params,
    program: Program,
    special: SpecialTokens,
) -> Step:
    """Steps that commit nothing leave the canvas as it is, so this forward serves the next one."""
    offset = row.aligned.offset if row.aligned else 0
    step = Step(
        masked=row.commit_step[block] == UNCOMMITTED,
        index=row.step,
        steps=row.settings.steps,
        key=_key(row, row.step, _RULE_STREAM),
        params=params.rule,
        state=row.rule_state,
        end_ids=jnp.array(special.end_ids, jnp.int32),
        positions=block - offset,
        canvas=jax.lax.dynamic_slice_in_dim(row.tokens, offset, program.window),
    )
    if row.prompts:
        tokens, length, _ = row.prompts
        step = step.replace(prompt=jnp.where(jnp.arange(tokens.size) < length, tokens, -1))
    if not program.skips_empty_steps:
        return step

    def count_at(index: Int[Array, ""]) -> Int[Array, ""]:
        seen = _at_index(step, row, index).replace(params=params.schedule)
        return call(program.schedule, "count", seen)

    indices, last = jnp.arange(program.block_length), step.steps - 1
    has_work = (indices >= row.step) & (indices < last) & (jax.vmap(count_at)(indices) > 0)
    return _at_index(step, row, jnp.where(has_work, indices, last).min())


def _rules_own_log_prob(row: State, step: Step, program: Program) -> Float[Array, ""]:
    """Of this step, and of those that were skipped because the rule chose to commit nothing."""

    def of_empty_step(index: Int[Array, ""]) -> Float[Array, ""]:
        empty = _at_index(step, row, jnp.minimum(index, step.index))
        commit = step.commit & (index >= step.index)
        return call(program.rule, "log_prob", empty.replace(commit=commit))

    if not program.skips_empty_steps:
        return call(program.rule, "log_prob", step)
    indices = jnp.arange(program.block_length)
    taken = (indices >= row.step) & (indices <= step.index)
    return jnp.sum(jax.vmap(of_empty_step)(indices), where=taken)


def _at_every_position(x: Array, formed: Positions | None, program: Program) -> Array:
    """A position that was not formed gets another's values."""
    if formed is None:
        return x
    return x[jnp.zeros(program.block_length, int).at[formed].set(jnp.arange(formed.size))]


def _draw(
    row: State,
    index: Int[Array, ""],
    logits: Logits,
    committed: Int[Array, " block"],
    formed: Positions | None,
    program: Program,
    special: SpecialTokens,
) -> Draw:
    settings, here = row.settings, slice(None) if formed is None else formed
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
    uniform = jax.random.uniform(_key(row, index, _TOKEN_STREAM), committed.shape)
    drawn = jax.vmap(at_position)(logits, uniform[here], committed[here])
    if program.rounds_confidence:
        drawn = drawn._replace(token_prob=to_bfloat16(drawn.token_prob))
    if program.rounds_confidence and program.rule.needs_model:
        probs, confidence = to_bfloat16(drawn.probs), to_bfloat16(drawn.confidence)
        drawn = drawn._replace(probs=probs, confidence=confidence, entropy=entr(probs).sum(-1))
    return jax.tree.map(lambda x: _at_every_position(x, formed, program), drawn)


def _write(
    row: State,
    block: Int[Array, " block"],
    decision: Decision,
    program: Program,
    special: SpecialTokens,
) -> State:
    step, now = decision.step, row.earlier_steps + decision.step.index
    old_tokens, old_steps = row.tokens[block], row.commit_step[block]
    generated = old_steps >= 0
    changes = [
        step.commit,
        generated & decision.remask,
        generated & (decision.rewritten != old_tokens),
    ]
    new_tokens = jnp.select(changes, [step.tokens, special.mask_id, decision.rewritten], old_tokens)
    tokens = row.tokens.at[block].set(new_tokens)
    steps = row.commit_step.at[block].set(jnp.select(changes, [now, UNCOMMITTED, now], old_steps))
    if program.rule.finish:
        unwritten = decision.finishes & (steps == UNCOMMITTED)
        tokens, steps = (
            jnp.where(unwritten, step.end_ids[0], tokens),
            jnp.where(unwritten, now, steps),
        )
    return row._replace(tokens=tokens, commit_step=steps)


def _fault(
    logits: Logits, drawn: Draw, decision: Decision, program: Program, special: SpecialTokens
) -> Int[Array, ""]:
    """The place in `FAULTS` of the first thing that is wrong."""
    rule, step, new = program.rule, decision.step, decision.rewritten
    is_token = (new >= 0) & (new < logits.shape[-1]) & (new != special.mask_id)
    sound = [
        jnp.isfinite(logits.max()) if rule.adjust else drawn.is_finite.all(),
        drawn.is_finite.all(),
        jnp.all(jnp.isfinite(decision.scores) | ~step.allowed),
        jnp.all(is_token | step.masked | (new == step.tokens)) if rule.rewrite else True,
    ]
    return jnp.select([~jnp.asarray(each) for each in sound], list(range(1, len(sound) + 1)))


def _move_on(row: State, changed: Bool[Array, ""], decision: Decision, program: Program) -> State:
    """To the next step, to the next block with masks in it, or to being done."""
    step, size = decision.step, row.tokens.size
    positions = jnp.arange(size)
    first_masked = jnp.where(row.commit_step == UNCOMMITTED, positions, size).min()
    block, edit_steps = first_masked // program.block_length, row.edit_steps
    if program.rewrites:
        # A block without masks goes on until a step changes nothing.
        edit_steps += ~step.masked.any()
        goes_on = changed & (edit_steps < row.settings.edit_steps) & ~decision.finishes
        block = jnp.where(goes_on, row.block, block)
    is_new = block > row.block
    settled = block * program.block_length if program.revises else first_masked
    start, end = (row.aligned.offset, row.aligned.end) if row.aligned else (0, size)
    is_end = jnp.isin(row.tokens, step.end_ids) & (positions >= start) & (positions < settled)
    done = (settled >= end) | row.settings.stop_at_end & is_end.any() | (row.fault > 0)
    counts_empty_steps = not (program.thresholded or row.aligned)
    steps_taken = jnp.maximum(step.index + 1, step.steps * counts_empty_steps)
    if program.rule.init:
        fresh = call(program.rule, "init", program.block_length)
        kept = jax.tree.map(functools.partial(jnp.where, is_new), fresh, row.rule_state)
        row = row._replace(rule_state=kept)
    return row._replace(
        block=block,
        step=jnp.where(is_new | done, 0, step.index + 1),
        earlier_steps=row.earlier_steps + jnp.where(is_new, steps_taken, 0),
        edit_steps=jnp.where(is_new, 0, edit_steps),
        done=done,
    )
