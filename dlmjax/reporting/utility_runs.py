"""Utility runs, matched to sweeps by their weights, and their scores on shared questions."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.statistics.clusters import Clusters
from dlmjax.evaluation.statistics.estimate import Estimate
from dlmjax.evaluation.utility.results import (
    NO_CELL,
    UtilityResults,
    is_utility_run,
    utility_folder,
)
from dlmjax.reporting.cells import Cell
from dlmjax.reporting.runs import Run

Marks = dict[Cell, pd.DataFrame]
"""One model's points on one task: for each cell, a row per question."""

BY_LIKELIHOOD = Cell(NO_CELL)

_WEIGHTS = ("model", "adapter", "dtype")
_LIKELIHOOD_OPTIONS = ("samples", "mask_whitespace")
# The digest is part of the key, so only questions that were asked alike are paired.
_QUESTION = ["subtask", "question", "digest"]
# A cell this far behind the others is left out, rather than cut every cell down to its questions.
_BARELY_STARTED = 0.5


def split_folders(folders: Iterable[Path]) -> tuple[list[Path], list[UtilityResults]]:
    """The sweeps among `folders`, and the utility runs among them or inside them."""
    given = [folder.expanduser() for folder in folders]
    sweeps = [folder for folder in given if not is_utility_run(folder)]
    places = {place.resolve(): place for place in map(utility_folder, given)}
    utility = [UtilityResults(place) for place in places.values() if is_utility_run(place)]
    if utility and not sweeps:
        raise DlmjaxError("a report sets utility beside bias: also give each model's sweep")
    return sweeps, utility


def belongs_to(results: UtilityResults, run: Run) -> bool:
    return all(results.info["identity"][key] == run.identity.get(key) for key in _WEIGHTS)


@dataclasses.dataclass(frozen=True)
class TaskRun:
    """One task of one utility run."""

    task: str
    identity: dict[str, Any]
    marks: Marks


def read_tasks(run: Run, utility: Sequence[UtilityResults]) -> list[TaskRun]:
    """The tasks that were run on the weights of a sweep."""
    found = []
    for results in (each for each in utility if belongs_to(each, run)):
        identity = results.info["identity"]
        tasks: dict[str, Marks] = collections.defaultdict(dict)
        rows = results.answers(["task", "cell", *_QUESTION, "points", "out_of"]).dropna()
        for (task, cell), own in rows.groupby(["task", "cell"]):
            key = Cell(results.cells[cell])
            # Such scores are not comparable with those of the letter alone.
            if key == BY_LIKELIHOOD and identity["mask_whitespace"]:
                task += " (white space masked)"
            tasks[task][key] = own.set_index(_QUESTION)[["points", "out_of"]]
        for task, marks in tasks.items():
            unused = () if BY_LIKELIHOOD in marks else _LIKELIHOOD_OPTIONS
            used = {key: value for key, value in identity.items() if key not in unused}
            found.append(TaskRun(task, used, marks))
    return found


def fullest(runs: Iterable[TaskRun]) -> dict[Cell, TaskRun]:
    """For each cell, the run of a task that has the most questions."""
    best: dict[Cell, TaskRun] = {}
    for run in runs:
        for cell, marks in run.marks.items():
            if cell not in best or len(marks) > len(best[cell].marks[cell]):
                best[cell] = run
    return best


def merged_marks(runs: Iterable[TaskRun]) -> Marks:
    return {cell: run.marks[cell] for cell, run in fullest(runs).items()}


@dataclasses.dataclass(frozen=True)
class Scored:
    """Several models' scores in the cells, and on the questions, that they all have."""

    cells: list[Cell]
    questions: int
    estimates: list[Estimate]


def score_together(models: Sequence[Marks]) -> Scored | None:
    """Questions are the units of error, so any difference between the estimates is paired."""
    shared = [cell for cell in models[0] if all(cell in marks for marks in models)]
    done = {cell: min(len(marks[cell]) for marks in models) for cell in shared}
    least = _BARELY_STARTED * max(done.values(), default=0)
    cells = [cell for cell in shared if done[cell] >= least]
    if not cells:
        return None
    table = pd.concat([marks[cell] for marks in models for cell in cells], axis=1, join="inner")
    if table.empty:
        return None
    # Model, cell, question, and then the size and the points, as `Clusters` counts them.
    counts = np.stack([table[[name]].to_numpy().T for name in ("out_of", "points")], axis=-1)
    counts = counts.reshape(len(models), len(cells), len(table), 2)
    clusters = Clusters(np.zeros(len(table), int), np.arange(len(table)))
    estimates = [clusters.estimate(own, lambda sums: sums[..., 1] / sums[..., 0]) for own in counts]
    return Scored(cells, len(table), estimates)
