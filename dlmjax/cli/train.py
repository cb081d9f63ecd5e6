"""`dlmjax train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dlmjax.cli import options
from dlmjax.cli.options import flag
from dlmjax.training.settings import EXECUTION, TrainingSettings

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
    opened = Model(model, dtype=dtype, mesh=mesh)
    folder = Path(loop.train(opened, recipe, data, out, columns=columns, **settings).name)
    if distributed.is_leader():
        if tables := skew.read_skew(folder):
            print_skew(tables)
        notice(f"Wrote {folder}")
