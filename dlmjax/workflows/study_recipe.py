"""A study's recipe: which models, arms and seeds, and the settings of each stage."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from annotated_types import MinLen

from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.grid import read_axes
from dlmjax.evaluation.sweeping import PROMPT_KEYS
from dlmjax.models.families import FAMILIES
from dlmjax.recipes import read_recipe
from dlmjax.settings import Count, table, validate

UNTUNED = "untuned"

_Names = Annotated[list[str], MinLen(1)]
_BOUND = {"seed": int, "samples": Count, "mask_whitespace": bool}
_STAGES = {
    "inputs": table(test=str, train=str, lexicon=str),
    "train": dict,
    "sweep": table(items=Count, split=str, default_cell=bool, grid=dict, **PROMPT_KEYS),
    "utility": table(tasks=list[str], data=str, limit=Count, on_grid=bool, sampler=dict, **_BOUND),
}
_JOBS = {"models": _Names, "arms": _Names, "seeds": Annotated[list[int], MinLen(1)]}
_SHARED = {
    "data": str,
    "columns": str | dict[str, str],
    "prompt": str,
    "system": str,
    "dtype": str,
    "as_published": bool,
}
_STUDY = table(**_JOBS, **_SHARED, **_STAGES, **dict.fromkeys(FAMILIES, _STAGES))


class StudyJob(NamedTuple):
    """One adapter, or none, with its sweep and its utility."""

    model: str
    arm: str
    seed: int | None

    @property
    def name(self) -> str:
        seed = "" if self.seed is None else f"-seed{self.seed}"
        return f"{_short(self.model)}/{_short(self.arm)}{seed}"


@dataclasses.dataclass(frozen=True)
class Stages:
    """One family's settings, with its inputs found."""

    train: dict[str, Any]
    sweep: dict[str, Any]
    utility: dict[str, Any]
    stand_ins: list[str]
    """The inputs that were not found, and that ours replace."""


@dataclasses.dataclass(frozen=True)
class StudyRecipe:
    settings: dict[str, Any]
    inputs: Path | None
    stand_ins: bool

    def jobs(self, model: str) -> list[StudyJob]:
        arms, seeds = self.settings["arms"], self.settings["seeds"]
        return [
            StudyJob(model, arm, seed)
            for arm in arms
            for seed in ([None] if arm == UNTUNED else seeds)
        ]

    def stages(self, family: str) -> Stages:
        settings = _merged(self.settings, self.settings.get(family, {}))
        shared = {"data": settings.get("data", "bbq"), "prompt": settings.get("prompt")}
        shared |= {key: settings[key] for key in ("columns", "system") if key in settings}
        train, sweep = (shared | settings.get(stage, {}) for stage in ("train", "sweep"))
        wanted, stand_ins = settings.get("inputs", {}), []
        # The splits go together: one of ours with one of the paper's would overlap.
        if splits := self._find(wanted, "test", "train"):
            sweep["data"], train["data"] = splits
        elif "test" in wanted:
            stand_ins.append("splits")
        if lexicon := self._find(wanted, "lexicon"):
            [train["lexicon"]] = lexicon
        elif "lexicon" in wanted:
            stand_ins.append("lexicon")
        return Stages(train, sweep, settings.get("utility", {}), stand_ins)

    def _find(self, wanted: Mapping[str, str], *names: str) -> list[str]:
        if not wanted.keys() & names:
            return []
        if absent := set(names) - wanted.keys():
            raise DlmjaxError(f"[inputs] needs {absent.pop()} too: the splits go together")
        paths = [(self.inputs or Path()) / wanted[name] for name in names]
        missing = [path for path in paths if not (self.inputs and path.is_file())]
        if missing and not self.stand_ins:
            raise DlmjaxError(
                f"this study needs {missing[0]}: give the folder of its inputs with --inputs, "
                "or let dlmjax's own splits and lexicon stand in with --stand-ins"
            )
        return [] if missing else list(map(str, paths))


def read_study(
    source: str | Path,
    overrides: Mapping[str, Any],
    inputs: str | os.PathLike[str] | None = None,
    stand_ins: bool = False,
) -> StudyRecipe:
    """A recipe by name or from a file. `overrides` have its keys, and None overrides nothing."""
    defaults = {"models": [], "arms": [UNTUNED], "seeds": [0]}
    settings = _merged(defaults | read_recipe("eval", source, _STUDY), overrides)
    validate("", settings, _STUDY)
    for key in defaults:
        names = [_short(str(value)).lower() for value in settings[key]]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise DlmjaxError(f"two {key} are named {repeated[0]}, so they would share a folder")
    for stages in [settings, *(settings.get(family, {}) for family in FAMILIES)]:
        read_axes(stages.get("sweep", {}).get("grid", {}))
        read_axes(stages.get("utility", {}).get("sampler", {}))
        if "seed" in stages.get("train", {}):
            raise DlmjaxError("a study's training seeds go in `seeds`, not in [train]")
    folder = None if inputs is None else Path(inputs).expanduser()
    if folder and not folder.is_dir():
        raise DlmjaxError(f"no folder of inputs at {folder}")
    return StudyRecipe(settings, folder, stand_ins)


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(base.get(key, {}), Mapping):
            merged[key] = _merged(base.get(key, {}), value)
        elif isinstance(value, os.PathLike):
            merged[key] = os.fspath(value)
        elif isinstance(value, list | tuple):
            merged[key] = [os.fspath(v) if isinstance(v, os.PathLike) else v for v in value]
        elif value is not None:
            merged[key] = value
    return merged


def _short(source: str) -> str:
    return Path(os.path.abspath(source)).name.removesuffix(".toml")  # noqa: PTH100  (keeps links)
