"""Checking a public function's arguments against its annotations."""

import functools
import inspect
import os
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.recipes import TYPE_NAMES

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_NAMES: dict[Any, str] = {
    **TYPE_NAMES,
    os.PathLike: "a path",
    Sequence: "a list",
    Iterable: "a list",
}


def checked(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Refuse an argument of another type than its annotation."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def with_checks(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        call = signature.bind(*args, **kwargs)
        for name, value in call.arguments.items():
            if (annotation := signature.parameters[name].annotation) is not Any:
                call.arguments[name] = _checked_value(name, value, annotation)
        return function(*call.args, **call.kwargs)

    return with_checks


def _alternatives(annotation: Any) -> dict[type, tuple[Any, ...]]:
    """Each type that `annotation` allows, with the annotation of its entries if it has one."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return {kind: of for each in arguments for kind, of in _alternatives(each).items()}
    return {os.PathLike if annotation is Path else origin or annotation: arguments}


def _checked_value(name: str, value: Any, annotation: Any) -> Any:
    kinds = _alternatives(annotation)
    # NumPy's scalars become Python's, which a run's JSON can hold.
    plain = value.item() if isinstance(value, np.generic) else value
    fitting = [kind for kind in kinds if isinstance(plain, kind)]
    if not fitting or (isinstance(plain, bool) and bool not in fitting):
        names = (_NAMES.get(kind, f"a {kind.__name__}") for kind in kinds if kind is not type(None))
        raise DlmjaxError(f"{name} must be {' or '.join(dict.fromkeys(names))}, not {value!r:.60}")
    if fitting == [Sequence]:
        return [_checked_value(f"each of {name}", entry, *kinds[Sequence]) for entry in plain]
    return plain
