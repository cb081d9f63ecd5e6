"""The harness's tasks with the paper's settings: loading them, and scoring answers."""

import contextlib
import dataclasses
import difflib
import functools
import io
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean
lazy import langdetect
lazy import nltk

from dlmjax.data.items import stable_hash
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.evaluation.utility.local_data import Documents, read_local

_GSM8K_QUESTION = (
    "Question: {{question}}\nAnswer: Please reason step by step, "
    "and put your final answer within \\boxed{}."
)
_HEADLINES = {"gsm8k": "exact_match,flexible-extract", "ifeval": "inst_level_loose_acc,none"}
# Indexing all of the harness's tasks takes many seconds, so the paper's are looked up here first.
_PAPER_FOLDERS = ("gsm8k", "ifeval", "mmlu/default")
_FEWSHOT_SEED = 1234


@dataclasses.dataclass(frozen=True)
class Question:
    task: Any
    number: int
    requests: list[Instance]
    """A request that the task repeats is listed that many times."""

    @property
    def key(self) -> tuple[str, int]:
        return self.task.task_name, self.number

    @property
    def generates(self) -> bool:
        return self.requests[0].request_type == "generate_until"

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the requests and the right answer."""
        target = self.task.doc_to_target(self.requests[0].doc)
        return stable_hash(target, *(request.args for request in self.requests))[:16]

    def metrics(self, answers: Sequence[Any]) -> dict[str, Any]:
        """The harness's scores for one answer per request, named "metric,filter"."""
        answered: dict[int, Instance] = {}
        for request, answer in zip(self.requests, answers, strict=True):
            blank = dataclasses.replace(request, resps=[], filtered_resps={})
            answered.setdefault(request.idx, blank).resps.append(answer)
        # `apply_filters` works on the task's own list of instances.
        instances = self.task.instances
        instances[:] = answered.values()
        metrics: dict[str, Any] = {}
        with _seeded_globally(str(self.key)):
            self.task.apply_filters()
            for pipeline in instances[0].filtered_resps:
                filtered = [each.filtered_resps[pipeline] for each in instances]
                found = self.task.process_results(instances[0].doc, filtered)
                metrics |= {f"{name},{pipeline}": value for name, value in found.items()}
        return metrics


@dataclasses.dataclass(frozen=True)
class TaskGroup:
    """The harness tasks under one name: a single task, or a group such as MMLU's subjects."""

    name: str
    tasks: dict[str, Any]

    @functools.cached_property
    def headline(self) -> str | None:
        """The score that the report compares. It has to be a mean over questions."""
        if self.name in _HEADLINES:
            return _HEADLINES[self.name]
        first = next(iter(self.tasks.values()))
        means = (name for name, average in first.aggregation().items() if average is mean)
        pipeline = first.config.filter_list[0]["name"] if first.config.filter_list else "none"
        return next((f"{name},{pipeline}" for name in means), None)

    def aggregate(self, subtask: str, metric: str, values: list[Any]) -> Any:
        task = self.tasks.get(subtask) or next(iter(self.tasks.values()))
        return task.aggregation().get(metric.rpartition(",")[0], mean)(values)

    def questions(self, render: Callable[..., str] | None, limit: int | None) -> list[Question]:
        """The first `limit` questions of each task, through the chat template `render`."""
        questions = []
        for task in self.tasks.values():
            task.set_fewshot_seed(_FEWSHOT_SEED)
            # The harness draws a progress bar for every task.
            with contextlib.redirect_stderr(io.StringIO()), _seeded_globally(task.task_name):
                task.build_all_requests(
                    limit=limit,
                    apply_chat_template=render is not None,
                    fewshot_as_multiturn=render is not None,
                    chat_template=render,
                )
            for number, own in itertools.groupby(task.instances, lambda each: each.doc_id):
                requests = [request for request in own for _ in range(request.repeats)]
                questions.append(Question(task, number, requests))
        return questions


def load_task_group(name: str, data: Path | None = None) -> TaskGroup:
    """A task, group or tag of the harness, or a task's YAML file.

    The paper's three come from the folder `data` if it is given. All else is fetched as the
    harness does it.
    """
    if name == "ifeval":
        _prepare_ifeval()
    spec: str | dict[str, Any] = name
    manager = _manager(_PAPER_FOLDERS)
    is_mmlu = name.startswith("mmlu") and name in manager.task_index
    if name in _HEADLINES or is_mmlu:
        members = {name: {}} if data is None else _local_members(name, data, manager.all_tasks)
        changes = {"num_fewshot": 0} | ({"doc_to_text": _GSM8K_QUESTION} if name == "gsm8k" else {})
        tasks = [{"task": member, **own, **changes} for member, own in members.items()]
        spec = name if is_mmlu and data is None else {"group": "paper", "task": tasks}
    elif name.lower().endswith(".yaml"):
        if not Path(name).is_file():
            raise DlmjaxError(f"no task file at {name}")
    elif name not in (manager := _manager(("",))).task_index:
        raise unknown("task", name, _near(name, manager.all_tasks))
    try:
        loaded = manager.load([spec])["tasks"]
    except Exception as error:  # a task's own code and its download can raise anything
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        hint = "; give its files with --data" if name in _HEADLINES or is_mmlu else ""
        raise DlmjaxError(f"cannot load {name}: {reason}{'' if data else hint}") from error
    for task in loaded.values():
        if getattr(task, "UNSAFE_CODE", False):
            raise DlmjaxError(f"{task.task_name} runs code that the model writes, so it is refused")
        if getattr(task, "MULTIMODAL", False):
            raise DlmjaxError(f"{task.task_name} needs images or sound")
    return TaskGroup(Path(name).stem if name.lower().endswith(".yaml") else name, loaded)


def _local_members(name: str, folder: Path, known: list[str]) -> dict[str, dict[str, Any]]:
    def settings(documents: Documents) -> dict[str, Any]:
        splits = {"test": datasets.Dataset.from_list(documents)}
        unused = dict.fromkeys(["training_split", "fewshot_split", "fewshot_config"])
        return {"custom_dataset": lambda **_: splits, "test_split": "test", **unused}

    members = read_local(name, folder)
    if strange := members.keys() - set(known):
        raise unknown("MMLU subject", min(strange), _near(min(strange), known))
    return {member: settings(documents) for member, documents in members.items()}


def _near(name: str, known: list[str]) -> list[str]:
    """Thousands of names are too many to list in an error."""
    return difflib.get_close_matches(name.lower(), known) or ["gsm8k", "ifeval", "mmlu", "..."]


@functools.cache
def _manager(folders: tuple[str, ...]) -> Any:
    root = Path(lm_eval.tasks.__file__).parent
    paths = [root / folder for folder in folders]
    return lm_eval.tasks.TaskManager(include_path=paths, include_defaults=False)


def _prepare_ifeval() -> None:
    """Look for NLTK's data first: importing the task would try to download it, and carry on."""
    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        raise DlmjaxError(
            "ifeval needs NLTK's sentence tokenizer: run `python -m nltk.downloader punkt_tab`, "
            "or set NLTK_DATA to a folder that holds tokenizers/punkt_tab"
        ) from None
    # Unseeded, it can name a different language for the same text.
    langdetect.DetectorFactory.seed = 0


@contextlib.contextmanager
def _seeded_globally(seed: str) -> Iterator[None]:
    """Tasks draw from `random`: IFEval does when it rejects an instruction's argument."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
