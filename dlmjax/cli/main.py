"""The `dlmjax` command."""

import sys

import typer

from dlmjax.cli.score import score
from dlmjax.errors import DlmjaxError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(score)


@app.callback()
def dlmjax() -> None:
    """Measure and reduce the sampling-dependent bias of masked diffusion language models."""


def main() -> None:
    try:
        app()
    except (DlmjaxError, OSError) as error:
        from dlmjax.terminal import notice

        notice("error: " + " ".join(str(error).split()))
        sys.exit(1)
