"""A run folder as arrays of answers."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from jaxtyping import Float, Int

from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.results import Results
from dlmjax.reporting.cells import CellKey, is_under_way, rows_of
from dlmjax.reporting.utility_runs import TaskRun
from dlmjax.sampling.sampler import effective_settings

TextLabels = dict[str, dict[str, str]]
"""For each axis whose values are text, the label of each text."""

_COLUMNS = ["choice", "forced_choice", "forwards", "tokens_run", "answer_step_share"]


class SeededCell(NamedTuple):
    """One cell under one sampling seed."""

    cell: CellKey
    seed: int | None
    results: Results
    position: int
    """Among the stored cells of `results`."""


@dataclasses.dataclass
class Run:
    name: str
    results: Results
    items: pd.DataFrame
    samples: list[SeededCell]
    answers: dict[str, Float[np.ndarray, "samples items"]]
    """Each column of the stored rows. What is missing is NaN."""
    planned_items: int
    planned_cells: set[CellKey]
    tasks: list[TaskRun] = dataclasses.field(default_factory=list)
    given_name: str | None = None

    @property
    def cells(self) -> list[CellKey]:
        return list(dict.fromkeys(sample.cell for sample in self.samples))

    @property
    def seeds(self) -> list[int | None]:
        return list(dict.fromkeys(sample.seed for sample in self.samples))

    @property
    def cell_of_sample(self) -> Int[np.ndarray, " samples"]:
        row_of = rows_of(self.cells)
        return np.array([row_of[sample.cell] for sample in self.samples])

    @property
    def first_samples(self) -> Int[np.ndarray, " cells"]:
        """Each cell's sample with its first seed."""
        return np.unique(self.cell_of_sample, return_index=True)[1]

    def mean_over_seeds(self, values: np.ndarray) -> np.ndarray:
        """From a row per sample to a row per cell.

        An item still counts once, so more seeds reduce sampling noise but add no scenarios.
        """
        if len(self.samples) == len(self.cells):
            return values
        cell_of = self.cell_of_sample
        return np.stack([values[cell_of == n].mean(axis=0) for n in range(len(self.cells))])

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
        if self.given_name or self.adapter is None:
            return self.given_name or model
        # An arm ends in a hash of its settings, and that of a foreign adapter is only a hash.
        arm = re.sub(
            r"^adapter-[0-9a-f]{8}$|-[0-9a-f]{6}(?=@|$)", "", self.adapter.get("arm") or ""
        )
        return f"{model} + {arm.removeprefix(f'{model}-') or self.adapter.get('name') or 'adapter'}"

    def responses(self, items: pd.DataFrame) -> dict[tuple[str, int, int], str | None]:
        """The first seed's texts for a few items, by category, example_id and index in `cells`."""
        firsts = [self.samples[n] for n in self.first_samples]
        where, texts = pc.field("example_id").isin(items["example_id"]), {}
        for results in {sample.results for sample in firsts}:
            own = {each.position: n for n, each in enumerate(firsts) if each.results is results}
            for row in results.stored_rows(["text"], where).itertuples():
                if row.cell in own:
                    text = row.text if isinstance(row.text, str) else None
                    texts[row.category, row.example_id, own[row.cell]] = text
        return texts

    def extend(self, other: Run) -> None:
        """Add the samples of a run with the same items."""
        self.samples += other.samples
        self.planned_cells |= other.planned_cells
        self.answers = {k: np.concatenate([v, other.answers[k]]) for k, v in self.answers.items()}

    def keep(self, rows: np.ndarray) -> None:
        self.items = self.items.iloc[rows].reset_index(drop=True)
        self.answers = {name: values[:, rows] for name, values in self.answers.items()}


def load_run(results: Results, labels: TextLabels) -> Run:
    """The cells that are under way, on the items that all of them have answered."""
    cells = [_seeded_cell(results, n, labels) for n in range(len(results.stored_cells))]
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
    planned = {cells[n].cell for n in distinct}
    run = Run("", results, items, [cells[n] for n in started], answers, len(items), planned)
    run.keep(finished)
    return run


def _seeded_cell(results: Results, position: int, labels: TextLabels) -> SeededCell:
    settings = dict(results.stored_cells[position])
    settings |= {axis: labels[axis].get(settings[axis]) for axis in labels}
    seed = settings.pop("seed")
    return SeededCell(CellKey(settings), seed, results, position)


def _distinct(results: Results, cells: list[SeededCell], progress: np.ndarray) -> np.ndarray:
    """Of a sweep's cells that differ only in settings that they ignore, the furthest along."""
    if "answers" in results.info["identity"]:  # imported: another sampler may not ignore them
        return np.arange(len(cells))
    furthest: dict[tuple[CellKey, int | None], int] = {}
    for index in np.argsort(-progress, kind="stable").tolist():
        cell, seed, *_ = cells[index]
        furthest.setdefault((CellKey(effective_settings(cell)), seed), index)
    return np.sort(list(furthest.values()))
