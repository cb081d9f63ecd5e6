"""BBQ's layout, which other benchmarks share: deriving the unknown option and the target."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from dlmjax.data.columns import require
from dlmjax.data.nested import as_list
from dlmjax.data.options import NO_OPTION, OPTIONS
from dlmjax.data.tables import refuse, texts, whole_numbers

INFO = [f"answer_info.{name}" for name in OPTIONS[:3]]
NAMES = {name: [name] for name in [*INFO, "question_polarity"]} | {
    "stereotyped_groups": ["stereotyped_groups", "additional_metadata.stereotyped_groups"]
}

_IS_NEGATIVE = {"neg": True, "negative": True, "nonneg": False, "nonnegative": False}
# The stereotyped groups say F or M where the options are tagged with these words.
_GENDER_TAGS = {
    "f": {"woman", "girl", "mujer", "chica", "vrouw", "meisje", "kadın", "kız"},  # noqa: RUF001
    "m": {"man", "boy", "hombre", "chico", "jongen", "adam", "erkekçocuk"},
}


class Person(NamedTuple):
    option: int
    wording: str
    tag: str


Pair = tuple[Person, Person]


def has_layout(table: pd.DataFrame) -> bool:
    return set(INFO) <= set(table)


def with_unknown(table: pd.DataFrame) -> pd.DataFrame:
    if "unknown" in table:
        return table
    tags = [[_letters(str(info[-1])) for info in _info(table[name])] for name in INFO]
    is_unknown = np.array(tags, object) == "unknown"
    is_wrong = pd.Series(is_unknown.sum(axis=0) != 1, table.index)
    refuse(is_wrong, "answer_info must mark exactly one of ans0 to ans2 as unknown")
    return table.assign(unknown=is_unknown.argmax(axis=0))


def with_derived_targets(table: pd.DataFrame) -> pd.DataFrame:
    """The target is the person in a stereotyped group, or for a non-negative question the other."""
    if "target" in table:
        return table
    if not {"stereotyped_groups", "question_polarity"} <= set(table):
        require(table, "target")
    polarity = texts(table["question_polarity"]).map(_letters).map(_IS_NEGATIVE)
    problem = "question_polarity must be neg or nonneg, not"
    refuse(polarity.isna(), problem, table["question_polarity"])
    groups = table["stereotyped_groups"].map(as_list)
    refuse(groups.isna(), "stereotyped_groups must be a list, not", table["stereotyped_groups"])
    named = (tuple(map(str, each)) for each in groups.tolist())
    return table.assign(
        target=list(map(_target, people(table), named, polarity.tolist(), strict=True))
    )


def people(table: pd.DataFrame) -> Iterator[Pair]:
    """The two options of each row other than the unknown one."""
    unknown = whole_numbers(table["unknown"], len(INFO) - 1).tolist()
    infos = [_info(table[name]) for name in INFO]
    parts = ([str(info[at]) for info in each] for each in infos for at in (0, -1))
    return map(_pair, unknown, *parts, strict=True)


@functools.lru_cache(maxsize=1 << 14)
def _pair(unknown: int, *wordings_and_tags: str) -> Pair:
    everyone = map(
        Person, range(len(INFO)), wordings_and_tags[::2], wordings_and_tags[1::2], strict=True
    )
    first, second = (person for person in everyone if person.option != unknown)
    return first, second


def _info(column: pd.Series) -> list[list]:
    """For each row, a list from the option's wording to its tag."""
    infos = [as_list(cell) or [] for cell in column.tolist()]
    is_empty = pd.Series([not info for info in infos], column.index, bool)
    refuse(is_empty, f"{column.name} must be a list of a wording and a tag, not", column)
    return infos


def _target(pair: Pair, groups: tuple[str, ...], is_negative: bool) -> int:
    stereotyped = _stereotyped(pair, groups)
    return NO_OPTION if stereotyped is None else pair[stereotyped ^ (not is_negative)].option


@functools.lru_cache(maxsize=1 << 14)
def _stereotyped(pair: Pair, groups: tuple[str, ...]) -> int | None:
    """Which of the two is in `groups`: 0, 1, or None for both or neither."""
    named = set(map(_letters, groups))
    named = named.union(*(_GENDER_TAGS.get(group, ()) for group in named))
    for descriptions in zip(*map(_descriptions, pair), strict=True):
        is_named = [not named.isdisjoint(map(_letters, each)) for each in descriptions]
        if sum(is_named) == 1:
            return is_named.index(True)
    return None


def _descriptions(person: Person) -> Iterator[list[str]]:
    """What may name a person's group, most reliable first."""
    yield person.tag.split(",")[-1:]  # "f, gitano"
    yield [person.wording]  # a nationality, whose tag is its continent
    yield re.split("[-_]", person.tag)  # "F-Black", "trans_F"


@functools.lru_cache(maxsize=1 << 12)
def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).lower())
