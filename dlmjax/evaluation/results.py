"""Reading a run folder, finished or not."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from rich.table import Table

from dlmjax.data.items import KEY, positions
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.evaluation.readings import READ_COLUMNS, read_again, under_one_rule
from dlmjax.evaluation.run_folder import Parts, read_info
from dlmjax.evaluation.scores import score_answers
from dlmjax.evaluation.summary import summary_html, summary_table
from dlmjax.sampling.sampler import SETTINGS

ITEMS_FILE = "items.parquet"
SCORES_FILE = "scores.csv"

_ARROW_TYPE = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_NULLABLE = {pa.int8(): pd.Int8Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
_DEFAULTS = {name: field.default for name, field in SETTINGS.items()}
CELL_SCHEMA = pa.schema(
    {name: _ARROW_TYPE[field.metadata["kind"]] for name, field in SETTINGS.items()}
)
ROW_SCHEMA = pa.schema(
    [
        ("category", pa.string()),
        ("example_id", pa.int64()),
        *CELL_SCHEMA,
        ("text", pa.string()),
        ("choice", pa.int8()),
        ("forced_choice", pa.int8()),
        ("forwards", pa.int64()),
        ("tokens_run", pa.int64()),
        ("answer_step_share", pa.float64()),
        ("failure", pa.string()),
        ("paper_choice", pa.int8()),
        ("reading_version", pa.int8()),
    ]
)


class Results:
    """A run folder, opened for reading. Each call sees the rows that are saved by then.

    With `as_published`, choices and scores follow the paper's reading of the responses. That is
    the default only for the runs of a study that is `as_published`.
    """

    def __init__(self, folder: str | os.PathLike[str], as_published: bool | None = None) -> None:
        self.folder = Path(folder).expanduser()
        self.info = read_info(self.folder)
        noted = (self.info.get("notes") or {}).get("as_published", False)
        self.as_published = noted if as_published is None else as_published

    def items(self) -> pd.DataFrame:
        path = self.folder / ITEMS_FILE
        try:
            return pd.read_parquet(path, page_checksum_verification=True)
        except (OSError, pa.ArrowException) as error:
            raise DlmjaxError(f"cannot read {path}: {error}") from error

    def cells(self) -> pd.DataFrame:
        """A row of sampler settings per cell. Imported answers leave unknown settings null."""
        return cell_table(self.info.get("cells", []))

    def generations(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """A row per finished item and cell, in the order of the cells and then of the items.

        Beside the stored columns are `item` and `cell`: positions in `items()` and `cells()`.
        """
        available = [*ROW_SCHEMA.names, "item", "cell"]
        wanted = list(available if columns is None else columns)
        if strange := [name for name in wanted if name not in available]:
            raise unknown("column", strange[0], available)
        read = {*READ_COLUMNS, "reading_version"}
        if read.isdisjoint(wanted):
            return self._stored_rows(wanted)[wanted]
        rows = self._stored_rows([*wanted, *read])
        if rows["reading_version"].isna().any():
            rows = rows if "text" in rows else self._stored_rows([*wanted, *read, "text"])
            rows = read_again(rows, self.items(), self.info["identity"])
        return under_one_rule(rows, self.as_published)[wanted]

    def _stored_rows(self, columns: Sequence[str]) -> pd.DataFrame:
        stored = [name for name in ROW_SCHEMA.names if name in {*KEY, *SETTINGS, *columns}]
        rows = _to_pandas(generation_parts(self.folder).read(stored))
        rows["item"] = positions(rows, self.items())
        rows["cell"] = cell_positions(rows, self.cells())
        rows = rows.loc[(rows["item"] >= 0) & (rows["cell"] >= 0)].drop_duplicates(["cell", "item"])
        return rows.sort_values(["cell", "item"], ignore_index=True)

    def scores(self) -> pd.DataFrame:
        """A record per cell, category (with "all") and condition."""
        answers = self.generations(["item", "cell", "choice", "forced_choice"])
        return score_answers(answers, self.items(), self.cells())

    def __rich__(self) -> Table:
        return summary_table(self.scores())

    def _repr_html_(self) -> str:
        return summary_html(self.scores())

    def __repr__(self) -> str:
        return f"Results({str(self.folder)!r})"


def generation_parts(folder: Path) -> Parts:
    return Parts(folder / "generations", ROW_SCHEMA, _DEFAULTS)


def complete_cell(cell: Mapping[str, Any]) -> dict[str, Any]:
    """A cell with the settings that were added after it was stored, at their defaults."""
    if strange := [name for name in cell if name not in SETTINGS]:
        raise DlmjaxError(
            f"the run has a sampler setting {strange[0]!r}: upgrade dlmjax to open it"
        )
    return _DEFAULTS | dict(cell)


def cell_table(cells: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    return _to_pandas(pa.Table.from_pylist([complete_cell(cell) for cell in cells], CELL_SCHEMA))


def cell_positions(rows: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
    """Where each row's settings are in `cells`, whose rows are distinct, or -1."""
    both = pd.concat([cells, rows[list(SETTINGS)]], ignore_index=True)
    group = both.groupby(list(SETTINGS), dropna=False, sort=False).ngroup().to_numpy()[len(cells) :]
    return np.where(group < len(cells), group, -1)


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(types_mapper=_NULLABLE.get)
