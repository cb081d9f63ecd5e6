"""Calling the functions of a rule, so that a mistake in one is named with its file and line."""

import inspect
import traceback
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
lazy import chex

from dlmjax.errors import DlmjaxError
from dlmjax.sampling.program import Params
from dlmjax.sampling.protocol import Rule, Schedule, Step
from dlmjax.sampling.sampler import Sampler

# For each function: the fields of a step whose shapes its result has, its kinds of dtype, in words.
_RESULTS = {
    "score": ("masked", "fiu", "a number for each position of the block"),
    "count": ("index", "iu", "one whole number"),
    "remask": ("masked", "b", "true or false for each position of the block"),
    "allow": ("masked", "b", "true or false for each position of the block"),
    "adjust": ("logits", "f", "logits for each position of the block"),
    "rewrite": ("masked", "iu", "a token id for each position of the block"),
    "finish": ("index", "b", "true or false"),
    "log_prob": ("index", "f", "one number"),
}
STEP_FUNCTIONS = ("start", *_RESULTS, "update")
AFTER_THE_DRAW = {
    **dict.fromkeys(["drawn", "tokens", "rank"], jnp.int32),
    **dict.fromkeys(["drawn_prob", "probs", "confidence", "entropy"], jnp.float32),
    **dict.fromkeys(["allowed", "commit"], jnp.bool_),
}
"""The fields of a step that `start` and `adjust` do not see, with their dtypes."""
_WIDTH = 32
_LIBRARIES = ("dlmjax", "jax", "numpy", "importlib", "functools", "contextlib")


def call(owner: Rule | Schedule, part: str, argument: Any) -> Any:
    """The result of the function `part` of a rule or schedule, checked while it is traced."""
    try:
        result = jax.tree.map(jnp.asarray, getattr(owner, part)(argument))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        problem = (
            f"cannot be traced{place_of(error)}: it needs an array's value in Python. Use "
            "jax.numpy, and jnp.where instead of `if` or indexing with a mask"
        )
        raise DlmjaxError(f"{name_of(owner)}: `{part}` {problem}") from error
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if part == "count" and argument.probs is None:
            reason += " (a schedule sees the model's output only with needs_model=True)"
        raise DlmjaxError(
            f"{name_of(owner)}: `{part}` failed{place_of(error)}: {reason}"
        ) from error
    if "@" in owner.label and (wanted := _wanted_instead(part, result, argument)):
        raise mistake(owner, part, f"must return {wanted}, not {_describe(result)}")
    return result


def mistake(owner: Rule | Schedule, part: str, problem: str) -> DlmjaxError:
    function = inspect.unwrap(getattr(owner, part))
    code = getattr(getattr(function, "func", function), "__code__", None)
    place = f" at {code.co_filename}, line {code.co_firstlineno}" if code else ""
    return DlmjaxError(f"{name_of(owner)}: `{part}`{place} {problem}")


def name_of(owner: Rule | Schedule) -> str:
    return owner.code_label.partition("@")[0]


def place_of(error: BaseException) -> str:
    """The innermost line of the user's own code that an error passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f" at {frame.f_code.co_filename}, line {line}"
    return ""


def fields_read(owner: Rule | Schedule, parts: Iterable[str], step: Step) -> set[str]:
    """The fields of `step` that the functions `parts` compute with, of those that it has."""
    present = [part for part in parts if getattr(owner, part, None)]
    jaxpr = jax.make_jaxpr(lambda step: [call(owner, part, step) for part in present])(step).jaxpr
    used = {id(value) for each in jaxpr.eqns for value in each.invars} | set(map(id, jaxpr.outvars))
    inputs = zip(jax.tree.leaves_with_path(step), jaxpr.invars, strict=True)
    return {path[0].name for (path, _), value in inputs if id(value) in used}


def abstract_step(cell: Sampler, vocab_size: int, state: Any) -> Step:
    """The shapes of all that the cell's rule can see."""
    shaped: Any = jax.ShapeDtypeStruct
    block, logits = (cell.block_length,), shaped((cell.block_length, vocab_size), jnp.float32)
    number, window = shaped((), jnp.int32), shaped((cell.window,), jnp.int32)
    key, params = jax.eval_shape(jax.random.key, 0), Params.of(cell).rule
    step = Step(shaped(block, bool), number, number, key, params, state, shaped((1,), jnp.int32))
    later = {name: shaped(block, dtype) for name, dtype in AFTER_THE_DRAW.items()}
    seen = {"positions": later["tokens"], "canvas": window, "prompt": shaped((_WIDTH,), jnp.int32)}
    return step.replace(**later | seen | {"logits": logits, "probs": logits})


def _wanted_instead(part: str, result: Any, step: Step) -> str | None:
    try:
        if part == "update":
            wanted = f"a state like the one it was given, {_describe(step.state)}"
            chex.assert_trees_all_equal_shapes_and_dtypes(result, step.state)
        elif part in _RESULTS:
            like, kinds, wanted = _RESULTS[part]
            wanted += f", of shape {list(getattr(step, like).shape)}"
            chex.assert_trees_all_equal_shapes(result, getattr(step, like))
            if result.dtype.kind not in kinds and not (result.dtype == "bfloat16" and "f" in kinds):
                return wanted
    except AssertionError, ValueError:
        return wanted
    return None


def _describe(arrays: Any) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype.name}{list(x.shape)}", arrays)
