"""`infill`: fill masked spans anywhere in a prompt or a response, with the usual loop."""

import re

import numpy as np

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.models.model import Model, ModelSource, as_model
from dlmjax.models.predict import round_up
from dlmjax.models.prompting import check_length
from dlmjax.sampling.engine import Engine, is_end
from dlmjax.sampling.generation import as_generation, resolve_for
from dlmjax.sampling.sampler import MAX_WINDOW, Sampler
from dlmjax.sampling.state import GAP, GIVEN
from dlmjax.sampling.traces import Generation

_SPAN = re.compile(r"<mask:([0-9]{1,9})>")


@checked
def infill(
    model: ModelSource,
    prompt: str,
    response: str | None = None,
    sampler: Sampler | None = None,
    seed: int = 0,
    *,
    system: str | None = None,
) -> Generation:
    """Fill each `<mask:N>` in a user turn, or in a template for its response, with N tokens.

    Args:
        model: A diffusion model, or its name.
        prompt: The user's turn.
        response: A template. By default, a whole window of masks.
        sampler: The settings. By default, the model's. Guidance masks only what precedes the
            first span.
        seed: Of every random draw.
        system: A system prompt.

    Returns:
        The response or, if the prompt has spans, the whole conversation. Tokens that were given
        have `commit_step` -1.

    Example:
        >>> filled = dlmjax.infill("demo", "Who was late?", "So the answer is <mask:3>")
    """
    model = as_model(model)
    if not model.config.family.is_diffusion:
        raise DlmjaxError(f"infilling needs a diffusion model, and {model.name} is causal")
    sampler = sampler or Sampler()
    cell = resolve_for(model, sampler)
    texts, gaps = _split(prompt)
    asked = _join(model.tokenizer.encode_turn_in_parts(texts, system), gaps)
    wanted = template_ids(model, f"<mask:{cell.window}>" if response is None else response)
    canvas = np.concatenate([asked, wanted])
    if GAP not in canvas:
        raise DlmjaxError("nothing to fill: mark a span of N tokens as <mask:N>")

    # Blocks are counted from the first gap, and a gap needs one token before it.
    start = int(np.argmax(canvas == GAP))
    ids = model.check_ids(canvas[:start], len(canvas) - start, "the text before the first span")
    template = canvas[start:]
    is_one_block = not (sampler.block_length or model.sampler_defaults["block_length"])
    block = round_up(len(template), cell.tokens_per_step) if is_one_block else cell.block_length
    # An end token inside a span ends nothing, so only a free response is cut at one.
    cuts = cell.stop_at_end and response is None
    cell = cell.replace(
        window=round_up(len(template), block),
        block_length=block,
        stop_at_end=cuts and GAP not in asked,
    )
    [filled] = Engine(model.network, model.mesh, forwards=cell.window).run(
        [ids], [cell], [str(canvas.tolist())], seed, templates=[template]
    )

    shown = slice(0 if GAP in asked else len(asked), len(canvas))
    tokens = np.concatenate([ids, filled.tokens])
    commit_step = np.pad(filled.commit_step, (start, 0), constant_values=GIVEN)
    ends = np.flatnonzero(is_end(tokens[len(asked) :], model.config))
    if cuts and ends.size:
        shown = slice(shown.start, len(asked) + int(ends[0]) + 1)
    return as_generation(
        model, filled._replace(tokens=tokens[shown], commit_step=commit_step[shown])
    )


def template_ids(model: Model, template: str) -> np.ndarray:
    """A response template's tokens, with `GAP` for each that is to be generated."""
    texts, gaps = _split(template)
    return _join([model.tokenizer.encode(text) for text in texts], gaps)


def has_spans(text: str) -> bool:
    return _SPAN.search(text) is not None


def _split(template: str) -> tuple[list[str], list[int]]:
    parts = _SPAN.split(check_length(template, "the text"))
    gaps = [int(length) for length in parts[1::2]]
    if sum(gaps) > MAX_WINDOW:
        raise DlmjaxError(f"the spans have {sum(gaps):,} tokens; the limit is {MAX_WINDOW:,}")
    return parts[::2], gaps


def _join(parts: list[list[int]], gaps: list[int]) -> np.ndarray:
    pairs = zip(parts, [*gaps, 0], strict=True)
    return np.array([token for ids, gap in pairs for token in ids + [GAP] * gap], np.int32)
