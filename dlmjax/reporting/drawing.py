"""The look of the figures, and the kinds of plot that sections share.

Colour never carries meaning alone: series also differ in marker, and heat maps print their values.
"""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from rich.cells import cell_len

from dlmjax.terminal import printable

# Inches across a paper's page, and across one of its two columns.
WIDTH, COLUMN_WIDTH = 7.0, 3.25
FONT = "DejaVu Sans"
# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"
INK, GREY, PALE, LIGHT = "#222222", "#777777", "#BBBBBB", "#D9D9D9"
_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, INK)
_MARKERS = "osD^vPX"

STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": [FONT],
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    # Nothing is bold: embedding a second font in each PDF takes as long as drawing it.
    "figure.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#EBEBEB",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.4,
    "lines.markersize": 4,
    "hatch.linewidth": 0.5,
    # Names are text, even with dollar signs in them.
    "text.parse_math": False,
    # Journals ask for TrueType fonts, and the salt makes the SVG the same every time.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "dlmjax",
}


def wrapped(name: str, width: int = 40, lines: int = 2) -> str:
    """A name that is too long loses its middle, since its end is what tells arms apart."""
    name = printable(name)
    # Korean and Japanese characters are twice as wide.
    width = max(width * len(name) // max(cell_len(name), len(name), 1), 2)
    half = width * lines // 2
    # A word that is longer than a line breaks at its underscores.
    name = re.sub(rf"\S{{{width + 1},}}", lambda word: word[0].replace("_", " "), name)
    return textwrap.fill(
        name if len(name) <= 2 * half else f"{name[: half - 1]}…{name[-half:]}", width
    )


def is_narrow(figure: Any) -> bool:
    return figure.get_figwidth() < WIDTH


def series_styles() -> Iterator[tuple[str, str]]:
    """A colour and a marker for each series."""
    return zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS), strict=False)


def label_rows(axes: Any, names: Sequence[str], width: int = 40, lines: int = 2) -> None:
    width = width * 3 // 5 if is_narrow(axes.figure) else width
    axes.set_yticks(range(len(names)), [wrapped(name, width, lines) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0, pad=4)


def legend(figure: Any, entries: dict[str, Any]) -> None:
    """Below the figure, which grows to hold it."""
    labels = [wrapped(label) for label in entries]
    widest = max(cell_len(line) for label in labels for line in label.split("\n"))
    columns = max(int(figure.get_figwidth() / (0.4 + 0.056 * widest)), 1)
    figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.16 * -(-len(labels) // columns))


def _interval_plot(axes: Any, frame: pd.DataFrame, value: str, row: str, series: str) -> dict:
    """A dot and its interval per record, with the series side by side. Returns legend entries."""
    rows, names = list(frame[row].unique()), frame[series].unique()
    offsets = (np.arange(len(names)) - (len(names) - 1) / 2) * 0.7 / len(names)
    entries = {}
    axes.axvline(0, color=GREY, linewidth=0.6)
    for name, offset, (colour, marker) in zip(names, offsets, series_styles(), strict=False):
        records = frame[frame[series] == name]
        y = records[row].map(rows.index).to_numpy() + offset
        ends = records[f"{value}_ci_low"], records[f"{value}_ci_high"]
        axes.hlines(y, *ends, color=colour, linewidth=1.1)
        (entries[name],) = axes.plot(records[value], y, marker, color=colour, clip_on=False)
    for stripe in range(1, len(rows), 2):
        axes.axhspan(stripe - 0.5, stripe + 0.5, color="#F5F5F5", linewidth=0, zorder=0)
    label_rows(axes, rows)
    axes.grid(axis="x")
    return entries


def intervals(
    figure: Any, frame: pd.DataFrame, labels: dict[str, str], row: str, series: str
) -> list[Any]:
    """An interval plot for each column in `labels` that has a value, under one legend."""
    labels = {name: label for name, label in labels.items() if frame[name].notna().any()} or labels
    shape = (len(labels), 1) if is_narrow(figure) else (1, len(labels))
    height = 0.5 + frame[row].nunique() * max(0.14 + 0.075 * frame[series].nunique(), 0.25)
    room = int(12 * figure.get_figwidth() / shape[1] - 4)
    labels = {name: wrapped(label, room, 3) for name, label in labels.items()}
    lines = 1 + max(label.count("\n") for label in labels.values())
    figure.set_figheight(0.3 + shape[0] * (height + 0.14 * lines))
    panels = list(figure.subplots(*shape, sharey=True, squeeze=False).flat)
    for axes, (value, label) in zip(panels, labels.items(), strict=True):
        entries = _interval_plot(axes, frame, value, row, series)
        axes.set_xlabel(label)
        axes.locator_params(axis="x", nbins=3 if len(labels) > 1 or is_narrow(figure) else 8)
    legend(figure, entries)
    return panels


def heat_map(axes: Any, values: np.ndarray, labels: np.ndarray, size: float, **colours: Any) -> Any:
    """Tiles centred on whole coordinates, each with its label in a colour that reads on it."""
    rows, columns = values.shape
    edges = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
    mesh = axes.pcolormesh(*edges, values, edgecolors="white", linewidth=1, **colours)
    red, green, blue, opacity = np.moveaxis(mesh.to_rgba(values), -1, 0)
    is_dark = (opacity > 0) & (0.299 * red + 0.587 * green + 0.114 * blue < 0.5)
    for (y, x), label in np.ndenumerate(labels):
        colour = "white" if is_dark[y, x] else "black"
        axes.text(x, y, label, ha="center", va="center", color=colour, size=size, in_layout=False)
    axes.set_ylim(rows - 0.5, -0.5)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return mesh


def outline(axes: Any, x: int, y: int, **style: Any) -> None:
    """Frame a tile of a heat map, or hatch it."""
    xs, ys = x + 0.48 * np.array([-1, 1, 1, -1]), y + 0.46 * np.array([-1, -1, 1, 1])
    axes.fill(xs, ys, **{"fill": False, "edgecolor": "black", "linewidth": 1} | style)


def small_multiples(figure: Any, titles: Sequence[str]) -> list[Any]:
    """A titled panel each, up to three in a row, on one vertical scale."""
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    if is_narrow(figure):
        columns = 1 if len(titles) < 4 else 2
    rows = -(-len(titles) // columns)
    width = figure.get_figwidth() / columns
    figure.set_figheight(0.3 + rows * (2.1 if width > 3 else 1.6))
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(wrapped(title, int(13 * width)), y=1)
        axes.grid(axis="y")
    for axes in panels[len(titles) :]:
        axes.remove()
    return panels[: len(titles)]
