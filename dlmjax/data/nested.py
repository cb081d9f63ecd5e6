"""Lists and mappings inside a table's cells, including those that a CSV holds as text."""

import ast
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

# A quoted string with the space before another one, or NumPy's wrapper around a list.
_STRING_OR_WRAPPER = re.compile(
    r"""((['"])(?:\\.?|(?!\2)[^\\])*+(?:\2|\Z))(\s++(?=['"]))?|array\(|, ?dtype=[\w'<]*+\)""",
    re.DOTALL,
)


def field(value: Any, path: Sequence[str]) -> Any:
    """The part of `value` that the keys or list positions in `path` lead to, or None."""
    for key in path:
        if isinstance(value, str):
            value = _parse(value)
        if isinstance(value, dict):
            value = value.get(key)
        elif key.isdecimal() and int(key) < len(entries := as_list(value) or ()):
            value = entries[int(key)]
        else:
            return None
    return value


def as_list(value: Any) -> list[Any] | None:
    """`value` as a list, or None if it is not one."""
    if isinstance(value, list):
        return value
    if isinstance(value, str):
        value = _parse(value)
    return list(value) if isinstance(value, list | tuple | np.ndarray) else None


@functools.lru_cache(maxsize=1 << 12)
def _parse(text: str) -> Any:
    """JSON, or a list or dict as Python or NumPy prints it. None for any other text."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return None
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        # NumPy prints ['a' 'b'], which Python would read as one string.
        text = _STRING_OR_WRAPPER.sub(lambda part: (part[1] or "") + "," * bool(part[3]), text)
    try:
        return ast.literal_eval(text)
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        return None
