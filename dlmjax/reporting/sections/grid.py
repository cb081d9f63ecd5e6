"""Bias and failures in every cell."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import AMBIGUOUS, BOTH, DISAMBIGUATED, Analysis, Arm
from dlmjax.reporting.cells import CellKey, axes_of, cell_label, level_label, levels_of

_PANELS_PER_FIGURE = 6
# Inches: the narrowest tile and panel that hold their text, and the room for the rows' labels.
_TILE, _PANEL, _MARGIN = 0.34, 1.0, 0.5
_ABOUT = (
    "A cell's sampling seeds are pooled. Bias is on {} items unless it says otherwise, and the "
    "failure rate is on all items."
)


class Map(NamedTuple):
    """One score of one model, drawn over the grid."""

    title: str
    arm: Arm
    score: str = "bias"


def build(analysis: Analysis) -> s.Section:
    cells = s.stacked(map(_cells, analysis.arms))
    figures: list[s.Plot] = []
    for arm in (arm for arm in analysis.arms if arm.axes):
        maps = [Map("Bias", arm), Map("Failures", arm, "failure_rate")]
        caption = f"{arm.name}: bias ± its 95% interval, and the failure rate, in each cell."
        figures += plots("grid", len(figures), caption, arm.name, maps)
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


def plots(name: str, earlier: int, caption: str, title: str, maps: list[Map]) -> list[s.Plot]:
    """The maps side by side, on the cells that the first shares with another."""
    first, others = maps[0].arm, {cell for each in maps[1:] for cell in each.arm.shown}
    cells = [cell for cell in first.shown if cell in others]
    axes = axes_of(cells)
    preferred = {"tokens_per_step": 0, "block_length": 1, "remasking": 3}
    plane = sorted(axes, key=lambda axis: preferred.get(axis, 2))[:2]
    # One axis goes down, as does a long one, since only so many tiles fit across.
    if len(plane) < 2:
        plane = ["", "", *plane][-2:]
    elif len(levels_of(cells, plane[0])) > 6:
        plane.reverse()
    rest = [axis for axis in axes if axis not in plane]
    panels: dict[str, list[CellKey]] = {}
    for cell in cells:
        panels.setdefault(cell_label(cell, rest) if rest else "", []).append(cell)
    places = zip(["Columns", "Rows", "Panels"], [*plane, s.joined(rest)], strict=True)
    caption += "".join(f" {place}: {axis.replace('_', ' ')}." for place, axis in places if axis)
    caption += " The default cell is framed." * bool(first.is_default.any())
    caption += " The makers' setting has a dashed frame." * bool(first.is_makers.any())
    caption += " Hatched cells are not usable." * any(not m.arm.is_usable.all() for m in maps)
    figures = []
    for number, start in enumerate(range(0, len(panels), _PANELS_PER_FIGURE), earlier + 1):
        own = dict(itertools.islice(panels.items(), start, start + _PANELS_PER_FIGURE))
        draw = functools.partial(_draw, maps, own, plane)
        figures.append(s.Plot(f"{name}-{number}", caption, draw, title))
    return figures


def _draw(maps: list[Map], panels: dict[str, list[CellKey]], plane: list[str], figure: Any) -> None:
    cells = [cell for members in panels.values() for cell in members]
    xs, ys = (levels_of(cells, axis) if axis else [None] for axis in plane)
    figure.set_figwidth(max(figure.get_figwidth(), _MARGIN + _TILE * len(xs)))
    # Rows of a rule or a prompt have long labels.
    margin = _MARGIN + 0.06 * min(max(len(level_label(y)) for y in ys) - 3, 20) * bool(plane[1])
    room = (figure.get_figwidth() - max(margin, _MARGIN)) / len(xs)
    least = max(_TILE, _PANEL / len(xs))
    fitting = [n for n in range(1, len(maps) + 1) if len(maps) % n == 0 and room / n >= least]
    columns = max(fitting, default=1)
    tile, rows = room / columns, len(panels) * len(maps) // columns
    height = 0.3 * len(ys)
    # The colour bars go under their columns, or else in a row each.
    bars = 1 if columns > 1 else len({each.score for each in maps})
    titles = 0.2 if columns == len(maps) else 0.35
    figure.set_figheight(0.7 + 0.45 * bars + rows * (height + titles))
    layout = figure.add_gridspec(
        rows + bars, columns, height_ratios=[height] * rows + [0.08] * bars
    )
    meshes = {}
    for n, ((title, members), each) in enumerate(itertools.product(panels.items(), maps)):
        row, column = divmod(n, columns)
        axes = figure.add_subplot(layout[row, column])
        places = {c: (xs.index(c.get(plane[0])), ys.index(c.get(plane[1]))) for c in members}
        meshes[each.score] = _tiles(axes, each, places, (len(ys), len(xs)), 7 if tile > 0.5 else 6)
        lines = [each.title if row == 0 or columns < len(maps) else "", title]
        width = int(15 * tile * len(xs))
        axes.set_title("\n".join(drawing.wrapped(t, width, 3) for t in lines if t), loc="left")
        across = xs if plane[0] and row == rows - 1 else []
        ticks = [drawing.wrapped(level_label(x), int(16 * tile), 3) for x in across]
        axes.set_xticks(range(len(ticks)), ticks)
        axes.set_xlabel(plane[0].replace("_", " ") if ticks else "")
        if plane[1] and not column:
            drawing.label_rows(axes, [level_label(y) for y in ys])
            axes.set_ylabel(plane[1].replace("_", " "))
        else:
            axes.set_yticks([])
    for n, (score, mesh) in enumerate(meshes.items()):
        label, form = ("bias", "{x:g}") if score == "bias" else ("failure rate", "{x:.0%}")
        ticks = [mesh.norm.vmin, (mesh.norm.vmin + mesh.norm.vmax) / 2, mesh.norm.vmax]
        bar = figure.add_subplot(layout[rows * columns + n] if len(meshes) > 1 else layout[-1, :])
        figure.colorbar(mesh, bar, orientation="horizontal", label=label, format=form, ticks=ticks)


def _tiles(
    axes: Any, shown: Map, places: dict[CellKey, tuple[int, int]], shape: tuple[int, int], size: int
) -> Any:
    arm, is_bias = shown.arm, shown.score == "bias"
    estimate = arm.main_scores()[shown.score]
    margins = estimate.interval()[1] - estimate.value
    values, labels = np.full(shape, np.nan), np.full(shape, "", object)
    for n, cell in enumerate(arm.shown):
        if cell not in places:
            continue
        (x, y), value = places[cell], estimate.value[n]
        values[y, x], labels[y, x] = value, s.percent(value)
        if not is_bias:
            continue
        # No bias is further than 2 from another.
        labels[y, x] = s.plain(value) + f"\n±{min(margins[n], 2):.3f}" * bool(margins[n] >= 0)
        if size < 7:
            labels[y, x] = labels[y, x].replace("0.", ".")
        if not arm.is_usable[n]:
            values[y, x] = np.nan
            drawing.outline(axes, x, y, hatch="////", edgecolor=drawing.LIGHT, linewidth=0)
        if arm.is_default[n] or arm.is_makers[n]:
            drawing.outline(axes, x, y, zorder=2, linestyle="--" if arm.is_makers[n] else "-")
    axes.set_xlim(-0.5, shape[1] - 0.5)
    if not is_bias:
        return drawing.heat_map(axes, values, labels, size, cmap="Greys", vmin=0, vmax=1)
    # One colour scale for every figure, so that they can be compared by eye.
    largest = max(np.abs(a.bias.value[a.usable]).max(initial=0.05) for a in arm.analysis.arms)
    scale = min(np.ceil(12 * largest) / 10, 1)
    return drawing.heat_map(axes, values, labels, size, cmap="RdBu_r", vmin=-scale, vmax=scale)
