"""What a remasking rule or a schedule is: pure functions of one step of one row."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

_LATER: Any = None


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of one block, as a rule sees it."""

    masked: Bool[Array, " block"]
    index: Int[Array, ""]
    """This step's number within the block, from 0."""
    steps: Int[Array, ""]
    """The block's steps, `block_length // tokens_per_step`. The last commits all that is left."""
    key: PRNGKeyArray
    """The same in each of a rule's functions, and new at each step."""
    params: Mapping[str, Float[Array, ""]]
    state: Any
    end_ids: Int[Array, " ends"]

    # What the model says. A schedule sees these only if it declares `needs_model`.
    tokens: Int[Array, " block"] = _LATER
    """The drawn token where masked, and the committed one elsewhere."""
    probs: Float[Array, "block vocab"] = _LATER
    rank: Int[Array, " block"] = _LATER
    """After `score`: 0 for the masked position that comes first, 1 for the next, and so on."""
    commit: Bool[Array, " block"] = _LATER
    """After `count`: the positions that this step commits."""
    confidence: Float[Array, " block"] = _LATER
    """The probability of each of `tokens`."""
    entropy: Float[Array, " block"] = _LATER

    def replace(self, **changes: Any) -> "Step":
        return dataclasses.replace(self, **changes)


def _no_params() -> Any:
    return dataclasses.field(default_factory=dict, hash=False)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How many positions a step commits."""

    count: Callable[[Step], Int[Array, ""]]
    needs_model: bool = False
    """If false, steps with a count of 0 are found in advance and cost no forward."""
    params: Mapping[str, float] = _no_params()
    """Numbers that reach `count` as `step.params`, with their defaults."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """Which positions a step commits: the masked ones with the highest `score`."""

    score: Callable[[Step], Float[Array, " block"]]
    schedule: Schedule | None = None
    """Replaces the sampler's schedule. It sees the rule's `params`."""
    remask: Callable[[Step], Bool[Array, " block"]] | None = None
    """Which of the block's earlier commits are masked again. The last step ignores it."""
    params: Mapping[str, float] = _no_params()
    """Numbers that reach the rule as `step.params`, with their defaults."""
    init: Callable[[int], Any] | None = None
    """From the block's length, the arrays that `step.state` holds at the start of each block."""
    update: Callable[[Step], Any] | None = None
    """The next step's `state`."""
    needs_model: bool = True
    """If false, `end_tokens_last` and `confidence_dtype` do not apply."""
    reads_committed: bool = True
    """If false, `probs` may hold anything at committed positions, which saves computing it."""
