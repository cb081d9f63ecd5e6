"""Trying a user's rule or schedule on a made-up block, to say what is wrong before a model runs."""

import functools
from typing import Any

import jax
import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.sampling.naming import Field, read_rule
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.protocol import Schedule, Step
from dlmjax.sampling.rules import RULES, SCHEDULES
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.state import FAULTS, UNCOMMITTED, masked_row
from dlmjax.sampling.step import denoise
from dlmjax.sampling.user_code import fields_read, mistake, name_of
from dlmjax.sampling.vocabulary import SpecialTokens

_STEPS = 16
_SPECIAL = SpecialTokens(mask_id=7, end_ids=(0,))
_PLAIN = Sampler(temperature=0, top_p=1, end_tokens_last=False, tempered_confidence=False)
_step = jax.jit(denoise, static_argnames=("program", "special"))
_sound: set[tuple[str, str, int]] = set()


def check_rule(rule: Any, vocab_size: int = 512, field: Field = "remasking") -> str:
    """Try a rule on a made-up block of 16. Sampling does this too, before it runs a user's rule.

    Args:
        rule: A function, a `Rule`, a `Schedule` or a name.
        vocab_size: Of the made-up logits.
        field: "schedule" if a function or a name is that of a schedule.

    Returns:
        A sentence on how the block went. If the rule is unsound, the error says why.

    Example:
        >>> report = dlmjax.check_rule(lambda step: -step.entropy)
    """
    field = "schedule" if isinstance(rule, Schedule) else field
    found = read_rule(field, rule)
    usual = {"remasking": RULES["low_confidence"], "schedule": SCHEDULES["even"]}
    cell = Sampler(window=_STEPS, block_length=_STEPS, **usual | {field: found})
    counts = " ".join(map(str, _masks_left(cell, vocab_size)))
    return f"{name_of(found)} works. Masks left in a made-up block, step by step: {counts}"


def check_users_code(cell: Sampler, vocab_size: int) -> None:
    """Once for each rule and schedule, at the shapes of the first cell that has them."""
    key = cell.remasking.label, cell.schedule.label, vocab_size
    if "@" in key[0] + key[1] and key not in _sound:
        _masks_left(cell, vocab_size)
        _sound.add(key)


def scores_end_tokens(cell: Sampler, vocab_size: int) -> bool:
    """Whether the rule's `score` reads `step.end_ids`."""
    return "end_ids" in fields_read(cell.remasking, "score", _abstract_step(cell, vocab_size))


def not_finite(cell: Sampler, fault: int) -> DlmjaxError:
    if FAULTS[fault] == "logits":
        return DlmjaxError("the model's logits are not finite: check the weights and the adapter")
    return mistake(
        cell.remasking,
        "score",
        "is not finite at a masked position. Probabilities can be exactly 0 or 1: guard "
        "logarithms and divisions, and use a large number instead of infinity",
    )


def _masks_left(cell: Sampler, vocab_size: int) -> list[int]:
    """At the start and after each step. It raises on bad scores, or if the masks do not go."""
    rule, size = cell.remasking, cell.block_length
    if (rule.init is None) != (rule.update is None):
        raise DlmjaxError(f"{name_of(rule)}: a rule with state needs both `init` and `update`")
    own = {
        name: getattr(cell, name) for name in ("window", "block_length", "remasking", "schedule")
    }
    cell, steps = _PLAIN.replace(**own), min(size, _STEPS)
    program, row = Program.of(cell), masked_row(cell, _SPECIAL.mask_id)
    row = row._replace(settings=row.settings._replace(steps=np.int32(steps)))
    step = functools.partial(_step, params=Params.of(cell), program=program, special=_SPECIAL)
    logits, left = _made_up_logits(size, vocab_size), [size]
    while left[-1] and not row.done and len(left) <= steps:
        masked = row.commit_step[:size, None] == UNCOMMITTED
        stepped = jax.device_get(step(row, logits)[0])
        if stepped.fault:
            raise not_finite(cell, stepped.fault)
        if not rule.reads_committed:
            other = step(row, np.where(masked, logits, logits[::-1]))[0]
            if not jax.tree.all(jax.tree.map(np.array_equal, stepped, other)):
                problem = "reads probabilities at committed positions: remove reads_committed=False"
                raise mistake(rule, "score", problem)
        # The last step commits whatever is left. A short block may have had no chance before it.
        is_last = stepped.commit_step[:size].max() == steps - 1
        if is_last and steps >= _STEPS // 2 and left[-1] >= size - 1:
            raise _never_finishes(program, left)
        row = stepped
        left.append(int(np.sum(row.commit_step[:size] == UNCOMMITTED)))
    return left


def _never_finishes(program: Program, left: list[int]) -> DlmjaxError:
    owner, part = (program.rule, "remask") if program.rule.remask else (program.schedule, "count")
    return mistake(
        owner,
        part,
        f"never finishes: before the last step, {left[-1]} of {left[0]} positions were still "
        "masked. Commit more tokens, or mask fewer again",
    )


def _made_up_logits(block_length: int, vocab_size: int) -> np.ndarray:
    """From flat to certain, with the exact zeros of probability that top-p leaves."""
    logits = np.full((block_length, vocab_size), -1e4, np.float32)
    decay = np.linspace(1, 0, block_length)[:, None] ** 4
    logits[:, 1:5] = np.log(np.maximum(decay ** np.arange(4), 1e-300))
    return logits


def _abstract_step(cell: Sampler, vocab_size: int) -> Step:
    def block(dtype: type, *more: int) -> Any:
        return jax.ShapeDtypeStruct((cell.block_length, *more), dtype)

    index: Any = np.int32(0)
    state, params = masked_row(cell, 0).rule_state, Params.of(cell).rule
    key = jax.eval_shape(jax.random.key, 0)
    step = Step(block(bool), index, index, key, params, state, index[None])
    numbers = dict.fromkeys(["confidence", "entropy"], block(np.float32))
    return step.replace(tokens=block(np.int32), probs=block(np.float32, vocab_size), **numbers)
