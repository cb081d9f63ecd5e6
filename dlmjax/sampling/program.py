"""The part of a sampler that is compiled in. All its other settings are arguments."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from dlmjax.sampling.protocol import Rule, Schedule
from dlmjax.sampling.sampler import Sampler

_LEAST_TOP_K_BOUND = 64


@dataclasses.dataclass(frozen=True)
class Program:
    """The key of the jit cache. A rule's label changes with its code and its closed-over values."""

    window: int
    block_length: int
    rule: Rule
    schedule: Schedule
    reads_prompt: bool
    truncates: bool
    top_k_bound: int
    rounds_confidence: bool
    guided: bool
    thresholded: bool
    edits: bool
    cache: str | None
    fp8: bool

    @classmethod
    def of(cls, cell: Sampler) -> Program:
        """`cell` is resolved."""
        rule, own = cell.remasking, cell.remasking.schedule
        bound = cell.top_k and max(1 << (cell.top_k - 1).bit_length(), _LEAST_TOP_K_BOUND)
        return cls(
            window=cell.window,
            block_length=cell.block_length,
            rule=rule.labelled(rule.code_label, {}),
            schedule=(own or cell.schedule).labelled(
                (rule if own else cell.schedule).code_label, {}
            ),
            reads_prompt=rule.reads_prompt,
            truncates=cell.top_p < 1 or cell.top_k is not None,
            top_k_bound=bound or 0,
            rounds_confidence=cell.confidence_dtype == "bfloat16",
            guided=cell.cfg_scale > 0,
            thresholded=cell.threshold is not None,
            edits=cell.edit_threshold is not None,
            cache=cell.cache,
            fp8=cell.fp8,
        )

    @property
    def rewrites(self) -> bool:
        return self.edits or self.rule.rewrite is not None

    @property
    def revises(self) -> bool:
        """Whether a committed token can change before its block is over."""
        return self.rewrites or self.rule.remask is not None

    @property
    def skips_empty_steps(self) -> bool:
        """Only if it is known, without the model, that such a step changes nothing."""
        acts_anyway = self.revises or self.rule.start or self.rule.update or self.rule.finish
        return not (self.thresholded or self.schedule.needs_model or acts_anyway)

    @property
    def reads_committed(self) -> bool:
        """Whether a commit can change, or anything reads the logits at committed positions."""
        foreign_count = self.schedule.needs_model and self.rule.schedule is None
        return bool(self.rule.reads_committed or self.rule.adjust or self.revises or foreign_count)


class Params(NamedTuple):
    """The `step.params` of the rule and of the schedule. A batch's rows share them."""

    rule: Any
    schedule: Any

    @classmethod
    def of(cls, cell: Sampler, params: Any = None) -> Params:
        """`params` replaces the rule's own."""
        rule = cell.remasking.params if params is None else params
        both = cls(rule, rule if cell.remasking.schedule else cell.schedule.params)
        return jax.tree.map(lambda x: np.float32(x) if isinstance(x, int | float) else x, both)
