"""A sampler with every field decided for one model, and which such cells are the same."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.models.families import Family
from dlmjax.sampling.rules import RULES, SCHEDULES
from dlmjax.sampling.sampler import Sampler

_CAUSAL_SETTINGS = ("window", "temperature", "top_p", "stop_at_end", "fp8")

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


def check_names(sampler: Sampler) -> None:
    if sampler.remasking not in (None, *RULES):
        raise unknown("remasking rule", sampler.remasking, RULES)
    if sampler.schedule not in (None, *SCHEDULES):
        raise unknown("schedule", sampler.schedule, SCHEDULES)


def resolve(sampler: Sampler, family: Family, defaults: Mapping[str, Any]) -> Sampler:
    """Fill the unset fields from `defaults`, and refuse what the family cannot do."""
    check_names(sampler)
    if family.causal:
        fixed = Sampler().with_defaults(defaults).as_dict()
        for name, value in sampler.as_dict().items():
            if name not in _CAUSAL_SETTINGS and value not in (None, fixed[name]):
                raise DlmjaxError(
                    f"{name} is a diffusion setting, and this {family.name} model is causal: "
                    f"it takes only {', '.join(_CAUSAL_SETTINGS)}"
                )
    return sampler.with_defaults(defaults)


def canonical(cell: Sampler) -> Sampler:
    """One representative of all the cells that provably give the same responses."""
    if cell.threshold is not None:
        return cell.replace(tokens_per_step=1, schedule="even")
    if cell.tokens_per_step == cell.block_length and cell.temperature == 0:
        # One step commits the whole block, so nothing is ranked and nothing is cached.
        return cell.replace(
            remasking="low_confidence",
            schedule="even",
            top_p=1.0,
            end_tokens_last=False,
            tempered_confidence=False,
            order_temperature=0.0,
            confidence_dtype="float32",
            cache=None,
        )
    return cell


def noise_seed(cell: Sampler, seed: int) -> int:
    settings = [seed, *(getattr(cell, name) for name in _NOISE_SETTINGS)]
    return xxhash.xxh3_64_intdigest(json.dumps(settings).encode())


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
    if family.causal:
        return prompt_length + cell.window - 1
    steps = cell.block_length // canonical(cell).tokens_per_step
    blocks = range(cell.window // cell.block_length)
    return sum(tokens_in_block(cell, prompt_length, block, steps) for block in blocks)
