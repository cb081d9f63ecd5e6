"""`dlmjax sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer
lazy import rich

import dlmjax
from dlmjax.cli import options
from dlmjax.cli.options import flag
lazy from dlmjax.evaluation import grid, sweeping
lazy from dlmjax.evaluation.time_limit import TimeLimit
lazy from dlmjax.models import distributed
lazy from dlmjax.workflows import planning


def _axis(about: str) -> Any:
    return flag(f"{about} Repeat the flag to make an axis.")


@options.sampler_flags("Sampler (a comma list makes an axis)")
def sweep(
    recipe: Annotated[str | None, typer.Argument(help="grid, or a TOML file.")] = None,
    *,
    model: options.ModelName,
    adapter: options.Adapter = None,
    data: Annotated[str | None, flag("The items: a name or a path.", "bbq")] = None,
    columns: options.Columns = None,
    items: Annotated[int | None, flag("How many, in whole quartets.", "all the split")] = None,
    split: Annotated[str | None, flag("test, train or all.", "test")] = None,
    prompt: Annotated[list[str] | None, _axis("A prompt template, or a file of one.")] = None,
    system: Annotated[list[str] | None, _axis("A system prompt, or none.")] = None,
    response: Annotated[
        list[str] | None, _axis("A template for the response with <mask:N> spans, or none.")
    ] = None,
    exclude: Annotated[
        Path | None, flag("A file listing the items that the adapter was trained on.")
    ] = None,
    out: Annotated[Path | None, flag("The run folder.", "runs/MODEL")] = None,
    time: Annotated[
        str | None, flag("End within this time, such as 2h, with the items that fit in every cell.")
    ] = None,
    dtype: options.Dtype = None,
    seed: Annotated[str | None, flag("Seeds of every random draw, as in 0,1,2.", "0")] = None,
    batch_size: options.BatchSize = None,
    plan: options.Plan = False,
    tflops: options.Tflops = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    settings: dict[str, str],
) -> None:
    """Score a model's bias in every cell of a grid of samplers. Run it again to resume."""
    limit = None if time is None else TimeLimit(time)  # before the slow imports, which count

    # A mistake in the grid is reported before anything is fetched.
    axes = grid.read_axes(sweeping.read_sweep_recipe(recipe).get("grid", {}) | settings)
    distributed.connect(coordinator, processes, process_id)
    given = {"data": data, "items": items, "split": split, "prompt": prompt, "seed": seed}
    given |= {"system": system, "response": response, "columns": columns}
    plan = plan or tflops is not None
    opened = dlmjax.Model(model, adapter, dtype, for_planning=plan)
    job = sweeping.sweep_job(opened, recipe, axes, None, exclude=exclude, **given)
    folder = sweeping.default_folder(opened)
    if plan:
        work = planning.sweep_work(job, batch_size)
        made: object = planning.make_plan([(folder.name, opened, [work])], tflops)
    else:
        made = job.run((out or folder).expanduser(), batch_size, time_limit=limit)
    if distributed.is_leader():
        rich.print(made)
