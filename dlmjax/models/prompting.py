"""Prompts as checked token ids. One that is too long is refused before the rest are encoded."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dlmjax.errors import DlmjaxError, unknown

if TYPE_CHECKING:
    from dlmjax.models.model import Model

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


def encode_prompts(
    model: "Model",
    prompts: Sequence[str | Conversation],
    window: int,
    names: Sequence[str],
    system: str | None = None,
) -> list[np.ndarray]:
    """Each user turn or conversation, with room left for `window` tokens. Errors use its name.

    `system` opens those that have no system message of their own.
    """

    def encode(places: Sequence[int]) -> list[np.ndarray]:
        turns = {n: check_length(t, names[n]) for n in places if isinstance(t := prompts[n], str)}
        # Plain turns are encoded together, which is several times faster.
        plain = {} if system else turns
        ids = dict(zip(plain, model.tokenizer.encode_turns(list(plain.values())), strict=True))
        for n in (place for place in places if place not in plain):
            ids[n] = _encode_chat(model, as_conversation(prompts[n], names[n], system), names[n])
        return [model.check_ids(ids[n], window, names[n]) for n in places]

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


def _encode_chat(model: "Model", messages: list[dict[str, str]], name: str) -> list[int]:
    tokenizer, roles = model.tokenizer, [message["role"] for message in messages]
    if not tokenizer.has_template:
        if roles not in (["user"], ["system", "user"]):
            raise DlmjaxError(f"{name} has several turns, and {model.name} has no chat template")
        return tokenizer.encode_rendered("\n\n".join(message["content"] for message in messages))
    # The response continues a last message from the assistant.
    return tokenizer.encode_rendered(tokenizer.render(messages, roles[-1] != "assistant"))
