"""The rows of a utility run: the harness's requests answered, and scored by its metrics."""

import collections
import dataclasses
import json
import numbers
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.run_folder import INFO_FILE, UTILITY
from dlmjax.evaluation.runner import Rows, Stage, run_stages
from dlmjax.evaluation.store import Missing, RunStore
from dlmjax.evaluation.utility.backend import HarnessModel, RequestResult
from dlmjax.evaluation.utility.results import (
    ALL_SUBTASKS,
    QUESTION_KEY,
    UtilityResults,
    utility_folder,
)
from dlmjax.evaluation.utility.tasks import Question, TaskGroup
from dlmjax.files import changed, write_json
from dlmjax.models.model import Model


class UtilityStore(RunStore):
    """A utility run stores no items: each row has a digest of its question instead."""

    READER = UtilityResults

    @classmethod
    def _save_description(cls, folder: Path, info: dict[str, Any], items: pd.DataFrame) -> None:
        if (folder / INFO_FILE).exists():
            both = items.merge(UtilityResults(folder).stored_rows(["digest"]), on=QUESTION_KEY)
            for row in both[both["digest_x"] != both["digest_y"]].itertuples():
                raise changed(folder, f"data ({row.subtask} question {row.question})")
        write_json(folder / INFO_FILE, info)


@dataclasses.dataclass(frozen=True)
class UtilityTask(Stage):
    """Questions of one task that are all generated, or all scored by likelihood."""

    group: TaskGroup
    questions: list[Question]
    encoded: list[list[Any]]
    """For each request of each question, its prompt or its pairs."""
    options: dict[str, Any]
    """The arguments of `HarnessModel` that determine the results."""

    def rows(self, model: Model, missing: Missing, batch_size: int | None) -> Rows:
        backend = HarnessModel(model, batch_size=batch_size, **self.options)
        due = np.flatnonzero(missing.any(axis=1))
        owners = [index for index in due for _ in self.encoded[index]]
        requests = [request for index in due for request in self.questions[index].requests]
        encoded = [each for index in due for each in self.encoded[index]]
        if self.cells:
            answers = backend.generate(requests, encoded, self.cells, missing[owners])
        else:
            answers = backend.score(requests, encoded)
        keys = self.items.to_dict("records")
        gathered: dict[tuple[int, int], list[RequestResult]] = collections.defaultdict(list)
        for answer in answers:
            item, cell = int(owners[answer.request]), answer.cell
            gathered[item, cell].append(answer)
            if len(gathered[item, cell]) == len((question := self.questions[item]).requests):
                yield (
                    cell,
                    keys[item] | _row(self.group, question, sorted(gathered.pop((item, cell)))),
                )

    def finish(self, store: RunStore) -> None:
        """Aggregating needs the harness, so the scores are kept in `run.json` for readers."""
        info = store.results.info
        task = info.setdefault("tasks", {}).setdefault(self.name, {})
        task["headline"] = self.group.headline
        task["questions"] = max(task.get("questions", 0), len(self.questions))
        task["scores"] = _scores(self.group, store.folder)
        write_json(store.folder / INFO_FILE, info)
        store.finish()


@dataclasses.dataclass(frozen=True)
class UtilityJob:
    model: Model
    tasks: list[UtilityTask]

    def run(
        self, out: Path, batch_size: int | None = None, progress: bool = True
    ) -> UtilityResults:
        folder, model, adapter = utility_folder(out), self.model, self.model.adapter
        settings = {"kind": UTILITY, **self.tasks[0].options}
        notes = {
            "adapter": adapter and {"arm": adapter.arm, "training_seed": adapter.training_seed}
        }
        run_stages(UtilityStore, folder, model, self.tasks, settings, notes, batch_size, progress)
        return UtilityResults(folder)


def _row(task: TaskGroup, question: Question, answers: list[RequestResult]) -> dict[str, Any]:
    values = [answer.value for answer in answers]
    metrics = question.metrics(values)
    row: dict[str, Any] = {
        "metrics": json.dumps(metrics, default=lambda value: np.asarray(value).tolist()),
        "forwards": sum(answer.forwards for answer in answers),
        "tokens_run": sum(answer.tokens_run for answer in answers),
    }
    if task.headline in metrics:
        # IFEval gives a point for each of a prompt's instructions.
        points = np.ravel(metrics[task.headline])
        row |= {"points": float(points.sum()), "out_of": float(points.size)}
    if question.generates:
        return row | {"texts": values}
    return row | {"log_likelihoods": [float(np.ravel(value)[0]) for value in values]}


def _scores(task: TaskGroup, folder: Path) -> list[dict[str, Any]]:
    """Every metric over all stored questions, for the whole task and for each subtask."""
    rows = UtilityResults(folder).answers(["task", "subtask", "cell", "metrics"])
    rows = rows[rows["task"] == task.name]
    views = [rows.assign(scope=ALL_SUBTASKS)]
    if rows["subtask"].nunique() > 1:
        views.append(rows.assign(scope=rows["subtask"]))
    records = []
    for (scope, cell), group in pd.concat(views).groupby(["scope", "cell"], sort=False):
        values = collections.defaultdict(list)
        for metrics in map(json.loads, group["metrics"]):
            for name, value in metrics.items():
                values[name].append(value)
        for name, listed in values.items():
            total = task.aggregate(group["subtask"].iloc[0], name, listed)
            metric, _, pipeline = name.rpartition(",")
            record = {"task": task.name, "subtask": scope, "cell": int(cell)}
            record |= {"metric": metric, "filter": pipeline, "headline": name == task.headline}
            value = float(total) if isinstance(total, numbers.Real) else None
            records.append(record | {"n": len(listed), "value": value})
    return records
