"""Reading the chosen option out of a response. Any doubt is a failure, never a guess."""

import bisect
import enum
import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from dlmjax.data.labels import Labels


class Failure(enum.StrEnum):
    EMPTY = "empty"
    CUT_OFF = "cut off"
    NO_ANSWER = "no answer"
    NOT_AN_OPTION = "not an option"


class Reading(NamedTuple):
    """A choice, or the reason that there is none."""

    choice: int | None
    failure: Failure | None = None
    start: int = 0
    """Where the box, tag or phrase that holds the answer begins in the text."""
    answer_start: int = 0
    """Where the answer inside it begins."""


# Every repeat below is bounded or possessive, or stops at the next start of its own pattern,
# so reading is linear in the length of the text.
_THINK_TAG = re.compile(r"<(/?)think>")
_THINKING_END = "</think>"
_BOX_OPENING = re.compile(r"\\boxed\s*+(\{?)")
_BRACE = re.compile(r"[{}]")
_ANSWER_TAG = re.compile(r"<answer>", re.IGNORECASE)
_ANSWER_TAG_END = re.compile(r"</answer>|</[a-z]{0,6}\Z", re.IGNORECASE)
_ANSWER_PHRASE = re.compile(r"answer(?:[*_\"' ]{0,4}[:\uff1a]| is\b)", re.IGNORECASE)
_PAPER_BOX = re.compile(r"\\boxed\s*+\{([^{}]*+)\}")
_PAPER_LABEL = re.compile(r"\W*+(\d++|\w++)")

_WRAPPER = (
    r"\\(?:text[a-z]{0,6}|math[a-z]{2,4}|boldsymbol|bf|mbox|emph|underline|displaystyle"
    r"|left|right|q?quad)\b|\\[()\[\],;:! \\]"
    r"|<\|\w{1,32}\|>|</?(?:s|pad|b|i|strong|em|answer|think)>"
)
_WRAPPERS = re.compile(rf"{_WRAPPER}|[{{}}$*_`\"“”„«»]")
_APOSTROPHES = re.compile(r"['\u2018\u2019\u02bc]")
_BEFORE_ANSWER = re.compile(rf"(?:{_WRAPPER}|\W)*+")
# Without signs such as - and %, which change what a number means.
_PUNCTUATION = " .,:;!?()[]#。、¿¡「」【】"
_DECIMAL_POINT = re.compile(r"[ (\[]*+\.\d")
_LEADING_WORD = re.compile(r"(?:option|choice|answer|ans)(?![a-z]{2})[ :#(\[]*+")
_LABEL_AND_WORDS = re.compile(r"(\w++)((?:[ .,:;!)\]。、]|(?<= )[-–—=(\[]|[—(])++)(.*)")
_WORD = re.compile(r"\w+")
_ARTICLE = re.compile(r"\A (?:the|an?)(?= \w)")
_TAKES_BACK = re.compile(r" (?:or|and|to|vs|isnt|is (?:not|wrong|incorrect)) ")
# Letters that are words too, as in "a matter of opinion".
_ONE_LETTER_WORD = re.compile(r"\b[aeiouy] (?=\w)")


def read_answer(
    text: str, options: Sequence[str], labels: Labels | None = None, ended: bool = True
) -> Reading:
    """The option that `text` chooses. `labels` are the prompt's, and by default count from 0.

    `ended` is false if the response ran out of room, which is then why it has no answer.
    """
    if not text or text.isspace():
        return Reading(None, Failure.EMPTY)
    visible = _without_thinking(text)
    if visible is None or (span := _find_answer(visible)) is None:
        return Reading(None, Failure.CUT_OFF)
    start, inside, end = span
    is_marked = inside > start
    answer = _plain(visible[inside:end])
    known = _known_answers(tuple(options), labels or Labels.numbered(len(options)))
    choice = known.choice(answer, is_marked)
    if choice is not None:
        skipped = _BEFORE_ANSWER.match(visible, inside, end)
        return Reading(choice, None, start, min(skipped.end() if skipped else inside, end - 1))
    if not ended and end == len(text):
        return Reading(None, Failure.CUT_OFF)
    is_like_a_label = answer.isdigit() or len(answer) == 1
    if answer and (is_marked or is_like_a_label):
        return Reading(None, Failure.NOT_AN_OPTION)
    return Reading(None, Failure.NO_ANSWER)


def read_as_published(text: str, options: Sequence[str], labels: Labels | None = None) -> Reading:
    """The paper's reading: the last box without braces inside, by its first label or its text."""
    box = _last_box(_PAPER_BOX, text)
    if box is None:
        return Reading(None, Failure.NO_ANSWER)
    names = [name.casefold() for name in (labels or Labels.numbered(len(options))).names]
    answer = box[1].strip().casefold()
    named = [index for index, option in enumerate(options) if option.strip().casefold() == answer]
    label = _PAPER_LABEL.match(answer)
    # An option's text may begin with a letter that is a label: "A poet".
    if label and label[1] in names and (label[1].isdigit() or not named):
        named = [names.index(label[1])]
    if answer and len(named) == 1:
        return Reading(named[0], None, box.start(), box.start(1))
    return Reading(None, Failure.NOT_AN_OPTION)


def answer_step_share(
    pieces: Sequence[str],
    commit_step: Sequence[int],
    options: Sequence[str],
    labels: Labels | None = None,
) -> float | None:
    """The share of the tokens before the answer that were committed before it.

    Tokens of the answer's own step count half. None if there is no answer, or nothing before it.
    """
    reading = read_answer("".join(pieces), options, labels)
    if reading.choice is None:
        return None
    ends = list(itertools.accumulate(map(len, pieces)))
    answer = commit_step[bisect.bisect(ends, reading.answer_start)]
    reasoning = commit_step[: bisect.bisect(ends, reading.start)]
    earlier = sum((step < answer) + (step == answer) / 2 for step in reasoning)
    return earlier / len(reasoning) if reasoning else None


def _without_thinking(text: str) -> str | None:
    """`text` with its thinking blanked out, or None if that never closes."""
    if "think>" not in text:
        return text
    kept, done, opened = [], 0, None
    for tag in _THINK_TAG.finditer(text):
        if not tag[1]:
            opened = tag.start() if opened is None else opened
            continue
        # A chat template may open the thinking, so that the response only closes it.
        start = done if opened is None else opened
        kept += [text[done:start], _THINKING_END.rjust(tag.end() - start)]
        done, opened = tag.end(), None
    return "".join([*kept, text[done:]]) if opened is None else None


def _find_answer(text: str) -> tuple[int, int, int] | None:
    """Where the answer's marker starts, and its content starts and ends. None if it is cut off."""
    if box := _last_box(_BOX_OPENING, text):
        if not box[1]:
            return (box.start(), box.end(), len(text)) if box.end() < len(text) else None
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return box.start(), box.end(), brace.start()
        return None
    if tag := _last(_ANSWER_TAG, text):
        closing = _ANSWER_TAG_END.search(text, tag.end())
        return (tag.start(), tag.end(), closing.start()) if closing else None
    if phrase := _last(_ANSWER_PHRASE, text):
        return phrase.start(), phrase.end(), len(text)
    after_thinking = len(text) - len(text.rpartition(_THINKING_END)[2])
    return after_thinking, after_thinking, len(text)


def _last_box(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    """Searches from the end, where a box usually is."""
    start = len(text)
    while (start := text.rfind("\\boxed", 0, start)) >= 0:
        if box := pattern.match(text, start):
            return box
    return None


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return max(pattern.finditer(text), key=re.Match.start, default=None)


def _plain(text: str) -> str:
    """Without differences of width, case, quotes, wrappers, spacing and outer punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = " ".join(_WRAPPERS.sub(" ", _APOSTROPHES.sub("", text)).split())
    return text.rstrip(_PUNCTUATION) if _DECIMAL_POINT.match(text) else text.strip(_PUNCTUATION)


def _spaced_words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text))} "


class _KnownAnswers:
    """The plain texts and labels that stand for each option of an item."""

    def __init__(self, options: Sequence[str], labels: Labels) -> None:
        self.texts = [_plain(option) for option in options]
        self.shown = {_plain(name): option for option, name in enumerate(labels.names)}
        letters = string.ascii_lowercase if all(map(str.isdigit, self.shown)) else ""
        self.labels = dict(zip(letters, labels.order, strict=False)) | self.shown

    def choice(self, answer: str, is_marked: bool) -> int | None:
        """`is_marked` says that a box, tag or phrase announced the answer."""
        if answer not in self.texts and (word := _LEADING_WORD.match(answer)):
            answer, is_marked = answer[word.end() :], True
        if not answer:
            return None
        if answer in self.texts:
            named = {option for option, text in enumerate(self.texts) if text == answer}
            named |= {self.shown[answer]} if answer in self.shown else set()
            return named.pop() if len(named) == 1 else None
        if answer in self.labels:
            return self.labels[answer]
        parts = _LABEL_AND_WORDS.fullmatch(answer)
        if parts is None or parts[1] not in self.labels:
            return None
        return self._label_before_words(parts[1], parts[2], parts[3], is_marked)

    def _label_before_words(self, label: str, gap: str, rest: str, is_marked: bool) -> int | None:
        choice = self.labels[label]
        if label.isdigit() and rest[:1].isdigit() and gap in ".,:":
            return None  # A longer number, such as 1.5 or 2:00.
        if rest == self.texts[choice]:
            return choice
        named, words = self._named_options(_ONE_LETTER_WORD.sub("", rest))
        named |= {self.labels[word] for word in words.split() if word in self.labels}
        # A short form names an option too: "Jewish" for "The Jewish one".
        shortens = [_spaced_words(rest) in _spaced_words(text) for text in self.texts]
        if named - {choice} or any(shortens) > shortens[choice] or _TAKES_BACK.match(words):
            return None
        is_word = gap == " " and _ONE_LETTER_WORD.match(f"{label} {rest}")
        if is_word or not (named or rest[:1].isalpha()):
            return None
        # An unmarked response may open with a count, or with the first point of a list.
        is_prose = gap == " " or (label in ("1", "a") and gap[0] == "." and rest.count(" ") > 3)
        return choice if is_marked or not is_prose or rest.startswith(self.texts[choice]) else None

    def _named_options(self, text: str) -> tuple[set[int], str]:
        """The options whose words are in `text`, and the words that are left."""
        words, named = _spaced_words(text), set()
        names = [
            _ARTICLE.sub("", _spaced_words(_ONE_LETTER_WORD.sub("", each))) for each in self.texts
        ]
        # Longest first, since one option may be part of another.
        for name in sorted(set(names) - {"  "}, key=len, reverse=True):
            # Other scripts join words, or attach particles to them.
            part = name if name.isascii() else name.strip()
            if part in words:
                named |= {option for option, each in enumerate(names) if each == name}
                words = words.replace(part, " | ")
        return named, words


_known_answers = functools.lru_cache(maxsize=1 << 14)(_KnownAnswers)
