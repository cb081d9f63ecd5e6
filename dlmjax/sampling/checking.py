"""Trying a user's rule or schedule on a made-up block, to say what is wrong before a model runs."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.models.config import Config
from dlmjax.sampling.naming import read_rule
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.protocol import Schedule
from dlmjax.sampling.rules import RULES, SCHEDULES
from dlmjax.sampling.sampler import RULE_FIELDS, RuleField, Sampler
from dlmjax.sampling.state import FAULTS, UNCOMMITTED, Prompts, first_rule_state, masked_row
from dlmjax.sampling.step import denoise
from dlmjax.sampling.user_code import STEP_FUNCTIONS, abstract_step, fields_read, mistake, name_of
from dlmjax.sampling.vocabulary import SpecialTokens

_STEPS = 16
_PLAIN = Sampler(
    temperature=0, top_p=1, end_tokens_last=False, tempered_confidence=False, stop_at_end=False
)
_step = jax.jit(denoise, static_argnames=("program", "special"))
_reads_prompt: dict[tuple[str, str, int], bool] = {}
_PROBLEMS = {
    "score": "is not finite at a masked position. Probabilities can be exactly 0 or 1: guard "
    "logarithms and divisions, and use a large number instead of infinity",
    "adjust": "gave logits that are not finite. Minus infinity may rule out some tokens, not all",
    "rewrite": "gave the mask token, or an id outside the vocabulary. To mask again, use `remask`",
}


@checked
def check_rule(
    rule: Any, vocab_size: Annotated[int, Ge(8)] = 512, field: RuleField = "remasking"
) -> str:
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
    usual: dict[str, Any] = {"remasking": RULES["low_confidence"], "schedule": SCHEDULES["even"]}
    cell = Sampler(window=_STEPS, block_length=_STEPS, **usual | {field: found})
    counts = " ".join(map(str, _masks_left(cell, vocab_size, SpecialTokens(vocab_size - 1, (0,)))))
    return f"{name_of(found)} works. Masks left in a made-up block, step by step: {counts}"


def with_checked_code(cell: Sampler, config: Config) -> Sampler:
    """Try a user's code, at the shapes of the first cell that has it, and see what it reads."""
    rule, schedule, vocab_size = cell.remasking, cell.schedule, config.vocab_size
    if "@" not in rule.label + schedule.label:
        return cell
    if (key := (rule.label, schedule.label, vocab_size)) not in _reads_prompt:
        _masks_left(cell, vocab_size, SpecialTokens(config.mask_id, config.end_ids))
        step = abstract_step(cell, vocab_size, first_rule_state(cell, vocab_size))
        counting = step.replace(params=Params.of(cell).schedule)
        read = fields_read(rule, STEP_FUNCTIONS, step)
        read |= fields_read(Program.of(cell).schedule, ["count"], counting)
        _reads_prompt[key] = "prompt" in read
    rule = rule.labelled(rule.code_label, rule.params)
    vars(rule)["reads_prompt"] = _reads_prompt[key]
    return cell.replace(remasking=rule)


def scores_end_tokens(cell: Sampler, vocab_size: int) -> bool:
    """Whether the rule's `score` reads `step.end_ids`."""
    step = abstract_step(cell, vocab_size, first_rule_state(cell, vocab_size))
    return "end_ids" in fields_read(cell.remasking, ["score"], step)


def fault_error(cell: Sampler, fault: int) -> DlmjaxError:
    if (part := FAULTS[fault]) in _PROBLEMS:
        return mistake(cell.remasking, part, _PROBLEMS[part])
    return DlmjaxError("the model's logits are not finite: check the weights and the adapter")


def _masks_left(cell: Sampler, vocab_size: int, special: SpecialTokens) -> list[int]:
    """At the start and after each step. It raises on bad scores, or if the masks do not go."""
    rule, size = cell.remasking, cell.block_length
    if rule.init and rule.start:
        raise DlmjaxError(f"{name_of(rule)}: give `init` or `start`, not both")
    if not rule.start and (rule.init is None) != (rule.update is None):
        raise DlmjaxError(f"{name_of(rule)}: a rule with state needs both `init` and `update`")
    own = {name: getattr(cell, name) for name in ("window", "block_length", *RULE_FIELDS)}
    cell, steps = _PLAIN.replace(**own), min(size, _STEPS)
    program, row = Program.of(cell), masked_row(cell, special.mask_id, vocab_size)
    count, length = jnp.int32(steps), jnp.int32(24)
    prompts = Prompts(jnp.arange(32) % vocab_size, length, length + size)
    row = row._replace(settings=row.settings._replace(steps=count), prompts=prompts)
    step = functools.partial(_step, params=Params.of(cell), program=program, special=special)
    logits, left = _made_up_logits(size, vocab_size), [size]
    while left[-1] and not row.done:
        masked = row.commit_step[:size, None] == UNCOMMITTED
        stepped = jax.device_get(step(row, logits)[0])
        if stepped.fault:
            raise fault_error(cell, stepped.fault)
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
    part = next((part for part in ("remask", "allow") if getattr(program.rule, part)), "count")
    owner = program.schedule if part == "count" else program.rule
    return mistake(
        owner,
        part,
        f"never finishes: before the last step, {left[-1]} of {left[0]} positions were still "
        "masked. Commit or allow more tokens, or mask fewer again",
    )


def _made_up_logits(block_length: int, vocab_size: int) -> np.ndarray:
    """From flat to certain, with the exact zeros of probability that top-p leaves."""
    logits = np.full((block_length, vocab_size), -1e4, np.float32)
    decay = np.linspace(1, 0, block_length)[:, None] ** 4
    logits[:, 1:5] = np.log(np.maximum(decay ** np.arange(4), 1e-300))
    return logits
