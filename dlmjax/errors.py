"""The error that names a cause the user can fix."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class DlmjaxError(ValueError):
    """Bad input or an unusable state. The command line prints its message as one line."""


def unknown(kind: str, name: object, known: Iterable[str]) -> DlmjaxError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.65)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return DlmjaxError(f"unknown {kind} {name!r}: {hint}")


@contextlib.contextmanager
def explaining(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn an error of these `kinds` into a `DlmjaxError` that reads "problem: cause"."""
    try:
        yield
    except kinds as error:
        raise DlmjaxError(f"{problem}: {getattr(error, 'strerror', None) or error}") from error


def is_out_of_memory(error: Exception) -> bool:
    """XLA says so only in its message. A `DlmjaxError` has already explained it."""
    message = str(error).lower()
    found = "resource_exhausted" in message or "out of memory" in message
    return found and not isinstance(error, DlmjaxError)
