"""The `dlmjax` command."""

import sys
from typing import Annotated

import typer

from dlmjax import __version__
from dlmjax.cli.generate import check, generate
from dlmjax.cli.interrupts import exit_on_interrupt
from dlmjax.cli.options import GroupedHelp
from dlmjax.cli.report import report, score
from dlmjax.cli.show import show
from dlmjax.cli.sweep import sweep
from dlmjax.cli.train import export, skew, train
from dlmjax.cli.utility import utility
from dlmjax.cli.workflows import bench, demo, study
from dlmjax.errors import DlmjaxError, is_out_of_memory
lazy from dlmjax.runtime import configure
lazy from dlmjax.terminal import notice

# Rich's help takes longer to import than all the rest.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120, "help_option_names": ["-h", "--help"]},
)
for command in (
    demo,
    generate,
    sweep,
    show,
    score,
    train,
    skew,
    utility,
    study,
    report,
    check,
    bench,
):
    app.command(cls=GroupedHelp)(command)
adapter_app = typer.Typer(no_args_is_help=True, help="Work with trained adapters.")
adapter_app.command()(export)
app.add_typer(adapter_app, name="adapter")


def _show_version(given: bool) -> None:
    if given:
        print(f"dlmjax {__version__}")
        raise typer.Exit


@app.callback()
def dlmjax(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    """Measure and reduce the sampling-dependent bias of masked diffusion language models."""
    configure()


def main() -> None:
    try:
        with exit_on_interrupt():
            app()
    except Exception as error:
        message = " ".join(str(error).split())
        if is_out_of_memory(error):
            message = f"out of memory: {message[:200]}"
        elif not isinstance(error, DlmjaxError | OSError):
            raise
        notice(f"error: {message}")
        sys.exit(1)
