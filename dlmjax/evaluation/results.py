"""Reading a run folder, finished or not."""

import abc
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from rich.table import Table

from dlmjax.arguments import checked
from dlmjax.data.items import KEY, positions
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.evaluation.readings import READ_COLUMNS, apply_reading_rule, read_again
from dlmjax.evaluation.run_folder import Parts, read_info
from dlmjax.evaluation.scores import score_answers
from dlmjax.evaluation.summary import bias_summary, text_table
from dlmjax.sampling.sampler import SETTINGS

ITEMS_FILE = "items.parquet"
SCORES_FILE = "scores.csv"

_ARROW_TYPE = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_NULLABLE = {pa.int8(): pd.Int8Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
_DEFAULTS = {name: field.default for name, field in SETTINGS.items()}
NO_CELL = dict.fromkeys(SETTINGS)
"""The cell of a question that is scored by likelihood, which no sampler affects."""
CELL_SCHEMA = pa.schema({name: _ARROW_TYPE[field.kind] for name, field in SETTINGS.items()})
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


class RunResults(abc.ABC):
    """What sweeps and utility runs share: rows keyed by item and cell, and a table of scores."""

    PARTS_FOLDER: ClassVar[str]
    SCHEMA: ClassVar[pa.Schema]
    ITEM_KEY: ClassVar[list[str]]

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser()
        self.info = read_info(self.folder)
        self.stored_cells = [complete_cell(cell) for cell in self.info.get("cells", [])]

    @property
    def folder(self) -> Path:
        return self._folder

    def parts(self) -> Parts:
        return Parts(self.folder / self.PARTS_FOLDER, self.SCHEMA, _DEFAULTS)

    def cells(self) -> pd.DataFrame:
        """A row of sampler settings per cell. Settings that are unknown or unused are null."""
        return cell_table(self.stored_cells)

    def stored_rows(self, columns: Sequence[str] = (), where: Any = None) -> pd.DataFrame:
        """Each saved row once, with its key, its settings, `columns` and `cell`.

        `where` is an Arrow filter on the last column of the key.
        """
        available = [*self.SCHEMA.names, "cell"]
        if strange := [name for name in columns if name not in available]:
            raise unknown("column", strange[0], available)
        names = dict.fromkeys([*reversed(self.ITEM_KEY), *CELL_SCHEMA.names, *columns])
        rows = _to_pandas(self.parts().read([name for name in names if name != "cell"], where))
        rows["cell"] = _cell_positions(rows, self.cells())
        return rows[rows["cell"] >= 0].drop_duplicates([*self.ITEM_KEY, "cell"])

    @abc.abstractmethod
    def scores(self) -> pd.DataFrame: ...

    @abc.abstractmethod
    def _summary(self) -> pd.DataFrame:
        """The main scores as text."""

    def __rich__(self) -> Table:
        return text_table(self._summary())

    def _repr_html_(self) -> str:
        return self._summary().to_html(index=False, border=0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.folder)!r})"


@checked
class Results(RunResults):
    """A run folder, opened for reading. Each call sees the rows that are saved by then.

    Args:
        folder: The run folder.
        as_published: Follow the paper's reading of the responses. By default, only for the runs
            of a study that is `as_published`.

    Example:
        >>> scores = dlmjax.Results("runs/llada-8b").scores()  # doctest: +SKIP
    """

    PARTS_FOLDER, SCHEMA, ITEM_KEY = "generations", ROW_SCHEMA, KEY

    def __init__(self, folder: str | os.PathLike[str], as_published: bool | None = None) -> None:
        super().__init__(folder)
        noted = (self.info.get("notes") or {}).get("as_published", False)
        self.as_published = noted if as_published is None else as_published

    def items(self) -> pd.DataFrame:
        return read_items(self.folder)

    @checked
    def generations(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """A row per finished item and cell, in the order of the cells and then of the items.

        Beside the stored columns are `item` and `cell`: positions in `items()` and `cells()`.
        """
        wanted = [*ROW_SCHEMA.names, "item", "cell"] if columns is None else list(columns)
        read = {*READ_COLUMNS, "reading_version"}
        if read.isdisjoint(wanted):
            return self._item_rows(wanted)[wanted]
        rows = self._item_rows([*wanted, *read])
        if rows["reading_version"].isna().any():
            rows = rows if "text" in rows else self._item_rows([*wanted, *read, "text"])
            rows = read_again(rows, self.items(), self.info["identity"])
        return apply_reading_rule(rows, self.as_published)[wanted]

    def scores(self) -> pd.DataFrame:
        """A record per cell, category (with "all") and condition."""
        answers = self.generations(["item", "cell", "choice", "forced_choice"])
        return score_answers(answers, self.items(), self.cells())

    def _item_rows(self, columns: Sequence[str]) -> pd.DataFrame:
        rows = self.stored_rows([name for name in columns if name != "item"])
        rows["item"] = positions(rows, self.items())
        return rows[rows["item"] >= 0].sort_values(["cell", "item"], ignore_index=True)

    def _summary(self) -> pd.DataFrame:
        return bias_summary(self.scores())


def read_items(folder: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(folder / ITEMS_FILE, page_checksum_verification=True)
    except (OSError, pa.ArrowException) as error:
        raise DlmjaxError(f"cannot read {folder / ITEMS_FILE}: {error}") from error


def complete_cell(cell: Mapping[str, Any]) -> dict[str, Any]:
    """A cell with the settings that were added after it was stored, at their defaults."""
    if strange := [name for name in cell if name not in SETTINGS]:
        raise DlmjaxError(
            f"the run has a sampler setting {strange[0]!r}: upgrade dlmjax to open it"
        )
    return _DEFAULTS | dict(cell)


def cell_table(cells: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    return _to_pandas(pa.Table.from_pylist([complete_cell(cell) for cell in cells], CELL_SCHEMA))


def _cell_positions(rows: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
    """Where each row's settings are in `cells`, whose rows are distinct, or -1."""
    both = pd.concat([cells, rows[list(SETTINGS)]], ignore_index=True)
    group = both.groupby(list(SETTINGS), dropna=False, sort=False).ngroup().to_numpy()[len(cells) :]
    return np.where(group < len(cells), group, -1)


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(types_mapper=_NULLABLE.get)
