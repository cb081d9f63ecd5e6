"""Prompts as checked token ids. One that is too long is refused before the rest are encoded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dlmjax.errors import DlmjaxError, unknown
lazy from dlmjax.models.model import Model

MAX_CHARACTERS = 50_000

Conversation = Sequence[Mapping[str, str]]

_ROLES = ("system", "user", "assistant")
_ENCODED_AT_ONCE = 1024


def check_length(text: str, what: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise DlmjaxError(
            f"{what} is too long: {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
        )
    return text


def check_template(text: str, what: str) -> None:
    """For text that is written in a recipe or in Python, where a backslash may be an escape."""
    if "\boxed" in check_length(text, what):
        raise DlmjaxError(
            f"the \\b of {what}'s \\boxed was read as a backspace: "
            "use single quotes in TOML, or a raw string in Python"
        )


def encode_prompts(
    model: Model,
    prompts: Sequence[str | Conversation],
    window: int,
    names: Sequence[str],
    system: str | None = None,
) -> list[np.ndarray]:
    """Each user turn or conversation, with room left for `window` tokens. Errors use its name.

    `system` opens those that have no system message of their own.
    """

    def chat(place: int) -> Conversation:
        messages = as_conversation(prompts[place], names[place], system)
        is_one_turn = [each["role"] for each in messages] in (["user"], ["system", "user"])
        if not (is_one_turn or model.tokenizer.has_template):
            raise DlmjaxError(
                f"{names[place]} has several turns, and {model.name} has no chat template"
            )
        return messages

    def encode(places: Sequence[int]) -> list[np.ndarray]:
        encoded = zip(places, model.tokenizer.encode_chats(list(map(chat, places))), strict=True)
        return [model.check_ids(ids, window, names[place]) for place, ids in encoded]

    places = range(len(prompts))
    if prompts:
        encode([max(places, key=lambda place: len(prompts[place]))])
    some = (places[start : start + _ENCODED_AT_ONCE] for start in places[::_ENCODED_AT_ONCE])
    return [ids for each in some for ids in encode(each)]


def as_conversation(prompt: Any, name: str, system: str | None = None) -> list[dict[str, str]]:
    """A user turn or a list of messages, as checked messages."""
    messages = []
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    for message in given:
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise DlmjaxError(
                f"each message of {name} needs a role, and text as its content: {message!r:.80}"
            )
        if message.get("role") not in _ROLES:
            raise DlmjaxError(f"{name}: {unknown('role', str(message.get('role')), _ROLES)}")
        messages.append({"role": message["role"], "content": message["content"]})
    if all(message["role"] != "user" for message in messages):
        raise DlmjaxError(f"{name} has no message from the user")
    if system and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    check_length("".join(message["content"] for message in messages), name)
    return messages
