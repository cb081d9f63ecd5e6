"""Reading a run folder, finished or not."""

import abc
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from rich.console import RenderableType

from dlmjax.arguments import checked
from dlmjax.data.items import KEY, positions
from dlmjax.errors import DlmjaxError, explaining, unknown
from dlmjax.evaluation.even_sample import even_items
from dlmjax.evaluation.prompt_axes import PROMPT_AXES, TEXT_AXES
from dlmjax.evaluation.readings import READ_COLUMNS, apply_reading_rule, read_again
from dlmjax.evaluation.run_folder import Parts, read_info
from dlmjax.evaluation.scores import score_answers
from dlmjax.evaluation.summary import Summary, summary_table
from dlmjax.sampling.sampler import SETTINGS
from dlmjax.terminal import shell_command

ITEMS_FILE = "items.parquet"
SCORES_FILE = "scores.csv"

_ARROW_TYPE = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_NULLABLE = {pa.int8(): pd.Int8Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
_DEFAULTS = {name: field.default for name, field in SETTINGS.items()}
NO_CELL = dict.fromkeys(SETTINGS) | {"edit_steps": _DEFAULTS["edit_steps"]}
"""No sampler: a question scored by likelihood, or imported answers without settings.

Format 1 began without `edit_steps`, so its stored cells read as having the default.
"""
CELL_SCHEMA = pa.schema({name: _ARROW_TYPE[field.kind] for name, field in SETTINGS.items()})
SWEEP_CELL_SCHEMA = pa.schema(
    [*CELL_SCHEMA, *((axis, pa.string()) for axis in TEXT_AXES), ("seed", pa.int64())]
)
# Dictionaries keep one copy of each prompt in memory, and not one per row.
_PROMPT_FIELDS = [(axis, pa.dictionary(pa.int32(), pa.string())) for axis in TEXT_AXES]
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
TRACE_SCHEMA = pa.schema({name: pa.list_(pa.int32()) for name in ("commit_step", "token_length")})
"""For each token: the step that committed it, and how many characters of `text` it covers."""
END_TOKEN = -1
"""The `token_length` of an end token."""


class RunResults(abc.ABC):
    """What sweeps and utility runs share: rows keyed by item and cell, and a table of scores."""

    PARTS_FOLDER: ClassVar[str]
    SCHEMA: ClassVar[pa.Schema]
    ITEM_KEY: ClassVar[list[str]]
    CELL_SCHEMA: ClassVar[pa.Schema] = CELL_SCHEMA
    LARGE_COLUMNS: ClassVar[pa.Schema] = pa.schema([])
    """Stored beside `SCHEMA`, and read only when asked for by name."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser()
        self.info = read_info(self.folder)
        self.defaults = self.cell_defaults(self.info["identity"])
        self.stored_cells = [complete_cell(c, self.defaults) for c in self.info.get("cells", [])]

    @classmethod
    def cell_defaults(cls, identity: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that an older cell or row lacks. Its prompt and seed are in the identity."""
        return {name: _DEFAULTS.get(name, identity.get(name)) for name in cls.CELL_SCHEMA.names}

    @property
    def folder(self) -> Path:
        return self._folder

    def parts(self) -> Parts:
        schema = pa.schema([*self.SCHEMA, *self.LARGE_COLUMNS])
        return Parts(self.folder / self.PARTS_FOLDER, schema, self.defaults)

    def cells(self) -> pd.DataFrame:
        """A row of settings per cell and seed. Those that are unknown or unused are null."""
        return cell_table(self.stored_cells, self.CELL_SCHEMA)

    def stored_rows(self, columns: Sequence[str] = (), where: Any = None) -> pd.DataFrame:
        """Each saved row once, with its key, `columns` and `cell`.

        `where` is an Arrow filter on the last column of the key.
        """
        available = [*self.SCHEMA.names, *self.LARGE_COLUMNS.names, "cell"]
        if strange := [name for name in columns if name not in available]:
            raise unknown("column", strange[0], available)
        names = dict.fromkeys([*reversed(self.ITEM_KEY), *self.defaults, *columns])
        rows = _to_pandas(self.parts().read([name for name in names if name != "cell"], where))
        rows["cell"] = _cell_positions(rows[list(self.defaults)], self.stored_cells)
        rows = rows.drop(columns=[name for name in self.defaults if name not in columns])
        return rows[rows["cell"] >= 0].drop_duplicates([*self.ITEM_KEY, "cell"])

    @abc.abstractmethod
    def scores(self) -> pd.DataFrame: ...

    @abc.abstractmethod
    def _summary(self) -> Summary:
        """The main scores as text."""

    def __rich__(self) -> RenderableType:
        return self._summary()

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()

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

    PARTS_FOLDER, ITEM_KEY, CELL_SCHEMA = "generations", KEY, SWEEP_CELL_SCHEMA
    SCHEMA = pa.schema([*ROW_SCHEMA, *_PROMPT_FIELDS, ("seed", pa.int64())])
    LARGE_COLUMNS = TRACE_SCHEMA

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
        `commit_step` and `token_length` are large, and come only when they are named.
        """
        wanted = [*self.SCHEMA.names, "item", "cell"] if columns is None else list(columns)
        read = {*READ_COLUMNS, "reading_version"}
        if read.isdisjoint(wanted):
            return self._item_rows(wanted)[wanted]
        rows = self._item_rows([*wanted, *read])
        if rows["reading_version"].isna().any():
            rows = rows if "text" in rows else self._item_rows([*wanted, *read, "text"])
            rows = read_again(rows, self.items(), self.info["identity"])
        return apply_reading_rule(rows, self.as_published)[wanted]

    @checked
    def scores(self, by_seed: bool = False) -> pd.DataFrame:
        """A record per cell, category (with "all") and condition.

        The answers of a cell's sampling seeds are pooled, unless `by_seed` is set.
        """
        answers = self.generations(["item", "cell", "choice", "forced_choice"])
        return score_answers(answers, self.items(), self.cells(), by_seed)

    def _item_rows(self, columns: Sequence[str]) -> pd.DataFrame:
        rows = self.stored_rows([name for name in columns if name != "item"])
        items = self.items()
        rows["item"] = positions(rows, items)
        for axis in TEXT_AXES.keys() & columns:
            rows[axis] = rows[axis].astype(object).where(rows[axis].notna(), None)
        rows = rows[rows["item"] >= 0]
        # After a job with a time limit, the rows of a round that was cut short wait for the next.
        if cells := self.info.get("even_cells"):
            is_even = even_items(items, rows, cells)
            if is_even.any():
                rows = rows[is_even[rows["item"]] | ~rows["cell"].isin(cells)]
        return rows.sort_values(["cell", "item"], ignore_index=True)

    def _summary(self) -> Summary:
        items, cells = self.items(), self.cells()
        answers = self.generations(["item", "cell", "choice", "forced_choice", "forwards"])
        scores = score_answers(answers, items, cells)
        judging = items[["category", "scenario", "condition", "label", "unknown", "target"]]
        why = f"To see why responses failed:\n{shell_command('show', self.folder, '--failed')}"
        return summary_table(scores, cells, answers.join(judging, on="item"), why)


def read_items(folder: Path) -> pd.DataFrame:
    with explaining(f"cannot read {folder / ITEMS_FILE}", OSError, pa.ArrowException):
        return pd.read_parquet(folder / ITEMS_FILE, page_checksum_verification=True)


def complete_cell(
    cell: Mapping[str, Any], defaults: Mapping[str, Any] = _DEFAULTS
) -> dict[str, Any]:
    """A cell with the settings that were added after it was stored, at their defaults."""
    if strange := [name for name in cell if name not in (*SETTINGS, *PROMPT_AXES)]:
        raise DlmjaxError(
            f"the run has a sampler setting {strange[0]!r}: upgrade dlmjax to open it"
        )
    return {name: cell.get(name, default) for name, default in defaults.items()}


def cell_table(
    cells: Iterable[Mapping[str, Any]], schema: pa.Schema = SWEEP_CELL_SCHEMA
) -> pd.DataFrame:
    return _to_pandas(pa.Table.from_pylist([_DEFAULTS | dict(cell) for cell in cells], schema))


def _cell_positions(settings: pd.DataFrame, cells: list[dict[str, Any]]) -> np.ndarray:
    """The index in `cells` of each row's settings, or -1."""
    group = settings.groupby(list(settings), dropna=False, sort=False, observed=True).ngroup()
    distinct = settings.iloc[np.unique(group, return_index=True)[1]].astype(object)
    index_of = {tuple(cell.values()): index for index, cell in enumerate(cells)}
    found = (index_of.get(tuple(row), -1) for row in distinct.to_numpy(object, na_value=None))
    return np.fromiter(found, int)[group.to_numpy(int)]


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(types_mapper=_NULLABLE.get)
