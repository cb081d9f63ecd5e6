"""`dlmjax utility`."""

import functools
from pathlib import Path
from typing import Annotated

lazy import rich

import dlmjax
from dlmjax.cli import options
from dlmjax.cli.options import flag
lazy from dlmjax.evaluation.grid import read_axes
lazy from dlmjax.models import distributed

_bound = functools.partial(flag, section="Likelihood bound")


@options.sampler_flags("Sampler (a comma list makes an axis)")
def utility(
    *,
    model: options.ModelName,
    adapter: options.Adapter = None,
    tasks: Annotated[
        str, flag("Names of lm-evaluation-harness tasks, or their YAML files.")
    ] = "gsm8k,ifeval,mmlu",
    data: Annotated[
        Path | None, flag("A folder with gsm8k, ifeval and mmlu in it.", "the hub")
    ] = None,
    limit: Annotated[int | None, flag("Questions per task or MMLU subject.", "all")] = None,
    out: Annotated[Path | None, flag("A new folder, or a sweep's.", "runs/MODEL-utility")] = None,
    grid: Annotated[
        bool, flag("Run the cells of a sweep, not only the paper's one.", name="--grid")
    ] = False,
    samples: Annotated[int, _bound("The most masks per continuation.")] = 128,
    mask_whitespace: Annotated[
        bool, _bound("Also score the white space that ends a context.", name="--mask-whitespace")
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
    axes = read_axes(settings)
    distributed.connect(coordinator, processes, process_id)
    results = dlmjax.utility(
        dlmjax.Model(model, adapter, dtype),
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
