"""Finding a stored rule, such as `mine@1f0c22d9(bonus=1.0)`, from what a user types."""

import re

_CODE_HASH = re.compile(r"@[0-9a-f]{8,}")
_FILE = re.compile(r"[^\s=,(]*\.py:")
_PARAMETER = re.compile(r"\s*=\s*([-+]?\d*\.?\d+(?:e[-+]?\d+)?)\s*(?=[,)])")


def spellings(label: str) -> list[str]:
    """The ways to write a stored rule: whole, without its code's hash, and as a bare name."""
    return [label, _CODE_HASH.sub("", label), re.split(r"[@(]", label)[0]]


def normalised(text: str) -> str:
    """Without the rule's file, and with one way to write its numbers and commas."""
    text = _PARAMETER.sub(lambda found: f"={float(found[1])}", _FILE.sub("", text))
    return re.sub(r",\s*", ", ", text)


def means(text: str, label: str) -> bool:
    return normalised(text) in map(normalised, spellings(label))
