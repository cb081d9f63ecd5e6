"""The axes of a sweep besides the sampler: prompt, system prompt, response template and seed."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.models.prompting import check_template

TEXT_AXES = {"prompt": "prompt", "system": "system prompt", "response": "response template"}
"""Each axis whose values are text, and what a sentence calls it."""
PROMPT_AXES = [*TEXT_AXES, "seed"]

_LONGEST_LABEL = 32


def read_texts(axis: str, given: Any) -> list[Any]:
    """The distinct values of a text axis, from one or a list. "none" means None."""
    values = [given] if given is None or isinstance(given, str | os.PathLike) else list(given)
    if not values:
        raise DlmjaxError(f"{axis} has no values")
    for text in (value for value in values if isinstance(value, str) and axis != "prompt"):
        check_template(text, f"the {TEXT_AXES[axis]}")
    unset = ("none", "") if axis == "system" else ("none",)
    return list(dict.fromkeys(None if str(v).strip().lower() in unset else v for v in values))


def read_seeds(given: int | str | Iterable[int]) -> list[int]:
    """The distinct seeds, from one, a list, or text with commas."""
    listed: Any = given.split(",") if isinstance(given, str) else given
    try:
        seeds = np.array([int(seed) for seed in np.ravel(listed)], np.int64).tolist()
    except ValueError, OverflowError:
        seeds = []
    if not seeds:
        raise DlmjaxError(f"seed must be one or more whole numbers of 64 bits, not {given!r:.60}")
    return list(dict.fromkeys(seeds))


def short_labels(texts: Iterable[Any]) -> dict[str, str]:
    """A label for each text: the text itself if it is short, and otherwise "#1", "#2" and so on."""
    labels, numbered = {}, 0
    for text in dict.fromkeys(text for text in texts if isinstance(text, str)):
        is_short = len(text) <= _LONGEST_LABEL and text.isprintable() and not text.startswith("#")
        numbered += not is_short
        labels[text] = text if is_short else f"#{numbered}"
    return labels
