"""A step's decisions, once tokens are drawn: what commits, is masked again or is rewritten."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from dlmjax.sampling.draw import to_bfloat16
from dlmjax.sampling.program import Program
from dlmjax.sampling.protocol import Step
from dlmjax.sampling.rules import edit
from dlmjax.sampling.state import RowSettings
from dlmjax.sampling.user_code import call

Flags = Bool[Array, " block"]
Scores = Float[Array, " block"]


class Decision(NamedTuple):
    step: Step
    """With its `allowed`, `rank` and `commit`."""
    scores: Scores
    """As the rule gave them."""
    held_back: Flags
    """The end tokens that go last, whatever their scores."""
    by_rank: Bool[Array, ""]
    """Whether the ranking chose the commits, and not a threshold or the end of the block."""
    finishes: Bool[Array, ""]
    remask: Flags
    rewritten: Int[Array, " block"]


def decide(
    step: Step,
    schedule_params: Any,
    order_key: PRNGKeyArray,
    settings: RowSettings,
    program: Program,
) -> Decision:
    """Call the rule's functions in order. Each sees what those before it decided."""
    rule, is_last, never = program.rule, step.index >= step.steps - 1, jnp.array(False)
    allowed = call(rule, "allow", step) | is_last if rule.allow else True
    step = step.replace(allowed=step.masked & allowed)

    scores = call(rule, "score", step).astype(jnp.float32)
    if program.rounds_confidence and rule.needs_model:
        scores = to_bfloat16(scores)
    held_back = settings.end_tokens_last & rule.needs_model & jnp.isin(step.tokens, step.end_ids)
    # Adding Gumbel noise and taking the best n draws n positions without replacement.
    noise = settings.order_temperature * jax.random.gumbel(order_key, scores.shape)
    step = step.replace(rank=_rank(jnp.where(held_back, -jnp.inf, scores + noise), step))

    if program.thresholded:
        passing = step.allowed & (step.drawn_prob >= settings.threshold)
        commit, by_rank = jnp.where(passing.any(), passing, step.rank == 0), ~passing.any()
    else:
        count = call(program.schedule, "count", step.replace(params=schedule_params))
        commit, by_rank = step.rank < count, ~never
    step = step.replace(commit=step.allowed & (commit | is_last))
    finishes = call(rule, "finish", step) if rule.finish else never
    step = step.replace(commit=step.commit | step.masked & finishes)

    remask = call(rule, "remask", step) & ~is_last & ~finishes if rule.remask else never
    rewritten = call(rule, "rewrite", step) if rule.rewrite else step.tokens
    if program.edits:
        rewritten = edit(step.replace(tokens=rewritten), settings.edit_threshold)
    by_rank &= ~is_last & ~finishes
    return Decision(step, scores, held_back, by_rank, finishes, remask, rewritten)


def _rank(scores: Scores, step: Step) -> Int[Array, " block"]:
    """How many allowed positions come before each one. Ties go to the leftmost."""
    to_the_left = jnp.tri(scores.size, k=-1, dtype=bool)
    before = (scores > scores[:, None]) | ((scores == scores[:, None]) & to_the_left)
    kept_out = step.masked & ~step.allowed
    return jnp.sum((before | kept_out[:, None]) & step.allowed, axis=-1)
