"""`dlmjax demo`."""

from pathlib import Path
from typing import Annotated

from dlmjax.cli.options import flag


def demo(
    out: Annotated[Path, flag("The folder for the runs and the report.")] = Path("runs/demo-study"),
) -> None:
    """Sweep a bundled toy model, debias it and report. Works offline; run it again to resume."""
    from dlmjax.terminal import printable
    from dlmjax.workflows import demo as workflow

    print(printable(str(workflow.demo(out))))
    print(printable(f"\nOpen {out / workflow.PAGE}"))
