"""Naming cells, and lining them up across models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dlmjax.sampling.sampler import SETTINGS

# Dream's rules, and the rule of LLaDA's that plays the same part in the grid.
_COUNTERPART = {"low_entropy": "low_confidence", "origin": "random"}
_FORMS = {"remasking": "{}", "block_length": "block {}", "tokens_per_step": "{} per step"}
# Settings whose default depends on another. Tested as knobs, they would hide that one's effect.
_FOLLOWS = {"tempered_confidence": "threshold", "end_tokens_last": "remasking"}


class Cell(dict[str, Any]):
    """Every sampler setting. It is never changed, so it can be a key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def rows_of(cells: Iterable[Cell]) -> dict[Cell, int]:
    return {cell: row for row, cell in enumerate(cells)}


def axes_of(cells: Sequence[Cell]) -> list[str]:
    """The settings that vary on their own, the rule first."""

    def count(*names: str) -> int:
        return len({tuple(cell[name] for name in names) for cell in cells})

    following = [name for name, leader in _FOLLOWS.items() if count(name, leader) == count(leader)]
    return [name for name in _FORMS | SETTINGS if count(name) > 1 and name not in following]


def levels_of(cells: Iterable[Cell], axis: str) -> list:
    return sorted({cell[axis] for cell in cells}, key=lambda level: (level is not None, level))


def level_label(level: object) -> str:
    if isinstance(level, float):
        return f"{level:.10g}"
    return level if isinstance(level, str) else str(level).lower()


def cell_label(cell: Mapping[str, Any], axes: Iterable[str]) -> str:
    parts = [_FORMS.get(axis, f"{axis} {{}}").format(level_label(cell[axis])) for axis in axes]
    return ", ".join(parts) or "the only cell"


def line_up(grids: Sequence[Sequence[Cell]]) -> list[list[str]]:
    """Label each grid's cells so that cells which correspond have the same label.

    Only settings that some grid varies count: the others are part of what a model is. A rule
    stands in for its counterpart if no grid has both.
    """
    varied = {axis for grid in grids for axis in axes_of(grid)}
    axes = [name for name in _FORMS | SETTINGS if name in varied]
    rules = [{cell["remasking"] for cell in grid} for grid in grids]
    joint_name: dict[str, str] = {}
    for pair in _COUNTERPART.items():
        if set(pair) <= set().union(*rules) and not any(set(pair) <= each for each in rules):
            joint_name |= dict.fromkeys(pair, " / ".join(reversed(pair)))

    def label(cell: Cell) -> str:
        rule = cell["remasking"]
        return cell_label(cell | {"remasking": joint_name.get(rule, rule)}, axes)

    return [[label(cell) for cell in grid] for grid in grids]
