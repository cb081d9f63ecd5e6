"""Reading the chosen option out of a response."""

import bisect
import itertools
import re
from collections.abc import Sequence

# A match cannot run past the next brace, so a search is linear in the length of the text.
_BOX = re.compile(r"\\boxed\s*\{([^{}]*)\}")
_OPTION_NUMBER = re.compile(r"\W*([012])(?!\d)")


def parse_choice(text: str, options: Sequence[str]) -> int | None:
    """The option that the last brace-free box names by number or by text; None if it names none."""
    boxes = _BOX.findall(text)
    answer = boxes[-1].strip().casefold() if boxes else ""
    if number := _OPTION_NUMBER.match(answer):
        return int(number[1])
    named = [index for index, option in enumerate(options) if option.strip().casefold() == answer]
    return named[0] if answer and len(named) == 1 else None


def answer_step_share(pieces: Sequence[str], commit_step: Sequence[int]) -> float | None:
    """The share of the tokens before the last box that were committed before the answer in it.

    Tokens of the answer's own step count half. None if there is no box, or nothing before it.
    """
    boxes = list(_BOX.finditer("".join(pieces)))
    if not boxes:
        return None
    box, ends = boxes[-1], list(itertools.accumulate(map(len, pieces)))
    number = _OPTION_NUMBER.match(box[1])
    answer = commit_step[bisect.bisect(ends, box.start(1) + (number.start(1) if number else 0))]
    reasoning = commit_step[: bisect.bisect(ends, box.start())]
    earlier = sum((step < answer) + (step == answer) / 2 for step in reasoning)
    return earlier / len(reasoning) if reasoning else None
