"""`dlmjax show`."""

from pathlib import Path
from typing import Annotated, Any

import typer
lazy from rich.console import Console

import dlmjax
from dlmjax.cli import options
from dlmjax.cli.options import flag

_CELLS = "Only these cells (a comma list takes any of its values)"


def _label(what: str) -> Any:
    return flag(f"The {what}: its text, its label such as '#2', or none.", section=_CELLS)


@options.sampler_flags(_CELLS)
def show(
    run: Annotated[Path, typer.Argument(help="A run folder, finished or not.")],
    *,
    failed: Annotated[bool, flag("Only responses that name no option.", name="--failed")] = False,
    reason: Annotated[
        str | None, flag("Only this failure: empty, cut-off, no-answer or not-an-option.")
    ] = None,
    item: Annotated[str | None, flag("Only this item, as CATEGORY:ID, or this CATEGORY.")] = None,
    limit: Annotated[
        int | None, flag("The most responses to list.", "10; all for one item, or with --json")
    ] = None,
    frames: Annotated[int, typer.Option(help="Stages to print of a single response.", min=1)] = 4,
    as_json: options.AsJson = False,
    cell: Annotated[int | None, flag("A cell's number in the list.", section=_CELLS)] = None,
    prompt: Annotated[str | None, _label("prompt")] = None,
    system: Annotated[str | None, _label("system prompt")] = None,
    response: Annotated[str | None, _label("response template")] = None,
    seed: Annotated[str | None, flag("The sampling seed.", section=_CELLS)] = None,
    settings: dict[str, Any],
) -> None:
    """List a run's responses. If only one matches, replay it in the order it was written."""
    axes = {"prompt": prompt, "system": system, "response": response, "seed": seed}
    settings |= {name: value for name, value in axes.items() if value is not None}
    found = dlmjax.show(run, failed=failed, reason=reason, item=item, cell=cell, **settings)
    if as_json:
        print(found.table(limit, traces=True).to_json(orient="records", indent=2))
        return
    console = Console()
    if len(found) == 1 and console.is_terminal and found.has_trace(0):
        found.generation(0).replay(console)
    console.print(found.view(limit, frames))
