"""Trying a user's rule or schedule on a made-up block, to say what is wrong before a model runs."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.sampling.decide import Decision, conclude, initial_state, rank_masked, scheduled
from dlmjax.sampling.protocol import Rule, Schedule, Step
from dlmjax.sampling.rules import RULES, SCHEDULES

BLOCK = 16
_KINDS = {"score": "fiu", "count": "iu", "remask": "b"}
_WORDS = {"score": "a number", "count": "one whole number", "remask": "true or false"}


def traced_form(candidate: Rule | Schedule, vocab_size: int) -> Any:
    """A step of `candidate`, lowered. It raises if a part cannot be traced or has a wrong shape."""
    rule = _as_rule(candidate)
    if (rule.init is None) != (rule.update is None):
        raise DlmjaxError("a rule with state needs both `init` and `update`")
    return jax.jit(functools.partial(_decide, rule)).lower(*_first_step(rule, vocab_size))


def denoise_a_block(candidate: Rule | Schedule, form: Any, vocab_size: int) -> list[int]:
    """The masks left after each step but the last. It raises on bad scores, or if none go."""
    rule = _as_rule(candidate)
    masked, _, state, params, probs = _first_step(rule, vocab_size)
    compiled, left = form.compile(), []

    def decide(index: int, probs: np.ndarray) -> tuple[np.ndarray, Decision]:
        scores, decision = compiled(masked, np.int32(index), state, params, probs)
        return np.asarray(scores)[masked], decision

    for index in range(BLOCK - 1):
        scores, decision = decide(index, probs)
        if not np.isfinite(scores).all():
            raise DlmjaxError(
                "`score` is not finite at a masked position. Probabilities can be exactly 0 or 1: "
                "guard logarithms and divisions, and use a large number instead of infinity"
            )
        if not rule.reads_committed:
            other = decide(index, np.where(masked[:, None], probs, probs[::-1]))
            if not jax.tree.all(jax.tree.map(np.array_equal, (scores, decision), other)):
                raise DlmjaxError(
                    "it depends on the probabilities at committed positions: "
                    "remove `reads_committed=False`"
                )
        commit, remask, state = decision
        masked = masked & ~np.asarray(commit) | np.asarray(remask)
        left.append(int(masked.sum()))
        if not masked.any():
            return left
    if left[-1] >= BLOCK - 1:
        raise DlmjaxError(
            f"it never finishes: after {BLOCK - 1} steps, {left[-1]} of {BLOCK} positions "
            "were still masked. Commit more tokens, or mask fewer again"
        )
    return left


@functools.cache
def scores_end_tokens(rule: Rule, vocab_size: int) -> bool:
    """Whether the rule's `score` reads `step.end_ids`."""
    masked, index, state, params, probs = _first_step(rule, vocab_size)

    def score(end_ids: Any, *arrays: Any) -> Any:
        masked, index, steps, key, params, state, probs = arrays
        return rule.score(_seeing(Step(masked, index, steps, key, params, state, end_ids), probs))

    arrays = masked, index, np.int32(BLOCK), jax.random.key(0), params, state
    jaxpr = jax.make_jaxpr(score)(np.array([0]), *arrays, probs).jaxpr
    return any(var is jaxpr.invars[0] for equation in jaxpr.eqns for var in equation.invars)


def _as_rule(candidate: Rule | Schedule) -> Rule:
    if isinstance(candidate, Rule):
        return candidate
    return Rule(RULES["low_confidence"].score, candidate, params=candidate.params)


def _first_step(rule: Rule, vocab_size: int) -> tuple[Any, ...]:
    state = _call("init", functools.partial(initial_state, rule), BLOCK)
    params = {name: np.float32(value) for name, value in rule.params.items()}
    return np.ones(BLOCK, bool), np.int32(0), state, params, _made_up_probs(vocab_size)


def _made_up_probs(vocab_size: int) -> np.ndarray:
    """From flat to certain, with the exact zeros that top-p leaves."""
    weights = np.zeros((BLOCK, vocab_size), np.float32)
    decay = np.linspace(1, 0, BLOCK)[:, None] ** 4
    weights[:, 1:5] = decay ** np.arange(4)
    return weights / weights.sum(-1, keepdims=True)


def _decide(
    rule: Rule, masked: Any, index: Any, state: Any, params: Any, probs: Any
) -> tuple[Any, Decision]:
    schedule = rule.schedule or SCHEDULES["even"]
    key = jax.random.fold_in(jax.random.key(0), index)
    step = Step(masked, index, jnp.int32(BLOCK), key, params, state, jnp.array([0]))
    if not schedule.needs_model:
        hint = " (a schedule sees the model's output only with needs_model=True)"
        _checked("count", schedule.count, hint)(step)
    step = _seeing(step, probs)
    scores = _checked("score", rule.score)(step)
    step = step.replace(rank=rank_masked(scores, masked))
    commit = scheduled(step, Schedule(_checked("count", schedule.count)), params)
    checked = Rule(
        rule.score,
        remask=rule.remask and _checked("remask", rule.remask),
        update=rule.update and functools.partial(_call, "update", rule.update),
    )
    decision = conclude(step, commit, checked)
    before, after = (jax.tree.map(_describe, each) for each in (state, decision.state))
    if before != after:
        raise DlmjaxError(f"`update` must return a state like `init`'s, {before}, not {after}")
    return scores, decision


def _seeing(step: Step, probs: Any) -> Step:
    entropy = jax.scipy.special.entr(probs).sum(-1)
    return step.replace(
        tokens=probs.argmax(-1), probs=probs, confidence=probs.max(-1), entropy=entropy
    )


def _checked(part: str, function: Callable[[Step], Any], hint: str = "") -> Callable[[Step], Any]:
    def call(step: Step) -> Any:
        result = _call(part, lambda step: jnp.asarray(function(step)), step, hint)
        shape, where = (
            ((), "") if part == "count" else ((BLOCK,), " for each position of the block")
        )
        if result.shape != shape or result.dtype.kind not in _KINDS[part]:
            raise DlmjaxError(
                f"`{part}` must return {_WORDS[part]}{where}; "
                f"for a block of {BLOCK} it returned {_describe(result)}"
            )
        return result

    return call


def _call(part: str, function: Callable[[Any], Any], argument: Any, hint: str = "") -> Any:
    try:
        return function(argument)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise DlmjaxError(
            f"`{part}` cannot be traced{place_of(error)}: it needs an array's value in Python. Use "
            "jax.numpy, and jnp.where instead of `if` or indexing with a mask"
        ) from error
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise DlmjaxError(f"`{part}` failed{place_of(error)}: {reason}{hint}") from error


def place_of(error: BaseException) -> str:
    """The innermost line of the user's own code that an error passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("dlmjax", "jax", "numpy", "importlib", "functools", "contextlib"):
            return f" at {frame.f_code.co_filename}, line {line}"
    return ""


def _describe(value: Any) -> str:
    return f"{jnp.result_type(value).name}{list(jnp.shape(value))}"
