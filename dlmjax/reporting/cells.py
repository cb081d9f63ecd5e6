"""Naming cells, and lining them up across models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from dlmjax.evaluation.prompt_axes import TEXT_AXES
from dlmjax.sampling.sampler import RULE_FIELDS, SETTINGS

# Each of Dream's default rules, and its counterpart in LLaDA's grid.
_COUNTERPART = {"low_entropy": "low_confidence", "origin": "random"}
_FORMS = {"remasking": "{}", "block_length": "block {}", "tokens_per_step": "{} per step"}
_AXES = [*_FORMS | SETTINGS, *TEXT_AXES]
# Settings whose default depends on another. Tested as knobs, they would hide that one's effect.
_FOLLOWS = {"tempered_confidence": "threshold", "end_tokens_last": "remasking"}


class CellKey(frozendict[str, Any]):
    """A cell's settings."""

    @property
    def sampler(self) -> CellKey:
        """The cell without its prompts."""
        return CellKey({name: self[name] for name in SETTINGS})


def rows_of(cells: Iterable[CellKey]) -> dict[CellKey, int]:
    return {cell: row for row, cell in enumerate(cells)}


def is_under_way(progress: Int[np.ndarray, " cells"]) -> Bool[np.ndarray, " cells"]:
    """False for a cell so far behind that keeping it would cut all cells down to a few items."""
    return progress >= 0.1 * np.median(progress[progress > 0])


def axes_of(cells: Sequence[CellKey]) -> list[str]:
    """The settings and prompts that vary on their own, the rule first."""

    def count(*names: str) -> int:
        return len({tuple(cell.get(name) for name in names) for cell in cells})

    following = [name for name, leader in _FOLLOWS.items() if count(name, leader) == count(leader)]
    return [name for name in _AXES if count(name) > 1 and name not in following]


def levels_of(cells: Iterable[CellKey], axis: str) -> list:
    return sorted({cell[axis] for cell in cells}, key=lambda level: (level is not None, level))


def level_label(level: object) -> str:
    if isinstance(level, float):
        return f"{level:.10g}"
    return level if isinstance(level, str) else str(level).lower()


def renamed(cell: Mapping[str, Any], names: Mapping[str, str]) -> CellKey:
    """The cell with its rule and schedule under their names in the report."""
    rules = cell.keys() & RULE_FIELDS
    return CellKey({**cell, **{key: names.get(cell[key], cell[key]) for key in rules}})


def cell_label(cell: Mapping[str, Any], axes: Iterable[str]) -> str:
    parts = [_FORMS.get(axis, f"{axis} {{}}").format(level_label(cell[axis])) for axis in axes]
    return ", ".join(parts) or "the only cell"


def line_up(grids: Sequence[Sequence[CellKey]], names: Mapping[str, str]) -> list[list[str]]:
    """Label each grid's cells so that cells which correspond have the same label.

    Only settings that some grid varies count: the others are part of what a model is. A rule
    stands in for its counterpart if no grid has both.
    """
    varied = {axis for grid in grids for axis in axes_of(grid)}
    axes = [name for name in _AXES if name in varied]
    rules = [{cell["remasking"] for cell in grid} for grid in grids]
    joint_name = dict(names)
    for pair in _COUNTERPART.items():
        if set(pair) <= set().union(*rules) and not any(set(pair) <= each for each in rules):
            joint_name |= dict.fromkeys(pair, " / ".join(names[rule] for rule in reversed(pair)))

    def label(cell: CellKey) -> str:
        return cell_label(renamed(cell, joint_name), axes)

    return [[label(cell) for cell in grid] for grid in grids]
