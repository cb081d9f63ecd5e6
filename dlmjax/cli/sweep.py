"""`dlmjax sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dlmjax
from dlmjax.cli import options
from dlmjax.cli.options import flag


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
    import rich

    from dlmjax.evaluation import grid, sweeping
    from dlmjax.evaluation.summary import summary_table
    from dlmjax.models import distributed
    from dlmjax.terminal import notice

    # A mistake in the grid is reported before anything is fetched.
    axes = grid.read_axes(sweeping.read_sweep_recipe(recipe).get("grid", {}) | settings)
    distributed.connect(coordinator, processes, process_id)
    given = {"data": data, "items": items, "split": split, "prompt": prompt, "seed": seed}
    given |= {"system": system, "response": response, "columns": columns}
    plan = plan or tflops is not None
    opened = dlmjax.Model(model, adapter, dtype, for_planning=plan)
    if plan:
        from dlmjax.workflows import planning

        job = sweeping.sweep_job(opened, recipe, axes, None, exclude=exclude, **given)
        name, work = sweeping.default_folder(opened).name, planning.sweep_work(job, batch_size)
        estimate = planning.make_plan([(name, opened, [work])], tflops)
        if distributed.is_leader():
            rich.print(estimate)
        return
    arguments: dict[str, Any] = {**given, **axes, "exclude": exclude, "batch_size": batch_size}
    results = sweeping.sweep(opened, recipe, out=out, **arguments)
    if distributed.is_leader():
        scores = results.scores()
        rich.print(summary_table(scores))
        if scores["failure_rate"].min() > 0.5:
            notice(
                "Most responses have no readable answer. The prompt should ask for \\boxed{N}, and "
                "the window must leave room for it. `dlmjax generate` shows what the model writes."
            )
