"""Reading a utility run, finished or not. This needs neither JAX nor the harness."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
from rich import box
from rich.table import Table
from rich.text import Text

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.evaluation.results import CELL_SCHEMA, cell_positions, cell_table, complete_cell
from dlmjax.evaluation.run_folder import INFO_FILE, UTILITY, Parts, is_utility_run, read_info
from dlmjax.evaluation.summary import varying_settings
from dlmjax.sampling.sampler import SETTINGS
from dlmjax.terminal import printable

KIND = UTILITY
ALL_SUBTASKS = "all"
NO_CELL = dict.fromkeys(SETTINGS)
"""The cell of a question that is answered by likelihood, which no sampler affects."""

QUESTION_KEY = ["task", "subtask", "question"]
_SCORE_COLUMNS = ["task", "subtask", "cell", "metric", "filter", "headline", "n", "value"]
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
_SCHEMA = pa.schema(
    [
        ("task", pa.string()),
        ("subtask", pa.string()),
        ("question", pa.int64()),
        ("digest", pa.string()),
        *CELL_SCHEMA,
        ("texts", pa.list_(pa.string())),
        ("log_likelihoods", pa.list_(pa.float64())),
        ("metrics", pa.string()),
        ("points", pa.float64()),
        ("out_of", pa.float64()),
        ("forwards", pa.int64()),
        ("tokens_run", pa.int64()),
    ]
)


def utility_folder(folder: str | os.PathLike[str]) -> Path:
    """The folder itself or, if it holds a sweep, the place for utility results inside it."""
    path = Path(folder).expanduser()
    is_inside = (path / INFO_FILE).is_file() or is_utility_run(path / KIND)
    return path / KIND if is_inside and not is_utility_run(path) else path


def answer_parts(folder: Path) -> Parts:
    return Parts(folder / "answers", _SCHEMA, complete_cell({}))


class UtilityResults:
    """A utility run, opened for reading. A sweep's folder stands for the one inside it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._given = folder
        if not is_utility_run(self.folder):
            raise DlmjaxError(f"{folder} holds no utility run")
        self.info = read_info(self.folder)
        self.cells = [complete_cell(cell) for cell in self.info["cells"]]

    @property
    def folder(self) -> Path:
        """Found anew each time, since a sweep into the same folder moves the results inside it."""
        return utility_folder(self._given)

    def answers(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """A row per finished question and cell. `cell` is a position in `cells`."""
        available = [*_SCHEMA.names, "cell"]
        wanted = list(available if columns is None else columns)
        if strange := [name for name in wanted if name not in available]:
            raise unknown("column", strange[0], available)
        stored = [name for name in _SCHEMA.names if name in {*QUESTION_KEY, *SETTINGS, *wanted}]
        rows = answer_parts(self.folder).read(stored).to_pandas(types_mapper=_NULLABLE.get)
        rows["cell"] = cell_positions(rows, cell_table(self.cells))
        order = ["task", "cell", "subtask", "question"]
        rows = rows[rows["cell"] >= 0].drop_duplicates(order)
        return rows.sort_values(order, ignore_index=True)[wanted]

    def scores(self) -> pd.DataFrame:
        """The harness's metrics: a record per task, subtask (with "all"), cell and metric."""
        tasks = self.info["tasks"].values()
        records = [record for task in tasks for record in task.get("scores", [])]
        scores = pd.DataFrame(records, columns=_SCORE_COLUMNS).astype({"cell": int})
        return scores.join(cell_table(self.cells), on="cell")

    def __rich__(self) -> Table:
        summary = self._summary()
        table = Table(*summary.columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in summary.to_numpy():
            table.add_row(*(Text(printable(value)) for value in row))
        return table

    def _repr_html_(self) -> str:
        return self._summary().to_html(index=False, border=0)

    def __repr__(self) -> str:
        return f"UtilityResults({str(self.folder)!r})"

    def _summary(self) -> pd.DataFrame:
        """Each task's headline score, or all its scores if it has none, as text."""
        scores = self.scores()
        scores = scores[scores["subtask"] == ALL_SUBTASKS]
        shown = scores[scores["headline"] | ~scores.groupby("task")["headline"].transform("any")]
        axes = varying_settings(shown.dropna(subset="window"))  # a likelihood has no settings
        text = shown[["task", *axes, "metric", "n"]].astype("string").fillna("-")
        summary = text.assign(score=shown["value"].map("{:.3f}".format))
        return summary.rename(columns=lambda name: name.replace("_", " "))
