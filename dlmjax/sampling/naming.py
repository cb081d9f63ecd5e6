"""Reading the name of a rule or schedule, as flags and recipes give it.

A name is `margin`, `my_rules.py:my_rule` or `my_package.rules:my_rule`, with any parameters after
it, as in `remdm(eta=0.1)`. A user's code is labelled with its hash, as in `my_rule@1f0c22d9`.
"""

import functools
import importlib
import re
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from dlmjax.code_hash import code_hash
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.sampling.protocol import Rule, Schedule, is_number
from dlmjax.sampling.rules import RULES, SCHEDULES
from dlmjax.sampling.sampler import RuleField
from dlmjax.sampling.user_code import place_of
from dlmjax.settings import validate

_KINDS: dict[str, tuple[Any, Mapping[str, Any], str]] = {
    "remasking": (Rule, RULES, "remasking rule"),
    "schedule": (Schedule, SCHEDULES, "schedule"),
}
_NAME = re.compile(r"(.*?)\s*(?:\(([^()]*)\))?", re.DOTALL)


def read_rule(field: RuleField, given: Any) -> Any:
    """The labelled `Rule` or `Schedule` for a name, a function, or such an object."""
    kind, built_in, called = _KINDS[field]
    name, listed = "", ""
    if isinstance(given, str):
        name, listed = _NAME.fullmatch(given).groups("")  # type: ignore[union-attr]
        if ":" not in name and name not in built_in:
            raise unknown(called, name, [*built_in, "FILE.py:NAME"])
        given = built_in.get(name) or _import(name)
    if not isinstance(given, kind) and not callable(given):
        raise DlmjaxError(f"{name or field} must be a function or a dlmjax.{kind.__name__}")
    found = given if isinstance(given, kind) else kind(given)
    if not found.label:
        found = found.labelled(_code_label(found, name.rpartition(":")[2]), found.params)
        vars(found)["default_params"] = found.params
    if listed:
        return found.labelled(found.code_label, _read_params(name, found.params, listed))
    return found


def _code_label(found: Any, attribute: str) -> str:
    parts = {key: value for key, value in vars(found).items() if key != "params"}
    given, main = parts.pop("name", None), parts.get("score") or parts.get("count")
    if given is not None and not re.fullmatch(r"\w[\w .-]*", given):
        raise DlmjaxError(f"a rule's name is letters, digits, spaces and . _ -, not {given!r}")
    if own := parts.get("schedule"):
        parts["schedule"] = own.count, own.needs_model
    name = given or attribute or re.sub(r"\W", "", getattr(main, "__name__", "rule"))
    # Parts that are unset are left out, so that adding one to `Rule` changes no hash.
    return f"{name}@{code_hash({key: value for key, value in parts.items() if value})}"


def _read_params(name: str, defaults: Any, text: str) -> dict[str, Any]:
    """Only the numbers at the top of a dict have names."""
    named = defaults.items() if isinstance(defaults, Mapping) else ()
    params = {key: value for key, value in named if is_number(value)}
    for given in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in given.partition("="))
        if not params:
            raise DlmjaxError(f"{name} has no parameters that are numbers")
        if key not in params:
            raise unknown(f"parameter of {name}", key, params)
        params[key] = validate(f"{key} of {name}", value, float, from_text=True)
    return {**defaults, **params}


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
