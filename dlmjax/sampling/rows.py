"""The state of a response being denoised, and the part of a sampler that is compiled in."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from dlmjax.sampling.protocol import Rule, Schedule
from dlmjax.sampling.rules import RULES, SCHEDULES
from dlmjax.sampling.sampler import Sampler

UNCOMMITTED = -1


@dataclasses.dataclass(frozen=True)
class Program:
    """Rows with the same program can share a batch, whatever their other settings."""

    window: int
    block_length: int
    rule: Rule
    schedule: Schedule
    truncates: bool
    guided: bool
    thresholded: bool
    cache: str | None
    fp8: bool

    @classmethod
    def of(cls, cell: Sampler) -> "Program":
        rule = RULES[cell.remasking]
        return cls(
            window=cell.window,
            block_length=cell.block_length,
            rule=rule,
            schedule=rule.schedule or SCHEDULES[cell.schedule],
            truncates=cell.top_p < 1,
            guided=cell.cfg_scale > 0,
            thresholded=cell.threshold is not None,
            cache=cell.cache,
            fp8=cell.fp8,
        )


class Knobs(NamedTuple):
    """The settings that are data, so that a new value compiles nothing."""

    steps: Int[Array, "*rows"]
    temperature: Float[Array, "*rows"]
    top_p: Float[Array, "*rows"]
    cfg_scale: Float[Array, "*rows"]
    order_temperature: Float[Array, "*rows"]
    threshold: Float[Array, "*rows"]
    end_tokens_last: Bool[Array, "*rows"]
    tempered_confidence: Bool[Array, "*rows"]
    rounds_confidence: Bool[Array, "*rows"]
    stop_at_end: Bool[Array, "*rows"]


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
    knobs: Knobs


def fresh_row(cell: Sampler, mask_id: int, key: UInt32[np.ndarray, " 2"]) -> Row:
    """A fully masked row, on the host."""
    knobs = {
        "steps": np.int32(cell.block_length // cell.tokens_per_step),
        "temperature": np.float32(cell.temperature),
        "top_p": np.float32(cell.top_p),
        "cfg_scale": np.float32(cell.cfg_scale),
        "order_temperature": np.float32(cell.order_temperature),
        "threshold": np.float32(cell.threshold or math.inf),
        "end_tokens_last": np.bool_(cell.end_tokens_last),
        "tempered_confidence": np.bool_(cell.tempered_confidence),
        "rounds_confidence": np.bool_(cell.confidence_dtype == "bfloat16"),
        "stop_at_end": np.bool_(cell.stop_at_end),
    }
    state = {
        "tokens": np.full(cell.window, mask_id, np.int32),
        "commit_step": np.full(cell.window, UNCOMMITTED, np.int32),
        **dict.fromkeys(["block", "step", "earlier_steps", "forwards"], np.int32(0)),
        "done": np.False_,
        "finite": np.True_,
        "key": key,
        "knobs": Knobs(**knobs),  # type: ignore[arg-type]
    }
    return Row(**state)  # type: ignore[arg-type]
