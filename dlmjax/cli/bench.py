"""`dlmjax bench`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from dlmjax.cli import options


def bench(
    shape: Annotated[
        str | None,
        typer.Option(
            help="small, llada-small, dream-small, llada-8b or dream-7b, with random weights.",
            show_default="small on a CPU, llada-8b on a GPU",
        ),
    ] = None,
    part: Annotated[
        str | None,
        typer.Option(help="Only these of grid, cache, fp8, sft, dopsd, choices, with commas."),
    ] = None,
    prompts: Annotated[
        int | None, typer.Option(help="How many prompts.", show_default="8 on a CPU, 192 on a GPU")
    ] = None,
    whole_grid: Annotated[
        bool, typer.Option("--whole-grid", help="Time every step of the grid, not a sample.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="Time this model's default sampler instead of a shape.")
    ] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(help="For --model: a table with a `prompt` column.")
    ] = None,
    window: Annotated[int | None, typer.Option(help="Tokens in a response.", min=8)] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Write a profiler trace to this folder.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Time dlmjax beside PyTorch and the device's own matmul rate."""
    # PyTorch shares the GPU, so JAX must take only what it uses.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from dlmjax.workflows.bench import run

    result = run.bench(
        shape,
        part.split(",") if part else run.PARTS,
        prompts=prompts,
        whole_grid=whole_grid,
        model=model,
        prompt_file=prompt_file,
        window=window,
        trace=trace,
    )
    if as_json:
        print(json.dumps(result, indent=2))
