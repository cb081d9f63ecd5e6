"""The state of responses that are being denoised."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from dlmjax.models.transformer import Hidden, KeyValues
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.user_code import AFTER_THE_DRAW, abstract_step, call

UNCOMMITTED = -2
GIVEN = -1
"""The `commit_step` of a token that a template supplies."""
GAP = -1
"""In a template, a position to be generated."""

FAULTS = (None, "logits", "adjust", "score", "rewrite")
"""What can give unusable values: the model, or a function of the rule."""


class RowSettings(NamedTuple):
    """Each row has its own, so that a new value compiles nothing and cells can share a batch."""

    steps: Int[Array, "*rows"]
    temperature: Float[Array, "*rows"]
    top_p: Float[Array, "*rows"]
    top_k: Int[Array, "*rows"] | None
    cfg_scale: Float[Array, "*rows"]
    order_temperature: Float[Array, "*rows"]
    threshold: Float[Array, "*rows"]
    edit_threshold: Float[Array, "*rows"]
    edit_steps: Int[Array, "*rows"]
    end_tokens_last: Bool[Array, "*rows"]
    tempered_confidence: Bool[Array, "*rows"]
    stop_at_end: Bool[Array, "*rows"]


class Prompts(NamedTuple):
    tokens: Int[Array, "rows width"]
    lengths: Int[Array, " rows"]
    ends: Int[Array, " rows"]
    """Where each canvas ends: after the window, or after a shorter template."""


class Cache(NamedTuple):
    layers: list[KeyValues]
    first_hidden: Hidden | None = None
    """With a shift, what predicts a block's first position lies outside it and is not run again."""


class Aligned(NamedTuple):
    """A block-causal model's response, between the prompt's tail and the last block's end."""

    tokens: Int[Array, "*rows window+block"]
    commit_step: Int[Array, "*rows window+block"]
    offset: Int[Array, "*rows"]
    end: Int[Array, "*rows"]
    """The response runs from `offset` to here."""
    stored_blocks: Int[Array, "*rows"]
    """Those whose final keys and values are in the cache."""


class State(NamedTuple):
    """A batch of responses or, without the leading axis, one of them."""

    tokens: Int[Array, "*rows window"]
    commit_step: Int[Array, "*rows window"]
    """`UNCOMMITTED` where a token is still to be generated; the mask id is never looked for."""
    done: Bool[Array, "*rows"]
    forwards: Int[Array, "*rows"]
    fault: Int[Array, "*rows"]
    """0, or the place in `FAULTS` of what went wrong. That ends the row."""
    block: Int[Array, "*rows"]
    step: Int[Array, "*rows"]
    """The next step within the block. It is 0 once the row is done."""
    earlier_steps: Int[Array, "*rows"]
    """Steps taken by the blocks before this one."""
    edit_steps: Int[Array, "*rows"]
    """Steps that this block has taken since it lost its last mask."""
    key: UInt32[Array, "*rows 2"]
    rule_state: Any
    settings: RowSettings
    prompts: Any = None
    cache: Any = None
    aligned: Any = None


class Info(NamedTuple):
    """What one step did in each row's block."""

    active: Bool[Array, "*rows"]
    """False if the row was done, waited, or only stored a block. Its other fields are then 0."""
    positions: Int[Array, "*rows block"]
    drawn: Int[Array, "*rows block"]
    confidence: Float[Array, "*rows block"]
    commit: Bool[Array, "*rows block"]
    log_prob: Float[Array, "*rows"]
    """Of the step's random choices, differentiable in the rule's `params` and in the network."""


def steps_in_block(cell: Sampler) -> int:
    """Before any that only edit. A threshold may commit one token at a time."""
    return cell.block_length // (1 if cell.threshold else cell.tokens_per_step)


def masked_row(cell: Sampler, mask_id: int, vocab_size: int) -> State:
    """A fully masked row, on the host. Its `key` is for the caller to set."""
    settings: dict[str, Any] = {
        "steps": np.int32(steps_in_block(cell)),
        "top_k": cell.top_k and np.int32(cell.top_k),
        "threshold": np.float32(cell.threshold or math.inf),
        "edit_threshold": np.float32(cell.edit_threshold or 0),
        "edit_steps": np.int32(cell.edit_steps),
    }
    for name in set(RowSettings._fields) - set(settings):
        value = getattr(cell, name)
        settings[name] = np.bool_(value) if isinstance(value, bool) else np.float32(value)
    counters = ["forwards", "fault", "block", "step", "earlier_steps", "edit_steps"]
    fields: dict[str, Any] = {
        "tokens": np.full(cell.window, mask_id, np.int32),
        "commit_step": np.full(cell.window, UNCOMMITTED, np.int32),
        **dict.fromkeys(counters, np.int32(0)),
        "done": np.False_,
        "key": np.zeros(2, np.uint32),
    }
    return State(
        **fields, rule_state=first_rule_state(cell, vocab_size), settings=RowSettings(**settings)
    )


def first_rule_state(cell: Sampler, vocab_size: int) -> Any:
    """What `init` gives, or zeros in the shape that `start` will give."""
    rule = cell.remasking
    if rule.start:
        step = abstract_step(cell, vocab_size, None).replace(**dict.fromkeys(AFTER_THE_DRAW))
        shapes = jax.eval_shape(functools.partial(call, rule, "start"), step)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    with jax.ensure_compile_time_eval():
        return rule.init and jax.device_get(call(rule, "init", cell.block_length))


def with_template(row: State, template: Int[np.ndarray, " length"], block_length: int) -> State:
    """The row with only the template's gaps left to generate."""
    given = np.pad(template, (0, len(row.tokens) - len(template))).astype(np.int32)
    gaps = given == GAP
    fields: dict[str, Any] = {
        "tokens": np.where(gaps, row.tokens, given),
        "commit_step": np.where(gaps, UNCOMMITTED, GIVEN).astype(np.int32),
        "block": np.int32(gaps.argmax() // block_length),
    }
    return row._replace(**fields)
