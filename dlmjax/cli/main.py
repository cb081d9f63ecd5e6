"""The `dlmjax` command."""

import sys

import typer

from dlmjax.cli.adapter import adapter_app
from dlmjax.cli.bench import bench
from dlmjax.cli.check import check
from dlmjax.cli.demo import demo
from dlmjax.cli.generate import generate
from dlmjax.cli.report import report
from dlmjax.cli.score import score
from dlmjax.cli.skew import skew
from dlmjax.cli.study import study
from dlmjax.cli.sweep import sweep
from dlmjax.cli.train import train
from dlmjax.cli.utility import utility
from dlmjax.errors import DlmjaxError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(generate)
app.command()(sweep)
app.command()(score)
app.command()(train)
app.command()(skew)
app.add_typer(adapter_app, name="adapter")
app.command()(utility)
app.command()(study)
app.command()(report)
app.command()(check)
app.command()(bench)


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
