"""A name for a user's function that changes when its code does."""

import argparse
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import xxhash

from dlmjax.errors import DlmjaxError

# What comes from these goes by its name, so that an upgrade orphans no run.
_LIBRARIES = {*sys.stdlib_module_names, "dlmjax", "flax", "jax", "numpy", "optax", "scipy"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


def code_hash(code: Any) -> str:
    """A hash of the bytecode of users' functions, and of the values and helpers they refer to.

    Comments and the place in a file do not matter, but the version of Python does.
    """
    return xxhash.xxh32_hexdigest(repr(list(_parts(code, {}))).encode())


def versioned_name(function: Any) -> str:
    """`name@hash`, or the name alone for a library's function."""
    return f"{_name(function)}@{code_hash(function)}" if _inside(function) else _name(function)


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | np.generic):
        yield value
    elif isinstance(value, jax.core.Tracer):
        raise DlmjaxError("a rule cannot hold a traced value: give it as `params` to step or run")
    elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _parts(jax.random.key_data(value), seen)
    elif hasattr(type(value), "__array__"):
        array = np.asarray(value)
        data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        yield value.shape, xxhash.xxh3_64_hexdigest(data)
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, tuple) or id(value) not in seen:
        seen[id(value)] = value  # kept alive, so that its id stays its own
        inside = _inside(value)
        yield len(inside) or _name(value)
        for each in inside:
            yield from _parts(each, seen)


def _inside(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict | frozendict):
        return list(value.items())
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value) and _is_users(value.__globals__.get("__name__")):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure, _globals(value)]
    if hasattr(value, "__wrapped__"):  # by `jax.jit`, for example
        return [value.__wrapped__]
    if inspect.isclass(value) and _is_users(value.__module__):
        members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("_")}
        members.pop("__annotate_func__", None)  # it refers to the class's place in its file
        return [members, value.__bases__]
    if _is_users(type(value).__module__) or isinstance(value, _NAMESPACES):
        return [type(value), getattr(value, "__dict__", {})]
    # A library's container of arrays, such as a Flax module.
    return [] if jax.tree_util.all_leaves([value]) else jax.tree.leaves(value)


def _globals(function: types.FunctionType) -> list[Any]:
    """The global values that its code names, also as attributes of the user's modules."""
    names = list(_names(function.__code__))

    def named_in(scope: dict[str, Any]) -> list[Any]:
        values = [scope[name] for name in names if name in scope]
        return [x.resolve() if isinstance(x, types.LazyImportType) else x for x in values]

    found = named_in(function.__globals__)
    modules = [vars(each) for each in found if inspect.ismodule(each) and _is_users(each.__name__)]
    return found + [*named_in(module) for module in modules]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)
