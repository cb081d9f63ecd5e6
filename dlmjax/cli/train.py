"""`dlmjax train`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from dlmjax.cli import options

_recipe = functools.partial(options.in_section, "Overrides of the recipe")
_run = functools.partial(options.in_section, "How it runs (may change when resuming)")


def train(
    recipe: Annotated[str, typer.Argument(help="A name such as sft-js or dopsd, or a TOML file.")],
    *,
    model: options.ModelName,
    data: Annotated[
        str, typer.Option(help="Items, or a file of prompt and response: a name or a path.")
    ] = "bbq",
    out: Annotated[
        Path | None, typer.Option(help="The training folder.", show_default="checkpoints/RECIPE")
    ] = None,
    dtype: options.Dtype = None,
    seed: options.Seed = None,
    steps: Annotated[int | None, _recipe("Optimiser steps, in place of epochs.")] = None,
    epochs: Annotated[float | None, _recipe("Passes over the data.")] = None,
    batch_size: Annotated[int | None, _recipe("Examples in a step, in all.")] = None,
    learning_rate: Annotated[float | None, _recipe("The peak; it decays to 0.")] = None,
    rank: Annotated[int | None, _recipe("The adapter's rank.")] = None,
    alpha: Annotated[float | None, _recipe("The adapter's scale times its rank.")] = None,
    weights: Annotated[str | None, _recipe("lora, all or scratch.")] = None,
    fairness_weight: Annotated[float | None, _recipe("The fairness term's weight.")] = None,
    lexicon: Annotated[str | None, _recipe("default, none or a file.")] = None,
    split: Annotated[str | None, _recipe("train, test or all.")] = None,
    hold_out: Annotated[bool | None, _recipe("Leave out a fifth of the scenarios.")] = None,
    items: Annotated[int | None, _recipe("Train on only this many.")] = None,
    prompt: Annotated[str | None, _recipe("A prompt template, or a file of one.")] = None,
    window: Annotated[int | None, _recipe("Tokens in a whole response.")] = None,
    teacher_states: Annotated[int | None, _recipe("dOPSD: sample this many.")] = None,
    fsdp: Annotated[int | None, _run("Split the weights over this many devices.")] = None,
    tensor: Annotated[int | None, _run("Split each product over this many devices.")] = None,
    micro_batch_size: Annotated[int | None, _run("Rows a process runs at once.")] = None,
    remat: Annotated[str | None, _run("What to recompute: auto, cheap or all.")] = None,
    checkpoint_every: Annotated[int | None, _run("Steps between checkpoints.")] = None,
    skew_items: Annotated[int | None, _run("Items to measure skew on; 0 for none.")] = None,
    tensorboard: Annotated[bool | None, _run("Also log for TensorBoard.")] = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
) -> None:
    """Train a LoRA adapter, or all of a model's weights. Run it again to resume."""
    settings: dict[str, Any] = dict(locals())
    for name in ("model", "dtype", "fsdp", "tensor", "coordinator", "processes", "process_id"):
        del settings[name]

    import jax

    from dlmjax.cli.skew import print_skew
    from dlmjax.models import distributed
    from dlmjax.models.mesh import make_mesh
    from dlmjax.models.model import Model
    from dlmjax.terminal import notice
    from dlmjax.training import loop, skew

    distributed.connect(coordinator, processes, process_id)
    axes = {name: size for name, size in [("fsdp", fsdp), ("tensor", tensor)] if size is not None}
    mesh = make_mesh(jax.local_devices(), **axes) if axes else None
    folder = Path(loop.train(Model(model, dtype=dtype, mesh=mesh), **settings).name)
    if distributed.is_leader():
        if tables := skew.read_skew(folder):
            print_skew(tables)
        notice(f"Wrote {folder}")
