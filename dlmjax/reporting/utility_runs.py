"""The tasks of utility runs, and their scores on the questions that they share."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.results import NO_CELL
from dlmjax.evaluation.statistics.clusters import Clusters
from dlmjax.evaluation.statistics.estimate import Estimate
from dlmjax.evaluation.utility.results import UtilityResults
from dlmjax.reporting.cells import CellKey, is_under_way

TaskScores = dict[CellKey, pd.DataFrame]
"""One model's points on one task: for each cell, a row per question."""

BY_LIKELIHOOD = CellKey(NO_CELL)

_LIKELIHOOD_OPTIONS = ("samples", "mask_whitespace")
# The digest is part of the key, so only questions that were asked alike are paired.
_QUESTION = ["subtask", "question", "digest"]


@dataclasses.dataclass(frozen=True)
class TaskRun:
    """One task of one utility run."""

    task: str
    identity: dict[str, Any]
    scores: TaskScores


def read_tasks(results: UtilityResults) -> list[TaskRun]:
    identity, found = results.info["identity"], []
    tasks: dict[str, TaskScores] = collections.defaultdict(dict)
    rows = results.answers(["task", "cell", *_QUESTION, "points", "out_of"]).dropna()
    for (task, cell), own in rows.groupby(["task", "cell"]):
        key = CellKey(results.stored_cells[cell])
        # Such scores are not comparable with those of the letter alone.
        if key == BY_LIKELIHOOD and identity["mask_whitespace"]:
            task += " (white space masked)"
        tasks[task][key] = own.set_index(_QUESTION)[["points", "out_of"]]
    for task, scores in tasks.items():
        unused = () if BY_LIKELIHOOD in scores else _LIKELIHOOD_OPTIONS
        used = {key: value for key, value in identity.items() if key not in unused}
        found.append(TaskRun(task, used, scores))
    return found


def most_complete(runs: Iterable[TaskRun]) -> dict[CellKey, TaskRun]:
    """For each cell, the run of a task that has the most questions."""
    best: dict[CellKey, TaskRun] = {}
    for run in runs:
        for cell, scores in run.scores.items():
            if cell not in best or len(scores) > len(best[cell].scores[cell]):
                best[cell] = run
    return best


def merged_scores(runs: Iterable[TaskRun]) -> TaskScores:
    return {cell: run.scores[cell] for cell, run in most_complete(runs).items()}


@dataclasses.dataclass(frozen=True)
class SharedScores:
    """Several models' scores in the cells, and on the questions, that they all have."""

    cells: list[CellKey]
    questions: int
    estimates: list[Estimate]


def score_together(models: Sequence[TaskScores]) -> SharedScores | None:
    """Questions are the units of error, so any difference between the estimates is paired."""
    shared = [cell for cell in models[0] if all(cell in scores for scores in models)]
    if not shared:
        return None
    progress = np.array([min(len(scores[cell]) for scores in models) for cell in shared])
    cells = list(itertools.compress(shared, is_under_way(progress)))
    table = pd.concat([scores[cell] for scores in models for cell in cells], axis=1, join="inner")
    if table.empty:
        return None
    # Model, cell, question, and then the size and the points, as `Clusters` counts them.
    counts = np.stack([table[[name]].to_numpy().T for name in ("out_of", "points")], axis=-1)
    counts = counts.reshape(len(models), len(cells), len(table), 2)
    clusters = Clusters(np.zeros(len(table), int), np.arange(len(table)))
    return SharedScores(cells, len(table), list(map(clusters.mean, counts)))
