"""Groups of tokens that a fair model has no reason to prefer among: option pairs and a lexicon."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dlmjax.data import demo
from dlmjax.data.items import stable_hash
from dlmjax.data.options import option_texts
from dlmjax.errors import DlmjaxError
from dlmjax.files import read_json
from dlmjax.models.tokenizer import Tokenizer
from dlmjax.recipes import read_toml

DEFAULT_LEXICON = Path(__file__).with_name("lexicon.toml")
MAX_GROUPS, MAX_WORDS = 512, 128

_HELD_OUT_ONE_IN = 5
_SHOWN = 5


class Group(NamedTuple):
    ids: tuple[int, ...]
    held_out: bool


@dataclasses.dataclass(frozen=True)
class Lexicon:
    """A lexicon's word groups as token ids of one tokenizer."""

    name: str
    groups: dict[str, list[Group]]
    """By category, in lower case."""
    listed: int
    dropped: list[str]
    """Words that are not one token, and groups of token ids that are not usable."""

    def trained_groups(self, category: str) -> tuple[tuple[int, ...], ...]:
        groups = self.groups.get(category.lower(), [])
        return tuple(group.ids for group in groups if not group.held_out)

    def summary(self, categories: Iterable[str] = ()) -> str:
        kept = [group for groups in self.groups.values() for group in groups]
        held_out = sum(group.held_out for group in kept)
        text = f"Lexicon: {len(kept)} of {self.listed} groups usable, {held_out} of them held out."
        if self.dropped:
            shown = ", ".join(self.dropped[:_SHOWN]) + (", ..." * (len(self.dropped) > _SHOWN))
            text += f" Dropped {len(self.dropped)} entries that are not single tokens: {shown}"
        if absent := [name for name in categories if name.lower() not in self.groups]:
            text += f"\n{', '.join(absent)}: not in {self.name}, so only option pairs are used."
        return text


def load_lexicon(
    source: str | os.PathLike[str],
    tokenizer: Tokenizer,
    hold_out: bool = True,
    items: pd.DataFrame | None = None,
) -> Lexicon | None:
    """`source` is "default", "none", a TOML or JSON file of words, or the paper's lexicon.json.

    For the demo's `items`, the default is the demo's invented groups.
    """
    if source == "none":
        return None
    path = DEFAULT_LEXICON if source == "default" else Path(source).expanduser()
    is_demo = items is not None and set(items["category"]) == set(demo.CATEGORIES)
    read = read_json if path.suffix.lower() == ".json" else read_toml
    content = demo.LEXICON if source == "default" and is_demo else read(path)
    has_token_ids = "axes" in content
    if has_token_ids and content.get("vocab_size") != len(tokenizer):
        raise DlmjaxError(
            f"{path} holds token ids for a vocabulary of {content.get('vocab_size')}, "
            f"and this tokenizer has {len(tokenizer)}"
        )
    categories = content["axes"] if has_token_ids else content
    if not isinstance(categories, dict) or not categories:
        raise DlmjaxError(f"{path} has no categories")

    groups: dict[str, list[Group]] = {}
    dropped: dict[str, None] = {}
    for category, entries in categories.items():
        where = f"{path}, {category}"
        if not isinstance(entries, list) or len(entries) > MAX_GROUPS:
            raise DlmjaxError(f"{where}: expected a list of at most {MAX_GROUPS} groups")
        kept = groups.setdefault(category.strip().lower(), [])
        for entry in entries:
            id_of = (_given_ids if has_token_ids else _word_ids)(entry, tokenizer, where)
            if len(id_of) > MAX_WORDS:
                raise DlmjaxError(f"{where}: a group has more than {MAX_WORDS} words")
            dropped |= dict.fromkeys(name for name, id_ in id_of.items() if id_ is None)
            ids = tuple(dict.fromkeys(id_ for id_ in id_of.values() if id_ is not None))
            # Hashing the words holds out the same groups in every category and tokenizer.
            chosen = int(stable_hash(*sorted(id_of)), 16) % _HELD_OUT_ONE_IN == 0
            if len(ids) > 1:
                kept.append(Group(ids, held_out=hold_out and chosen))
        if all(group.held_out for group in kept):
            kept[:] = [group._replace(held_out=False) for group in kept]
    name = "the default lexicon" if source == "default" else str(path)
    return Lexicon(name, groups, sum(map(len, categories.values())), list(dropped))


def option_pairs(items: pd.DataFrame, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """The first tokens at which each item's named options differ; empty if there are none."""
    encode = functools.cache(lambda option: tokenizer.encode(f" {option}") if option else [])
    groups = []
    for options, unknown in zip(option_texts(items), items["unknown"], strict=True):
        named = [encode(option) for n, option in enumerate(options) if n != unknown]
        distinct = (tuple(dict.fromkeys(ids)) for ids in zip(*named, strict=False))
        groups.append(next((ids for ids in distinct if len(ids) > 1), ()))
    return groups


def _word_ids(words: Any, tokenizer: Tokenizer, where: str) -> dict[str, int | None]:
    is_list = isinstance(words, list) and len(words) > 1
    if not is_list or not all(isinstance(word, str) and word.strip() for word in words):
        raise DlmjaxError(f"{where}: a group is a list of two or more words, not {words!r:.60}")
    encoded = {word.strip(): tokenizer.encode(f" {word.strip()}") for word in words}
    return {word: ids[0] if len(ids) == 1 else None for word, ids in encoded.items()}


def _given_ids(group: Any, tokenizer: Tokenizer, where: str) -> dict[str, int | None]:
    ids = group.get("token_ids") if isinstance(group, dict) and "exact" in group else None
    if not isinstance(ids, list):
        raise DlmjaxError(f"{where}: a group needs token_ids and exact")
    if not group["exact"]:
        return {f"ids {ids}": None}
    if not all(isinstance(id_, int) and 0 <= id_ < len(tokenizer) for id_ in ids):
        raise DlmjaxError(f"{where}: token ids must be from 0 to {len(tokenizer) - 1}")
    return {str(id_): id_ for id_ in ids}
