"""`dlmjax generate`."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from dlmjax.cli import options
from dlmjax.cli.options import flag


@options.sampler_flags("Sampler")
def generate(
    prompt: Annotated[str, typer.Argument(help="The user's turn. Each <mask:N> in it is filled.")],
    *,
    model: options.ModelName,
    adapter: options.Adapter = None,
    dtype: options.Dtype = None,
    seed: options.Seed = None,
    response: Annotated[
        str | None, flag("A template for the response, with <mask:N> spans to fill.")
    ] = None,
    trace: Annotated[bool, flag("Show the text filling in.", name="--trace")] = False,
    as_json: options.AsJson = False,
    settings: dict[str, Any],
) -> None:
    """Print a model's response to one prompt."""
    from dlmjax.models.model import Model
    from dlmjax.sampling import generation, infilling
    from dlmjax.sampling.cells import check_names
    from dlmjax.sampling.sampler import Sampler
    from dlmjax.terminal import console, printable

    sampler = Sampler(**settings)
    check_names(sampler)
    opened = Model(model, adapter, dtype)
    if response is not None or infilling.has_spans(prompt):
        result = infilling.infill(opened, prompt, response, sampler, seed or 0)
    else:
        [result] = generation.generate(opened, prompt, sampler, seed or 0)
    if trace:
        result.replay(console)
    print(json.dumps(dataclasses.asdict(result)) if as_json else printable(result.text))
