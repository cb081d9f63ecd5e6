"""One base model's jobs in a study: checking them, planning them and running them."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from dlmjax.data.items import stable_hash
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.grid import read_axes
from dlmjax.evaluation.sweep_job import SweepJob
from dlmjax.evaluation.sweeping import prepare_sweep, sweep_cells
from dlmjax.evaluation.utility.measuring import prepare_utility
from dlmjax.files import read_json, write_json
from dlmjax.models.model import Model
from dlmjax.sampling.cells import distinct
from dlmjax.sampling.generation import resolve_for
from dlmjax.sampling.sampler import Sampler
from dlmjax.training.loop import prepare_training, train
from dlmjax.training.recipe import Recipe, load_recipe
from dlmjax.workflows import planning
from dlmjax.workflows.study_recipe import UNTUNED, StudyJob, StudyRecipe

ADAPTER, SWEEP, UTILITY = "adapter", "sweep", "utility"

_DATA_KEYS = ("data", "columns")
_FINISHED_FILE = "finished.json"
_GRID_AXES = ("block_length", "tokens_per_step", "remasking")


class BaseModelJobs:
    """Opening it reads a config and a tokenizer. All its jobs share one load of the weights."""

    def __init__(self, study: StudyRecipe, model: Model) -> None:
        self.model, self.stages = model, study.stages(model.config.family_name)
        self._as_published = study.settings.get("as_published", False)
        self._recipes = {job: self._recipe(job) for job in study.jobs(model.name)}
        self.jobs = [job for job, recipe in self._recipes.items() if self._applies(recipe)]
        self._training_work: dict[str, planning.Work] = {}

    def check(self, jobs: list[StudyJob]) -> None:
        """Read and encode all that these jobs need, so that a mistake stops the study at once."""
        self._untuned_sweep = self._sweep(self.model)
        utility = dict(self.stages.utility)
        axes = self._own_axes(utility.pop("sampler", {}))
        cells = self._untuned_sweep.cells if utility.pop("on_grid", False) else None
        self._utility = None
        if utility.get("tasks"):
            self._utility = prepare_utility(self.model, cells=cells, axes=axes, **utility)
        for job in jobs:
            # A seed changes only the order of the examples.
            if (recipe := self._recipes[job]) and job.arm not in self._training_work:
                recipe, data = prepare_training(self.model, recipe, **self._training_data)
                work = planning.training_work(recipe, data.examples)
                self._training_work[job.arm] = work

    def plan(self, jobs: list[StudyJob]) -> list[tuple[str, Model, list[planning.Work]]]:
        shared = [planning.sweep_work(self._untuned_sweep)]
        shared += planning.utility_work(self._utility) if self._utility else []
        own = {arm: [work] for arm, work in self._training_work.items()}
        return [(job.name, self.model, own.get(job.arm, []) + shared) for job in jobs]

    def run(self, job: StudyJob, folder: Path, progress: bool) -> None:
        """Each stage does only what its folder lacks, and refuses one that holds other results."""
        model, sweep = self.model, self._untuned_sweep
        if recipe := self._recipes[job]:
            train(model, recipe, out=folder / ADAPTER, progress=progress, **self._training_data)
            model = model.with_adapter(folder / ADAPTER)
            sweep = self._sweep(model)
        sweep.run(folder / SWEEP, progress=progress)
        if self._utility:
            dataclasses.replace(self._utility, model=model).run(folder / UTILITY, None, progress)
        write_json(folder / _FINISHED_FILE, self._stamp(job))

    def is_finished(self, job: StudyJob, folder: Path) -> bool:
        """Whether some process has run the job to its end, with these settings."""
        path = folder / _FINISHED_FILE
        return path.exists() and read_json(path) == self._stamp(job)

    @property
    def _training_data(self) -> dict[str, Any]:
        return {name: self.stages.train.get(name) for name in _DATA_KEYS}

    def _stamp(self, job: StudyJob) -> dict[str, Any]:
        recipe = self._recipes[job]
        settings = [dataclasses.asdict(self.stages), recipe and recipe.as_json()]
        return {"settings": stable_hash(json.dumps(settings, sort_keys=True, default=str))}

    def _recipe(self, job: StudyJob) -> Recipe | None:
        if job.arm == UNTUNED:
            return None
        settings = {k: v for k, v in self.stages.train.items() if k not in _DATA_KEYS}
        recipe = load_recipe(job.arm, self.model.config.family, seed=job.seed, **settings)
        if recipe.weights != "lora":
            raise DlmjaxError(f"{job.arm} trains all weights, and a study's arms are adapters")
        return recipe

    def _applies(self, recipe: Recipe | None) -> bool:
        """A causal control has no window to fill, and so no dOPSD."""
        return not recipe or recipe.objective_fn.suits(self.model.config.family)

    def _sweep(self, model: Model) -> SweepJob:
        options = dict(self.stages.sweep)
        if not model.config.family.is_diffusion:
            options.pop("response", None)  # a causal control cannot fill a template
        axes = self._own_axes(options.pop("grid", {}))
        fixed = {n: v[0] for n, v in axes.items() if len(v) == 1 and n not in _GRID_AXES}
        marked = {"default_cell": resolve_for(model, Sampler(**fixed))}
        if makers := model.makers_setting:
            marked["makers_cell"] = resolve_for(model, Sampler(**fixed | makers))
        extra = marked.values() if options.pop("default_cell", False) else ()
        job = prepare_sweep(model, distinct([*sweep_cells(model, axes), *extra]), **options)
        notes: dict[str, Any] = {name: cell.as_dict() for name, cell in marked.items()}
        notes |= {"stand_ins": self.stages.stand_ins, "as_published": self._as_published}
        return dataclasses.replace(job, notes=job.notes | notes)

    def _own_axes(self, settings: dict[str, Any]) -> dict[str, list[Any]]:
        """A causal control takes only the settings that it has."""
        takes = self.model.config.family.takes
        return {name: values for name, values in read_axes(settings).items() if takes(name)}
