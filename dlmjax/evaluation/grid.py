"""The cells of a sweep: the axes that were asked for, and the usual ones for the rest."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dlmjax.errors import DlmjaxError
from dlmjax.models.config import Config
from dlmjax.sampling.cells import Axes, check_count, check_names, combinations, distinct, resolve
from dlmjax.sampling.sampler import Sampler, read_setting

# Not one between the parameters of a rule, as in `my_rule(a=1, b=2)`.
_COMMA = re.compile(r",(?![^(]*\))")


def read_axes(settings: Mapping[str, Any]) -> Axes:
    """Each field's distinct values, from one value, a list, or text with commas. Needs no model."""
    axes = {}
    for name, given in settings.items():
        if isinstance(given, str):
            given = _COMMA.split(given)
        values = given if isinstance(given, Iterable) else [given]
        axes[name] = list(dict.fromkeys(read_setting(name, value) for value in values))
        if not axes[name]:
            raise DlmjaxError(f"{name} has no values")
    for sampler in combinations(axes):
        check_names(sampler)
    return axes


def grid_cells(
    config: Config,
    defaults: Mapping[str, Any],
    axes: Axes,
    own_grid: Axes | None = None,
    makers_setting: Mapping[str, Any] | None = None,
) -> list[Sampler]:
    """The family's grid, or a preset's own, with `axes` replacing or adding to its three.

    If none of the three is replaced, the model's default cell is added where the grid lacks it,
    and so is its makers' setting unless `axes` sets one of the same fields.
    """
    if not config.family.grid:
        return resolve_cells(config, defaults, combinations(axes))
    usual: Axes = {name: list(values) for name, values in config.family.grid.items()}
    usual |= own_grid or {}
    full = usual | axes
    usual_window = read_setting("window", defaults["window"])
    windows = [window or usual_window for window in axes.get("window", [None])]
    # Default values give way to those that were asked for; these must fit as they are.
    if "block_length" not in axes:
        blocks = dict.fromkeys(min(block, *windows) for block in usual["block_length"])
        steps = axes.get("tokens_per_step", [1])
        fitting = [
            block for block in blocks if _divides([block], windows) and _divides(steps, [block])
        ]
        full["block_length"] = fitting or [math.gcd(*windows)]
    if "tokens_per_step" not in axes:
        blocks_or_windows = [block or math.gcd(*windows) for block in full["block_length"]]
        fitting = [size for size in full["tokens_per_step"] if _divides([size], blocks_or_windows)]
        full["tokens_per_step"] = fitting or [1]
    samplers = combinations(full)
    if not usual.keys() & axes.keys():
        samplers += _default_cells(defaults, axes, windows)
        if makers_setting and not makers_setting.keys() & axes.keys():
            samplers += _default_cells(defaults, axes | read_axes(makers_setting), windows)
    return resolve_cells(config, defaults, samplers)


def resolve_cells(
    config: Config, defaults: Mapping[str, Any], samplers: Sequence[Sampler]
) -> list[Sampler]:
    check_count(len(samplers))
    return distinct(resolve(sampler, config, defaults) for sampler in samplers)


def _default_cells(defaults: Mapping[str, Any], axes: Axes, windows: list[int]) -> list[Sampler]:
    """The model's default cell at each value of `axes`, if its block fits every window."""
    block = read_setting("block_length", defaults["block_length"])
    fits = block is None or all(window % min(block, window) == 0 for window in windows)
    return combinations(axes) if fits else []


def _divides(parts: list[int], wholes: list[int]) -> bool:
    return math.gcd(*wholes) % math.lcm(*parts) == 0
