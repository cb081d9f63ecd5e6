"""The state of a response being denoised, and the part of a sampler that is compiled in."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from dlmjax.sampling.decide import initial_state
from dlmjax.sampling.naming import Named, look_up
from dlmjax.sampling.protocol import Rule, Schedule
from dlmjax.sampling.sampler import Sampler

UNCOMMITTED = -2
GIVEN = -1
"""The `commit_step` of a token that a template supplies."""
GAP = -1
"""In a template, a position to be generated."""


@dataclasses.dataclass(frozen=True)
class Program:
    """Rows with the same program can share a batch, whatever their other settings."""

    window: int
    block_length: int
    rule: Rule
    schedule: Schedule
    names: tuple[str, str]
    """A function that now reads other values is the same object, but has a new name."""
    truncates: bool
    top_k_bound: int
    rounds_confidence: bool
    guided: bool
    thresholded: bool
    cache: str | None
    fp8: bool

    @classmethod
    def of(cls, cell: Sampler) -> "Program":
        rule, schedule = _rule_and_schedule(cell)
        return cls(
            window=cell.window,
            block_length=cell.block_length,
            rule=rule.found,
            schedule=schedule.found,
            names=(rule.base, schedule.base),
            truncates=cell.top_p < 1 or cell.top_k is not None,
            top_k_bound=max(64, 1 << (cell.top_k - 1).bit_length()) if cell.top_k else 0,
            rounds_confidence=cell.confidence_dtype == "bfloat16",
            guided=cell.cfg_scale > 0,
            thresholded=cell.threshold is not None,
            cache=cell.cache,
            fp8=cell.fp8,
        )

    @property
    def skips_empty_steps(self) -> bool:
        """Only if it is known, without the model, that such a step changes nothing."""
        acts_anyway = self.rule.remask or self.rule.update
        return not (self.thresholded or self.schedule.needs_model or acts_anyway)

    @property
    def can_narrow(self) -> bool:
        """Whether a batch's masks only dwindle, and nothing reads the logits of other positions."""
        foreign_count = self.schedule.needs_model and self.rule.schedule is None
        reads_all = self.rule.reads_committed or self.rule.remask or foreign_count
        return self.block_length == self.window and not reads_all


def _rule_and_schedule(cell: Sampler) -> tuple[Named, Named]:
    rule = look_up("remasking", cell.remasking)
    own = rule.found.schedule
    return rule, rule._replace(found=own) if own else look_up("schedule", cell.schedule)


class Knobs(NamedTuple):
    """The settings that are data, so that a new value compiles nothing."""

    steps: Int[Array, "*rows"]
    temperature: Float[Array, "*rows"]
    top_p: Float[Array, "*rows"]
    top_k: Int[Array, "*rows"] | None
    cfg_scale: Float[Array, "*rows"]
    order_temperature: Float[Array, "*rows"]
    threshold: Float[Array, "*rows"]
    end_tokens_last: Bool[Array, "*rows"]
    tempered_confidence: Bool[Array, "*rows"]
    stop_at_end: Bool[Array, "*rows"]
    rule_params: dict[str, Float[Array, "*rows"]]
    schedule_params: dict[str, Float[Array, "*rows"]]


class Row(NamedTuple):
    """One response or, with a leading axis, a batch of them."""

    tokens: Int[Array, "*rows window"]
    commit_step: Int[Array, "*rows window"]
    """`UNCOMMITTED` where a token is still to be generated; the mask id is never looked for."""
    block: Int[Array, "*rows"]
    step: Int[Array, "*rows"]
    """The next step within the block."""
    earlier_steps: Int[Array, "*rows"]
    """Steps taken by the blocks before this one."""
    forwards: Int[Array, "*rows"]
    done: Bool[Array, "*rows"]
    finite: Bool[Array, "*rows"]
    key: UInt32[Array, "*rows 2"]
    state: Any
    """The rule's own."""
    knobs: Knobs


def fresh_row(cell: Sampler, mask_id: int) -> Row:
    """A fully masked row, on the host. Its `key` is for the caller to set."""
    rule, schedule = _rule_and_schedule(cell)
    knobs: dict[str, Any] = {
        "steps": np.int32(cell.block_length // cell.tokens_per_step),
        "temperature": np.float32(cell.temperature),
        "top_p": np.float32(cell.top_p),
        "top_k": cell.top_k and np.int32(cell.top_k),
        "cfg_scale": np.float32(cell.cfg_scale),
        "order_temperature": np.float32(cell.order_temperature),
        "threshold": np.float32(cell.threshold or math.inf),
        "end_tokens_last": np.bool_(cell.end_tokens_last),
        "tempered_confidence": np.bool_(cell.tempered_confidence),
        "stop_at_end": np.bool_(cell.stop_at_end),
        "rule_params": jax.tree.map(np.float32, rule.params),
        "schedule_params": jax.tree.map(np.float32, schedule.params),
    }
    state: dict[str, Any] = {
        "tokens": np.full(cell.window, mask_id, np.int32),
        "commit_step": np.full(cell.window, UNCOMMITTED, np.int32),
        **dict.fromkeys(["block", "step", "earlier_steps", "forwards"], np.int32(0)),
        "done": np.False_,
        "finite": np.True_,
        "key": np.zeros(2, np.uint32),
        "state": jax.device_get(initial_state(rule.found, cell.block_length)),
        "knobs": Knobs(**knobs),
    }
    return Row(**state)


def with_template(row: Row, template: Int[np.ndarray, " length"], block_length: int) -> Row:
    """The row with only the template's gaps left to generate."""
    given = np.pad(template, (0, len(row.tokens) - len(template))).astype(np.int32)
    gaps = given == GAP
    fields: dict[str, Any] = {
        "tokens": np.where(gaps, row.tokens, given),
        "commit_step": np.where(gaps, UNCOMMITTED, GIVEN).astype(np.int32),
        "block": np.int32(gaps.argmax() // block_length),
    }
    return row._replace(**fields)
