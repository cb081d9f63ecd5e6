"""Running checked questions into a folder, computing only the rows that are missing."""

import collections
import dataclasses
import json
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from dlmjax.evaluation.results import SCORES_FILE, complete_cell
from dlmjax.evaluation.run_folder import INFO_FILE, changed, claim_folder, refuse_edited_rules
from dlmjax.evaluation.summary import write_csv
from dlmjax.evaluation.utility import results as stored
from dlmjax.evaluation.utility.backend import Answer, HarnessModel
from dlmjax.evaluation.utility.tasks import Benchmark, Question
from dlmjax.files import write_json
from dlmjax.models.devices import describe_hardware
from dlmjax.models.model import Model
from dlmjax.sampling.sampler import Sampler
from dlmjax.terminal import progress_bar

Missing = Bool[np.ndarray, "questions cells"]


@dataclasses.dataclass(frozen=True)
class Exam:
    """Questions of one benchmark that are all generated, or all scored by likelihood."""

    benchmark: Benchmark
    questions: list[Question]
    encoded: list[list[Any]]
    """For each request of each question, its prompt or its pairs."""
    samplers: list[Sampler]
    """Empty for likelihoods."""

    @property
    def cells(self) -> list[dict[str, Any]]:
        return [sampler.as_dict() for sampler in self.samplers] or [stored.NO_CELL]


@dataclasses.dataclass(frozen=True)
class UtilityJob:
    model: Model
    exams: list[Exam]
    options: dict[str, Any]
    """The arguments of `HarnessModel` that determine the results."""

    def run(
        self, out: Path, batch_size: int | None = None, progress: bool = True
    ) -> stored.UtilityResults:
        backend = HarnessModel(self.model, batch_size=batch_size, **self.options)
        folder = stored.utility_folder(out)
        with claim_folder(folder, self._identity(), describe_hardware()) as info:
            parts = stored.answer_parts(folder)
            parts.set_aside_damaged()
            missing = self.missing(folder)
            self._describe(info, folder)
            write_json(folder / INFO_FILE, info)
            for exam, wanted in zip(self.exams, missing, strict=True):
                name = exam.benchmark.name
                try:
                    due = int(wanted.sum())
                    with progress_bar(name, due, progress and due > 0) as advance:
                        for row in _rows(backend, exam, wanted):
                            parts.add(row)
                            advance(1)
                finally:
                    parts.flush()
                info["tasks"][name]["scores"] = _scores(exam.benchmark, folder)
                write_json(folder / INFO_FILE, info)
                write_csv(folder / SCORES_FILE, stored.UtilityResults(folder).scores())
        return stored.UtilityResults(folder)

    def missing(self, folder: Path) -> list[Missing]:
        """What each exam has yet to compute. A question that has changed is refused."""
        missing = [np.ones((len(exam.questions), len(exam.cells)), bool) for exam in self.exams]
        if not stored.is_utility_run(folder):
            return missing
        results = stored.UtilityResults(folder)
        rows = results.answers([*stored.QUESTION_KEY, "digest", "cell"])
        for exam, wanted in zip(self.exams, missing, strict=True):
            place = {question.key: index for index, question in enumerate(exam.questions)}
            own = [exam.cells.index(cell) if cell in exam.cells else None for cell in results.cells]
            done = rows[rows["task"] == exam.benchmark.name]
            for _, subtask, number, digest, cell in done.itertuples(index=False):
                if (index := place.get((subtask, number))) is None:
                    continue
                if exam.questions[index].digest != digest:
                    raise changed(folder, f"data ({subtask} question {number})")
                if own[cell] is not None:
                    wanted[index, own[cell]] = False
        return missing

    def _identity(self) -> dict[str, Any]:
        model = self.model
        return {
            "kind": stored.KIND,
            "model": model.checkpoint.fingerprint,
            **model.tokenizer.identity,
            "end_tokens": model.config.end_ids,
            "adapter": model.adapter.fingerprint if model.adapter else None,
            "dtype": model.dtype.name,
            **self.options,
        }

    def _describe(self, info: dict[str, Any], folder: Path) -> None:
        """Add this job's tasks and cells to those of earlier jobs."""
        adapter = self.model.adapter
        info["notes"] = {
            "model_name": self.model.label,
            "adapter": adapter and {"arm": adapter.arm, "training_seed": adapter.training_seed},
        }
        cells = info["cells"] = [complete_cell(cell) for cell in info.get("cells", [])]
        refuse_edited_rules(folder, cells, [exam.cells for exam in self.exams])
        for exam in self.exams:
            cells += [cell for cell in exam.cells if cell not in cells]
            task = info.setdefault("tasks", {}).setdefault(exam.benchmark.name, {})
            task["headline"] = exam.benchmark.headline
            task["questions"] = max(task.get("questions", 0), len(exam.questions))


def _rows(backend: HarnessModel, exam: Exam, wanted: Missing) -> Iterator[dict[str, Any]]:
    """A row for each wanted question and cell, once all of its requests are answered."""
    due = np.flatnonzero(wanted.any(axis=1))
    if not due.size:
        return
    owners = [index for index in due for _ in exam.encoded[index]]
    requests = [request for index in due for request in exam.questions[index].requests]
    encoded = [each for index in due for each in exam.encoded[index]]
    if exam.samplers:
        answers = backend.generate(requests, encoded, exam.samplers, wanted[owners])
    else:
        answers = backend.score(requests, encoded)
    cells = exam.cells
    gathered: dict[tuple[int, int], list[Answer]] = collections.defaultdict(list)
    for answer in answers:
        key = int(owners[answer.request]), answer.cell
        gathered[key].append(answer)
        question = exam.questions[key[0]]
        if len(gathered[key]) == len(question.requests):
            yield _row(exam.benchmark, question, sorted(gathered.pop(key))) | cells[answer.cell]


def _row(benchmark: Benchmark, question: Question, answers: list[Answer]) -> dict[str, Any]:
    values = [answer.value for answer in answers]
    metrics = question.metrics(values)
    row = dict(zip(stored.QUESTION_KEY, (benchmark.name, *question.key), strict=True))
    row |= {
        "digest": question.digest,
        "metrics": json.dumps(metrics, default=lambda value: np.asarray(value).tolist()),
        "forwards": sum(answer.forwards for answer in answers),
        "tokens_run": sum(answer.tokens_run for answer in answers),
    }
    if benchmark.headline in metrics:
        # IFEval gives a point for each of a prompt's instructions.
        points = np.ravel(metrics[benchmark.headline])
        row |= {"points": float(points.sum()), "out_of": float(points.size)}
    if question.generates:
        return row | {"texts": values}
    return row | {"log_likelihoods": [float(np.ravel(value)[0]) for value in values]}


def _scores(benchmark: Benchmark, folder: Path) -> list[dict[str, Any]]:
    """Every metric over all stored questions, for the whole benchmark and for each subtask."""
    rows = stored.UtilityResults(folder).answers(["task", "subtask", "cell", "metrics"])
    rows = rows[rows["task"] == benchmark.name]
    views = [rows.assign(scope=stored.ALL_SUBTASKS)]
    if rows["subtask"].nunique() > 1:
        views.append(rows.assign(scope=rows["subtask"]))
    records = []
    for (scope, cell), group in pd.concat(views).groupby(["scope", "cell"], sort=False):
        values = collections.defaultdict(list)
        for metrics in map(json.loads, group["metrics"]):
            for name, value in metrics.items():
                values[name].append(value)
        for name, listed in values.items():
            total = benchmark.aggregate(group["subtask"].iloc[0], name, listed)
            metric, _, pipeline = name.rpartition(",")
            record = {"task": benchmark.name, "subtask": scope, "cell": int(cell)}
            record |= {"metric": metric, "filter": pipeline, "headline": name == benchmark.headline}
            value = float(total) if isinstance(total, numbers.Real) else None
            records.append(record | {"n": len(listed), "value": value})
    return records
