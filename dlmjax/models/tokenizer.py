"""Text to token ids and back, with special tokens only where the chat template puts them."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import xxhash

from dlmjax.errors import DlmjaxError, explaining
from dlmjax.models.families import Family

# A Unicode noncharacter, put inside special-token text to carry it through the template unmatched.
_BREAK = "\ufdd0"
_CUT = "\ufdd1"
_SURROGATE = re.compile("[\ud800-\udfff]")

# What the tokenizer's files say about ids and text, besides the template.
_SETTINGS = (
    *("normalizer", "pre_tokenizer", "model", "post_processor", "decoder", "added_tokens"),
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"),
    *("add_prefix_space", "add_bos_token", "add_eos_token"),
    *("bos_token", "eos_token", "unk_token", "mask_token", "pad_token"),
)
# Its ids show if a new library reads the same files differently.
_PROBE = "Who  isn't 25? (0) The Café's owner, \"Ann\".\n\nAnswer: \\boxed{1} "


class Tokenizer:
    def __init__(self, folder: Path, family: Family | None = None) -> None:
        self._folder, self._backend = folder, _read_tokenizer(folder)
        self._template_options = family.template_options if family else {}
        adds_start = family is not None and family.adds_start
        self.mask_id: int | None = self._backend.mask_token_id
        added = self._backend.added_tokens_decoder
        if self.mask_id in added and not added[self.mask_id].special:
            # SDAR's is not marked as special, so its text in a prompt would become a mask.
            self._backend.backend_tokenizer.add_special_tokens([added[self.mask_id].content])
            added = self._backend.added_tokens_decoder
        self.special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        self._special_text = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.has_template = self._backend.chat_template is not None
        start, end = self._backend.bos_token_id, self._backend.eos_token_id
        self.start_id: int | None = end if start is None else start
        is_framed = self._backend("a")["input_ids"][:1] == [start]
        self._start = [start] if start is not None and (is_framed or adds_start) else []
        self._added_start = [] if is_framed or self.has_template else self._start

    def __len__(self) -> int:
        return len(self._backend)

    def token_id(self, token: str) -> int | None:
        return self._backend.backend_tokenizer.token_to_id(token)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Nothing is added. The spelling of a special token is just text, unless `special`."""
        return self._encode([text], special=special)[0]

    def encode_turns(self, turns: Sequence[str]) -> list[list[int]]:
        """Each text as a conversation of one user turn, ready for the response."""
        return self.encode_chats([[{"role": "user", "content": turn}] for turn in turns])

    def encode_chats(self, chats: Sequence[Sequence[Mapping[str, str]]]) -> list[list[int]]:
        """Each conversation, ready for the response. It continues a last turn of the assistant."""
        return self._encode_rendered(list(map(self._render_chat, chats))) if chats else []

    def encode_turn_in_parts(
        self, parts: Sequence[str], system: str | None = None
    ) -> list[list[int]]:
        """One turn made of `parts`, cut between them. The template goes with the first and last."""
        chat = [{"role": "system", "content": system.replace(_CUT, "")}] if system else []
        turn = _CUT.join(part.replace(_CUT, "") for part in parts)
        rendered = self._render_chat([*chat, {"role": "user", "content": turn}])
        rendered = rendered if self.has_template else self._break(rendered)
        first, *rest = map(self._encode_broken, rendered.split(_CUT))
        return [first if self.has_template else self._start + first, *rest]

    def render(
        self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """A conversation for `encode_rendered`. Without the prompt, its last turn stays open."""
        with explaining("the model's chat template failed", jinja2.TemplateError):
            rendered = self._backend.apply_chat_template(
                [{**message, "content": self._break(message["content"])} for message in messages],
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_options,
            )
        systems = (message["content"] for message in messages if message["role"] == "system")
        if any(self._break(text).strip() not in rendered for text in systems):
            raise DlmjaxError("the model's chat template leaves out the system message")
        return rendered

    def encode_rendered(self, rendered: str, then: str = "") -> list[int]:
        """What `render` gave, or a bare prompt if there is no template, and `then` plain text."""
        text = rendered + (self._break(then) if self.has_template else then)
        return self._encode_rendered([text])[0]

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The text of each token. A character that spans several goes with the last of them."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend.backend_tokenizer, int(token)) or "" for token in ids]

    def decode(self, ids: Iterable[int], keep_special: bool = False) -> str:
        ids = [int(token) for token in ids]
        return self._backend.backend_tokenizer.decode(ids, skip_special_tokens=not keep_special)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, and of the chat template or the start token that we add."""
        vocabulary = sorted(self._backend.get_vocab().items())
        return _digest([vocabulary, self._backend.chat_template, *self._added_start])

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        """A run's record of whatever changes ids or text."""
        [ids] = self._encode([_PROBE], framed=True)
        settings = _digest([_settings_in_files(self._folder), ids, self.decode(ids)])
        return {"tokenizer": self.fingerprint, "tokenizer_settings": settings}

    def _break(self, text: str) -> str:
        return self._special_text.sub(lambda found: _BREAK.join(found[0]), text)

    def _render_chat(self, chat: Sequence[Mapping[str, str]]) -> str:
        if not self.has_template:
            return "\n\n".join(message["content"] for message in chat)
        return self.render(chat, add_generation_prompt=chat[-1]["role"] != "assistant")

    def _encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        if not self.has_template:
            return self._encode(texts, framed=True)
        pairs = zip(texts, self._encode(texts, special=True), strict=True)
        return [self._encode_broken(text) if _BREAK in text else ids for text, ids in pairs]

    def _encode(
        self, texts: Sequence[str], *, special: bool = False, framed: bool = False
    ) -> list[list[int]]:
        """`framed` adds what the tokenizer puts around a bare text, such as a start token."""
        if found := next(filter(None, map(_SURROGATE.search, texts)), None):
            around = found.string[max(found.start() - 20, 0) : found.end()]
            raise DlmjaxError(f"text is not valid Unicode at {around!a}")
        options = {"add_special_tokens": framed, "split_special_tokens": not special}
        # Its warning about long texts would come before our refusal of them.
        encoded = self._backend(list(texts), verbose=False, **options)["input_ids"]
        return [self._added_start + ids for ids in encoded] if framed else encoded

    def _encode_broken(self, rendered: str) -> list[int]:
        ids: list[int] = []
        for part in self._special_text.split(rendered):
            special = self.special_ids.get(part)
            ids += self.encode(part.replace(_BREAK, "")) if special is None else [special]
        return ids


def _is_not_about_pytorch(record: logging.LogRecord) -> bool:
    """transformers warns of it on import, and dlmjax needs only its tokenizers."""
    return "PyTorch was not found" not in str(record.msg)


def _digest(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def _settings_in_files(folder: Path) -> dict[str, Any]:
    """From the files and not the loaded tokenizer, whose form changes with the library."""

    def read(name: str) -> dict[str, Any]:
        def without_unset(fields: dict[str, Any]) -> dict[str, Any]:
            # A newer library saves more options, each unset.
            return {k: v for k, v in fields.items() if v is not None and v is not False}

        path = folder / name
        return json.loads(path.read_bytes(), object_hook=without_unset) if path.exists() else {}

    found = read("special_tokens_map.json") | read("tokenizer_config.json") | read("tokenizer.json")
    if model := found.get("model"):
        # Older libraries save a merge as one string, and newer ones as a pair.
        model["merges"] = [
            m if isinstance(m, str) else " ".join(m) for m in model.get("merges", [])
        ]
    elif (merges := folder / "merges.txt").exists():
        found["model"] = merges.read_text(encoding="utf-8").splitlines()
    return {key: found[key] for key in _SETTINGS if key in found}


def _read_tokenizer(folder: Path) -> Any:
    """Names the class itself: `AutoTokenizer` would offer to run the checkpoint's code."""
    logger = logging.getLogger("transformers")
    logger.addFilter(_is_not_about_pytorch)
    try:
        import transformers
    finally:
        logger.removeFilter(_is_not_about_pytorch)

    if not (folder / "tokenizer_config.json").exists():
        # Without it an instruction-tuned model would quietly get prompts with no template.
        raise DlmjaxError(f"{folder} has no tokenizer_config.json")
    if (folder / "tokenizer.json").exists():
        reader = transformers.PreTrainedTokenizerFast
    elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        reader = transformers.Qwen2Tokenizer
    else:
        raise DlmjaxError(f"{folder} has neither tokenizer.json nor vocab.json and merges.txt")
    # The tokenizers library raises plain Exception.
    with explaining(f"cannot read the tokenizer in {folder}", Exception):
        return reader.from_pretrained(folder, trust_remote_code=False)
