"""A step's three decisions: which positions come first, how many commit, and which to undo."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dlmjax.sampling.protocol import Rule, Schedule, Step

Flags = Bool[Array, " block"]


class Decision(NamedTuple):
    commit: Flags
    remask: Flags
    state: Any


def rank_masked(scores: Float[Array, " block"], masked: Flags) -> Int[Array, " block"]:
    """How many masked positions come before each one. Ties go to the leftmost."""
    to_the_left = jnp.tri(scores.size, k=-1, dtype=bool)
    before = (scores > scores[:, None]) | ((scores == scores[:, None]) & to_the_left)
    return jnp.sum(before & masked, axis=-1)


def scheduled(step: Step, schedule: Schedule, params: Mapping[str, Any]) -> Flags:
    """As many of the best as the schedule says. The last step takes all, so a block ends."""
    count = schedule.count(step.replace(params=params))
    return step.masked & ((step.rank < count) | _is_last(step))


def conclude(step: Step, commit: Flags, rule: Rule) -> Decision:
    step = step.replace(commit=commit)
    remask = jnp.zeros_like(commit)
    if rule.remask:
        remask = rule.remask(step) & ~step.masked & ~_is_last(step)
    return Decision(commit, remask, rule.update(step) if rule.update else step.state)


def initial_state(rule: Rule, block_length: int) -> Any:
    return jax.tree.map(jnp.asarray, rule.init(block_length)) if rule.init else None


def _is_last(step: Step) -> Bool[Array, ""]:
    return step.index >= step.steps - 1
