"""A training recipe: every setting, from a TOML file and flags, checked."""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.models.config import Config
from dlmjax.models.devices import DTYPES
from dlmjax.models.families import FAMILIES, Family
from dlmjax.models.transformer import PROJECTIONS
from dlmjax.recipes import bundled_recipes, check_keys, read_recipe
from dlmjax.sampling.cells import masks_again, resolve
from dlmjax.sampling.sampler import MAX_WINDOW, SETTINGS, Sampler
from dlmjax.training import dopsd
from dlmjax.training.fairness import TERMS, Fairness, Term
from dlmjax.training.objectives import DIFFUSION, SFT, Objective

OBJECTIVES = {"sft": SFT, "dopsd": dopsd.DOPSD, "diffusion": DIFFUSION}

# These change how a run is carried out and not what it learns, so a resumed run may change them.
_EXECUTION = ("micro_batch_size", "remat", "checkpoint_every", "tensorboard", "skew_items")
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
        fixed = ("window", "stop_at_end")
        check_keys(
            self.rollout, (name for name in SETTINGS if name not in fixed), "rollout setting"
        )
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
            axes["remasking"] = list(family.grid_rules)
        settings: dict[str, Any] = {
            "block_length": window,
            **dopsd.ROLLOUT,
            **dopsd.FAMILY_ROLLOUT.get(family.name, {}),
        }
        settings |= {**self.rollout, "window": window, "stop_at_end": False}
        cells = [
            resolve(
                Sampler(**settings | dict(zip(axes, values, strict=True))), config, family.sampler
            )
            for values in itertools.product(*axes.values())
        ]
        if not cells:
            raise DlmjaxError("a rollout setting is an empty list")
        for cell in filter(masks_again, cells):
            raise DlmjaxError(
                f"{cell.remasking} masks tokens again, so dOPSD cannot rebuild a rollout's states"
            )
        return cells

    def rule_versions(self, config: Config) -> dict[str, list[str]]:
        """A user's rule resolves to a hash of its code, so that an edited one is not resumed."""
        if not (self.the_objective.rolls_out and self.window):
            return {}
        cells = self.rollout_cells(config, self.window)
        return {"rollout_rules": sorted({f"{cell.remasking} {cell.schedule}" for cell in cells})}

    def as_json(self) -> dict[str, Any]:
        """The settings that decide the result. A user's function goes by its name."""
        return {name: _plain(value) for name, value in vars(self).items() if name not in _EXECUTION}


_KEYS = [field.name for field in dataclasses.fields(Recipe)]


def load_recipe(source: str | Path | Recipe, family: Family, **overrides: Any) -> Recipe:
    """A recipe by name or from a file, for one family. An override of None is no override."""
    check_keys(overrides, _KEYS, "training setting")
    given = {name: value for name, value in overrides.items() if value is not None}
    if isinstance(source, Recipe):
        return source.replace(**given)
    settings = _read_settings(source, family, ())
    if "epochs" in given:
        settings.pop("steps", None)
    return Recipe(**settings | given)


def _read_settings(source: str | Path, family: Family, extending: tuple[Path, ...]) -> dict:
    """The recipe that it `extends`, then its own keys, then its table for this family."""
    path = Path(source).resolve()
    if path in extending:
        raise DlmjaxError(f"the recipe {source} extends itself")
    own = read_recipe("train", source, [*_KEYS, "extends", *FAMILIES])
    tables = {name: own.pop(name, {}) for name in FAMILIES}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise DlmjaxError(f"{name} in {source} must be a table, [{name}]")
        check_keys(table, _KEYS, f"[{name}] key")
    own = {"name": path.stem} | own | tables[family.name]
    # A file that a recipe names is looked for beside it.
    for key in ("extends", "lexicon", "prompt"):
        named = str(own.get(key, ""))
        if named not in bundled_recipes("train") and os.path.isfile(path.parent / named):  # noqa: PTH113  (a template may be too long for a name)
            own[key] = str(path.parent / named)
    if "extends" not in own:
        return own
    return _read_settings(str(own.pop("extends")), family, (*extending, path)) | own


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
        return getattr(value, "__qualname__", type(value).__qualname__)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
