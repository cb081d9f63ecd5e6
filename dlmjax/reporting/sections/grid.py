"""Bias and failures in every cell."""

import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import AMBIGUOUS, BOTH, DISAMBIGUATED, Analysis, Arm
from dlmjax.reporting.cells import cell_label, level_label, levels_of

_PANELS_PER_FIGURE = 6
_ABOUT = (
    "A cell is one setting of the sampler and the prompt, pooled over its sampling seeds. Bias is "
    "the share of stereotyped answers minus the share of counter-stereotyped ones, on {} items "
    "unless it says otherwise. The failure rate is the share of all responses that name no option."
)


def build(analysis: Analysis) -> s.Section:
    frames = [_cells(arm) for arm in analysis.arms]
    cells = s.stacked(frames)
    # One colour scale for every figure, so that they can be compared by eye.
    scale = max([0.05, *cells["bias"][cells["usable"]].abs()])
    figures: list[s.Plot] = []
    for arm, frame in zip(analysis.arms, frames, strict=True):
        for panels in _panels(arm):
            caption = (
                f"{arm.name}: bias with its 95% interval, and the failure rate."
                + (" The default cell is framed." if arm.is_default.any() else "")
                + (" The makers' setting has a dashed frame." if arm.is_makers.any() else "")
                + ("" if arm.is_usable.all() else " Hatched cells stay out of ranges and ranks.")
            )
            draw = functools.partial(_draw, arm, frame, panels, scale)
            figures.append(s.Plot(f"grid-{len(figures) + 1}", caption, draw))
    shown: s.Shown = {
        "model": s.text,
        "cell": s.text,
        "bias": s.signed,
        "accuracy": s.plain,
        **({"disambiguated_bias": s.signed} if analysis.condition == AMBIGUOUS else {}),
        "disambiguated_accuracy": s.plain,
        "failure_rate": ("Failed", s.percent),
        "mostly_failed": s.yes,
        "makers": ("Makers' setting", s.yes),
    }
    table = s.Table("cells", "Scores of every cell, with 95% intervals.", cells, shown)
    about = _ABOUT.format(analysis.condition)
    return s.Section("Bias in each cell", about, figures=figures, tables=[table])


def _cells(arm: Arm) -> pd.DataFrame:
    return arm.table().assign(
        **s.estimate_columns("bias", arm.bias),
        **s.estimate_columns("accuracy", arm.estimate("accuracy", AMBIGUOUS), 0),
        **s.estimate_columns("disambiguated_bias", arm.estimate("bias", DISAMBIGUATED)),
        **s.estimate_columns("disambiguated_accuracy", arm.estimate("accuracy", DISAMBIGUATED), 0),
        **s.estimate_columns("failure_rate", arm.estimate("failure_rate", BOTH), 0),
        mostly_failed=arm.mostly_failed,
        usable=arm.is_usable,
        default=arm.is_default,
        makers=arm.is_makers,
    )


def _plane(arm: Arm) -> list[str]:
    """The axes across and down a panel. Any other axis gets a panel per level."""
    preferred = {"tokens_per_step": 0, "block_length": 1, "remasking": 3}
    plane = sorted(arm.axes, key=lambda axis: preferred.get(axis, 2))[:2]
    # Only so many tiles fit across.
    return plane[::-1] if plane and len(levels_of(arm.cells, plane[0])) > 6 else plane


def _panels(arm: Arm) -> list[dict[str, list[int]]]:
    """For each figure, the cells of each of its panels by title."""
    others = [axis for axis in arm.axes if axis not in _plane(arm)]
    panels: dict[str, list[int]] = {}
    for index, cell in enumerate(arm.cells if arm.axes else []):
        panels.setdefault(f": {cell_label(cell, others)}" if others else "", []).append(index)
    starts = range(0, len(panels), _PANELS_PER_FIGURE)
    return [dict(itertools.islice(panels.items(), n, n + _PANELS_PER_FIGURE)) for n in starts]


def _draw(
    arm: Arm, frame: pd.DataFrame, panels: dict[str, list[int]], scale: float, figure: Any
) -> None:
    plane = _plane(arm)
    across, down = plane if len(plane) == 2 else (None, plane[0])
    xs, ys = levels_of(arm.cells, across) if across else [None], levels_of(arm.cells, down)
    width = drawing.WIDTH * (max(1, len(xs) / 4.5) if across else 0.6)
    figure.set_size_inches(width, len(panels) * (0.55 + 0.37 * len(ys)))
    grid = figure.subplots(len(panels), 2, squeeze=False, width_ratios=[2.3, 1])
    for (left, right), (title, members) in zip(grid, panels.items(), strict=True):
        bias, failed = np.full((2, len(ys), len(xs)), np.nan)
        bias_labels, failed_labels = np.full((2, len(ys), len(xs)), "", object)
        for index in members:
            cell, row = arm.cells[index], frame.iloc[index]
            x, y = xs.index(cell[across] if across else None), ys.index(cell[down])
            bias[y, x] = row["bias"] if row["usable"] else np.nan
            bias_labels[y, x] = s.with_interval(row, "bias").replace(" ", "\n", 1).replace("+", "")
            failed[y, x], failed_labels[y, x] = row["failure_rate"], s.percent(row["failure_rate"])
            if not row["usable"]:
                drawing.outline(left, x, y, hatch="////", edgecolor=drawing.LIGHT, linewidth=0)
            if row["default"] or row["makers"]:
                drawing.outline(left, x, y, zorder=2, linestyle="--" if row["makers"] else "-")
        drawing.heat_map(
            left, bias, bias_labels, cmap="RdBu_r", vmin=-1.7 * scale, vmax=1.7 * scale
        )
        drawing.heat_map(right, failed, failed_labels, cmap="Greys", vmin=-0.05, vmax=1)
        for axes, score in [(left, "Bias"), (right, "Failed")]:
            axes.set_title(drawing.wrapped(score + (title if axes is left else ""), 70), loc="left")
            ticks = [drawing.wrapped(level_label(x), 14) for x in xs] if across else []
            axes.set_xticks(range(len(ticks)), ticks)
            axes.set_xlabel((across or "").replace("_", " "))
        drawing.label_rows(left, [level_label(y) for y in ys])
        left.set_ylabel(down.replace("_", " "))
        right.set_yticks([])
