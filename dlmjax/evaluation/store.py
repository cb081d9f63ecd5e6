"""Writing a run folder: a row per item and cell, each computed once however often a job stops."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool

from dlmjax.data.items import CONTENT, KEY, positions, stable_hash
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.evaluation.results import (
    ITEMS_FILE,
    ROW_SCHEMA,
    SCORES_FILE,
    Results,
    complete_cell,
    generation_parts,
)
from dlmjax.evaluation.run_folder import INFO_FILE, claim_folder, refuse_edited_rules, write_parquet
from dlmjax.evaluation.summary import write_csv
from dlmjax.files import changed, write_json
from dlmjax.sampling.sampler import SETTINGS, Sampler
from dlmjax.terminal import notice

Cell = Sampler | Mapping[str, Any]
_ROW_COLUMNS = frozenset(ROW_SCHEMA.names)
_ROW_KEY = frozenset([*KEY, *SETTINGS])


class RunStore:
    """The writing side of a run folder. Make one with `RunStore.open`."""

    def __init__(self, folder: Path, leader: bool) -> None:
        self.folder, self.leader = folder, leader
        self.parts = generation_parts(folder)

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        folder: str | os.PathLike[str],
        *,
        identity: Mapping[str, Any],
        items: pd.DataFrame,
        cells: Sequence[Cell],
        notes: Mapping[str, Any] | None = None,
        hardware: Any = None,
        leader: bool = True,
    ) -> Iterator["RunStore"]:
        """Start or resume a run. Rows that were added are saved however the block is left.

        `identity` is everything but the items and cells that determines the results. Of several
        processes one leads; the others open the folder after it has, and only add rows.
        """
        store = cls(Path(folder).expanduser(), leader)
        with contextlib.ExitStack() as stack:
            if leader:
                info = stack.enter_context(claim_folder(store.folder, identity, hardware))
                info["notes"] = _updated_notes(info.get("notes", {}), notes or {})
                store._extend(info, items, [_settings(cell) for cell in cells])
            elif not (store.folder / INFO_FILE).exists():
                raise store.not_shared()
            stack.callback(store.flush)
            yield store

    def missing(
        self, items: pd.DataFrame, cells: Sequence[Cell]
    ) -> Bool[np.ndarray, "items cells"]:
        """Which of the run's items and cells have no row yet."""
        self.flush()
        results = Results(self.folder)
        known_items = results.items()
        known_cells = [complete_cell(cell) for cell in results.info["cells"]]
        rows = results.generations(["item", "cell"])
        # One row more, so that position -1, an item from outside the run, reads as missing.
        missing = np.ones((len(known_items) + 1, len(known_cells)), bool)
        missing[rows["item"], rows["cell"]] = False
        columns = [known_cells.index(_settings(cell)) for cell in cells]
        return missing[positions(items, known_items)][:, columns]

    def add(self, row: Mapping[str, Any]) -> None:
        """Add the row of one item and cell: its key, every sampler setting, and its results."""
        if strange := row.keys() - _ROW_COLUMNS:
            raise unknown("result column", min(strange), ROW_SCHEMA.names)
        if absent := _ROW_KEY - row.keys():
            raise DlmjaxError(f"a result row needs {', '.join(sorted(absent))}")
        self.parts.add(row)

    def flush(self) -> None:
        self.parts.flush()

    def finish(self) -> Results:
        """Save the rows and, in the leading process, write `scores.csv`."""
        self.flush()
        results = Results(self.folder)
        if self.leader:
            write_csv(self.folder / SCORES_FILE, results.scores())
        return results

    def not_shared(self) -> DlmjaxError:
        return DlmjaxError(f"{self.folder} must be on a file system that all processes share")

    def _extend(self, info: dict[str, Any], items: pd.DataFrame, cells: list[dict]) -> None:
        """Record the items and cells that this job adds to those of earlier jobs."""
        known_cells = [complete_cell(cell) for cell in info.get("cells", [])]
        refuse_edited_rules(self.folder, known_cells, cells)
        for cell in cells:
            if cell not in known_cells:
                known_cells.append(cell)
        # The very same items need no comparing, and so can replace a damaged copy.
        started = (self.folder / ITEMS_FILE).exists() or self.parts.folder.exists()
        if started and _describe(items) != info.get("items"):
            items = self._larger(Results(self.folder).items(), items)
        # `run.json` comes first, since it is what marks the folder as a run.
        write_json(
            self.folder / INFO_FILE, info | {"items": _describe(items), "cells": known_cells}
        )
        write_parquet(self.folder / ITEMS_FILE, pa.Table.from_pandas(items, preserve_index=False))
        self.parts.set_aside_damaged()

    def _larger(self, stored: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
        """Whichever set of items holds the other unchanged."""
        fewer, more = sorted([stored, items], key=len)
        found = positions(fewer, more)
        if (found < 0).any():
            category, number = fewer[KEY].iloc[found.argmin()]
            raise changed(self.folder, f"data ({category} {number} is in only one)")
        before, after = (each[CONTENT].fillna("").to_numpy() for each in (fewer, more.iloc[found]))
        for row, column in np.argwhere(before != after)[:1]:
            category, number = fewer[KEY].iloc[row]
            raise changed(self.folder, f"data (the {CONTENT[column]} of {category} {number})")
        if len(items) < len(stored):
            notice(f"{self.folder} already has {len(stored):,} items; its scores cover them all")
        return more


def _updated_notes(stored: dict[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    """Scenarios stay marked as seen, since the run's items may keep an earlier job's names."""
    updated = stored | dict(notes)
    then, now = ((each.get("adapter") or {}).get("scenarios_seen") for each in (stored, updated))
    if then and now is not None:
        updated["adapter"] = updated["adapter"] | {"scenarios_seen": sorted({*then, *now})}
    return updated


def _describe(items: pd.DataFrame) -> dict[str, Any]:
    content = items[[*KEY, *CONTENT]].fillna("").to_numpy().ravel()
    return {"count": len(items), "sha256": stable_hash(*content)}


def _settings(cell: Cell) -> dict[str, Any]:
    return cell.as_dict() if isinstance(cell, Sampler) else complete_cell(cell)
