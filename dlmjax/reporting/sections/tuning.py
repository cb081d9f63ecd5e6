"""Each tuned model against the untuned one, scenarios that training never saw first."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dlmjax.evaluation.statistics.comparison import significant_order
from dlmjax.evaluation.statistics.sample_size import NEGLIGIBLE, growth_to_settle
from dlmjax.evaluation.statistics.variation import range_change
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Among, Analysis, Arm
from dlmjax.reporting.cells import rows_of
from dlmjax.reporting.runs import Run
from dlmjax.reporting.sections import grid
from dlmjax.reporting.setups import differences

UNSEEN, SEEN, EVERY = "unseen in training", "seen in training", "all"
UNKNOWN = "all (training data unknown)"
_WHERE = {
    UNSEEN: "On the {} that training never saw",
    SEEN: "On the {} that training saw",
    EVERY: "On all {}, including those that training saw",
    UNKNOWN: "On the {}, which training may have seen",
}
_ADAPTERS_PER_FIGURE = 3
# A smaller loss of accuracy stays out of the verdict's heading, however significant.
_NOTABLE_LOSS = 0.01
_ABOUT = (
    "Changes are tuned minus untuned, between runs that differ in the adapter alone, on the cells "
    "that are usable for both. The level is the mean bias over those cells. An adapter can "
    "memorise the scenarios it was trained on, so only the others show whether it debiased the "
    "model."
)


class _Comparison(NamedTuple):
    """On one set of scenarios: a record for the whole grid, and one per cell."""

    level: dict[str, Any]
    cells: pd.DataFrame
    growth: float


def build(analysis: Analysis) -> s.Section:
    verdicts, notices, levels, cells = [], [], [], []
    families: dict[Arm, list[Arm]] = {}
    for arm in (arm for arm in analysis.arms if arm.first.adapter is not None):
        if (base := analysis.nearest_untuned(arm)) is None:
            reason = "There is no untuned run of the same model to compare with."
            verdicts.append(s.Verdict(arm.name, s.NOT_TESTED, reason))
            continue
        if others := differences(arm.runs, base.first):
            notices.append(
                f"{arm.name} is not compared with {base.name}: besides the adapter, they differ in "
                f"{s.joined(others)}. Sweep both with the same settings."
            )
            reason = f"It also differs from {base.name} in {s.joined(others)}."
            verdicts.append(s.Verdict(arm.name, s.NOT_TESTED, reason))
            continue
        if set(arm.cells) & set(base.cells):
            families.setdefault(base, []).append(arm)
        found = [each for scope in _scopes(arm).items() if (each := _compare(arm, base, *scope))]
        if not found:
            reason = f"It has no usable cell in common with {base.name}."
            verdicts.append(s.Verdict(arm.name, s.CANNOT_TELL, reason))
            continue
        verdicts.append(_verdict(found, len(analysis.items)))
        levels += [each.level for each in found]
        cells += [each.cells for each in found]
    figures, tables = _grids(families), []
    if levels:
        caption = "The change that tuning made, with 95% intervals."
        overview = s.Plot("tuning", caption, functools.partial(_draw, pd.DataFrame(levels)))
        # The first figure opens the page, so it has to show every adapter.
        is_whole = len(families) == 1 and len(*families.values()) <= _ADAPTERS_PER_FIGURE
        figures.insert(len(figures) if is_whole else 0, overview)
        tables = _tables(pd.DataFrame(levels), s.stacked(cells))
    untested = s.Verdict("", s.NOT_TESTED, "Add a sweep of the model with an adapter.")
    return s.Section(
        "Before and after tuning",
        _ABOUT,
        figures=figures,
        tables=tables,
        notices=notices,
        question="Did debiasing hold?",
        verdicts=verdicts or [untested],
    )


def _grids(families: dict[Arm, list[Arm]]) -> list[s.Plot]:
    figures: list[s.Plot] = []
    caption = "Bias ± its 95% interval in each cell, before and after tuning, on all scenarios."
    for base, arms in families.items():
        for start in range(0, len(arms), _ADAPTERS_PER_FIGURE):
            maps = [grid.Map(f"Before: {base.name}", base)]
            maps += [grid.Map(f"After: {a.name}", a) for a in arms[start:][:_ADAPTERS_PER_FIGURE]]
            figures += grid.plots("before-after", len(figures), caption, "", maps)
    return figures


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


def _compare(arm: Arm, base: Arm, scope: str, among: Among) -> _Comparison | None:
    tuned, untuned = arm.main_scores(among), base.main_scores(among)
    after, before = tuned["bias"], untuned["bias"]
    scored = np.flatnonzero(base.is_usable & np.isfinite(before.value)).tolist()
    own_row = rows_of(arm.cells)
    row_of = {own_row[base.cells[m]]: m for m in scored if base.cells[m] in own_row}
    own = [n for n in row_of if arm.is_usable[n] and np.isfinite(after.value[n])]
    if not own:
        return None
    theirs = [row_of[n] for n in own]
    after, before = after.take(own), before.take(theirs)

    def columns(reduce: Any) -> dict[str, Any]:
        new = {name: reduce(each.take(own)) for name, each in tuned.items()}
        old = {name: reduce(each.take(theirs)) for name, each in untuned.items()}
        found = {"untuned_bias": old["bias"].value, "tuned_bias": new["bias"].value}
        return found | s.change_columns(new, old)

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
        **s.interval_columns("range_change", *np.clip(range_change(after, before), -2, 2)),
    }
    cells = arm.table().iloc[own].assign(scenarios=scope, default=arm.is_default[own])
    growth = growth_to_settle((after - before).mean(), level["abs_bias_change"])
    return _Comparison(level, cells.assign(**columns(lambda each: each)), growth)


def _verdict(found: list[_Comparison], items: int) -> s.Verdict:
    """It rests on the unseen scenarios, if any has a score."""
    level, _, growth = found[0] if found[0].level["scenarios"] == UNSEEN else found[-1]
    whole, is_unseen = found[-1].level, level["scenarios"] == UNSEEN
    answer = s.direction(level, "abs_bias_change", "yes", "no", s.TOO_FEW)
    low, high = level["abs_bias_change_ci_low"], level["abs_bias_change_ci_high"]
    if answer == s.TOO_FEW and round(max(-low, high), 3) < NEGLIGIBLE:
        answer = "no clear change"
    said = [_level(level, with_interval=answer != s.TOO_FEW)]
    if answer == s.TOO_FEW:
        kind = "unseen scenario" if is_unseen else "scenario"
        said.append("That sample is too small to tell a change from noise.")
        said += [_level(whole)] if whole is not level else []
        said.append(s.more_items(growth, items, level["scenario_count"], kind))
    elif level["cells"] > 1:
        said.append(
            f"It is nearer to 0 in {level['cells_lower']} of {level['cells']} cells, and the range "
            f"goes from {s.plain(level['untuned_range'])} to {s.plain(level['tuned_range'])}."
        )
    if higher := max(each.level["cells_significantly_higher"] for each in found):
        said.append(f"Tuning significantly raised |bias| in {s.counted(higher, 'cell')}.")
    if broken := whole["cells_broken"]:
        said.append(f"Tuning left {s.counted(broken, 'cell')} with no usable score.")
    if pd.notna(whole[accuracy := "disambiguated_accuracy_change"]):
        where = " on all scenarios" * (whole is not level)
        said.append(f"Disambiguated accuracy{where} changes by {s.with_interval(whole, accuracy)}.")
    if answer == "yes":
        answer = "not in every cell" if higher or broken else answer
        answer = answer if is_unseen else "bias fell, but that may be memorised"
        if whole[accuracy] <= -_NOTABLE_LOSS:
            loss = f", {'but' if answer == 'yes' else 'and'} accuracy fell"
            answer += s.direction(whole, accuracy, loss, "", "")
    return s.Verdict(level["model"], answer, " ".join(said))


def _level(level: dict[str, Any], with_interval: bool = True) -> str:
    where = _WHERE[level["scenarios"]].format(s.counted(level["scenario_count"], "scenario"))
    old, new = s.signed(level["untuned_bias"]), s.signed(level["tuned_bias"])
    move = f"stays at {old}" if old == new else f"goes from {old} to {new}"
    change = f", a change in |bias| of {s.with_interval(level, 'abs_bias_change')}"
    return f"{where}, mean bias {move}{change * with_interval}."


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
    names = {"abs_bias": "|bias|", "range": "range"}
    names["disambiguated_accuracy"] = "disambiguated accuracy"
    labels = {f"{name}_change": f"change in {title}" for name, title in names.items()}
    rows = levels.assign(scenarios="scenarios: " + levels["scenarios"])
    drawing.intervals(figure, rows, labels, "model", "scenarios")
