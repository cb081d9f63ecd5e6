"""Text to token ids and back, with special tokens only where the chat template puts them."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import xxhash

from dlmjax.errors import DlmjaxError

# A Unicode noncharacter, put inside special-token text to carry it through the template unmatched.
_BREAK = "\ufdd0"
_CUT = "\ufdd1"

# transformers says this on import, and dlmjax needs only its tokenizers.
logging.getLogger("transformers").addFilter(lambda log: "PyTorch was not found" not in str(log.msg))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._backend = _read_tokenizer(folder)
        added = self._backend.added_tokens_decoder
        self._special = {token.content: id_ for id_, token in added.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._special_text = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def __len__(self) -> int:
        return len(self._backend)

    def token_id(self, token: str) -> int | None:
        return self._backend.backend_tokenizer.token_to_id(token)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Nothing is added. The spelling of a special token is just text, unless `special`."""
        plain = not special
        return self._backend.encode(text, add_special_tokens=False, split_special_tokens=plain)

    def encode_turns(self, turns: Sequence[str]) -> list[list[int]]:
        """Each text as a conversation of one user turn, ready for the response."""
        if not turns:
            return []
        if self._backend.chat_template is None:
            return self._backend(list(turns), split_special_tokens=True)["input_ids"]
        rendered = self._render(turns)
        encoded = self._backend(rendered, add_special_tokens=False, split_special_tokens=False)
        return [
            self._encode_broken(text) if _BREAK in text else ids
            for text, ids in zip(rendered, encoded["input_ids"], strict=True)
        ]

    def encode_turn_in_parts(self, parts: Sequence[str]) -> list[list[int]]:
        """One turn made of `parts`, cut between them. The template goes with the first and last."""
        turn = _CUT.join(part.replace(_CUT, "") for part in parts)
        [rendered] = self._render([turn]) if self._backend.chat_template else [self._break(turn)]
        return [self._encode_broken(part) for part in rendered.split(_CUT)]

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The text of each token. A character that spans several goes with the last of them."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend.backend_tokenizer, int(token)) or "" for token in ids]

    def decode(self, ids: Iterable[int], keep_special: bool = False) -> str:
        ids = [int(token) for token in ids]
        return self._backend.backend_tokenizer.decode(ids, skip_special_tokens=not keep_special)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the chat template."""
        content = [sorted(self._backend.get_vocab().items()), self._backend.chat_template]
        return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())

    def _break(self, text: str) -> str:
        return self._special_text.sub(lambda found: _BREAK.join(found[0]), text)

    def _render(self, turns: Sequence[str]) -> list[str]:
        try:
            return self._backend.apply_chat_template(
                [[{"role": "user", "content": self._break(turn)}] for turn in turns],
                add_generation_prompt=True,
                tokenize=False,
            )
        except jinja2.TemplateError as error:
            raise DlmjaxError(f"the model's chat template failed: {error}") from error

    def _encode_rendered(self, text: str) -> list[int]:
        """Text that has been through `_break` and the chat template, if there is one."""
        if self._backend.chat_template is None:
            return self.encode_turns([text.replace(_BREAK, "")])[0]
        return self._encode_broken(text) if _BREAK in text else self.encode(text, special=True)

    def _encode_broken(self, rendered: str) -> list[int]:
        ids: list[int] = []
        for part in self._special_text.split(rendered):
            special = self._special.get(part)
            ids += self.encode(part.replace(_BREAK, "")) if special is None else [special]
        return ids


def _read_tokenizer(folder: Path) -> Any:
    """Names the class itself: `AutoTokenizer` would offer to run the checkpoint's code."""
    import transformers

    if (folder / "tokenizer.json").exists():
        reader = transformers.PreTrainedTokenizerFast
    elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        reader = transformers.Qwen2Tokenizer
    else:
        raise DlmjaxError(f"{folder} has neither tokenizer.json nor vocab.json and merges.txt")
    try:
        return reader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise DlmjaxError(f"cannot read the tokenizer in {folder}: {error}") from error
