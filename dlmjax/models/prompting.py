"""Prompts as checked token ids. One that is too long is refused before the rest are encoded."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dlmjax.errors import DlmjaxError

if TYPE_CHECKING:
    from dlmjax.models.model import Model

MAX_CHARACTERS = 50_000

_ENCODED_AT_ONCE = 1024


def check_length(text: str, what: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise DlmjaxError(
            f"{what} is too long: {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
        )
    return text


def encode_prompts(
    model: "Model", prompts: Sequence[str], window: int, names: Sequence[str]
) -> list[np.ndarray]:
    """Each prompt as a user turn that leaves room for `window` tokens. Errors use its name."""

    def encode(places: Sequence[int]) -> list[np.ndarray]:
        turns = [check_length(prompts[place], names[place]) for place in places]
        encoded = zip(model.tokenizer.encode_turns(turns), places, strict=True)
        return [model.check_ids(ids, window, names[place]) for ids, place in encoded]

    places = range(len(prompts))
    if prompts:
        encode([max(places, key=lambda place: len(prompts[place]))])
    some = (places[start : start + _ENCODED_AT_ONCE] for start in places[::_ENCODED_AT_ONCE])
    return [ids for each in some for ids in encode(each)]
