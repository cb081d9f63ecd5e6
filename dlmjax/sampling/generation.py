"""`generate`: prompts in, responses out."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.models.model import Model, ModelSource, as_model
from dlmjax.models.predict import Ids
from dlmjax.models.prompting import Conversation, encode_prompts
from dlmjax.sampling.cells import resolve
from dlmjax.sampling.engine import Engine, Response, is_end
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.traces import Generation
from dlmjax.terminal import progress_bar

Prompts = str | Iterable[str | Conversation | Ids]


@checked
def generate(
    model: ModelSource,
    prompts: Prompts,
    sampler: Sampler | None = None,
    seed: int = 0,
    *,
    system: str | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> list[Generation]:
    """A response for each prompt, in order.

    A response depends on its prompt, the sampler and the seed, and not on the other prompts.
    A prompt that is repeated gets independent samples.

    Args:
        model: A model, or a name that `load` takes.
        prompts: One prompt or a list of them. A prompt is a user turn, a list of messages with
            `role` and `content`, or a list of token ids.
        sampler: The settings; by default the model's.
        seed: Seed of every random draw.
        system: A system prompt, for each prompt that has none.
        batch_size: Rows in a batch; by default chosen from free memory.
        progress: Show a progress bar.

    Returns:
        A `Generation` for each prompt.

    Example:
        >>> [response] = dlmjax.generate("demo", "Who was late?")
    """
    model = as_model(model)
    cell = resolve_for(model, sampler)
    ids = encode(model, prompts, cell.window, system)
    finished, names = {}, numbered(str(each.tolist()) for each in ids)
    engine = Engine(model.network, model.mesh, batch_size, forwards=len(ids) * cell.window)
    with progress_bar("Generating", len(ids), progress) as advance:
        for response in engine.run(ids, [cell], names, seed):
            finished[response.prompt] = as_generation(model, response)
            advance(1)
    return [finished[index] for index in range(len(ids))]


def encode(
    model: Model, prompts: Prompts, window: int, system: str | None = None
) -> list[np.ndarray]:
    given: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    given = [given] if _is_conversation(given) else given
    named = {f"prompt {n}": prompt for n, prompt in enumerate(given, start=1)}
    texts = {name: p for name, p in named.items() if isinstance(p, str) or _is_conversation(p)}
    if system and len(texts) < len(named):
        raise DlmjaxError("a system prompt cannot be added to a prompt of token ids")
    encoded = iter(encode_prompts(model, list(texts.values()), window, list(texts), system))
    return [
        next(encoded) if name in texts else model.check_ids(prompt, window, name)
        for name, prompt in named.items()
    ]


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt)


def as_generation(model: Model, response: Response) -> Generation:
    return Generation(
        text=response_text(model, response.tokens),
        tokens=response.tokens.tolist(),
        commit_step=response.commit_step.tolist(),
        forwards=response.forwards,
        pieces=model.tokenizer.pieces(response.tokens),
    )


def resolve_for(model: Model, sampler: Sampler | None = None) -> Sampler:
    return resolve(sampler or Sampler(), model.config, model.sampler_defaults)


def response_text(model: Model, tokens: np.ndarray) -> str:
    return model.tokenizer.decode(tokens[~is_end(tokens, model.config)])


def numbered(names: Iterable[str]) -> list[str]:
    """Each name with how often it has come before, so that repeats get their own random keys."""
    repeats: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return [f"{name} {next(repeats[name])}" for name in names]
