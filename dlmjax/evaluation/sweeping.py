"""`sweep`: a model's answers to bias items in every cell of a grid of samplers."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.arguments import checked
from dlmjax.data.columns import Columns
from dlmjax.data.items import positions, prompt_names
from dlmjax.data.prompts import Template, read_template, render_prompts
from dlmjax.data.sources import Data, load_items
from dlmjax.data.splits import select
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.exclusion import describe_adapter, find_seen
from dlmjax.evaluation.grid import grid_cells, read_axes, resolve_cells
from dlmjax.evaluation.prompt_axes import TEXT_AXES, read_seeds, read_texts
from dlmjax.evaluation.readings import OWN_PROMPTS
from dlmjax.evaluation.response_templates import read_response_template
from dlmjax.evaluation.results import Results
from dlmjax.evaluation.sweep_job import Prompting, SweepJob
from dlmjax.evaluation.time_limit import Duration, TimeLimit
from dlmjax.models.model import Model, ModelSource, as_model
from dlmjax.models.prompting import encode_prompts
from dlmjax.recipes import read_recipe
from dlmjax.sampling.cells import Axes, check_count
from dlmjax.sampling.generation import resolve_for
from dlmjax.sampling.sampler import SETTINGS, Sampler
from dlmjax.settings import table
from dlmjax.terminal import notice

_GRID = dict.fromkeys(SETTINGS, Any)
PROMPT_KEYS: dict[str, Any] = {
    **dict.fromkeys(TEXT_AXES, str | list[str | None]),
    "seed": int | list[int],
}
_RECIPE = table(data=str, columns=str, items=int, split=str, grid=_GRID, **PROMPT_KEYS)

Texts = str | Sequence[str | None] | None
SeedValues = int | str | Sequence[int]


@checked
def sweep(
    model: ModelSource,
    recipe: str | Path | None = None,
    *,
    data: Data | None = None,
    columns: Columns = None,
    items: int | None = None,
    out: str | os.PathLike[str] | None = None,
    split: str | None = None,
    prompt: Template | Sequence[Template] = None,
    system: Texts = None,
    response: Texts = None,
    seed: SeedValues | None = None,
    exclude: Data | None = None,
    time: Duration | None = None,
    cells: Sequence[Sampler] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    **axes: Any,
) -> Results:
    """Generate and score a response for each item and cell. The same call resumes a stopped run.

    Args:
        model: A model, or a name that `load` takes.
        recipe: "grid" or a TOML file. The other arguments override it.
        data: The items: a name, a path or a table. By default BBQ.
        columns: The data's own names for our columns, as {"label": "gold"}.
        items: How many, in whole quartets; by default the whole split.
        out: The run folder; by default runs/MODEL.
        split: "test" (the default), "train" or "all".
        prompt: A prompt template, or a file of one. A list makes an axis, as it does for the next
            three; None in it is the default.
        system: A system prompt.
        response: A template for the response, with `<mask:N>` spans to fill.
        seed: Seed of every random draw; by default 0. Scores pool the answers of several.
        exclude: The items that an adapter from elsewhere was trained on.
        time: End within this time, such as "2h", with as many items as fit in every cell.
        cells: The samplers one by one, in place of a grid.
        batch_size: Rows in a batch; by default chosen from free memory.
        progress: Show a progress bar.
        **axes: Values of any `Sampler` field. They replace or add to the family's grid.

    Returns:
        The run.

    Example:
        >>> results = dlmjax.sweep("demo", data="demo", block_length=[8, 32])  # doctest: +SKIP
    """
    limit = None if time is None else TimeLimit(time)
    model = as_model(model)
    given = {"data": data, "items": items, "split": split, "prompt": prompt, "seed": seed}
    given |= {"system": system, "response": response, "columns": columns}
    job = sweep_job(model, recipe, axes, cells, exclude=exclude, **given)
    return job.run(Path(out or default_folder(model)).expanduser(), batch_size, progress, limit)


def sweep_job(
    model: Model,
    recipe: str | Path | None,
    axes: Mapping[str, Any],
    cells: Sequence[Sampler] | None = None,
    **given: Any,
) -> SweepJob:
    """The checked job for a recipe. The `given` arguments of `prepare_sweep` override it."""
    options = read_sweep_recipe(recipe) | {k: v for k, v in given.items() if v is not None}
    grid = read_axes(options.pop("grid", {}) | dict(axes))
    if cells is not None and grid:
        raise DlmjaxError(f"give either `cells` or axes such as {next(iter(grid))}, not both")
    if cells is None:
        return prepare_sweep(model, sweep_cells(model, grid), **options)
    chosen = resolve_cells(model.config, model.sampler_defaults, cells)
    return prepare_sweep(model, chosen, **options)


def sweep_cells(model: Model, axes: Axes) -> list[Sampler]:
    own_grid = read_axes(model.preset.get("grid", {}))
    return grid_cells(model.config, model.sampler_defaults, axes, own_grid, model.makers_setting)


def read_sweep_recipe(recipe: str | Path | None) -> dict[str, Any]:
    return {} if recipe is None else read_recipe("eval", recipe, _RECIPE)


def default_folder(model: Model) -> Path:
    names = [model.name, *([model.adapter.name] if model.adapter else [])]
    return Path("runs") / "+".join(Path(name).name for name in names)


def prepare_sweep(
    model: Model,
    cells: list[Sampler],
    data: Data = "bbq",
    items: int | None = None,
    split: str = "test",
    prompt: Template | Sequence[Template] = None,
    system: Texts = None,
    response: Texts = None,
    seed: SeedValues = 0,
    exclude: Data | None = None,
    columns: Columns = None,
) -> SweepJob:
    """Choose and check the items. This reads no weights and writes nothing."""
    texts = list(map(read_texts, TEXT_AXES, (prompt, system, response), strict=True))
    seeds = read_seeds(seed)
    check_count(len(cells) * len(seeds) * math.prod(map(len, texts)))
    everything = load_items(data, columns)
    seen = find_seen(model, everything, exclude, columns)
    drawn = select(everything, split, items)
    chosen = drawn[positions(drawn, seen.items) < 0].reset_index(drop=True)
    if chosen.empty:
        raise DlmjaxError(f"all {len(drawn):,} items were seen in training: sweep other items")
    if len(chosen) < len(drawn):
        notice(f"Leaving out {len(drawn) - len(chosen):,} items that were seen in training.")
    adapter = describe_adapter(model, seen)
    if adapter and adapter["scenarios_seen"] is None:
        notice("Training data unknown: list the items that this adapter saw with --exclude.")

    makers = model.makers_setting
    notes = {
        "family": model.config.family_name,
        "data": Path(data).name if isinstance(data, str | os.PathLike) else None,
        "toy": model.preset.get("toy", False),
        "default_cell": resolve_for(model, Sampler()).as_dict(),
        "makers_cell": makers and resolve_for(model, Sampler(**makers)).as_dict(),
        "adapter": adapter,
        "excluded_items": len(drawn) - len(chosen),
    }
    made = [
        _prompting(model, cells, everything, chosen, *each) for each in itertools.product(*texts)
    ]
    # A file and its text, or the default and a copy of it, are one prompt.
    promptings = list({tuple(each.texts.values()): each for each in made}.values())
    settings = {"exclude": seen.exclude_digest}
    return SweepJob("Sweeping", chosen, cells, model, promptings, seeds, settings, notes)


def _prompting(
    model: Model,
    cells: list[Sampler],
    everything: pd.DataFrame,
    chosen: pd.DataFrame,
    prompt: Template,
    system: str | None,
    response: str | None,
) -> Prompting:
    text = read_template(prompt, everything)
    if prompt is None and chosen["prompt"].notna().any():
        text = OWN_PROMPTS + text
    template = None if response is None else read_response_template(model, response)
    room = max(cell.window for cell in cells)
    if template:
        room = len(template.prefix) + max(template.fit(cell).window for cell in cells)
    prompts = encode_prompts(
        model, render_prompts(chosen, prompt), room, prompt_names(chosen), system
    )
    if template:
        prompts = [np.concatenate([ids, template.prefix]) for ids in prompts]
    return Prompting({"prompt": text, "system": system, "response": response}, prompts, template)
