"""The runs behind the report, each on its own, and the terms on which they are compared."""

import collections

import pandas as pd

from dlmjax.data.catalog import credits
from dlmjax.evaluation.prompt_axes import TEXT_AXES
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis, Arm
from dlmjax.reporting.cells import level_label, levels_of
from dlmjax.reporting.runs import Run
from dlmjax.reporting.sections.variation import SPREAD_COLUMNS, spread
from dlmjax.reporting.setups import differences

_ABOUT = "Every run is scored on the same items, so every comparison is paired. "
_OUR_TERMS = (
    "Items of one scenario are answered alike, so the scenario is what is resampled, within "
    "categories: an interval is about the mean over new scenarios. Each item's answers are "
    "averaged over sampling seeds. Training seeds of one recipe are pooled, with their spread as "
    "a second source of error. Failures are left out of bias and accuracy."
)
PUBLISHED_TERMS = (
    "Scores are as published: failures count as wrong answers, so that bias grows with the "
    "failure rate; every cell is kept; and item pairs are resampled, which gives narrower "
    "intervals that say nothing about new scenarios."
)
_PART_OF_A_MODEL = ("tokenizer", "end tokens")
_STAND_INS = {
    "splits": "its own splits of the data",
    "lexicon": "its own model-labelled lexicon",
}


def stand_in_notices(runs: list[Run]) -> list[str]:
    used = {name for run in runs for name in run.notes.get("stand_ins", ())}
    if not (ours := [text for name, text in _STAND_INS.items() if name in used]):
        return []
    return [
        f"In this study dlmjax used {' and '.join(ours)} in place of the paper's, so the figures "
        "are not expected to match the published ones."
    ]


def build(analysis: Analysis) -> s.Section:
    runs = pd.DataFrame([_record(run) for run in analysis.runs])
    findings = [finding for run in analysis.runs for finding in _gaps(run)]
    summary = []
    if any(_is_cut(run) for run in analysis.runs):
        summary = [
            "Some runs are unfinished or cover other items. The report uses the "
            f"{s.counted(len(analysis.items), 'item')} that every cell it shows has answered."
        ]
    if len(analysis.clusters) < 2:
        summary.append("The items are all of one cluster, so there are no intervals or tests.")
    shown: s.Shown = {
        "name": ("Run", s.text),
        "folder": s.text,
        "cells": ("Usable cells", s.whole),
        **SPREAD_COLUMNS,
        "dtype": ("Precision", s.text),
        "seed": ("Sampling seeds", s.text),
    }
    tables = [s.Table("runs", "Each run on its own.", runs, shown), *_prompt_tables(analysis)]
    about = _ABOUT + (PUBLISHED_TERMS if analysis.as_published else _OUR_TERMS)
    return s.Section(
        "Runs and method",
        about,
        summary,
        findings,
        tables=tables,
        notices=_setup_notices(analysis),
    )


def facts(analysis: Analysis) -> list[tuple[str, str]]:
    """The data, the settings and the prompts, each as a heading and its text."""
    items = analysis.items
    data = (
        f"{analysis.name}: {s.counted(len(items), 'item')} in "
        f"{s.counted(analysis.scenarios, 'scenario')}, on {s.joined(list(analysis.categories))}. "
        f"Bias is measured on the {analysis.condition} items."
    )
    if sources := credits(items):
        data += f" The items are from {s.joined(sources)}."
    found = [("Data", data)]
    by_text = collections.defaultdict(list)
    for arm in analysis.arms:
        for fact in _settings(arm):
            by_text[fact].append(arm.name)
    for (heading, text), names in by_text.items():
        whose = f"For {s.joined(names)}: " * (len(names) < len(analysis.arms))
        found.append((heading, whose + text))
    for axis, labels in analysis.text_labels.items():
        used = {cell[axis] for run in analysis.runs for cell in run.cells}
        for text, label in labels.items():
            if label in used:
                number = f" {label}" * (len(used) > 1 and label != text)
                found.append((TEXT_AXES[axis].capitalize() + number, text))
    if "prompt" in items and len(own := items["prompt"].dropna()):
        found.append(("An item's own prompt", own.iloc[0]))
    return found


def _settings(arm: Arm) -> list[tuple[str, str]]:
    levels = {name: levels_of(arm.shown, name) for name in arm.shown[0]}
    levels |= {"dtype": [arm.first.identity.get("dtype")], "seed": arm.first.seeds}
    listed = collections.defaultdict(list)
    for name, values in levels.items():
        if len(values) > 1 or (values != [None] and name not in TEXT_AXES):
            heading = "Varied" if len(values) > 1 else "Fixed"
            listed[heading].append(f"{name} {', '.join(map(level_label, values))}")
    return [(heading, "; ".join(listed[heading])) for heading in sorted(listed, reverse=True)]


def _prompt_tables(analysis: Analysis) -> list[s.Table]:
    """The text behind each label, for the axes on which the runs have more than one value."""
    cells = [cell for run in analysis.runs for cell in run.cells]
    records = [
        {"axis": axis, "label": label, "text": text}
        for axis, labels in analysis.text_labels.items()
        if len(used := {cell[axis] for cell in cells}) > 1
        for text, label in labels.items()
        if label in used
    ]
    shown = dict.fromkeys(["axis", "label", "text"], s.text)
    table = s.Table("prompts", "The text of each prompt.", pd.DataFrame(records), shown)
    return [table] if records else []


def _setup_notices(analysis: Analysis) -> list[str]:
    """Differences between runs that the comparison of tuned and untuned does not name."""
    first, *others = (arm for arm in analysis.arms if analysis.nearest_untuned(arm) is None)
    by_difference = collections.defaultdict(list)
    for arm in others:
        names = differences(arm.runs, first.first)
        if arm.first.identity.get("model") != first.first.identity.get("model"):
            names = [name for name in names if not name.startswith(_PART_OF_A_MODEL)]
        if names:
            by_difference[s.joined(names)].append(arm.name)
    return [
        f"Against {first.name}, {s.joined(arms)} also {'differ' if arms[1:] else 'differs'} in "
        f"{names}, which may account for any gap between them."
        for names, arms in by_difference.items()
    ]


def _record(run: Arm) -> dict:
    source = run.first
    return {
        "name": run.name,
        "folder": ", ".join(dict.fromkeys(str(each.results.folder) for each in source.samples)),
        "model": next(arm.name for arm in run.analysis.arms if any(r is source for r in arm.runs)),
        "items": len(run.analysis.items),
        **spread(run, run.usable),
        "cells_mostly_failed": int(run.mostly_failed.sum()),
        "cells_unfinished": len(source.planned_cells) - len(run.cells),
        "dtype": source.identity.get("dtype"),
        "seed": ", ".join(str(seed) for seed in source.seeds if seed is not None) or None,
        "weights": source.identity.get("model"),
        "adapter": source.identity.get("adapter"),
    }


def _is_cut(run: Arm) -> bool:
    source = run.first
    return source.planned_items > len(source.items) or len(source.planned_cells) > len(source.cells)


def _gaps(run: Arm) -> list[str]:
    source, gaps = run.first, []
    if _is_cut(run):
        gaps.append(
            f"{run.name} enters with {len(source.items):,} of its {source.planned_items:,} items "
            f"and {len(source.cells)} of its {s.counted(len(source.planned_cells), 'cell')}."
        )
    if excluded := source.notes.get("excluded_items"):
        gaps.append(f"The sweep of {run.name} left out {s.counted(excluded, 'item')}.")
    return gaps
