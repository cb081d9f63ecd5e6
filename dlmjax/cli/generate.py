"""`dlmjax generate` and `check`."""

import dataclasses
import json
import sys
from typing import Annotated, Any

import typer

import dlmjax
from dlmjax.cli import options
from dlmjax.cli.options import flag
from dlmjax.errors import DlmjaxError
lazy from dlmjax.sampling.cells import check_names
lazy from dlmjax.sampling.checking import check_rule
lazy from dlmjax.sampling.infilling import has_spans
lazy from dlmjax.terminal import console, printable, wrapped


@options.sampler_flags("Sampler")
def generate(
    prompt: Annotated[str, typer.Argument(help="The user's turn. Each <mask:N> in it is filled.")],
    *,
    model: options.ModelName,
    adapter: options.Adapter = None,
    dtype: options.Dtype = None,
    seed: options.Seed = None,
    system: options.System = None,
    response: Annotated[
        str | None, flag("A template for the response, with <mask:N> spans to fill.")
    ] = None,
    trace: Annotated[bool, flag("Show the text filling in.", name="--trace")] = False,
    as_json: options.AsJson = False,
    settings: dict[str, Any],
) -> None:
    """Print a model's response to one prompt."""
    sampler = dlmjax.Sampler(**settings)
    check_names(sampler)
    opened = dlmjax.Model(model, adapter, dtype)
    if response is not None or has_spans(prompt):
        result = dlmjax.infill(opened, prompt, response, sampler, seed or 0, system=system)
    else:
        [result] = dlmjax.generate(opened, prompt, sampler, seed or 0, system=system)
    if trace:
        result.replay(console)
    # In a pipe the response is data, and keeps its own lines.
    shown = wrapped if sys.stdout.isatty() else printable
    print(json.dumps(dataclasses.asdict(result)) if as_json else shown(result.text))


def check(
    rule: Annotated[str, typer.Argument(help="FILE.py:NAME, MODULE:NAME or a built-in rule.")],
    schedule: Annotated[bool, flag("It is a schedule.", name="--schedule")] = False,
    vocab_size: Annotated[int, typer.Option(help="Tokens in the vocabulary.", min=8)] = 512,
) -> None:
    """Try your own remasking rule or schedule without a model."""
    try:
        print(wrapped(check_rule(rule, vocab_size, "schedule" if schedule else "remasking")))
    except DlmjaxError as error:
        try:
            check_rule(rule, vocab_size, "schedule")
        except DlmjaxError:
            raise error from None
        raise DlmjaxError(f"{rule} is a schedule, not a remasking rule: add --schedule") from None
