"""Writing a run folder: a row per item and cell, each computed once however often a job stops."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool

from dlmjax.data.items import KEY, content_columns, positions, stable_hash
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.results import (
    ITEMS_FILE,
    SCORES_FILE,
    Results,
    RunResults,
    complete_cell,
    read_items,
)
from dlmjax.evaluation.run_folder import INFO_FILE, claim_folder, write_parquet
from dlmjax.evaluation.summary import csv_bytes
from dlmjax.files import changed, write_file, write_json
from dlmjax.sampling.sampler import RULE_FIELDS, Sampler
from dlmjax.terminal import notice

Missing = Bool[np.ndarray, "items cells"]
CellLike = Sampler | Mapping[str, Any]
# A user's code is labelled `name@hash`, and then come its parameters.
_HASHED_LABEL = re.compile(r"([^(]+)@([0-9a-f]{8})")


class RunStore:
    """The writing side of a sweep's or an import's folder. Make one with `RunStore.open`."""

    READER: ClassVar[type[RunResults]] = Results

    def __init__(self, folder: Path) -> None:
        self.folder, self.results = folder, self.READER(folder)
        self.parts = self.results.parts()

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        folder: str | os.PathLike[str],
        *,
        identity: Mapping[str, Any],
        items: pd.DataFrame,
        cells: Sequence[CellLike],
        notes: Mapping[str, Any] | None = None,
        hardware: Any = None,
        leader: bool = True,
        even: bool = False,
    ) -> Iterator[RunStore]:
        """Start or resume a run. Rows that were added are saved however the block is left.

        `identity` is everything but the items and cells that determines the results. Of several
        processes one leads; the others open the folder after it has, and only add rows.
        With `even`, readers see in these cells only the quartets that all of them have answered.
        """
        path = Path(folder).expanduser()
        with contextlib.ExitStack() as stack:
            if leader:
                info = stack.enter_context(claim_folder(path, identity, hardware))
                info["notes"] = _updated_notes(info.get("notes", {}), notes or {})
                defaults = cls.READER.cell_defaults(info["identity"])
                info["cells"] = _extended_cells(path, info.get("cells", []), cells, defaults)
                evened = [_settings(cell, defaults) for cell in cells] if even else []
                info["even_cells"] = [info["cells"].index(cell) for cell in evened]
                cls._save_description(path, info, items)
            elif not (path / INFO_FILE).exists():
                raise not_shared(path)
            store = cls(path)
            if leader:
                store.parts.set_aside_damaged()
            stack.callback(store.flush)
            yield store

    def missing(self, items: pd.DataFrame, cells: Sequence[CellLike]) -> Missing:
        """Which of these items and cells have no row yet."""
        self.flush()
        rows, key = self.results.stored_rows(), self.READER.ITEM_KEY
        ours, saved = (pd.MultiIndex.from_frame(each[key]) for each in (items, rows))
        # The extra row takes position -1: the saved rows of other items.
        missing = np.ones((len(items) + 1, len(self.results.stored_cells)), bool)
        missing[ours.get_indexer(saved), rows["cell"]] = False
        given = [_settings(cell, self.results.defaults) for cell in cells]
        return missing[:-1, [self.results.stored_cells.index(cell) for cell in given]]

    def add(self, row: Mapping[str, Any]) -> None:
        """Add the row of one item and cell: its key, every sampler setting, and its results."""
        self.parts.add(self.results.defaults | dict(row))

    def flush(self) -> None:
        self.parts.flush()

    def finish(self) -> RunResults:
        """Save the rows and write `scores.csv`. Only the leading process calls this."""
        self.flush()
        write_file(self.folder / SCORES_FILE, csv_bytes(self.results.scores()))
        return self.results

    @classmethod
    def _save_description(cls, folder: Path, info: dict[str, Any], items: pd.DataFrame) -> None:
        """Write `run.json` and the items, unless they contradict those of earlier jobs."""
        # Identical items need no comparing, and so can replace a damaged copy.
        started = any((folder / name).exists() for name in (ITEMS_FILE, Results.PARTS_FOLDER))
        if started and _describe(items) != info.get("items"):
            items = _larger(folder, read_items(folder), items)
        # `run.json` comes first, since it is what marks the folder as a run.
        write_json(folder / INFO_FILE, info | {"items": _describe(items)})
        write_parquet(folder / ITEMS_FILE, pa.Table.from_pandas(items, preserve_index=False))


def not_shared(folder: Path) -> DlmjaxError:
    return DlmjaxError(f"{folder} must be on a file system that all processes share")


def _extended_cells(
    folder: Path, stored: list[dict], cells: Sequence[CellLike], defaults: dict[str, Any]
) -> list[dict]:
    """The stored cells and then the new ones. A rule whose code was edited is refused."""
    known, given = ([_settings(cell, defaults) for cell in each] for each in (stored, cells))
    then, now = _hashed_labels(known), _hashed_labels(given)
    for name in {name for name, _ in then - now} & {name for name, _ in now - then}:
        raise changed(folder, f"code for the rule {name}")
    for cell in given:
        if cell not in known:
            known.append(cell)
    return known


def _hashed_labels(cells: list[dict]) -> set[tuple[str, ...]]:
    labels = (str(cell[name]) for cell in cells for name in RULE_FIELDS)
    return {found.groups() for found in map(_HASHED_LABEL.match, labels) if found}


def _larger(folder: Path, stored: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
    """Whichever set of items holds the other unchanged."""
    fewer, more = sorted([stored, items], key=len)
    found = positions(fewer, more)
    if (found < 0).any():
        category, number = fewer[KEY].iloc[found.argmin()]
        raise changed(folder, f"data ({category} {number} is in only one)")
    content = content_columns(stored, items)
    before, after = (
        each.reindex(columns=content).fillna("").to_numpy() for each in (fewer, more.iloc[found])
    )
    for row, column in np.argwhere(before != after)[:1]:
        category, number = fewer[KEY].iloc[row]
        raise changed(folder, f"data (the {content[column]} of {category} {number})")
    if len(items) < len(stored):
        notice(f"{folder} already has {len(stored):,} items; its scores cover them all")
    return more


def _updated_notes(stored: dict[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge notes. Seen scenarios accumulate, as stored items keep an earlier job's names."""
    updated = stored | dict(notes)
    then, now = ((each.get("adapter") or {}).get("scenarios_seen") for each in (stored, updated))
    if then and now is not None:
        updated["adapter"] = updated["adapter"] | {"scenarios_seen": sorted({*then, *now})}
    return updated


def _describe(items: pd.DataFrame) -> dict[str, Any]:
    content = items[[*KEY, *content_columns(items)]].fillna("").to_numpy().ravel()
    return {"count": len(items), "sha256": stable_hash(*content)}


def _settings(cell: CellLike, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return complete_cell(cell.as_dict() if isinstance(cell, Sampler) else cell, defaults)
