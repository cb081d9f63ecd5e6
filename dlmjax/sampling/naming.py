"""From the name of a rule or schedule to the thing itself, built in or a user's.

A name is `margin`, `my_rules.py:my_rule` or `my_package.rules:my_rule`, with any parameters after
it, as in `remdm(eta=0.1)`. Resolving spells out every parameter and replaces a user's file by a
hash of the code, as in `my_rule@1f0c22d9`. So a cell's name says exactly what ran.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import math
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import xxhash

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.sampling.checking import BLOCK, denoise_a_block, place_of, traced_form
from dlmjax.sampling.protocol import Rule, Schedule
from dlmjax.sampling.rules import RULES, SCHEDULES

Field = Literal["remasking", "schedule"]

_BUILT_IN: dict[str, Mapping[str, Any]] = {"remasking": RULES, "schedule": SCHEDULES}
_TYPE: dict[str, Any] = {"remasking": Rule, "schedule": Schedule}
_CALLED = {"remasking": "remasking rule", "schedule": "schedule"}
_NAME = re.compile(r"(?P<base>.*?)\s*(\((?P<params>[^()]*)\))?")

# Users' rules: under a handle while they are Python objects in a Sampler, then under their hash.
_registered: dict[str, Any] = {}


class Named(NamedTuple):
    base: str
    found: Any
    params: dict[str, float]


def handle_for(given: Any) -> str:
    """A name by which a `Sampler` can hold a rule, schedule or function."""
    function = _functions(given)[0] if isinstance(given, Rule | Schedule) else given
    label = re.sub(r"\W", "", getattr(function, "__name__", "rule"))
    _registered[handle := f"{label}#{id(given):x}"] = given
    return handle


def look_up(field: Field, name: str) -> Named:
    match = _NAME.fullmatch(name.replace("\n", " "))
    assert match
    base, kind = match["base"], _TYPE[field]
    if ":" in base:
        found = _import(base)
    elif (found := _BUILT_IN[field].get(base) or _registered.get(base)) is None:
        raise unknown(_CALLED[field], base, [*_BUILT_IN[field], "FILE.py:NAME"])
    if not isinstance(found, kind):
        if not callable(found):
            raise DlmjaxError(f"{base} must be a function or a dlmjax.{kind.__name__}")
        found = kind(found)
    return Named(base, found, _read_params(base, found.params, match["params"] or ""))


def resolve_name(field: Field, name: str, vocab_size: int) -> str:
    """The name as it is stored. A user's code is checked on the way."""
    base, found, params = look_up(field, name)
    if base not in _BUILT_IN[field] and "@" not in _label(base):
        with _blamed_on(_label(base)):
            base = _register(found, _label(base), vocab_size)
    listed = ", ".join(f"{key}={value!r}" for key, value in params.items())
    return f"{base}({listed})" if listed else base


def check_rule(rule: Any, vocab_size: int = 512, field: Field = "remasking") -> str:
    """Try a rule on a made-up block. Say how it went, or raise an error that says what is wrong.

    `rule` is a function, a `Rule`, a `Schedule` or a name. Users' rules are always checked before
    a model runs them, so this is only a quicker way to the same answer.
    """
    field = "schedule" if isinstance(rule, Schedule) else field
    base, found, params = look_up(field, rule if isinstance(rule, str) else handle_for(rule))
    found = dataclasses.replace(found, params=params)
    with _blamed_on(_label(base)):
        left = denoise_a_block(found, traced_form(found, vocab_size), vocab_size)
    counts = " ".join(map(str, [BLOCK, *left, *([0] if left[-1] else [])]))
    return f"{_label(base)} works. Masks left in a made-up block, step by step: {counts}"


def _register(found: Rule | Schedule, label: str, vocab_size: int) -> str:
    """Hashes the source, and the traced form, which also holds whatever the source refers to."""
    form = traced_form(found, vocab_size)
    digest = xxhash.xxh32(f"{form.as_text()} {found.needs_model} {found.params}".encode())
    if isinstance(found, Rule) and not found.reads_committed:
        digest.update(b"masks alone")
    if isinstance(found, Rule) and found.init:
        digest.update(repr(found.init(4)).encode())
    for function in _functions(found):
        with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or not a plain function
            digest.update(inspect.getsource(function).encode())
    name = f"{label}@{digest.hexdigest()}"
    if name not in _registered:
        denoise_a_block(found, form, vocab_size)
        _registered[name] = found
    return name


def _label(base: str) -> str:
    return base.rpartition(":")[2].partition("#")[0]


@contextlib.contextmanager
def _blamed_on(label: str) -> Iterator[None]:
    try:
        yield
    except DlmjaxError as error:
        raise DlmjaxError(f"{label}: {error}") from error.__cause__


def _functions(found: Rule | Schedule) -> list[Any]:
    if isinstance(found, Schedule):
        return [found.count]
    counts = _functions(found.schedule) if found.schedule else []
    return list(filter(None, [found.score, *counts, found.remask, found.init, found.update]))


def _read_params(base: str, defaults: Mapping[str, float], text: str) -> dict[str, float]:
    params = {key: float(defaults[key]) for key in sorted(defaults)}
    for given in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in given.partition("="))
        if not params:
            raise DlmjaxError(f"{base} has no parameters")
        if key not in params:
            raise unknown(f"parameter of {base}", key, params)
        params[key] = math.nan
        with contextlib.suppress(ValueError):
            params[key] = float(value)
        if not math.isfinite(params[key]):
            raise DlmjaxError(f"{key} of {base} must be a number, not {value!r}")
    return params


def _import(reference: str) -> Any:
    place, _, attribute = reference.rpartition(":")
    try:
        if place.endswith(".py"):
            path = Path(place).expanduser().resolve()
            module = _run_file(path, path.read_bytes())
        else:
            module = importlib.import_module(place)
    except Exception as error:  # the user's file may raise anything
        raise DlmjaxError(f"cannot load {place}{place_of(error)}: {error}") from error
    if not hasattr(module, attribute):
        public = [name for name in vars(module) if not name.startswith("_")]
        raise unknown(f"name in {place}", attribute, public)
    return getattr(module, attribute)


@functools.cache
def _run_file(path: Path, source: bytes) -> types.ModuleType:
    """From its text, since `import` would reuse bytecode of a file edited in the same second."""
    module = types.ModuleType(f"rules_{xxhash.xxh32_hexdigest(source)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module
