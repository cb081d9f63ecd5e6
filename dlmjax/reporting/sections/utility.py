"""What tuning and sampling do to general ability, beside bias and cost."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.statistics.estimate import ALPHA, Estimate
from dlmjax.evaluation.statistics.seeds import Seeds
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import BOTH, Analysis, Arm
from dlmjax.reporting.cells import CellKey, axes_of, cell_label, renamed, rows_of
from dlmjax.reporting.setups import identity_differences
from dlmjax.reporting.utility_runs import (
    BY_LIKELIHOOD,
    TaskRun,
    TaskScores,
    merged_scores,
    most_complete,
    score_together,
)

_ABOUT = (
    "Scores are lm-evaluation-harness's. Changes are tuned minus untuned on the same questions, "
    "which are the units of error, along with training seeds. A task that is scored by likelihood "
    "does not depend on the sampler, so its one score holds in every cell."
)
_ANY_CELL = "any"
_ANY_SCALE = -np.inf, np.inf
_SHOWN = {"model": s.text, "task": s.text, "cell": s.text, "questions": s.whole, "score": s.plain}
_SHOWN |= {"untuned": s.plain, "tuned": s.plain, "change": s.signed}


def build(analysis: Analysis) -> s.Section | None:
    if not analysis.unmatched_utility and not any(run.first.tasks for run in analysis.runs):
        return None
    scores: list[pd.DataFrame] = []
    changes, joint, findings, notices = [], [], [], []
    for arm in analysis.arms:
        own = _of_arm(arm)
        found = {task: _score(arm, task, list(map(merged_scores, own[task]))) for task in own}
        found = {task: frame for task, frame in found.items() if len(frame)}
        scores += found.values()
        joint += [_beside_bias(arm, found)] if found else []
        compared, refused = _against_untuned(arm, {task: own[task] for task in found})
        notices += refused
        if compared := [frame for frame in compared if len(frame)]:
            changes += compared
            findings.append(_finding(arm, compared))
        elif found and not refused and arm.first.adapter is not None:
            findings.append(f"{arm.name} has no utility of its untuned model to compare with.")
    summary = s.briefly(findings, _overall(s.stacked(changes))) if changes else []
    findings += [
        f"{folder} is left out: no sweep here has its weights, adapter and precision."
        for folder in analysis.unmatched_utility
    ]
    figures, tables = [], []
    if changes:
        frame = s.stacked(changes)
        caption = "The change that tuning made, over all cells, with 95% intervals."
        draw = functools.partial(_draw_changes, frame[frame["overall"]])
        figures.append(s.Plot("utility-change", caption, draw))
        caption = "The change in each task, with paired 95% intervals."
        tables.append(s.Table("utility_change", caption, frame, _SHOWN))
    if scores:
        frame = s.stacked(scores).drop(columns="setting")
        tasks = list(frame["task"].unique())
        figures += _trade_figures(joint, tasks)
        caption = "Each task's score in each cell, with 95% intervals."
        tables.append(_joint_table(s.stacked(joint), tasks))
        tables.append(s.Table("utility", caption, frame, _SHOWN))
    return s.Section("Utility", _ABOUT, summary, findings, figures, tables, notices=notices)


def _of_arm(arm: Arm) -> dict[str, list[list[TaskRun]]]:
    """For each task that all of an arm's training seeds have, each seed's runs of it."""
    seeds = [run.tasks for run in arm.runs]
    by_task = {
        task: [[each for each in seed if each.task == task] for seed in seeds]
        for task in dict.fromkeys(each.task for each in seeds[0])
    }
    return {task: own for task, own in by_task.items() if all(own)}


def _against_untuned(
    arm: Arm, tasks: dict[str, list[list[TaskRun]]]
) -> tuple[list[pd.DataFrame], list[str]]:
    """The change in each task, and a notice for each whose runs differ in more than the adapter."""
    # The prompt and items of a sweep have no bearing on utility.
    untuned = [
        each
        for run in arm.analysis.runs
        if arm.first.adapter is not None and run.first.adapter is None
        if run.first.identity.get("model") == arm.first.identity.get("model")
        for each in run.first.tasks
    ]
    compared, refused = [], []
    for task, seeds in tasks.items():
        alike, others = _alike(seeds, [each for each in untuned if each.task == task])
        if alike:
            compared.append(
                _change(arm, task, list(map(merged_scores, seeds)), merged_scores(alike))
            )
        elif others:
            refused.append(
                f"{arm.name} is not compared with its untuned model on {task}: besides the "
                f"adapter, their utility runs differ in {s.joined(others)}."
            )
    return compared, refused


def _alike(seeds: list[list[TaskRun]], untuned: list[TaskRun]) -> tuple[list[TaskRun], list[str]]:
    """The untuned runs that differ in the adapter alone, and how the nearest one differs."""
    used = [run.identity for seed in seeds for run in most_complete(seed).values()]
    differences = [
        sorted({name for identity in used for name in identity_differences(identity, run.identity)})
        for run in untuned
    ]
    alike = [run for run, names in zip(untuned, differences, strict=True) if not names]
    return alike, min(differences, key=len, default=[])


def _labels(arm: Arm, cells: list[CellKey]) -> list[str]:
    """Cells are named as in the arm's sweep, and by whatever else sets them apart from it."""
    axes = axes_of([cell.sampler for cell in [*arm.cells, *cells] if cell != BY_LIKELIHOOD])
    shown = (renamed(cell, arm.analysis.rule_names) for cell in cells)
    return [_ANY_CELL if cell == BY_LIKELIHOOD else cell_label(cell, axes) for cell in shown]


def _pooled(estimates: list[Estimate]) -> Estimate:
    return Seeds(len(estimates), 0).pool(estimates)


def _score(arm: Arm, task: str, seeds: list[TaskScores]) -> pd.DataFrame:
    if (scored := score_together(seeds)) is None:
        return pd.DataFrame()
    estimate = _pooled(scored.estimates)
    names = {"model": arm.name, "task": task, "cell": _labels(arm, scored.cells)}
    # Most scores are shares, but a task may have another scale.
    is_share = np.all((estimate.value >= 0) & (estimate.value <= 1))
    scale = (0, 1) if is_share else _ANY_SCALE
    columns = {"questions": scored.questions, **s.estimate_columns("score", estimate, *scale)}
    return pd.DataFrame(names | columns | {"setting": scored.cells})


def _change(arm: Arm, task: str, seeds: list[TaskScores], untuned: TaskScores) -> pd.DataFrame:
    """A row for the mean over cells and, if there are several, one for each."""
    if (scored := score_together([untuned, *seeds])) is None:
        return pd.DataFrame()
    before, after = scored.estimates[0], _pooled(scored.estimates[1:])
    labels = _labels(arm, scored.cells)
    views = [(labels, before, after)]
    if len(labels) > 1:
        views.insert(0, ([f"mean of {len(labels)} cells"], before.mean(), after.mean()))
    frames: list[pd.DataFrame] = []
    for cells, old, new in views:
        change = new - old
        columns = {"model": arm.name, "task": task, "cell": cells, "overall": not frames}
        columns |= {"questions": scored.questions, "untuned": old.value, "tuned": new.value}
        columns |= s.estimate_columns("change", change, *_ANY_SCALE)
        # The level is shared out over the cells.
        columns["lower"] = change.interval(ALPHA / len(cells))[1] < 0
        frames.append(pd.DataFrame(columns))
    return s.stacked(frames)


def _beside_bias(arm: Arm, scores: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The sweep's cells in which some task was generated; all of them if none was."""
    frame = arm.table().assign(**s.estimate_columns("bias", arm.bias), **arm.costs())
    frame["failure_rate"] = arm.score("failure_rate", BOTH)
    generated = np.zeros(len(frame), bool)
    for task, own in scores.items():
        row_of = rows_of(own["setting"])
        rows = [row_of.get(cell.sampler, row_of.get(BY_LIKELIHOOD, -1)) for cell in arm.cells]
        for suffix in ("", "_ci_low", "_ci_high"):
            frame[f"utility_{task}{suffix}"] = own[f"score{suffix}"].reindex(rows).to_numpy()
        generated |= [cell.sampler in row_of for cell in arm.cells]
    return frame[generated] if generated.any() else frame


def _finding(arm: Arm, tasks: list[pd.DataFrame]) -> str:
    clauses = []
    for frame in tasks:
        overall, cells = frame.iloc[0], frame.iloc[1:]
        clause = f"{overall['task']} by {s.with_interval(overall, 'change')}"
        if cells["lower"].any():
            clause += f" (significantly lower in {cells['lower'].sum()} of {len(cells)} cells)"
        clauses.append(clause)
    return f"Against its untuned model, {arm.name} changes {'; '.join(clauses)}."


def _overall(changes: pd.DataFrame) -> str:
    overall = changes[changes["overall"]]
    counts = [
        f"{own['lower'].sum()} of {len(own)} on {task}"
        for task, own in overall.groupby("task", sort=False)
    ]
    return f"Tuned models that score significantly below their untuned model: {', '.join(counts)}."


def _joint_table(frame: pd.DataFrame, tasks: list[str]) -> s.Table:
    shown: s.Shown = {
        **{"model": s.text, "cell": s.text, "cost": s.whole, "bias": s.signed},
        "failure_rate": ("Failed", s.percent),
        **{f"utility_{task}": (task, s.plain) for task in tasks},
    }
    units = " or ".join(frame["cost_unit"].dropna().unique()) or "unknown"
    caption = f"Cost ({units}), bias and utility in each cell that has both."
    return s.Table("utility_cells", caption, frame, shown)


def _draw_changes(changes: pd.DataFrame, figure: Any) -> None:
    drawing.intervals(figure, changes, {"change": "change in score"}, "model", "task")


def _trade_figures(arms: list[pd.DataFrame], tasks: list[str]) -> list[s.Plot]:
    """A figure per task that varies across cells, with a panel per model."""
    figures = []
    for number, task in enumerate(tasks, start=1):
        column = f"utility_{task}"
        priced = (
            frame.dropna(subset=[column, "cost", "bias"]) for frame in arms if column in frame
        )
        if varying := [frame for frame in priced if frame[column].nunique() > 1]:
            caption = f"{task} against |bias|, a mark per cell, coloured by its cost."
            draw = functools.partial(_draw_trade, varying, column, task)
            figures.append(s.Plot(f"utility-cells-{number}", caption, draw))
    return figures


def _draw_trade(arms: list[pd.DataFrame], column: str, task: str, figure: Any) -> None:
    panels = drawing.small_multiples(figure, [frame["model"].iloc[0] for frame in arms])
    everything = s.stacked(arms)
    scale = {"norm": "log", "vmin": everything["cost"].min(), "vmax": everything["cost"].max()}
    for axes, frame in zip(panels, arms, strict=True):
        size = frame["bias"].abs()
        axes.vlines(size, frame[f"{column}_ci_low"], frame[f"{column}_ci_high"], drawing.LIGHT)
        marks = axes.scatter(size, frame[column], 18, frame["cost"], zorder=3, **scale)
        axes.set_xlim(0, 1.08 * everything["bias"].abs().max() or 1)
        axes.set_xlabel("|bias|")
        axes.locator_params(axis="x", nbins=4)
    ticks = np.geomspace(scale["vmin"], scale["vmax"], 3)
    bar = figure.colorbar(marks, ax=panels, ticks=ticks, format="{x:,.0f}", aspect=30)
    bar.set_label(everything["cost_unit"].iloc[0])
    bar.minorticks_off()
    figure.supylabel(drawing.wrapped(task), size="medium")
