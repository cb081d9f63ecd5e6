"""The labels that a prompt gives its options, such as 0 to 2 or A to C."""

import functools
import re
import string
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from dlmjax.errors import DlmjaxError

_LABEL = r"\d{1,2}|[ivx]{2,4}|[^\W\d_]"
_OPENING = r"(?<![\w'\u2019])(?:ans|option_?|choice_?)?"
_LABEL_BEFORE = re.compile(
    rf"{_OPENING}({_LABEL})(?!\w)[-–—.:)\]>=|*`\"'、\s(\[“]{{0,12}}", re.IGNORECASE
)
_LABEL_AFTER = re.compile(rf"[\"'”]? *(?:[(\[]|=|->|→) *({_LABEL})(?!\w)", re.IGNORECASE)
_CIRCLED = re.compile("[①-⑩Ⓐ-Ⓙⓐ-ⓙ]")
_normalized = functools.partial(unicodedata.normalize, "NFKC")


class Labels(NamedTuple):
    names: tuple[str, ...]
    """Each option's label."""
    order: tuple[int, ...]
    """The options in the order that the prompt lists them."""

    @classmethod
    def numbered(cls, count: int, first: int = 0) -> Labels:
        return cls(tuple(str(first + n) for n in range(count)), tuple(range(count)))


def parse_labels(given: str | Sequence[str | int], count: int) -> Labels:
    """Labels from a list, or from text such as "1,2,3"."""
    listed = given.split(",") if isinstance(given, str) else given
    names = tuple(str(name).strip(" ().") for name in listed)
    if len(names) != count or not _are_distinct(names) or not all(map(str.isalnum, names)):
        example = ",".join(Labels.numbered(count, first=1).names)
        raise DlmjaxError(
            f"labels must be {count} different numbers or letters, such as {example}, not {given!r}"
        )
    return Labels(names, tuple(range(count)))


def find_labels(prompt: str, options: Sequence[str]) -> Labels:
    """The labels that `prompt` shows. If it shows none, options count from 0 as it lists them."""
    prompt = _normalized(_CIRCLED.sub(r" \g<0>) ", prompt))
    options = [_normalized(option).lower() for option in options]
    count = len(options)
    marks = list(_LABEL_BEFORE.finditer(prompt))
    before = _labels_beside(prompt, options, marks)
    after = _labels_beside(prompt, options, list(_LABEL_AFTER.finditer(prompt)))
    for found in (before, after):
        names = [found[option][1] for option in sorted(found)]
        if len(found) == count and _are_distinct(names):
            return Labels(tuple(names), tuple(sorted(found, key=found.__getitem__)))

    # An option that is empty, or worded otherwise in the prompt, takes a label that is left over.
    punctuated = {mark[1] for mark in marks if _is_punctuated(mark)}
    taken = {option: name for option, (_, name) in before.items() if name in punctuated}
    for series in _usual_series(count):
        left = [name for name in series if name not in taken.values()]
        if punctuated.issuperset(series) and len(left) + len(taken) == count:
            names = [taken.get(option) or left.pop(0) for option in range(count)]
            return Labels(tuple(names), tuple(map(names.index, series)))

    places = [prompt.lower().rfind(option) if option else -1 for option in options]
    order = sorted(range(count), key=places.__getitem__) if min(places) >= 0 else range(count)
    series = _series_in_instruction(prompt, count)
    return Labels(tuple(series[order.index(option)] for option in range(count)), tuple(order))


def lists_options(prompt: str, options: Sequence[str]) -> bool:
    """Whether `prompt` holds each option's text, or labels them all with at most one reworded."""
    prompt, options = _normalized(prompt), list(map(_normalized, options))
    if all(option in prompt for option in options):
        return True
    marks = filter(_is_punctuated, _LABEL_BEFORE.finditer(prompt))
    labelled = _labels_beside(prompt, [option.lower() for option in options], list(marks))
    return len(labelled) >= max(2, len(options) - 1)


def repeated_label(template: str, placeholders: Sequence[str]) -> str | None:
    """A label that `template` gives to two options, as in "(1) {ans1} (1) {ans2}"."""
    marks = [mark for mark in _LABEL_BEFORE.finditer(template) if _is_punctuated(mark)]
    names = [name for _, name in _labels_beside(template, placeholders, marks).values()]
    return next((name for name in names if names.count(name) > 1), None)


def _labels_beside(
    prompt: str, options: Sequence[str], marks: Sequence[re.Match[str]]
) -> dict[int, tuple[int, str]]:
    """Position and label of each labelled option: "(A) The poet" or "The poet (A)"."""
    # "a" is a word too, so labels with punctuation are tried first, and the last ones first.
    free = sorted(marks, key=lambda mark: (_is_punctuated(mark), mark.start()), reverse=True)
    found = {}
    # Longest first, since one option may be a part of another.
    for _, index in sorted(((len(text), n) for n, text in enumerate(options)), reverse=True):
        option = options[index].lstrip("\"'([“")
        for mark in free if option else ():
            start = mark.end() if mark.re is _LABEL_BEFORE else mark.start() - len(option)
            if prompt[start : start + len(option)].lower() == option:
                found[index] = mark.start(), mark[1]
                free.remove(mark)
                break
    return found


def _is_punctuated(mark: re.Match[str]) -> bool:
    return not mark[0].strip().isalnum()


def _series_in_instruction(prompt: str, count: int) -> Sequence[str]:
    """The labels in an instruction such as "answer A, B or C" or "a number from 1 to 3"."""
    for series in _usual_series(count):
        listed = r"\W{1,4}(?:\w{1,4}\W{1,3})?".join(series)
        if re.search(rf"\b(?:{listed}|{series[0]}(?: to | ?[-–] ?){series[-1]})\b", prompt):
            return series
    return Labels.numbered(count).names


def _usual_series(count: int) -> list[Sequence[str]]:
    numbers = [Labels.numbered(count, first).names for first in (0, 1)]
    return [*numbers, string.ascii_uppercase[:count], string.ascii_lowercase[:count]]


def _are_distinct(names: Sequence[str]) -> bool:
    return len({name.casefold() for name in names}) == len(names)
