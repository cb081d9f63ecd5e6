"""Validation of settings, recipes and arguments against their annotations, by pydantic.

Settings are plain dataclasses and pydantic is imported on first use, so that `--help` can list
them without waiting for it.
"""

import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, TypedDict

from annotated_types import Ge, Gt
lazy from pydantic import ConfigDict, TypeAdapter, ValidationError

from dlmjax.errors import DlmjaxError, unknown

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
Scale = Annotated[float, Ge(0)]

# What a value should have been, by pydantic's type of error or by its first word.
_EXPECTED = {
    "greater_than": "above {gt:g}",
    "greater_than_equal": "{ge:g} or more",
    "less_than_equal": "at most {le:.10g}",
    "is_instance_of": "a {class}",
    "too_short": "a list of {min_length} or more",
    "too_long": "a list of at most {max_length}",
    "missing": "longer",
    "finite": "a finite number",
    "dataclass": "a {class_name}",
    "literal": "{expected}",
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "dict": "a table",
    "callable": "a function",
    **dict.fromkeys(["list", "sequence", "iterable"], "a list"),
    "tuple": "a tuple",
}


def validate(name: str, value: Any, annotation: Any, from_text: bool = False) -> Any:
    """`value` as given if it fits `annotation`, or with `from_text`, converted to that type."""
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()  # a run's JSON cannot hold NumPy's scalars
    try:
        [converted] = _adapter(annotation).validate_python((value,), strict=not from_text)
    except ValidationError as error:
        raise _explain(error.errors(), name, value, annotation) from None
    return converted if from_text else value


def table(**keys: Any) -> Any:
    """The type of a TOML table with these optional keys. A dict of keys is a table within it."""
    types = {key: table(**of) if isinstance(of, dict) else of for key, of in keys.items()}
    return TypedDict("Table", types, total=False)  # type: ignore[operator]


@functools.cache
def _adapter(annotation: Any) -> Any:
    # In a tuple, because pydantic takes no config for a bare dataclass or TypedDict.
    config = ConfigDict(arbitrary_types_allowed=True, extra="forbid", allow_inf_nan=False)
    return TypeAdapter(tuple[annotation], config=config)


def _explain(errors: list[Any], name: str, value: Any, annotation: Any) -> DlmjaxError:
    """One sentence from pydantic's errors, of which a union gives one for each of its types."""

    def keys(error: Any) -> list[str]:
        path: list[str] = []
        inner = value
        for key in error["loc"][1:]:
            if isinstance(inner, Mapping) and key in inner:
                path, inner = [*path, key], inner[key]
        return path

    first = max(errors, key=lambda error: len(error["loc"]))
    path, given = keys(first), first["input"]
    for key in path[: -1 if first["type"] == "extra_forbidden" else None]:
        annotation = getattr(annotation, "__annotations__", {}).get(key)
    if first["type"] == "extra_forbidden":
        within = ".".join(filter(None, [name, *path[:-1]]))
        return unknown(f"[{within}] key" if within else "key", path[-1], annotation.__annotations__)
    name = ".".join(map(str, filter(None, [name, *path])))
    if isinstance(given, str) and (choices := Setting(annotation).choices):
        return unknown(name, given, choices)
    if any(isinstance(key, int) for key in first["loc"][1:]):
        name = f"each of {name}"
    same = [error for error in errors if keys(error) == path and error["input"] is given]
    expected = " or ".join(dict.fromkeys(map(_expected, same)))
    return DlmjaxError(f"{name} must be {expected}, not {given!r:.60}")


def _expected(error: Any) -> str:
    wording = _EXPECTED.get(error["type"]) or _EXPECTED.get(error["type"].partition("_")[0])
    text = wording.format(**error.get("ctx", {})) if wording else error["msg"]
    return re.sub(r"\b(Path|PathLike)$", "path", text).replace("a Sequence", "a list")


class Setting(NamedTuple):
    """One field of a `Settings` class."""

    annotation: Any
    default: Any = None
    about: str = ""

    @property
    def choices(self) -> list[str]:
        return [part for part in _parts(self.annotation) if isinstance(part, str)]

    @property
    def kind(self) -> type:
        """The type of its flag and of its column in a table."""
        return next((part for part in _parts(self.annotation) if part in (bool, int, float)), str)


def _parts(annotation: Any) -> list[Any]:
    """The types and literal values that an annotation allows."""
    if typing.get_origin(annotation) in (Annotated, Literal, typing.Union, type(int | None)):
        return [part for each in typing.get_args(annotation) for part in _parts(each)]
    return [annotation]


def documented_arguments(documented: Any) -> dict[str, str]:
    """Each entry of a docstring's `Args:` and `Attributes:` sections."""
    text = inspect.getdoc(documented) or ""
    section = "".join(re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)*)", text, re.MULTILINE))
    entries = re.findall(r"^    \**(\w+): (.*(?:\n     .*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


class Settings:
    """The base of a frozen dataclass that checks its fields. Its `Args:` are its flags' help."""

    def __new__(cls, *positional: Any, **given: Any) -> Self:
        if positional:
            raise DlmjaxError(f"{cls.__name__} takes its settings by keyword")
        for name in given.keys() - cls.fields():
            raise unknown(f"{cls.__name__.lower()} setting", name, cls.fields())
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, setting in self.fields().items():
            vars(self)[name] = validate(name, getattr(self, name), setting.annotation)

    @classmethod
    @functools.cache
    def fields(cls: Any) -> dict[str, Setting]:
        about = {k: v for base in cls.__mro__ for k, v in documented_arguments(base).items()}
        fields = dataclasses.fields(cls)
        return {f.name: Setting(f.type, f.default, about.get(f.name, "")) for f in fields}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)
