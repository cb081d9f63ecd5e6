"""`utility`: a model's scores on general benchmarks, in one cell or on a grid."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.grid import Axes, read_axes, resolve_cells
from dlmjax.evaluation.sweeping import default_folder, sweep_cells
from dlmjax.evaluation.utility.likelihood import MASK_SAMPLES
from dlmjax.evaluation.utility.results import QUESTION_KEY, UtilityResults
from dlmjax.models.model import Model, ModelSource, as_model
from dlmjax.sampling.cells import combinations
from dlmjax.sampling.sampler import Sampler
from dlmjax.settings import Count
lazy from dlmjax.evaluation.utility.encoding import RequestEncoder
lazy from dlmjax.evaluation.utility.job import UtilityJob, UtilityTask
lazy from dlmjax.evaluation.utility.tasks import load_task_group

PAPER_TASKS = ("gsm8k", "ifeval", "mmlu")


@checked
def utility(
    model: ModelSource,
    tasks: str | Sequence[str] = PAPER_TASKS,
    *,
    out: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    limit: Count | None = None,
    grid: bool = False,
    cells: Sequence[Sampler] | None = None,
    seed: int = 0,
    samples: Count = MASK_SAMPLES,
    mask_whitespace: bool = False,
    batch_size: int | None = None,
    progress: bool = True,
    **axes: Any,
) -> UtilityResults:
    """Run lm-evaluation-harness tasks, a row per question and cell. The same call resumes.

    Args:
        model: A model, or a name that `load` takes.
        tasks: Names of tasks, or their YAML files; by default the paper's three.
        out: A new folder, or a sweep's; by default runs/MODEL-utility.
        data: A folder with the paper's tasks, to use instead of the hub.
        limit: Questions per task or MMLU subject; by default all.
        grid: Run the cells of a sweep, and not only the paper's one.
        cells: The samplers one by one.
        seed: Seed of every random draw.
        samples: The most masks per continuation, for the likelihood bound.
        mask_whitespace: Also score the white space that ends a context.
        batch_size: Rows in a batch; by default chosen from free memory.
        progress: Show a progress bar.
        **axes: Values of any `Sampler` field.

    Returns:
        The run.

    Example:
        >>> results = dlmjax.utility("llada-8b", "gsm8k", limit=100)  # doctest: +SKIP
    """
    model = as_model(model)
    options = seed, samples, mask_whitespace
    job = prepare_utility(model, tasks, data, limit, grid, cells, read_axes(axes), *options)
    return job.run(Path(out or f"{default_folder(model)}-utility"), batch_size, progress)


def prepare_utility(
    model: Model,
    tasks: str | Sequence[str] = PAPER_TASKS,
    data: str | os.PathLike[str] | None = None,
    limit: Count | None = None,
    grid: bool = False,
    cells: Sequence[Sampler] | None = None,
    axes: Axes | None = None,
    seed: int = 0,
    samples: Count = MASK_SAMPLES,
    mask_whitespace: bool = False,
) -> UtilityJob:
    """Load, encode and check every question. This reads no weights and writes nothing."""
    given = tasks.split(",") if isinstance(tasks, str) else tasks
    names = list(dict.fromkeys(filter(None, (str(name).strip() for name in given))))
    if not names:
        raise DlmjaxError(f"name at least one task, such as {', '.join(PAPER_TASKS)}")
    if cells is not None and (axes or grid):
        raise DlmjaxError("give either `cells` or a grid, not both")
    folder = None if data is None else Path(data).expanduser()
    if folder and not folder.is_dir():
        raise DlmjaxError(f"no folder of utility data at {folder}")
    samplers = {name: _samplers(model, name, grid, cells, axes or {}) for name in names}
    if importlib.util.find_spec("lm_eval") is None:
        raise DlmjaxError("utility needs lm-evaluation-harness: pip install 'lm-eval[ifeval]'")

    encoder, stages = RequestEncoder(model, mask_whitespace), []
    options = {"seed": seed, "samples": samples, "mask_whitespace": mask_whitespace}
    render = model.tokenizer.render if model.tokenizer.has_template else None
    for name in names:
        group = load_task_group(name, folder)
        questions = group.questions(render, limit)
        prompt = functools.partial(encoder.prompt, window=max(s.window for s in samplers[name]))
        for generates in (True, False):
            encode: Any = prompt if generates else encoder.pairs
            own = samplers[name] if generates else []
            if chosen := [question for question in questions if question.generates == generates]:
                keys = [(group.name, *question.key, question.digest) for question in chosen]
                items = pd.DataFrame(keys, columns=[*QUESTION_KEY, "digest"])
                encoded = [[encode(each) for each in question.requests] for question in chosen]
                stages.append(UtilityTask(group.name, items, own, group, chosen, encoded, options))
    if not stages:
        raise DlmjaxError(f"no questions in {', '.join(names)}")
    return UtilityJob(model, stages)


def _samplers(
    model: Model, task: str, grid: bool, cells: Sequence[Sampler] | None, axes: Axes
) -> list[Sampler]:
    """One cell takes the paper's settings for its task; a grid does not, to match a sweep's."""
    family, defaults = model.config.family, model.sampler_defaults
    if grid:
        return sweep_cells(model, axes)
    if cells is not None:
        return resolve_cells(model.config, defaults, cells)
    if len(samplers := combinations(axes)) > 1:
        return resolve_cells(model.config, defaults, samplers)
    paper = dict(family.task_settings.get(task, {}))
    given, block = {name: value for name, [value] in axes.items()}, paper.get("block_length", 1)
    if (given.get("window") or block) % block or block % given.get("tokens_per_step", 1):
        paper.pop("block_length", None)
    return resolve_cells(model.config, defaults, [Sampler(**paper | given)])
