"""What a remasking rule or a schedule is: pure functions of one step of one row."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

_LATER: Any = None


@jax.tree_util.register_dataclass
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
    params: Any
    state: Any
    end_ids: Int[Array, " ends"]

    # What the model says. A schedule sees these only if it declares `needs_model`.
    tokens: Int[Array, " block"] = _LATER
    """The drawn token where masked, and the committed one elsewhere."""
    probs: Float[Array, "block vocab"] = _LATER
    confidence: Float[Array, " block"] = _LATER
    """The probability of each of `tokens`."""
    entropy: Float[Array, " block"] = _LATER
    rank: Int[Array, " block"] = _LATER
    """After `score`: 0 for the masked position that comes first, 1 for the next, and so on."""
    commit: Bool[Array, " block"] = _LATER
    """After `count`: the positions that this step commits."""

    def replace(self, **changes: Any) -> "Step":
        return dataclasses.replace(self, **changes)


class Labelled:
    """Once a sampler is resolved, its rule and its schedule print and compare by their labels."""

    params: Any
    label = ""
    """What a run stores: `name(params)`, or for a user's code `name@hash(params)`."""

    @property
    def code_label(self) -> str:
        return self.label.partition("(")[0]

    def labelled(self, code_label: str, params: Any) -> Self:
        listed = ", ".join(f"{key}={float(params[key])!r}" for key in sorted(params))
        other = copy.copy(self)
        vars(other).update(params=params, label=f"{code_label}({listed})" if listed else code_label)
        return other

    def __str__(self) -> str:
        return self.label or repr(self)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and (self.label or id(self)) == (other.label or id(other))

    def __hash__(self) -> int:
        return hash(self.label or id(self))


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule(Labelled):
    """How many positions a step commits.

    Example:
        >>> doubling = dlmjax.Schedule(lambda step: 2**step.index)
        >>> sampler = dlmjax.Sampler(block_length=8, schedule=doubling)
    """

    count: Callable[[Step], Int[Array, ""]]
    needs_model: bool = False
    """If false, steps with a count of 0 are found in advance and cost no forward."""
    params: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Numbers that reach `count` as `step.params`, with their defaults."""


@dataclasses.dataclass(frozen=True, eq=False)
class Rule(Labelled):
    """Which positions a step commits: the masked ones with the highest `score`.

    Example:
        >>> tilted = dlmjax.Rule(
        ...     lambda step: step.confidence - step.params["tilt"] * step.entropy,
        ...     params={"tilt": 0.1},
        ... )
        >>> sampler = dlmjax.Sampler(remasking=tilted)
    """

    score: Callable[[Step], Float[Array, " block"]]
    schedule: Schedule | None = None
    """Replaces the sampler's schedule. It sees the rule's `params`."""
    remask: Callable[[Step], Bool[Array, " block"]] | None = None
    """Which of the block's earlier commits are masked again. The last step ignores it."""
    params: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Numbers that reach the rule as `step.params`, with their defaults."""
    init: Callable[[int], Any] | None = None
    """From the block's length, the arrays that `step.state` holds at the start of each block."""
    update: Callable[[Step], Any] | None = None
    """The next step's `state`."""
    needs_model: bool = True
    """If false, `end_tokens_last` and `confidence_dtype` do not apply."""
    reads_committed: bool = True
    """If false, `probs` may hold anything at committed positions, which saves computing it."""
