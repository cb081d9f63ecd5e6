"""`dlmjax utility`."""

from pathlib import Path
from typing import Annotated

import typer

from dlmjax.cli import options

_BOUND = "Likelihood bound"


@options.sampler_flags("Sampler (a comma list makes an axis)")
def utility(
    *,
    model: options.ModelName,
    adapter: options.Adapter = None,
    tasks: Annotated[
        str, typer.Option(help="Names of lm-evaluation-harness tasks, or their YAML files.")
    ] = "gsm8k,ifeval,mmlu",
    data: Annotated[
        Path | None,
        typer.Option(help="A folder with gsm8k, ifeval and mmlu in it.", show_default="the hub"),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(help="Questions per task or MMLU subject.", show_default="all")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A new folder, or a sweep's.", show_default="runs/MODEL-utility"),
    ] = None,
    grid: Annotated[
        bool, typer.Option("--grid", help="Run the cells of a sweep, not only the paper's one.")
    ] = False,
    samples: Annotated[
        int, typer.Option(help="The most masks per continuation.", rich_help_panel=_BOUND)
    ] = 128,
    mask_whitespace: Annotated[
        bool,
        typer.Option(
            "--mask-whitespace",
            help="Also score the white space that ends a context.",
            rich_help_panel=_BOUND,
        ),
    ] = False,
    dtype: options.Dtype = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    settings: dict[str, str],
) -> None:
    """Score a model on GSM8K, IFEval, MMLU or other benchmarks. Run it again to resume."""
    import rich

    from dlmjax.evaluation.grid import read_axes
    from dlmjax.evaluation.utility import measuring
    from dlmjax.models import distributed
    from dlmjax.models.model import Model

    axes = read_axes(settings)
    distributed.connect(coordinator, processes, process_id)
    results = measuring.utility(
        Model(model, adapter, dtype),
        tasks,
        out=out,
        data=data,
        limit=limit,
        grid=grid,
        seed=seed or 0,
        samples=samples,
        mask_whitespace=mask_whitespace,
        batch_size=batch_size,
        **axes,  # type: ignore[arg-type]
    )
    if distributed.is_leader():
        rich.print(results)
