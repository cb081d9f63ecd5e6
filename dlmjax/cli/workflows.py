"""`dlmjax demo`, `study` and `bench`."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer
lazy import rich

import dlmjax
from dlmjax.cli import options
from dlmjax.cli.options import flag
from dlmjax.errors import DlmjaxError
lazy from dlmjax.terminal import wrapped
lazy from dlmjax.workflows import demo as workflow
lazy from dlmjax.workflows.bench import run

_SHAPES = (
    "With random weights: small (llada-small and dream-small), block-small (sdar-small and "
    "llada2-small), llada-8b, dream-7b, sdar-4b, sdar-8b or llada2-mini."
)
_override = functools.partial(flag, section="Overrides of the recipe")


def demo(
    out: Annotated[Path, flag("The folder for the runs and the report.")] = Path("runs/demo-study"),
) -> None:
    """Sweep a bundled toy model, debias it and report. Works offline; run it again to resume."""
    print(wrapped(str(workflow.demo(out))))
    print(wrapped(f"\nOpen {out / workflow.PAGE}"))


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
    columns: Annotated[str | None, _override("Its own column names, as ours=theirs,...")] = None,
    items: Annotated[int | None, _override("How many to sweep.")] = None,
    utility_data: Annotated[str | None, _override("A folder with gsm8k, ifeval and mmlu.")] = None,
    dtype: Annotated[str | None, _override("bfloat16 or float32.")] = None,
) -> None:
    """Train, sweep and report on several models and methods. Run it again to resume."""
    if shard is not None and not re.fullmatch("[0-9]+/[0-9]+", shard):
        raise DlmjaxError(f"--shard must be I/N, such as 0/8, not {shard!r}")
    index, _, count = (shard or "").partition("/")

    made = dlmjax.study(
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
        columns=columns,
        dtype=dtype,
        sweep={"items": items},
        utility={"data": utility_data},
    )
    if hasattr(made, "__rich__"):
        rich.print(made)
    elif made:
        print(wrapped(str(made)))


def _listed(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def bench(
    shape: Annotated[str | None, flag(_SHAPES, "small on a CPU, llada-8b on a GPU")] = None,
    part: Annotated[
        str | None,
        flag("Some of grid, cache, fp8, sft, dopsd, choices and decoding, with commas."),
    ] = None,
    prompts: Annotated[
        int | None, flag("How many prompts.", "8 or 32 on a CPU, 192 on a GPU")
    ] = None,
    whole_grid: Annotated[
        bool, flag("Time every step of the grid, not a sample.", name="--whole-grid")
    ] = False,
    model: Annotated[
        str | None, flag("Time this model's default sampler instead of a shape.")
    ] = None,
    prompt_file: Annotated[
        Path | None, flag("For --model: a table with a `prompt` column.")
    ] = None,
    window: Annotated[int | None, typer.Option(help="Tokens in a response.", min=8)] = None,
    trace: Annotated[Path | None, flag("Write a profiler trace to this folder.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Time dlmjax beside PyTorch and the device's own matmul rate."""
    # PyTorch shares the GPU, so JAX must take only what it uses.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    result = run.bench(
        shape,
        part.split(",") if part else None,
        prompts=prompts,
        whole_grid=whole_grid,
        model=model,
        prompt_file=prompt_file,
        window=window,
        trace=trace,
    )
    if as_json:
        print(json.dumps(result, indent=2))
