"""`dlmjax adapter`."""

from pathlib import Path
from typing import Annotated

import typer

from dlmjax.cli.options import flag

adapter_app = typer.Typer(no_args_is_help=True, help="Work with trained adapters.")


@adapter_app.command()
def export(
    adapter: Annotated[Path, typer.Argument(help="A training folder or a PEFT folder.")],
    out: Annotated[Path, flag("A new or empty folder.")],
) -> None:
    """Write an adapter as a folder that PEFT loads."""
    from dlmjax.models.adapter_folder import export_adapter
    from dlmjax.terminal import notice

    export_adapter(adapter, out)
    notice(f"Wrote {out}")
