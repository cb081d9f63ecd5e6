"""What a remasking rule or a schedule is: pure functions of one step of one row."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from dlmjax.arguments import checked
from dlmjax.code_hash import code_hash
lazy from dlmjax.sampling.saved_params import load_params, save_params

_LATER: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """One step of one block, as a rule sees it.

    Attributes:
        masked: Which positions are still to be generated.
        index: This step's number within the block, from 0.
        steps: The block's steps, `block_length // tokens_per_step`. The last commits all that is
            left.
        key: The same in each of a rule's functions, and new at each step.
        params: The rule's own.
        state: What `init`, `start` or the last `update` gave.
        end_ids: The ids of the end tokens.
        positions: In the window. A block-causal model's first and last blocks reach outside it.
        canvas: The whole response so far, with the mask token where nothing is committed.
        prompt: Padded on the right with -1, to a width that varies with the batch.
        logits: Before `adjust`, temperature and truncation.
        drawn: After `adjust`, as are the next five: the token drawn at each position, masked or
            not.
        drawn_prob: Its probability, as a threshold reads it: the end tokens are never left out.
        tokens: The drawn token where masked, and the committed one elsewhere.
        probs: The distributions, as `tempered_confidence` and `end_tokens_last` leave them.
        confidence: The probability of each of `tokens`.
        entropy: Of `probs`, in nats.
        allowed: After `allow`: the masked positions that this step may commit.
        rank: After `score`: 0 for the allowed position that comes first, 1 for the next, and so on.
        commit: After `count`: the positions that this step commits.

    Example:
        >>> def surest_first(step):
        ...     return step.confidence - 0.01 * step.positions
        >>> sampler = dlmjax.Sampler(remasking=surest_first)
    """

    masked: Bool[Array, " block"]
    index: Int[Array, ""]
    steps: Int[Array, ""]
    key: PRNGKeyArray
    params: Any
    state: Any
    end_ids: Int[Array, " ends"]
    positions: Int[Array, " block"] = _LATER
    canvas: Int[Array, " window"] = _LATER
    prompt: Int[Array, " width"] = _LATER

    # What the model says. A schedule sees these only if it declares `needs_model`.
    logits: Float[Array, "block vocab"] = _LATER
    drawn: Int[Array, " block"] = _LATER
    drawn_prob: Float[Array, " block"] = _LATER
    tokens: Int[Array, " block"] = _LATER
    probs: Float[Array, "block vocab"] = _LATER
    confidence: Float[Array, " block"] = _LATER
    entropy: Float[Array, " block"] = _LATER
    allowed: Bool[Array, " block"] = _LATER
    rank: Int[Array, " block"] = _LATER
    commit: Bool[Array, " block"] = _LATER

    def replace(self, **changes: Any) -> Step:
        return dataclasses.replace(self, **changes)


class Labelled:
    """Once a sampler is resolved, its rule and its schedule print and compare by their labels."""

    params: Any
    label = ""
    """What a run stores: `name(params)`, or for a user's code `name@hash(params)`."""
    reads_prompt = False
    """Whether the rule or the schedule beside it does. The step then compiles for each width."""

    @property
    def code_label(self) -> str:
        return self.label.partition("(")[0]

    def labelled(self, code_label: str, params: Any) -> Self:
        by_name = params if isinstance(params, Mapping) else {"params": params}
        listed = ", ".join(f"{key}={_brief(by_name[key])}" for key in sorted(by_name))
        other = copy.copy(self)
        vars(other).update(params=params, label=f"{code_label}({listed})" if listed else code_label)
        return other

    def __str__(self) -> str:
        return self.label or repr(self)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and (self.label or id(self)) == (other.label or id(other))

    def __hash__(self) -> int:
        return hash(self.label or id(self))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def params_hash(params: Any) -> str:
    leaves = jax.tree.leaves_with_path(params)
    return code_hash([(jax.tree_util.keystr(path), leaf) for path, leaf in leaves])


def _brief(value: Any) -> str:
    digest = params_hash(value)  # which also refuses a traced value
    return repr(float(value)) if is_number(value) else digest


@checked
@dataclasses.dataclass(frozen=True, eq=False)
class Schedule(Labelled):
    """How many positions a step commits.

    Args:
        count: From a step, one whole number.
        needs_model: If false, steps with a count of 0 are found in advance and cost no forward.
        params: A pytree of arrays that reaches `count` as `step.params`.

    Example:
        >>> doubling = dlmjax.Schedule(lambda step: 2**step.index)
        >>> sampler = dlmjax.Sampler(block_length=8, schedule=doubling)
    """

    count: Callable[[Step], Int[Array, ""]]
    needs_model: bool = False
    params: Any = dataclasses.field(default_factory=dict)


@checked
@dataclasses.dataclass(frozen=True, eq=False)
class Rule(Labelled):
    """Which positions a step commits: the masked ones with the highest `score`.

    Args:
        score: From a step, a finite number for each position. Ties go to the leftmost.
        schedule: Replaces the sampler's schedule. It sees the rule's `params`.
        remask: Which of the block's earlier commits are masked again. The last step ignores it.
        params: A pytree of arrays that reaches the rule as `step.params`. New values compile
            nothing.
        init: From the block's length, the arrays that `step.state` holds at the start of each
            block.
        update: The next step's `state`.
        needs_model: If false, `end_tokens_last` and `confidence_dtype` do not apply.
        reads_committed: If false, `probs` may hold anything at committed positions, which saves
            computing it.
        adjust: The logits to draw from, in place of `step.logits`. Minus infinity rules a token
            out.
        allow: Which positions this step may commit. The last step ignores it.
        rewrite: The tokens that the block's earlier commits are to hold.
        finish: If true, this step commits the whole block, and the response ends with it.
        start: In place of `init`: from a response's first step, a state that lasts across its
            blocks.
        log_prob: Of the choices that the rule made with `step.key`. It is added to `info.log_prob`.
        name: What results call it. By default, the name of `score`.

    Example:
        >>> tilted = dlmjax.Rule(
        ...     lambda step: step.confidence - step.params["tilt"] * step.entropy,
        ...     params={"tilt": 0.1},
        ... )
        >>> sampler = dlmjax.Sampler(remasking=tilted)
    """

    score: Callable[[Step], Float[Array, " block"]]
    schedule: Schedule | None = None
    remask: Callable[[Step], Bool[Array, " block"]] | None = None
    params: Any = dataclasses.field(default_factory=dict)
    init: Callable[[int], Any] | None = None
    update: Callable[[Step], Any] | None = None
    needs_model: bool = True
    reads_committed: bool = True
    _: dataclasses.KW_ONLY
    adjust: Callable[[Step], Float[Array, "block vocab"]] | None = None
    allow: Callable[[Step], Bool[Array, " block"]] | None = None
    rewrite: Callable[[Step], Int[Array, " block"]] | None = None
    finish: Callable[[Step], Bool[Array, ""]] | None = None
    start: Callable[[Step], Any] | None = None
    log_prob: Callable[[Step], Float[Array, ""]] | None = None
    name: str | None = None

    def replace(self, **changes: Any) -> Rule:
        """A copy with other fields, as in `rule.replace(params=trained)`."""
        return dataclasses.replace(self, **changes)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `params` with Orbax, to a new folder or over parameters saved before."""
        save_params(self.params, folder)

    def load(self, folder: str | os.PathLike[str]) -> Rule:
        """A copy with the saved `params`, which must have the shapes of this rule's."""
        return self.replace(params=load_params(self.params, folder))
