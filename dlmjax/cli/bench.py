"""`dlmjax bench`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from dlmjax.cli import options
from dlmjax.cli.options import flag

_SHAPES = "small, llada-small, dream-small, llada-8b or dream-7b, with random weights."


def bench(
    shape: Annotated[str | None, flag(_SHAPES, "small on a CPU, llada-8b on a GPU")] = None,
    part: Annotated[
        str | None, flag("Only these of grid, cache, fp8, sft, dopsd, choices, with commas.")
    ] = None,
    prompts: Annotated[int | None, flag("How many prompts.", "8 on a CPU, 192 on a GPU")] = None,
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
