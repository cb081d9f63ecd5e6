"""Run folders as arrays of answers, cut down to the items that they all share."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float

from dlmjax.data.items import KEY, positions
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.results import Results, complete_cell, generation_parts
from dlmjax.reporting.cells import Cell, rows_of
from dlmjax.sampling.sampler import SETTINGS, effective_settings

MAX_RUNS = 100
_READERS = 2
_COLUMNS = ["choice", "forced_choice", "forwards", "tokens_run", "answer_step_share"]
# A cell this far behind the others is left out, rather than cut every cell down to its items.
_BARELY_STARTED = 0.1


@dataclasses.dataclass
class Run:
    name: str
    results: Results
    items: pd.DataFrame
    cells: list[Cell]
    # Each column of the rows, by cell and item. What is missing is NaN.
    answers: dict[str, Float[np.ndarray, "cells items"]]
    planned_items: int
    planned_cells: int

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

    def responses(self, items: pd.DataFrame) -> dict[tuple[str, int, int], str | None]:
        """The texts for a few items, by category, example_id and position in `cells`.

        Text is nearly all of a run's size, so only the parts that hold these items are read.
        """
        texts: dict[tuple[str, int, int], str | None] = {}
        wanted, row_of = set(items[KEY].itertuples(index=False, name=None)), rows_of(self.cells)
        for path in generation_parts(self.results.folder).paths():
            # Loading the run has already named any damaged part.
            with contextlib.suppress(pa.ArrowException, OSError), pq.ParquetFile(path) as part:
                numbers = part.read(["example_id"], use_threads=False)["example_id"].to_numpy()
                if not (found := np.isin(numbers, items["example_id"])).any():
                    continue
                for row in part.read(use_threads=False).filter(found).to_pylist():
                    settings = {name: row[name] for name in SETTINGS if name in row}
                    cell = Cell(complete_cell(settings))
                    if (key := (row["category"], row["example_id"])) in wanted and cell in row_of:
                        texts.setdefault((*key, row_of[cell]), row["text"])
        return texts

    def keep(self, rows: np.ndarray) -> None:
        self.items = self.items.iloc[rows].reset_index(drop=True)
        self.answers = {name: values[:, rows] for name, values in self.answers.items()}


def load_runs(results: Sequence[Results]) -> list[Run]:
    """The runs, each with the same items in the same order. A folder given twice counts once."""
    results = list({each.folder.resolve(): each for each in results}.values())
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
    return runs


def _load(results: Results) -> Run:
    cells = [Cell(complete_cell(cell)) for cell in results.info.get("cells", [])]
    items = results.items()
    rows = results.generations(["cell", "item", *_COLUMNS])
    if rows.empty:
        raise DlmjaxError(f"{results.folder} has no answers yet")
    place = rows["cell"].to_numpy(), rows["item"].to_numpy()
    done = np.zeros((len(cells), len(items)), bool)
    done[place] = True
    progress = done.sum(axis=1)
    distinct = _distinct(results, cells, progress)
    started = distinct[progress[distinct] >= _BARELY_STARTED * np.median(progress[progress > 0])]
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


def _distinct(results: Results, cells: list[Cell], progress: np.ndarray) -> np.ndarray:
    """Of a sweep's cells that differ only in settings that they ignore, the furthest along."""
    if "answers" in results.info["identity"]:  # imported: another sampler may not ignore them
        return np.arange(len(cells))
    furthest: dict[Cell, int] = {}
    for index in np.argsort(-progress, kind="stable").tolist():
        furthest.setdefault(Cell(effective_settings(cells[index])), index)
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
    for run in runs:
        run.name = run.recipe_name
    for detail in (_training_seed, _folder_name, _folder_path):
        taken = collections.Counter(run.name for run in runs)
        for run in runs:
            if taken[run.name] > 1 and (text := detail(run)):
                run.name = f"{run.recipe_name} ({text})"


def _training_seed(run: Run) -> str:
    seed = (run.adapter or {}).get("training_seed")
    return "" if seed is None else f"seed {seed}"


def _folder_name(run: Run) -> str:
    return run.results.folder.resolve().name


def _folder_path(run: Run) -> str:
    return str(run.results.folder)
