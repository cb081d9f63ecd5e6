"""A training recipe: every setting, from a TOML file and flags, checked."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import optax
from annotated_types import MinLen

from dlmjax.code_hash import versioned_name
from dlmjax.errors import DlmjaxError
from dlmjax.models.config import Config
from dlmjax.models.families import FAMILIES, Family
from dlmjax.models.transformer import PROJECTIONS
from dlmjax.recipes import read_recipe
from dlmjax.sampling.cells import combinations, resolve
from dlmjax.sampling.format1 import with_stored_labels
from dlmjax.sampling.program import Program
from dlmjax.sampling.sampler import RULE_FIELDS, SETTINGS, Sampler
from dlmjax.settings import table, validate
from dlmjax.training import dopsd
from dlmjax.training.fairness import TERMS, Fairness, Term
from dlmjax.training.objectives import DIFFUSION, SFT, Objective
from dlmjax.training.settings import DEFAULT_EPOCHS, EXECUTION, TrainingSettings

OBJECTIVES = {"sft": SFT, "dopsd": dopsd.DOPSD, "diffusion": DIFFUSION}

_ROLLOUT = table(**{name: Any for name in SETTINGS if name not in ("window", "stop_at_end")})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(TrainingSettings):
    """Every setting of a training run. The defaults are the paper's SFT, on all projections.

    Args:
        name: Names the training folder and the arm.
        objective: A built-in objective, or your own.
        fairness: A built-in fairness term, or your own function.
        optimizer: From the learning rate to an optax optimiser, in place of AdamW. It gets the
            clipped gradient: a list with a dict for each layer, and one more for the rest.
        projections: The projections that the adapter changes.
        rollout: dOPSD's sampler settings. A list makes an axis.

    Example:
        >>> from dlmjax.training.recipe import Recipe
        >>> recipe = Recipe(fairness="js", rank=8, steps=100)
    """

    name: str = "custom"
    objective: Literal["sft", "dopsd", "diffusion"] | Objective = "sft"
    fairness: Literal["none", "log_ratio", "js", "variance"] | Term = "none"
    optimizer: Callable[[Any], optax.GradientTransformation] | None = None
    projections: Annotated[Sequence[str], MinLen(1)] = PROJECTIONS
    rollout: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate("rollout", dict(self.rollout), _ROLLOUT)
        if self.optimizer and self.weight_decay:
            raise DlmjaxError("weight_decay is a setting of AdamW: set it in your own optimizer")
        if not self.objective_fn.rolls_out and (self.rollout or self.teacher_states):
            raise DlmjaxError("rollout and teacher_states are settings of the dopsd objective")
        if self.objective_fn.rolls_out and self.weights != "lora":
            raise DlmjaxError("dopsd needs weights = 'lora': its teacher is the adapter turned off")
        if self.fairness == "none" and self.fairness_weight is not None:
            raise DlmjaxError("fairness_weight is set, but no fairness term is")

    @property
    def objective_fn(self) -> Objective:
        return OBJECTIVES[self.objective] if isinstance(self.objective, str) else self.objective

    @property
    def fairness_term(self) -> Fairness | None:
        chosen = self.fairness
        fairness = TERMS.get(chosen) if isinstance(chosen, str) else Fairness(chosen)
        if fairness is None or self.fairness_weight is None:
            return fairness
        return fairness._replace(weight=float(self.fairness_weight))

    def steps_by_epochs(self, examples: int) -> int:
        return math.ceil((self.epochs or DEFAULT_EPOCHS) * examples / self.batch_size)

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
        for cell in (cell for cell in cells if Program.of(cell).revises):
            raise DlmjaxError(
                f"{cell.remasking} masks tokens again or edits: dOPSD cannot rebuild its states"
            )
        return cells

    def with_stored_labels(self, config: Config, stored: str) -> Recipe:
        """This recipe with its rollout's rules labelled as a format 1 folder stored them."""

        def relabel(field: str, given: Any) -> Any:
            if isinstance(given, list):
                return [relabel(field, each) for each in given]
            cell = resolve(Sampler(**{field: given}), config, config.family.sampler)
            return getattr(with_stored_labels(cell, stored, config.vocab_size), field)

        rules = {k: relabel(k, v) for k, v in self.rollout.items() if k in RULE_FIELDS}
        return self.replace(rollout={**self.rollout, **rules})

    def rule_versions(self, config: Config) -> dict[str, list[str]]:
        """A user's rule resolves to a hash of its code, so that an edited one is not resumed."""
        if not (self.objective_fn.rolls_out and self.window):
            return {}
        cells = self.rollout_cells(config, self.window)
        rules = dict.fromkeys(f"{cell.remasking} {cell.schedule}" for cell in cells)
        return {"rollout_rules": list(rules)}

    def as_json(self) -> dict[str, Any]:
        """The settings that decide the result, but for those that `rule_versions` gives."""
        rollout = {k: v for k, v in self.rollout.items() if k not in RULE_FIELDS}
        settings = vars(self) | {"rollout": rollout, "epochs": self.epochs or DEFAULT_EPOCHS}
        for name in ("optimizer", "system"):  # a study hashes the keys, and format 1 lacked these
            if not settings[name]:
                del settings[name]
        return {name: _plain(value) for name, value in settings.items() if name not in EXECUTION}


_KEYS = {name: field.annotation for name, field in Recipe.fields().items()} | {"rollout": _ROLLOUT}
_FILE = table(extends=str, **_KEYS, **dict.fromkeys(FAMILIES, _KEYS))


def load_recipe(source: str | Path | Recipe, family: Family, **overrides: Any) -> Recipe:
    """A recipe by name or from a file, for one family. An override of None is no override."""
    given = {name: value for name, value in overrides.items() if value is not None}
    settings = vars(source) if isinstance(source, Recipe) else _read_settings(source, family, ())
    return Recipe(**_overridden(settings, given))


def _read_settings(source: str | Path, family: Family, extending: tuple[Path, ...]) -> dict:
    """The recipe that it `extends`, then its own keys, then its table for this family."""
    path = Path(source).resolve()
    if path in extending:
        raise DlmjaxError(f"the recipe {source} extends itself")
    own = read_recipe("train", source, _FILE)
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


def _plain(value: Any) -> Any:
    if isinstance(value, Objective):
        return [_plain(function) for function in (value.rows, value.targets, value.loss)]
    if callable(value):
        return versioned_name(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
