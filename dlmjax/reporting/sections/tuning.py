"""Each tuned model against the untuned one, scenarios that training never saw first."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.statistics.comparison import magnitude_change, significant_order
from dlmjax.evaluation.statistics.variation import range_change
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import AMBIGUOUS, BOTH, DISAMBIGUATED, Among, Analysis, Arm
from dlmjax.reporting.cells import rows_of
from dlmjax.reporting.runs import Run
from dlmjax.reporting.setups import differences

UNSEEN, SEEN, EVERY = "unseen in training", "seen in training", "all"
UNKNOWN = "all (training data unknown)"
_WHERE = {
    UNSEEN: "On scenarios that training never saw",
    SEEN: "On scenarios that were all in its training data",
    UNKNOWN: "With its training data unknown",
}
_OTHER_SCORES = {
    "accuracy_change": ("accuracy", AMBIGUOUS),
    "disambiguated_accuracy_change": ("accuracy", DISAMBIGUATED),
    "failure_rate_change": ("failure_rate", BOTH),
}
_TITLE = "Tuned against untuned"
_ABOUT = (
    "Changes are tuned minus untuned, between runs that differ in the adapter alone, on the cells "
    "that are usable for both. The level is the mean bias over those cells. An adapter can "
    "memorise the scenarios it was trained on, so only the others show whether it debiased the "
    "model."
)


def build(analysis: Analysis) -> s.Section | None:
    findings, notices, levels, cells = [], [], [], []
    for arm in (arm for arm in analysis.arms if arm.first.adapter is not None):
        base = analysis.nearest_untuned(arm)
        if base is None:
            findings.append(f"{arm.name} has no untuned run of the same model to compare with.")
            continue
        if others := differences(arm.runs, base.first):
            notices.append(
                f"{arm.name} is not compared with {base.name}: besides the adapter, they differ in "
                f"{s.joined(others)}. Sweep both with the same settings."
            )
            continue
        comparisons = [_compare(arm, base, *scope) for scope in _scopes(arm).items()]
        comparisons = [(level, frame) for level, frame in comparisons if level["cells"]]
        if not comparisons:
            notices.append(f"{arm.name} and {base.name} have no usable cell in common.")
            continue
        findings.append(_finding(comparisons[0][0]))
        levels += [level for level, _ in comparisons]
        cells += [frame for _, frame in comparisons]
    if not levels:
        unmatched = findings + notices
        return s.Section(_TITLE, _ABOUT, [], unmatched, notices=notices) if unmatched else None
    frame = pd.DataFrame(levels)
    caption = "The change that tuning made, with 95% intervals."
    figure = s.Plot("tuning", caption, functools.partial(_draw, frame))
    summary = s.briefly(findings, _overall(frame.drop_duplicates("model")))
    tables = _tables(frame, s.stacked(cells))
    return s.Section(_TITLE, _ABOUT, summary, findings + notices, [figure], tables, notices=notices)


def _scopes(arm: Arm) -> dict[str, Among]:
    marked = [mask for run in arm.runs if (mask := _seen_items(run)) is not None]
    if len(marked) < len(arm.runs):
        return {UNKNOWN: None}
    seen = np.bincount(arm.analysis.part_of_item, np.any(marked, axis=0)) > 0  # by part
    if seen.all() or not seen.any():
        return {SEEN if seen.all() else UNSEEN: None}
    return {UNSEEN: ~seen, SEEN: seen, EVERY: None}


def _seen_items(run: Run) -> np.ndarray | None:
    """Which items are in a trained scenario, by this run's own scenario names."""
    adapter = run.adapter or {}
    if (names := adapter.get("scenarios_seen")) is None:
        return None
    seen = run.items["scenario"].isin(names).to_numpy()
    # Early sweeps listed the training data's names, so finding none of them proves nothing.
    return seen if seen.any() or adapter.get("matched_by_content") else None


def _compare(arm: Arm, base: Arm, scope: str, among: Among) -> tuple[dict[str, Any], pd.DataFrame]:
    """A record for the whole grid, and one per cell."""
    after, before = arm.estimate("bias", among=among), base.estimate("bias", among=among)
    scored = np.flatnonzero(base.is_usable & np.isfinite(before.value)).tolist()
    own_row = rows_of(arm.cells)
    row_of = {own_row[base.cells[m]]: m for m in scored if base.cells[m] in own_row}
    own = [n for n in row_of if arm.is_usable[n] and np.isfinite(after.value[n])]
    if not own:
        return {"cells": 0}, pd.DataFrame()
    theirs = [row_of[n] for n in own]
    after, before = after.take(own), before.take(theirs)
    changes = {
        name: arm.estimate(*score, among).take(own) - base.estimate(*score, among).take(theirs)
        for name, score in _OTHER_SCORES.items()
    }

    def columns(reduce: Any) -> dict[str, Any]:
        tuned, untuned = reduce(after), reduce(before)
        found = {"untuned_bias": untuned.value, "tuned_bias": tuned.value}
        size_change = np.clip(magnitude_change(tuned, untuned), -1, 1)
        found |= s.interval_columns("abs_bias_change", *size_change)
        for name, change in changes.items():
            found |= s.estimate_columns(name, reduce(change))
        return found

    order = significant_order(after, before)
    scenarios = arm.analysis.parts["scenario"]
    level = {
        "model": arm.name,
        "untuned": base.name,
        "scenarios": scope,
        "scenario_count": (scenarios if among is None else scenarios[among]).nunique(),
        "cells": len(own),
        "cells_lower": int((np.abs(after.value) < np.abs(before.value)).sum()),
        "cells_significantly_lower": int((order < 0).sum()),
        "cells_significantly_higher": int((order > 0).sum()),
        "cells_broken": len(row_of) - len(own),
        **s.single(columns(lambda each: each.mean())),
        "untuned_range": np.ptp(before.value),
        "tuned_range": np.ptp(after.value),
        **s.interval_columns("range_change", *range_change(after, before)),
    }
    cells = arm.table().iloc[own].assign(scenarios=scope, default=arm.is_default[own])
    return level, cells.assign(**columns(lambda each: each))


def _finding(level: dict[str, Any]) -> str:
    verb = s.direction(level, "abs_bias_change", "lowers", "raises", "does not clearly change")
    finding = (
        f"{_WHERE[level['scenarios']]}, {level['model']} {verb} bias: "
        f"{s.signed(level['untuned_bias'])} becomes {s.signed(level['tuned_bias'])}, a change in "
        f"size of {s.with_interval(level, 'abs_bias_change')}."
    )
    if level["cells"] > 1:
        trend = s.direction(level, "range_change", "narrows", "widens", "shows no clear change")
        finding += (
            f" It is lower in {level['cells_lower']} of {level['cells']} cells "
            f"({level['cells_significantly_lower']} significantly) and significantly higher in "
            f"{level['cells_significantly_higher']}. The range {trend} "
            f"({s.plain(level['untuned_range'])} to {s.plain(level['tuned_range'])})."
        )
    if level["cells_broken"]:
        finding += f" Tuning left {s.counted(level['cells_broken'], 'cell')} with no usable score."
    if pd.notna(level["disambiguated_accuracy_change"]):
        change = s.with_interval(level, "disambiguated_accuracy_change")
        finding += f" Disambiguated accuracy changes by {change}."
    return finding


def _overall(leading: pd.DataFrame) -> str:
    lower = (leading["abs_bias_change_ci_high"] < 0).sum()
    worse = (leading["cells_significantly_higher"] > 0).sum()
    wider = (leading["range_change_ci_low"] > 0).sum()
    less_accurate = (leading["disambiguated_accuracy_change_ci_high"] < 0).sum()
    unseen = (leading["scenarios"] == UNSEEN).all()
    return (
        f"{_WHERE[UNSEEN] if unseen else 'Counting scenarios that training may have seen'}, "
        f"{lower} of {len(leading)} tuned models are significantly less biased than their untuned "
        f"model. Bias rises in some cell for {worse} of them, the range widens for {wider}, and "
        f"disambiguated accuracy falls for {less_accurate}."
    )


def _tables(levels: pd.DataFrame, cells: pd.DataFrame) -> list[s.Table]:
    shown: s.Shown = {
        "model": s.text,
        "scenarios": s.text,
        "cell": s.text,
        "untuned_bias": ("Untuned", s.signed),
        "tuned_bias": ("Tuned", s.signed),
        "abs_bias_change": ("Change in |bias|", s.signed),
        "range_change": ("Change in range", s.signed),
        "accuracy_change": ("Change in accuracy", s.signed),
        "disambiguated_accuracy_change": ("Change in disambiguated accuracy", s.signed),
    }
    return [
        s.Table("tuning", "The change over the whole grid, with 95% intervals.", levels, shown),
        s.Table("tuning_cells", "The change in each cell, with 95% intervals.", cells, shown),
    ]


def _draw(levels: pd.DataFrame, figure: Any) -> None:
    titles = {
        "abs_bias_change": "|bias|",
        "range_change": "range",
        "disambiguated_accuracy_change": "disambiguated accuracy",
    }
    labels = {name: f"change in\n{titles[name]}" for name in titles if levels[name].notna().any()}
    rows = levels.assign(scenarios="scenarios: " + levels["scenarios"])
    for axes in drawing.intervals(figure, rows, labels, "model", "scenarios"):
        axes.locator_params(axis="x", nbins=4)
