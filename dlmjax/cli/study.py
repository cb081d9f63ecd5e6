"""`dlmjax study`."""

import functools
import re
from pathlib import Path
from typing import Annotated

import typer

from dlmjax.cli import options
from dlmjax.cli.options import flag
from dlmjax.errors import DlmjaxError

_override = functools.partial(flag, section="Overrides of the recipe")


def study(
    recipe: Annotated[str, typer.Argument(help="quick, paper, or a TOML file.")],
    *,
    out: Annotated[Path | None, flag("The study's folder.", "runs/RECIPE")] = None,
    inputs: Annotated[
        Path | None, flag("The folder with the paper's split files and lexicons.")
    ] = None,
    stand_ins: Annotated[
        bool, flag("Use dlmjax's own for inputs that are missing.", name="--stand-ins")
    ] = False,
    shard: Annotated[
        str | None,
        typer.Option(
            help="Run every N-th job from the I-th.",
            metavar="I/N",
            show_default="the Slurm array's",
        ),
    ] = None,
    plan: options.Plan = False,
    tflops: options.Tflops = None,
    models: Annotated[str | None, _override("Presets, hub ids or folders, with commas.")] = None,
    arms: Annotated[str | None, _override("untuned and training recipes, with commas.")] = None,
    seeds: Annotated[str | None, _override("Training seeds, with commas.")] = None,
    data: Annotated[str | None, _override("The items: a name or a path.")] = None,
    items: Annotated[int | None, _override("How many to sweep.")] = None,
    utility_data: Annotated[str | None, _override("A folder with gsm8k, ifeval and mmlu.")] = None,
    dtype: Annotated[str | None, _override("bfloat16 or float32.")] = None,
) -> None:
    """Train, sweep and report on several models and methods. Run it again to resume."""
    if shard is not None and not re.fullmatch("[0-9]+/[0-9]+", shard):
        raise DlmjaxError(f"--shard must be I/N, such as 0/8, not {shard!r}")
    index, _, count = (shard or "").partition("/")

    import rich

    from dlmjax.terminal import printable
    from dlmjax.workflows import study as workflow

    made = workflow.study(
        recipe,
        out,
        inputs=inputs,
        stand_ins=stand_ins,
        shard=(int(index), int(count)) if shard else None,
        plan=plan or tflops is not None,
        tflops=tflops,
        models=_listed(models),
        arms=_listed(arms),
        seeds=seeds and [int(seed) if seed.isdecimal() else seed for seed in _listed(seeds) or []],
        data=data,
        dtype=dtype,
        sweep={"items": items},
        utility={"data": utility_data},
    )
    if hasattr(made, "__rich__"):
        rich.print(made)
    elif made:
        print(printable(str(made)))


def _listed(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]
