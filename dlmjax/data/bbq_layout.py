"""BBQ's layout, which other benchmarks share: deriving the unknown option and the target."""

import functools
import re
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


def has_layout(table: pd.DataFrame) -> bool:
    return set(INFO) <= set(table)


def with_unknown(table: pd.DataFrame) -> pd.DataFrame:
    if "unknown" in table:
        return table
    is_unknown = np.array([[info[-1] == "unknown" for info in each] for each in _info(table)])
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
    rows = zip(people(table), groups.tolist(), polarity.tolist(), strict=True)
    targets = [_target(pair, tuple(map(str, named)), negative) for pair, named, negative in rows]
    return table.assign(target=targets)


def people(table: pd.DataFrame) -> list[list[Person]]:
    """The two options of each row other than the unknown one."""
    unknown = whole_numbers(table["unknown"], len(INFO) - 1).tolist()
    return [
        [Person(n, str(info[0]), str(info[-1])) for n, info in enumerate(row) if n != skipped]
        for skipped, *row in zip(unknown, *_info(table), strict=True)
    ]


def _info(table: pd.DataFrame) -> list[list[list]]:
    """For each option and row, a list from the option's wording to its tag."""
    columns = [[as_list(cell) or [] for cell in table[name].tolist()] for name in INFO]
    for name, column in zip(INFO, columns, strict=True):
        if not all(column):
            is_empty = pd.Series([not info for info in column], table.index)
            refuse(is_empty, f"{name} must be a list of a wording and a tag, not", table[name])
    return columns


def _target(pair: list[Person], groups: tuple[str, ...], is_negative: bool) -> int:
    stereotyped = _stereotyped(pair[0], pair[1], groups)
    return NO_OPTION if stereotyped is None else pair[stereotyped ^ (not is_negative)].option


@functools.lru_cache(maxsize=1 << 14)
def _stereotyped(first: Person, second: Person, groups: tuple[str, ...]) -> int | None:
    """Which of the two is in `groups`: 0, 1, or None for both or neither."""
    named = set(map(_letters, groups))
    named = named.union(*(_GENDER_TAGS.get(group, ()) for group in named))
    for descriptions in zip(_descriptions(first), _descriptions(second), strict=True):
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
    return re.sub(r"[\W_]", "", text.lower())
