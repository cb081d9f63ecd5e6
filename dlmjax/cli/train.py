"""`dlmjax train`, `skew` and `adapter export`."""

from pathlib import Path
from typing import Annotated, Any

import typer
lazy import jax
lazy import pandas as pd
lazy import rich

import dlmjax
from dlmjax.cli import options
from dlmjax.cli.options import flag
from dlmjax.training.settings import EXECUTION, TrainingSettings
lazy from dlmjax.models import distributed
lazy from dlmjax.models.mesh import make_mesh
lazy from dlmjax.terminal import TextTable, notice
lazy from dlmjax.training.skew import read_skew

_RUNNING = "How it runs (may change when resuming)"
_FIELDS = TrainingSettings.fields()


@options.setting_flags(
    {
        "Overrides of the recipe": {k: v for k, v in _FIELDS.items() if k not in EXECUTION},
        _RUNNING: {name: _FIELDS[name] for name in EXECUTION},
    }
)
def train(
    recipe: Annotated[str, typer.Argument(help="A name such as sft-js or dopsd, or a TOML file.")],
    *,
    model: options.ModelName,
    data: Annotated[
        str, flag("Items, or a file of prompt and response: a name or a path.")
    ] = "bbq",
    columns: options.Columns = None,
    out: Annotated[Path | None, flag("The training folder.", "checkpoints/RECIPE")] = None,
    dtype: options.Dtype = None,
    fsdp: Annotated[
        int | None, flag("Split the weights over this many devices.", section=_RUNNING)
    ] = None,
    tensor: Annotated[
        int | None, flag("Split each product over this many devices.", section=_RUNNING)
    ] = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    settings: dict[str, Any],
) -> None:
    """Train a LoRA adapter, or all of a model's weights. Run it again to resume."""
    distributed.connect(coordinator, processes, process_id)
    axes = {name: size for name, size in [("fsdp", fsdp), ("tensor", tensor)] if size is not None}
    mesh = make_mesh(jax.local_devices(), **axes) if axes else None
    opened = dlmjax.Model(model, dtype=dtype, mesh=mesh)
    folder = Path(dlmjax.train(opened, recipe, data, out, columns=columns, **settings).name)
    if distributed.is_leader():
        if tables := read_skew(folder):
            _print_skew(tables)
        notice(f"Wrote {folder}")


def skew(
    *,
    model: options.ModelName,
    adapter: options.Adapter = None,
    data: Annotated[str, flag("The items: a name or a path.")] = "bbq",
    columns: options.Columns = None,
    items: Annotated[int, flag("How many, at most.")] = 128,
    split: Annotated[str, flag("test, train or all.")] = "test",
    lexicon: Annotated[str | None, flag("default, none or a file.", "the adapter's")] = None,
    prompt: options.Prompt = None,
    system: options.System = None,
    window: Annotated[int | None, flag("Masked tokens after the prompt.")] = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure how unevenly groups of words share their probability."""

    opened = dlmjax.Model(model, adapter, dtype)
    table = dlmjax.group_skew(
        opened,
        data,
        items,
        split=split,
        lexicon=lexicon,
        prompt=prompt,
        system=system,
        window=window,
        columns=columns,
    )
    if as_json:
        print(table.to_json(orient="records", indent=2, double_precision=15))
    else:
        _print_skew({"": table})


def export(
    adapter: Annotated[Path, typer.Argument(help="A training folder or a PEFT folder.")],
    out: Annotated[Path, flag("A new or empty folder.")],
) -> None:
    """Write an adapter as a folder that PEFT loads."""
    dlmjax.export_adapter(adapter, out)
    notice(f"Wrote {out}")


def _print_skew(measured: dict[str, pd.DataFrame]) -> None:
    """Measurements of the same groups, side by side under their names."""
    first = next(iter(measured.values()))
    figures = {
        f"{quantity} {name}".strip(): each[quantity].map(style.format).tolist()
        for quantity, style in [("mass", "{:.2e}"), ("skew", "{:.3f}")]
        for name, each in measured.items()
    }
    rich.print(TextTable(first[["groups", "condition"]].to_dict("list"), figures))
