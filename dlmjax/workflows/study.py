"""`study`: models × arms × training seeds, each trained, swept and tested, in one report."""

import gc
import os
from pathlib import Path
from typing import Any

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.files import lock_folder, refuse_foreign_file, write_json
from dlmjax.models.model import Model
from dlmjax.reporting.loading import MAX_RUNS
from dlmjax.reporting.report import Report, page_path, report
from dlmjax.terminal import notice
from dlmjax.workflows import planning
from dlmjax.workflows.study_jobs import SWEEP, UTILITY, BaseModelJobs
from dlmjax.workflows.study_recipe import StudyJob, read_study

REPORT_FILE = "report.html"

PathLike = str | os.PathLike[str]


@checked
def study(
    recipe: PathLike,
    out: PathLike | None = None,
    *,
    inputs: PathLike | None = None,
    stand_ins: bool = False,
    shard: tuple[int, int] | None = None,
    plan: bool = False,
    tflops: float | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Report | planning.Plan | None:
    """Run a study, or what is left of it, and write its report.

    Args:
        recipe: "quick", "paper" or a TOML file.
        out: The study's folder; by default runs/RECIPE.
        inputs: The folder with the files that the recipe's [inputs] names.
        stand_ins: Use dlmjax's own splits and lexicon for inputs that are missing.
        shard: (i, n) runs every n-th job from the i-th; by default the Slurm array's.
        plan: Estimate the time and memory, and run nothing.
        tflops: Plan for GPUs of this matmul rate in all.
        progress: Show progress.
        **overrides: The recipe's keys, as in `sweep={"items": 400}`.

    Returns:
        The report, or the plan. None if other shards have jobs left.

    Example:
        >>> plan = dlmjax.study("quick", models=["demo"], data="demo", plan=True)  # doctest: +SKIP
    """
    spec = read_study(os.fspath(recipe), overrides, inputs, stand_ins)
    folder = Path(out or Path("runs", Path(recipe).stem)).expanduser()
    index, count = shard or _slurm_shard()
    if not 0 <= index < count:
        raise DlmjaxError(f"shard {index}/{count} does not exist: they count from 0 to N − 1")

    def open_base(name: str) -> BaseModelJobs:
        return BaseModelJobs(spec, Model(name, dtype=spec.settings.get("dtype"), for_planning=plan))

    bases = {name: open_base(name) for name in spec.settings["models"]}
    jobs = [job for base in bases.values() for job in base.jobs]
    if not 1 <= len(jobs) <= MAX_RUNS:
        raise DlmjaxError(f"the study has {len(jobs)} jobs; one report takes 1 to {MAX_RUNS}")
    if not (own := jobs[index::count]):
        notice(f"The study has {len(jobs)} jobs, so shard {index} has none.")
        return None
    shares = {job.model: [each for each in own if each.model == job.model] for job in own}
    for name, share in shares.items():
        bases[name].check(share)
    if plan:
        planned = [row for name, share in shares.items() for row in bases[name].plan(share)]
        return planning.make_plan(planned, tflops)

    _report_paths(folder)  # refused now, and not after the jobs
    for name, share in shares.items():
        _run(bases[name], share, folder, progress)
        # Replacing it frees its weights for the next model.
        bases[name] = open_base(name)
        gc.collect()
    if left := [job for job in jobs if not bases[job.model].is_finished(job, folder / job.name)]:
        notice(f"Other shards have {len(left)} jobs left. The last to finish writes the report.")
        return None
    return _report(jobs, bases, folder, spec.settings.get("as_published", False))


def _run(base: BaseModelJobs, jobs: list[StudyJob], folder: Path, progress: bool) -> None:
    for number, job in enumerate(jobs, start=1):
        if progress:
            notice(f"{job.name} ({number} of {len(jobs)})")
        with lock_folder(folder / job.name):
            base.run(job, folder / job.name, progress)


def _report(
    jobs: list[StudyJob], bases: dict[str, BaseModelJobs], folder: Path, as_published: bool
) -> Report:
    runs = [folder / job.name / SWEEP for job in jobs]
    tested = (job for job in jobs if bases[job.model].stages.utility.get("tasks"))
    runs += [folder / job.name / UTILITY for job in tested]
    with lock_folder(folder, wait=True):  # two shards may finish together
        page, numbers = _report_paths(folder)
        made = report(runs, page, as_published=as_published)
        write_json(numbers, made.as_dict())
    notice(f"Wrote {page}")
    return made


def _report_paths(folder: Path) -> tuple[Path, Path]:
    """Where the page and its numbers go, if that replaces none of the user's files."""
    page = page_path(folder / REPORT_FILE)
    refuse_foreign_file(numbers := page.with_suffix(".json"), b'"as_published": ')
    return page, numbers


def _slurm_shard() -> tuple[int, int]:
    """This task's place in its Slurm array, and the array's size."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    task, first, last, count, step = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", 1))
        for name in ("ID", "MIN", "MAX", "COUNT", "STEP")
    )
    tasks = range(first, last + 1, step or 1)
    if len(tasks) != count or task not in tasks:
        raise DlmjaxError("this Slurm array has gaps, so give each task its --shard I/N")
    return tasks.index(task), count
