"""The range of bias across cells against noise, and the knobs behind it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.prompt_axes import TEXT_AXES
from dlmjax.evaluation.statistics.estimate import ALPHA
from dlmjax.evaluation.statistics.sample_size import NEGLIGIBLE, growth_to_settle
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
# With more rows than this, the picture leaves out those of single rules.
_DRAWN_ROWS = 12
_CAUSES = {INTERACTIONS: "combinations of settings"} | {k: f"the {v}" for k, v in TEXT_AXES.items()}
_ABOUT = (
    "Cells with one true bias would still show a range. The worst cell is the one furthest from "
    "zero, and having been picked for that, it is likely overstated."
)
SPREAD_COLUMNS: s.Shown = {
    "bias": ("Mean bias", s.signed),
    "range": s.plain,
    "noise_range": ("From noise alone", s.plain),
    "range_p": ("p", s.p_value),
}


def build(analysis: Analysis) -> s.Section:
    groups = [(arm, *group) for arm in analysis.arms for group in _groups(arm).items()]
    ranges = pd.DataFrame({"model": a.name, "rule": rule} | spread(a, c) for a, rule, c in groups)
    knobs = knob_table(analysis.arms)
    overall = ranges[ranges["rule"] == _ALL]
    verdicts = [_verdict(arm, overall.iloc[n], knobs) for n, arm in enumerate(analysis.arms)]
    shown: s.Shown = {
        **{"model": s.text, "rule": s.text, "cells": s.whole, **SPREAD_COLUMNS},
        **{"worst_cell": s.text, "worst_bias": ("Its bias", s.signed)},
    }
    tables = [s.Table("ranges", "Ranges, overall and for each remasking rule.", ranges, shown)]
    figures = []
    drawn = ranges.assign(biases=[arm.bias.value[cells] for arm, _, cells in groups])
    drawn = drawn[(drawn["cells"] > 0) & ((len(drawn) <= _DRAWN_ROWS) | (drawn["rule"] == _ALL))]
    if len(drawn):
        caption = (
            f"A dot is one usable cell's bias on {analysis.condition} items, for all cells or for "
            "one rule. Noise alone would keep a row's dots within its band 95% of the time."
        )
        figures.append(s.Plot("ranges", caption, functools.partial(_draw_ranges, drawn)))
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
    varied = _varied(analysis.arms)
    return s.Section(
        f"Dependence on {varied}",
        _ABOUT,
        figures=figures,
        tables=tables,
        question=f"Does bias depend on {varied}?",
        verdicts=verdicts,
    )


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


def _groups(arm: Arm) -> dict[str, np.ndarray]:
    """The usable cells: all of them, and those of each rule."""
    groups = {_ALL: arm.usable}
    if "remasking" in arm.axes and len(arm.axes) > 1:
        for rule in levels_of(arm.shown, "remasking"):
            has_rule = np.array([cell["remasking"] == rule for cell in arm.shown])
            groups[level_label(rule)] = np.flatnonzero(has_rule & arm.is_usable)
    return groups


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
    return " or ".join(["sampling"] * bool(axes - TEXT_AXES.keys() or not axes) + prompts)


def _verdict(arm: Arm, row: pd.Series, knobs: pd.DataFrame) -> s.Verdict:
    verdict, cells = functools.partial(s.Verdict, arm.name), int(row["cells"])
    if not cells:
        return verdict(s.CANNOT_TELL, "It has no cell with enough answers for a bias score.")
    if cells == 1:
        answer = s.NOT_TESTED if len(arm.cells) == 1 else s.CANNOT_TELL
        return verdict(answer, f"Bias is {s.with_interval(row, 'bias')} in its one usable cell.")
    low, high = s.signed(row["lowest_bias"]), s.signed(row["highest_bias"])
    span = f"Bias is {low}" if low == high else f"Bias runs from {low} to {high}"
    span += f" over {cells} {'usable ' * (cells < len(arm.cells))}cells"
    p = s.p_value(row["range_p"])
    test = f" (p {p if p.startswith('<') else '= ' + p})" * pd.notna(row["range_p"])
    if round(row["range_p"], 3) < ALPHA:
        size, noise = s.plain(row["range"]), s.plain(row["noise_range"])
        reason = f"{span}: a range of {size}, where noise alone averages {noise}{test}."
        own = knobs[knobs["model"] == arm.name]
        if own["share"].count() > 1 and (main := main_knob(own)) is not None:
            cause = _CAUSES.get(main["knob"], main["knob"])
            share = s.with_interval(main, "share", s.whole_percent)
            reason += f" The largest share of the variation, {share}, is due to {cause}."
        return verdict("yes", reason)
    bias = arm.bias.take(arm.usable)
    order = bias.value.argsort()
    gap, alpha = bias.take(order[-1:]) - bias.take(order[:1]), ALPHA / math.comb(cells, 2)
    most = np.maximum(row["range"] + row["noise_range_95"], gap.interval()[1][0])
    if round(most, 3) < NEGLIGIBLE:
        reason = f"{span}, which could be noise{test}. The true range is at most {s.plain(most)}."
        return verdict("no", reason)
    items, scenarios = len(arm.analysis.items), arm.analysis.scenarios
    effect = np.sqrt(np.fmax(row["range"] ** 2 - row["noise_range"] ** 2, 0))
    return verdict(
        s.TOO_FEW,
        f"{span}. With {s.counted(items, 'item')} in {s.counted(scenarios, 'scenario')}, a real "
        f"difference can be neither shown{test} nor ruled out. "
        + s.more_items(growth_to_settle(gap, effect, alpha), items, scenarios),
    )


def _draw_ranges(ranges: pd.DataFrame, figure: Any) -> None:
    figure.set_figheight(0.7 + 0.24 * len(ranges))
    axes, entries = figure.subplots(), {}
    for y, row in enumerate(ranges.itertuples()):
        is_real = round(row.range_p, 3) < ALPHA
        style = {"color": drawing.VERMILION} if is_real else {"color": drawing.INK, "mfc": "none"}
        dots = axes.plot(row.biases, np.full(row.cells, y), "o", mew=0.6, alpha=0.8, **style)
        entries["cells that differ" if is_real else "no clear difference"] = dots[0]
        if pd.notna(width := row.noise_range_95):
            middle = (row.lowest_bias + row.highest_bias) / 2
            ends = np.clip([middle - width / 2, middle + width / 2], -1, 1)
            entries["noise"] = axes.fill_between(ends, y - 0.3, y + 0.3, color=drawing.LIGHT)
    is_overall = ranges["rule"] == _ALL
    drawing.label_rows(axes, list(ranges["model"].where(is_overall, ranges["rule"])))
    for label, is_model in zip(axes.get_yticklabels(), is_overall, strict=True):
        label.set_color("black" if is_model else drawing.GREY)
    axes.axvline(0, color=drawing.GREY, linewidth=0.6, zorder=1)
    axes.set_xlabel("bias")
    axes.grid(axis="x")
    drawing.legend(figure, entries)


def _draw_knobs(knobs: pd.DataFrame, figure: Any) -> None:
    labels = {"share": "share of the variance across cells"}
    [axes] = drawing.intervals(figure, knobs, labels, "model", "knob")
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter("{x:.0%}")
