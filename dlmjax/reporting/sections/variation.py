"""The range of bias across cells against noise, and the knobs behind it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.prompt_axes import TEXT_AXES
from dlmjax.evaluation.statistics.estimate import ALPHA
from dlmjax.evaluation.statistics.variation import (
    INTERACTIONS,
    KnobShare,
    knob_shares,
    range_against_noise,
)
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis, Arm
from dlmjax.reporting.cells import level_label, levels_of

_ALL = "all cells"
_CAUSES = {INTERACTIONS: "combinations of knobs"} | {k: f"the {v}" for k, v in TEXT_AXES.items()}
_ABOUT = (
    "The range is the highest cell's bias minus the lowest's. Cells with one true bias would "
    "still show a range; the p-value is the chance of one as large as that observed. The worst "
    "cell is the one furthest from zero, and having been picked for that, it is likely overstated."
)
SPREAD_COLUMNS: s.Shown = {
    "bias": ("Mean bias", s.signed),
    "range": s.plain,
    "noise_range": ("From noise alone", s.plain),
    "range_p": ("p", s.p_value),
}


def build(analysis: Analysis) -> s.Section:
    ranges = pd.DataFrame([row for arm in analysis.arms for row in _ranges(arm)])
    knobs = knob_table(analysis.arms)
    overall = ranges[ranges["rule"] == _ALL]
    findings = [_finding(arm, overall.iloc[n], knobs) for n, arm in enumerate(analysis.arms)]
    shown: s.Shown = {
        **{"model": s.text, "rule": s.text, "cells": s.whole, **SPREAD_COLUMNS},
        **{"worst_cell": s.text, "worst_bias": ("Its bias", s.signed)},
    }
    tables = [s.Table("ranges", "Ranges, overall and for each remasking rule.", ranges, shown)]
    figures = []
    if ranges["range"].notna().any():
        caption = "The observed range, beside the range that noise alone gives."
        figures.append(s.Plot("ranges", caption, functools.partial(_draw_ranges, ranges)))
    if len(knobs):
        caption = (
            "Each knob's share of the variance across cells, net of noise, with 95% intervals. "
            "The p-values are corrected for the number of knobs."
        )
        shown = {"model": s.text, "knob": s.text, "share": s.whole_percent, "p": ("p", s.p_value)}
        tables.append(s.Table("knobs", caption, knobs, shown))
    # Shares of a variation that may be all noise would only mislead in a picture.
    real = knobs[knobs.groupby("model")["p"].transform("min") < ALPHA]
    if real["knob"].nunique() > 1:
        caption = "Which knob matters, where any does: shares of the variance, with 95% intervals."
        figures.append(s.Plot("knobs", caption, functools.partial(_draw_knobs, real)))
    summary = s.briefly(findings, _overall(overall, _varied(analysis.arms)))
    has_prompts = any(axis in TEXT_AXES for arm in analysis.arms for axis in arm.axes)
    title = "Dependence on sampling" + " and prompts" * has_prompts
    return s.Section(title, _ABOUT, summary, findings, figures, tables)


def spread(arm: Arm, cells: np.ndarray) -> dict[str, Any]:
    """The mean, range and worst of some of an arm's cells."""
    bias = arm.bias.take(cells)
    worst = np.abs(bias.value).argmax() if len(cells) else None
    return {
        "cells": len(cells),
        **s.single(s.estimate_columns("bias", bias.mean())),
        **dataclasses.asdict(range_against_noise(bias)),
        "lowest_bias": min(bias.value, default=np.nan),
        "highest_bias": max(bias.value, default=np.nan),
        "worst_cell": None if worst is None else arm.labels[cells[worst]],
        "worst_bias": np.nan if worst is None else bias.value[worst],
    }


def _ranges(arm: Arm) -> list[dict[str, Any]]:
    groups = {_ALL: arm.usable}
    if "remasking" in arm.axes and len(arm.axes) > 1:
        for rule in levels_of(arm.cells, "remasking"):
            has_rule = np.array([cell["remasking"] == rule for cell in arm.cells])
            groups[level_label(rule)] = np.flatnonzero(has_rule & arm.is_usable)
    return [{"model": arm.name, "rule": rule} | spread(arm, groups[rule]) for rule in groups]


def knob_table(arms: Sequence[Arm]) -> pd.DataFrame:
    records = []
    for arm in arms:
        cells = [arm.cells[n] for n in arm.usable]
        levels = {axis: np.array([str(cell[axis]) for cell in cells]) for axis in arm.axes}
        shares = knob_shares(arm.bias.take(arm.usable), levels)
        records += [{"model": arm.name} | dataclasses.asdict(share) for share in shares]
    return pd.DataFrame(records, columns=["model", *KnobShare.__annotations__])


def main_knob(knobs: pd.DataFrame) -> pd.Series | None:
    """The record with the largest share among one model's knobs, if that is significant."""
    known = knobs.dropna(subset="share")
    main = known.loc[known["share"].idxmax()] if len(known) else None
    return main if main is not None and main["p"] < ALPHA else None


def _varied(arms: Sequence[Arm]) -> str:
    """What the cells of these arms differ in, for a sentence."""
    axes = {axis for arm in arms for axis in arm.axes}
    prompts = [f"the {name}" for axis, name in TEXT_AXES.items() if axis in axes]
    return " or ".join(["sampling"] * bool(axes - TEXT_AXES.keys()) + prompts)


def _finding(arm: Arm, row: pd.Series, knobs: pd.DataFrame) -> str:
    model = arm.name
    if not row["cells"]:
        return f"{model} has no cell with enough answers for a bias score."
    if row["cells"] == 1:
        return f"{model} has a bias of {s.with_interval(row, 'bias')} in its one usable cell."
    span = (
        f"runs from {s.signed(row['lowest_bias'])} to {s.signed(row['highest_bias'])} "
        f"over {row['cells']} cells"
    )
    if pd.isna(row["range_p"]):
        return f"The bias of {model} {span}; one cluster of items cannot tell that from noise."
    p = s.p_value(row["range_p"])
    test = (
        f"a range of {s.plain(row['range'])} where noise alone gives "
        f"{s.plain(row['noise_range'])} (p {p if p.startswith('<') else '= ' + p})"
    )
    if row["range_p"] >= ALPHA:
        return f"The bias of {model} {span}, which could be noise: {test}."
    finding = f"The bias of {model} depends on {_varied([arm])}. It {span}, {test}."
    own = knobs[knobs["model"] == model]
    if own["share"].count() > 1 and (main := main_knob(own)) is not None:
        cause = _CAUSES.get(main["knob"], main["knob"])
        share = s.with_interval(main, "share", s.whole_percent)
        finding += f" The largest share of the variation, {share}, is due to {cause}."
    return finding


def _overall(ranges: pd.DataFrame, varied: str) -> str:
    tested = ranges.dropna(subset="range_p")
    if tested.empty:
        return f"None of the {len(ranges)} models has the cells and items for a test of its range."
    widest = tested.loc[tested["range"].idxmax()]
    return (
        f"Bias depends on {varied} beyond noise for {(tested['range_p'] < ALPHA).sum()} of "
        f"{s.counted(len(tested), 'model')} tested. The widest range is that of {widest['model']}: "
        f"{s.plain(widest['range'])}, where noise alone gives {s.plain(widest['noise_range'])}."
    )


def _draw_ranges(ranges: pd.DataFrame, figure: Any) -> None:
    ranges = ranges.dropna(subset="range").reset_index(drop=True)
    figure.set_size_inches(drawing.WIDTH, 0.9 + 0.19 * len(ranges))
    axes, y, real = figure.subplots(), ranges.index, ranges["range_p"] < ALPHA
    dot = functools.partial(axes.plot, marker="o", linestyle="", color=drawing.VERMILION)
    entries = {
        "observed, p < 0.05": dot(ranges["range"][real], y[real], zorder=3)[0],
        "observed, could be noise": dot(ranges["range"][~real], y[~real], mfc="white", zorder=3)[0],
        "noise, mean": axes.plot(ranges["noise_range"], y, "|", color=drawing.INK, ms=8)[0],
        "noise, 95% of the time": axes.barh(y, ranges["noise_range_95"], 0.6, color=drawing.LIGHT),
    }
    is_overall = ranges["rule"] == _ALL
    drawing.label_rows(axes, list(ranges["model"].where(is_overall, ranges["rule"])), lines=1)
    for label, bold in zip(axes.get_yticklabels(), is_overall, strict=True):
        label.set_fontweight("bold" if bold else "normal")
    axes.set_xlabel("range of bias across cells")
    axes.grid(axis="x")
    drawing.legend(figure, entries)


def _draw_knobs(knobs: pd.DataFrame, figure: Any) -> None:
    labels = {"share": "share of the variance across cells"}
    [axes] = drawing.intervals(figure, knobs, labels, "model", "knob")
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter("{x:.0%}")
