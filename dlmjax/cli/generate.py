"""`dlmjax generate`."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from dlmjax.cli import options


@options.sampler_flags("Sampler")
def generate(
    prompt: Annotated[str, typer.Argument(help="The user's turn.")],
    *,
    model: options.ModelName,
    adapter: options.Adapter = None,
    dtype: options.Dtype = None,
    seed: options.Seed = None,
    as_json: options.AsJson = False,
    settings: dict[str, Any],
) -> None:
    """Print a model's response to one prompt."""
    from dlmjax.models.model import Model
    from dlmjax.sampling import generation
    from dlmjax.sampling.cells import check_names
    from dlmjax.sampling.sampler import Sampler
    from dlmjax.terminal import printable

    sampler = Sampler(**settings)
    check_names(sampler)
    [response] = generation.generate(Model(model, adapter, dtype), prompt, sampler, seed or 0)
    print(json.dumps(dataclasses.asdict(response)) if as_json else printable(response.text))
