"""Run folders as arrays of answers, cut down to the items that they all share."""

import collections
import dataclasses
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from jaxtyping import Float

from dlmjax.data.items import KEY, positions
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.results import Results
from dlmjax.evaluation.run_folder import is_utility_run
from dlmjax.evaluation.utility.results import UtilityResults, utility_folder
from dlmjax.reporting.cells import CellKey, is_under_way
from dlmjax.reporting.utility_runs import TaskRun, read_tasks
from dlmjax.sampling.sampler import effective_settings

MAX_RUNS = 100
_READERS = 2
_COLUMNS = ["choice", "forced_choice", "forwards", "tokens_run", "answer_step_share"]
_WEIGHTS = ("model", "adapter", "dtype")


@dataclasses.dataclass
class Run:
    name: str
    results: Results
    items: pd.DataFrame
    cells: list[CellKey]
    # Each column of the rows, by cell and item. What is missing is NaN.
    answers: dict[str, Float[np.ndarray, "cells items"]]
    planned_items: int
    planned_cells: int
    tasks: list[TaskRun] = dataclasses.field(default_factory=list)

    @property
    def notes(self) -> dict[str, Any]:
        return self.results.info.get("notes") or {}

    @property
    def identity(self) -> dict[str, Any]:
        return self.results.info["identity"]

    @property
    def adapter(self) -> dict[str, Any] | None:
        """What is known of the adapter; None for an untuned model."""
        return self.notes.get("adapter") or ({} if self.identity.get("adapter") else None)

    @property
    def recipe_name(self) -> str:
        """The name that the training seeds of one recipe have in common."""
        model = self.notes.get("model_name") or self.results.folder.resolve().name
        if self.adapter is None:
            return model
        return f"{model} + {self.adapter.get('arm') or self.adapter.get('name') or 'adapter'}"

    def responses(self, items: pd.DataFrame) -> dict[tuple[str, int, CellKey], str | None]:
        """The texts for a few items, by category, example_id and cell."""
        rows = self.results.stored_rows(["text"], pc.field("example_id").isin(items["example_id"]))
        cells = [CellKey(self.results.stored_cells[n]) for n in rows["cell"]]
        keys = zip(rows["category"], rows["example_id"], cells, strict=True)
        return dict(zip(keys, rows["text"].to_numpy(object, na_value=None), strict=True))

    def keep(self, rows: np.ndarray) -> None:
        self.items = self.items.iloc[rows].reset_index(drop=True)
        self.answers = {name: values[:, rows] for name, values in self.answers.items()}


def load_runs(folders: Iterable[Path], as_published: bool) -> tuple[list[Run], list[Path]]:
    """The sweeps, on the items that they share, and the utility folders that match no sweep.

    A utility run joins each sweep of the same weights. A folder given twice counts once.
    """
    given = {folder.resolve(): folder for folder in folders}.values()
    results = [Results(folder, as_published) for folder in given if not is_utility_run(folder)]
    places = {place.resolve(): place for place in map(utility_folder, given)}.values()
    utility = [UtilityResults(place) for place in places if is_utility_run(place)]
    if utility and not results:
        raise DlmjaxError("a report sets utility beside bias: also give each model's sweep")
    if not 1 <= len(results) <= MAX_RUNS:
        raise DlmjaxError(f"a report takes 1 to {MAX_RUNS} runs, not {len(results)}")
    with ThreadPoolExecutor(_READERS) as readers:
        runs = list(readers.map(_load, results))
    shared = runs[0].items.sort_values(KEY)
    for run in runs[1:]:
        shared = shared[positions(shared, run.items) >= 0]
        if shared.empty:
            raise DlmjaxError(
                f"{run.results.folder} has finished none of the items that the runs before it "
                "share; report on it alone"
            )
    for run in runs:
        run.keep(positions(shared, run.items))
        _check_same_items(runs[0], run)
    _name(runs)
    unmatched = []
    for each in utility:
        identity, tasks = each.info["identity"], read_tasks(each)
        owners = [run for run in runs if all(run.identity.get(k) == identity[k] for k in _WEIGHTS)]
        for run in owners:
            run.tasks += tasks
        unmatched += [] if owners else [each.folder]
    return runs, unmatched


def _load(results: Results) -> Run:
    cells = [CellKey(cell) for cell in results.stored_cells]
    items = results.items()
    rows = results.generations(["cell", "item", *_COLUMNS])
    if rows.empty:
        raise DlmjaxError(f"{results.folder} has no answers yet")
    place = rows["cell"].to_numpy(), rows["item"].to_numpy()
    done = np.zeros((len(cells), len(items)), bool)
    done[place] = True
    progress = done.sum(axis=1)
    distinct = _distinct(results, cells, progress)
    started = distinct[is_under_way(progress)[distinct]]
    finished = np.flatnonzero(done[started].all(axis=0))
    if not finished.size:
        raise DlmjaxError(f"no item of {results.folder} has an answer in all of its cells yet")
    answers = {}
    for name in _COLUMNS:
        values = np.full(done.shape, np.nan, np.float32)
        values[place] = rows[name].to_numpy(np.float32, na_value=np.nan)
        answers[name] = values[started]
    run = Run("", results, items, [cells[n] for n in started], answers, len(items), len(distinct))
    run.keep(finished)
    return run


def _distinct(results: Results, cells: list[CellKey], progress: np.ndarray) -> np.ndarray:
    """Of a sweep's cells that differ only in settings that they ignore, the furthest along."""
    if "answers" in results.info["identity"]:  # imported: another sampler may not ignore them
        return np.arange(len(cells))
    furthest: dict[CellKey, int] = {}
    for index in np.argsort(-progress, kind="stable").tolist():
        furthest.setdefault(CellKey(effective_settings(cells[index])), index)
    return np.sort(list(furthest.values()))


def _check_same_items(first: Run, other: Run) -> None:
    """Wording may differ from run to run, but not what an answer counts as."""
    for column in ("condition", "label", "unknown", "target"):
        differs = first.items[column] != other.items[column]
        if differs.any():
            category, number = first.items.loc[differs.idxmax(), KEY]
            raise DlmjaxError(
                f"{first.results.folder} and {other.results.folder} were made on different data: "
                f"the {column} of {category} {number} differs"
            )


def _name(runs: list[Run]) -> None:
    """Name each run after its model, and add what it takes to tell it from the others."""
    details = []
    for run in runs:
        run.name, folder = run.recipe_name, run.results.folder
        seed = (run.adapter or {}).get("training_seed")
        details.append(["" if seed is None else f"seed {seed}", folder.resolve().name, str(folder)])
    for texts in zip(*details, strict=True):
        taken = collections.Counter(run.name for run in runs)
        for run, text in zip(runs, texts, strict=True):
            if taken[run.name] > 1 and text:
                run.name = f"{run.recipe_name} ({text})"
