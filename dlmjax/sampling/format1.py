"""Recognising a user's rule in a folder from version 0.1, which hashed a rule's traced form.

The text of that form must stay as it was, down to the order of its operations.
"""

import contextlib
import functools
import inspect
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from dlmjax.sampling.protocol import Rule, Schedule, Step
from dlmjax.sampling.rules import RULES, SCHEDULES
from dlmjax.sampling.sampler import RULE_FIELDS, Sampler
from dlmjax.sampling.user_code import name_of

# One line of `take_along_axis`, as it is traced now and as it was.
_IN_JAX_0_10 = (
    "%12 = stablehlo.reshape %11 : (tensor<16x1x1xi1>)",
    "%c_3 = stablehlo.constant dense<true> : tensor<i1>\n    %12 = stablehlo.reduce(%11 init: %c_3)"
    " applies stablehlo.and across dimensions = [2] : (tensor<16x1x1xi1>, tensor<i1>)",
)


def with_stored_labels(cell: Sampler, stored: str, vocab_size: int) -> Sampler:
    """The cell under the labels that the text `stored` has for the same code, if they are old."""
    for field in RULE_FIELDS:
        found = getattr(cell, field)
        name = name_of(found)
        if found.code_label not in stored and re.search(rf"\b{re.escape(name)}@", stored):
            with contextlib.suppress(Exception):  # a rule that version 0.1 could not have run
                for digest in _old_hashes(found, vocab_size):
                    if (old := f"{name}@{digest}") in stored:
                        cell = cell.replace(**{field: found.labelled(old, found.params)})
    return cell


def _old_hashes(found: Any, vocab_size: int) -> set[str]:
    params = found.default_params
    is_rule = isinstance(found, Rule)
    rule = found if is_rule else Rule(RULES["low_confidence"].score, found)
    state = rule.init and jax.tree.map(jnp.asarray, rule.init(16))
    probs = jax.ShapeDtypeStruct((16, vocab_size), np.float32)
    inputs = np.ones(16, bool), np.int32(0), state, jax.tree.map(np.float32, dict(params)), probs
    form = jax.jit(functools.partial(_decide, rule)).lower(*inputs).as_text()
    text = f"{form} {found.needs_model} {params}" + "masks alone" * (not rule.reads_committed)
    text += repr(rule.init(4)) if rule.init else ""
    count = rule.schedule and rule.schedule.count
    functions: list[Any] = [is_rule and rule.score, count, rule.remask, rule.init, rule.update]
    for function in filter(None, functions):
        with contextlib.suppress(OSError, TypeError):
            text += inspect.getsource(function)
    return {xxhash.xxh32_hexdigest(each.encode()) for each in (text, text.replace(*_IN_JAX_0_10))}


class _OldDecision(NamedTuple):
    commit: Any
    remask: Any
    state: Any


class _OldStep(Step):
    def __getattribute__(self, name: str) -> Any:
        if name == "confidence":
            return jnp.take_along_axis(self.probs, self.tokens[:, None], axis=-1)[:, 0]
        if name == "entropy":
            return -jnp.sum(self.probs * jnp.log(jnp.where(self.probs > 0, self.probs, 1)), -1)
        return super().__getattribute__(name)

    def replace(self, **changes: Any) -> Step:
        return _OldStep(**vars(self) | changes)


def _decide(rule: Rule, masked: Any, index: Any, state: Any, params: Any, probs: Any) -> Any:
    schedule: Schedule = rule.schedule or SCHEDULES["even"]
    key = jax.random.fold_in(jax.random.key(0), index)
    old: Step = _OldStep(masked, index, jnp.int32(16), key, params, state, jnp.array([0]))
    if not schedule.needs_model:
        schedule.count(old)
    old = old.replace(tokens=probs.argmax(-1), probs=probs)
    scores = jnp.asarray(rule.score(old))
    to_the_left = jnp.tri(16, k=-1, dtype=bool)
    before = (scores > scores[:, None]) | ((scores == scores[:, None]) & to_the_left)
    old = old.replace(rank=jnp.sum(before & masked, axis=-1))
    count = jnp.asarray(schedule.count(old))
    old = old.replace(commit=masked & ((old.rank < count) | (index >= old.steps - 1)))
    remask = jnp.zeros_like(old.commit)
    if rule.remask:
        remask = jnp.asarray(rule.remask(old)) & ~masked & ~(index >= old.steps - 1)
    return scores, _OldDecision(old.commit, remask, rule.update(old) if rule.update else state)
