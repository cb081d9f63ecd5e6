"""Checking a public function's arguments against its annotations."""

import annotationlib
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.settings import validate


def checked[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function or a class raise `DlmjaxError` for a missing, unknown or wrong argument."""
    if isinstance(function, type):
        function.__init__ = checked(function.__init__)  # type: ignore[misc]
        return function
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    names = [name for name in signature.parameters if name != "self"]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    annotations = functools.cache(lambda: typing.get_type_hints(function, include_extras=True))

    @functools.wraps(function)
    def with_checks(*args: Any, **kwargs: Any) -> Any:
        for name in () if takes_any else kwargs.keys() - names:
            raise unknown("argument", name, names)
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise DlmjaxError(f"{function.__qualname__.partition('.__')[0]}: {error}") from None
        for name, value in call.arguments.items():
            if signature.parameters[name].kind is not inspect.Parameter.VAR_KEYWORD:
                call.arguments[name] = validate(name, value, annotations().get(name, Any))
        return function(*call.args, **call.kwargs)

    return typing.cast(Function, with_checks)
