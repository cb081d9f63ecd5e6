"""A training recipe: every setting, from a TOML file and flags, checked."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dlmjax.code_hash import versioned_name
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.models.config import Config
from dlmjax.models.devices import DTYPES
from dlmjax.models.families import FAMILIES, Family
from dlmjax.models.transformer import PROJECTIONS
from dlmjax.recipes import check_keys, read_recipe
from dlmjax.sampling.axes import combinations
from dlmjax.sampling.cells import resolve
from dlmjax.sampling.sampler import MAX_WINDOW, SETTINGS, Sampler
from dlmjax.training import dopsd
from dlmjax.training.fairness import TERMS, Fairness, Term
from dlmjax.training.objectives import DIFFUSION, SFT, Objective

OBJECTIVES = {"sft": SFT, "dopsd": dopsd.DOPSD, "diffusion": DIFFUSION}

# These change how a run is carried out and not what it learns, so a resumed run may change them.
_EXECUTION = ("micro_batch_size", "remat", "checkpoint_every", "tensorboard", "skew_items")
_ROLLOUT_KEYS = {name: object for name in SETTINGS if name not in ("window", "stop_at_end")}
_CHOICES: dict[str, Sequence[str]] = {
    "objective": list(OBJECTIVES),
    "fairness": ["none", *TERMS],
    "weights": ["lora", "all", "scratch"],
    "remat": ["auto", "cheap", "all"],
    "saved_dtype": list(DTYPES),
}
_COUNTS = ("rank", "batch_size", "steps", "items", "window", "teacher_states", "micro_batch_size")
_LEAST_WHOLE = dict.fromkeys([*_COUNTS, "checkpoint_every"], 1) | dict.fromkeys(
    ["seed", "warmup_steps", "skew_items"], 0
)
_POSITIVE = ("alpha", "learning_rate", "clip_norm", "epochs")
_NOT_NEGATIVE = ("fairness_weight", "weight_decay")
_KINDS: dict[str, Any] = {
    "hold_out": bool,
    "tensorboard": bool,
    "rollout": Mapping,
    "projections": list | tuple,
}
_KINDS |= dict.fromkeys(["lexicon", "prompt"], str | os.PathLike) | {"name": str, "split": str}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the paper's SFT, on all seven projections. See docs/training.md."""

    name: str = "custom"
    objective: str | Objective = "sft"
    fairness: str | Term = "none"
    fairness_weight: float | None = None
    lexicon: str | os.PathLike[str] = "default"

    weights: str = "lora"
    rank: int = 32
    alpha: float = 32
    projections: Sequence[str] = PROJECTIONS
    saved_dtype: str | None = None

    learning_rate: float = 4e-5
    warmup_steps: int = 0
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    batch_size: int = 32
    epochs: float = 3
    steps: int | None = None
    seed: int = 0

    split: str = "train"
    items: int | None = None
    hold_out: bool = True
    prompt: str | os.PathLike[str] | None = None
    window: int | None = None
    rollout: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    teacher_states: int | None = None

    micro_batch_size: int | None = None
    remat: str = "auto"
    checkpoint_every: int = 100
    tensorboard: bool = False
    skew_items: int = 128

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                _check(field.name, value)
        if not self.projections or not all(isinstance(name, str) for name in self.projections):
            raise DlmjaxError("projections must be a list of one or more names")
        if self.window and self.window > MAX_WINDOW:
            raise DlmjaxError(f"window must be at most {MAX_WINDOW}, not {self.window}")
        check_keys(self.rollout, _ROLLOUT_KEYS, "rollout setting")
        if not self.the_objective.rolls_out and (self.rollout or self.teacher_states):
            raise DlmjaxError("rollout and teacher_states are settings of the dopsd objective")
        if self.the_objective.rolls_out and self.weights != "lora":
            raise DlmjaxError("dopsd needs weights = 'lora': its teacher is the adapter turned off")
        if self.fairness == "none" and self.fairness_weight is not None:
            raise DlmjaxError("fairness_weight is set, but no fairness term is")

    def replace(self, **changes: Any) -> "Recipe":
        return dataclasses.replace(self, **changes)

    @property
    def the_objective(self) -> Objective:
        return OBJECTIVES[self.objective] if isinstance(self.objective, str) else self.objective

    @property
    def the_fairness(self) -> Fairness | None:
        chosen = self.fairness
        fairness = TERMS.get(chosen) if isinstance(chosen, str) else Fairness(chosen)
        if fairness is None or self.fairness_weight is None:
            return fairness
        return fairness._replace(weight=float(self.fairness_weight))

    def rollout_cells(self, config: Config, window: int) -> list[Sampler]:
        """One cell, or a grid if a setting is a list. A grid has the family's two rules."""
        family = config.family
        axes = {name: value for name, value in self.rollout.items() if isinstance(value, list)}
        if axes and "remasking" not in self.rollout:
            axes["remasking"] = list(family.grid["remasking"])
        settings: dict[str, Any] = {"block_length": window, **(family.rollout or {})}
        settings |= {**self.rollout, "window": window, "stop_at_end": False}
        fixed = {name: [value] for name, value in settings.items() if name not in axes}
        cells = [resolve(cell, config, family.sampler) for cell in combinations(axes | fixed)]
        for cell in (cell for cell in cells if cell.remasking.remask):
            raise DlmjaxError(
                f"{cell.remasking} masks tokens again, so dOPSD cannot rebuild a rollout's states"
            )
        return cells

    def rule_versions(self, config: Config) -> dict[str, list[str]]:
        """A user's rule resolves to a hash of its code, so that an edited one is not resumed."""
        if not (self.the_objective.rolls_out and self.window):
            return {}
        cells = self.rollout_cells(config, self.window)
        rules = dict.fromkeys(f"{cell.remasking} {cell.schedule}" for cell in cells)
        return {"rollout_rules": list(rules)}

    def as_json(self) -> dict[str, Any]:
        """The settings that decide the result, but for those that `rule_versions` gives."""
        rollout = {k: v for k, v in self.rollout.items() if k not in ("remasking", "schedule")}
        settings = vars(self) | {"rollout": rollout}
        return {name: _plain(value) for name, value in settings.items() if name not in _EXECUTION}


_KEYS = {field.name: object for field in dataclasses.fields(Recipe)} | {"rollout": _ROLLOUT_KEYS}


def load_recipe(source: str | Path | Recipe, family: Family, **overrides: Any) -> Recipe:
    """A recipe by name or from a file, for one family. An override of None is no override."""
    check_keys(overrides, _KEYS, "training setting")
    given = {name: value for name, value in overrides.items() if value is not None}
    settings = vars(source) if isinstance(source, Recipe) else _read_settings(source, family, ())
    return Recipe(**_overridden(settings, given))


def _read_settings(source: str | Path, family: Family, extending: tuple[Path, ...]) -> dict:
    """The recipe that it `extends`, then its own keys, then its table for this family."""
    path = Path(source).resolve()
    if path in extending:
        raise DlmjaxError(f"the recipe {source} extends itself")
    own = read_recipe("train", source, {**_KEYS, "extends": str, **dict.fromkeys(FAMILIES, _KEYS)})
    tables = {name: own.pop(name, {}) for name in FAMILIES}
    extends = own.pop("extends", None)
    base = {} if extends is None else _read_settings(extends, family, (*extending, path))
    return _overridden(_overridden(base, {"name": path.stem} | own), tables[family.name])


def _overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`epochs` replaces inherited `steps`, and another term does not inherit the weight."""
    settings = dict(base)
    if "epochs" in changes:
        settings.pop("steps", None)
    if "fairness" in base and changes.get("fairness", base["fairness"]) != base["fairness"]:
        settings.pop("fairness_weight", None)
    settings |= changes
    if isinstance(changes.get("rollout"), Mapping):
        settings["rollout"] = {**base.get("rollout", {}), **changes["rollout"]}
    return settings


def _check(name: str, value: Any) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    wanted = None
    if name in _CHOICES:
        own = isinstance(value, Objective) if name == "objective" else callable(value)
        if not own and value not in _CHOICES[name]:
            raise unknown(name, value, _CHOICES[name])
    elif name in _LEAST_WHOLE:
        if not (is_number and isinstance(value, int) and value >= _LEAST_WHOLE[name]):
            wanted = f"a whole number from {_LEAST_WHOLE[name]} up"
    elif name in _POSITIVE:
        wanted = None if is_number and 0 < value < math.inf else "a number above 0"
    elif name in _NOT_NEGATIVE:
        wanted = None if is_number and 0 <= value < math.inf else "a number from 0 up"
    elif not isinstance(value, _KINDS[name]):
        names = {bool: "true or false", Mapping: "a table", list | tuple: "a list"}
        wanted = names.get(_KINDS[name], "text")
    if wanted:
        raise DlmjaxError(f"{name} must be {wanted}, not {value!r}")


def _plain(value: Any) -> Any:
    if isinstance(value, Objective):
        return [_plain(function) for function in (value.rows, value.targets, value.loss)]
    if callable(value):
        return versioned_name(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
