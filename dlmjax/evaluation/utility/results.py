"""Reading a utility run, finished or not. This needs neither JAX nor the harness."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.results import CELL_SCHEMA, RunResults
from dlmjax.evaluation.run_folder import INFO_FILE, UTILITY, is_utility_run
from dlmjax.evaluation.summary import Summary, varying_settings

ALL_SUBTASKS = "all"
QUESTION_KEY = ["task", "subtask", "question"]
_SCORE_COLUMNS = ["task", "subtask", "cell", "metric", "filter", "headline", "n", "value"]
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
    is_inside = (path / INFO_FILE).is_file() or is_utility_run(path / UTILITY)
    return path / UTILITY if is_inside and not is_utility_run(path) else path


@checked
class UtilityResults(RunResults):
    """A utility run, opened for reading.

    Args:
        folder: The run's folder, or that of the sweep that holds it.

    Example:
        >>> scores = dlmjax.UtilityResults("runs/llada-8b-utility").scores()  # doctest: +SKIP
    """

    PARTS_FOLDER, SCHEMA, ITEM_KEY = "answers", _SCHEMA, QUESTION_KEY

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not is_utility_run(utility_folder(folder)):
            raise DlmjaxError(f"{folder} holds no utility run")
        super().__init__(folder)

    @property
    def folder(self) -> Path:
        """Found anew each time, since a sweep into the same folder moves the results inside it."""
        return utility_folder(self._folder)

    @checked
    def answers(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """A row per finished question and cell. `cell` is a position in `cells()`."""
        wanted = [*_SCHEMA.names, "cell"] if columns is None else list(columns)
        order = ["task", "cell", "subtask", "question"]
        return self.stored_rows(wanted).sort_values(order, ignore_index=True)[wanted]

    def scores(self) -> pd.DataFrame:
        """The harness's metrics: a record per task, subtask (with "all"), cell and metric."""
        tasks = self.info.get("tasks", {}).values()
        records = [record for task in tasks for record in task.get("scores", [])]
        scores = pd.DataFrame(records, columns=_SCORE_COLUMNS).astype({"cell": int})
        return scores.join(self.cells(), on="cell")

    def _summary(self) -> Summary:
        """Each task's headline score, or all its scores if it has none, as text."""
        scores = self.scores()
        scores = scores[scores["subtask"] == ALL_SUBTASKS]
        shown = scores[scores["headline"] | ~scores.groupby("task")["headline"].transform("any")]
        axes = varying_settings(shown.dropna(subset="window"))  # a likelihood has no settings
        text = shown[["task", *axes, "metric", "n"]].astype("string").fillna("-")
        table = text.assign(score=shown["value"].map("{:.3f}".format))
        return Summary({"": table}, ["task", *axes, "metric"])
