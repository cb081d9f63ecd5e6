"""Reading the chosen option out of a response."""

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
