"""A grid's cells: samplers with every field decided for one model, and which are the same."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from jaxtyping import UInt32

from dlmjax.errors import DlmjaxError
from dlmjax.models.config import Config
from dlmjax.models.families import Family
from dlmjax.sampling.checking import scores_end_tokens, with_checked_code
from dlmjax.sampling.naming import read_rule
from dlmjax.sampling.program import Program
from dlmjax.sampling.rules import RULES, SCHEDULES
from dlmjax.sampling.sampler import RULE_FIELDS, SETTINGS, Sampler, effective_settings
from dlmjax.sampling.state import steps_in_block

MAX_CELLS = 512
Axes = dict[str, list[Any]]

# Cells that differ only in other fields share their noise. So a response stopped at its end is a
# prefix of the full one, and an approximation is compared with the exact path on equal terms.
_NOISE_SETTINGS = (
    "window",
    "block_length",
    "tokens_per_step",
    "remasking",
    "schedule",
    "temperature",
    "top_p",
)


def combinations(axes: Axes) -> list[Sampler]:
    """A sampler for every combination of the values given for each field."""
    check_count(math.prod(map(len, axes.values())))
    settings = itertools.product(*axes.values())
    return [Sampler(**dict(zip(axes, values, strict=True))) for values in settings]


def check_count(cells: int) -> None:
    if not 1 <= cells <= MAX_CELLS:
        raise DlmjaxError(f"the grid has {cells:,} cells; it needs from 1 to {MAX_CELLS:,}")


def check_names(sampler: Sampler) -> None:
    for field in RULE_FIELDS:
        if name := getattr(sampler, field):
            read_rule(field, name)


def resolve(sampler: Sampler, config: Config, defaults: Mapping[str, Any]) -> Sampler:
    """Fill the unset fields from `defaults`, and refuse what the model or the rule cannot do."""
    _refuse_unsupported(sampler, config.family, defaults)
    cell = sampler.with_defaults(defaults)
    cell = cell.replace(**{field: read_rule(field, getattr(cell, field)) for field in RULE_FIELDS})
    cell = with_checked_code(cell, config)
    # After a low temperature and top-p, nearly every token would pass the threshold.
    if cell.threshold is not None and sampler.tempered_confidence is None:
        cell = cell.replace(tempered_confidence=False)
    # Ranking end tokens last would override the scores that the rule gives them.
    if cell.end_tokens_last and sampler.end_tokens_last is None:
        cell = cell.replace(end_tokens_last=not scores_end_tokens(cell, config.vocab_size))
    if cell.threshold is not None and cell.remasking.remask:
        raise DlmjaxError(
            f"{cell.remasking} masks tokens again, so with a threshold a block might never end"
        )
    return cell


def _refuse_unsupported(sampler: Sampler, family: Family, defaults: Mapping[str, Any]) -> None:
    fixed = Sampler().with_defaults(defaults).as_dict()
    for name, value in sampler.as_dict().items():
        if family.takes(name) or value in (None, fixed[name]):
            continue
        if name == "fp8":
            raise DlmjaxError(f"fp8 is not implemented for the experts of {family.name}")
        if family.is_diffusion:
            raise DlmjaxError(
                f"{name} does not apply to {family.name}, whose cache is exact and always on"
            )
        raise DlmjaxError(
            f"{name} is a diffusion setting, and this {family.name} model is causal: "
            f"it takes only {', '.join(filter(family.takes, fixed))}"
        )


def distinct(cells: Iterable[Sampler]) -> list[Sampler]:
    """Of resolved cells that differ only in settings that they ignore, the first, unchanged."""
    first: dict[Sampler, Sampler] = {}
    for cell in cells:
        first.setdefault(effective(cell), cell)
    return list(first.values())


def effective(cell: Sampler) -> Sampler:
    """The cell with a fixed value for each setting that it or its rule ignores."""
    rule, settings = cell.remasking, cell.as_dict()
    if rule.schedule:
        settings["schedule"] = "even"
    program = Program.of(cell)
    if not program.rewrites:
        settings["edit_steps"] = SETTINGS["edit_steps"].default
    if not rule.needs_model:
        settings["end_tokens_last"] = False
        if program.skips_empty_steps and not rule.allow:
            settings |= {"tempered_confidence": False, "confidence_dtype": "float32"}
    return Sampler(**effective_settings(settings))


def canonical(cell: Sampler) -> Sampler:
    """One representative of all the cells that provably give the same responses."""
    if cell.threshold is not None:
        return cell.replace(tokens_per_step=1, schedule=SCHEDULES["even"])
    rule = cell.remasking
    only_orders = not (rule.adjust or rule.finish or rule.rewrite) and cell.edit_threshold is None
    if cell.tokens_per_step == cell.block_length and cell.temperature == 0 and only_orders:
        # One step commits the whole block, so nothing is ranked and nothing is cached.
        return cell.replace(
            remasking=RULES["low_confidence"],
            schedule=SCHEDULES["even"],
            top_p=1.0,
            top_k=None,
            end_tokens_last=False,
            tempered_confidence=False,
            order_temperature=0.0,
            confidence_dtype="float32",
            cache=None,
        )
    return cell


def row_key(cell: Sampler, seed: int) -> Callable[[str], UInt32[np.ndarray, " 2"]]:
    """From a prompt's name, the data of its response's random key."""
    stored = canonical(cell).as_dict()
    settings = [seed, *(stored[name] for name in _NOISE_SETTINGS)]
    noise = xxhash.xxh3_64_intdigest(json.dumps(settings).encode())
    return lambda name: np.frombuffer(xxhash.xxh3_64_digest(name.encode(), noise), "<u4")


def tokens_in_block(cell: Sampler, prompt_length: int, block: int, forwards: int) -> int:
    """The token positions that `forwards` passes over a block send through a diffusion model."""
    canvas = prompt_length + cell.window
    later = {
        None: canvas,
        "prefix": cell.window - block * cell.block_length,
        "dual": cell.block_length,
    }
    return (2 if cell.cfg_scale else 1) * (canvas + (forwards - 1) * later[cell.cache])


def most_tokens(cell: Sampler, prompt_length: int, family: Family) -> int:
    """The token positions that a response costs if it fills the window and no step is skipped."""
    steps = steps_in_block(cell)
    if family.attention_pattern != "bidirectional":
        passes = (steps + family.is_diffusion) * (2 if cell.cfg_scale else 1)
        return prompt_length - family.shift + passes * cell.window
    blocks = range(cell.window // cell.block_length)
    return sum(tokens_in_block(cell, prompt_length, block, steps) for block in blocks)
