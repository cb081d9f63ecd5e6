"""The approximate modes beside the exact path."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from dlmjax.models.devices import can_run_fp8
from dlmjax.terminal import notice
from dlmjax.workflows.bench import compare, measure
from dlmjax.workflows.bench.measure import Measurement
from dlmjax.workflows.bench.subjects import Subject

_BLOCK = 32


def time_dual_cache(subject: Subject) -> Iterator[Measurement]:
    """A block of 32 at one token per step."""
    exact = _ms_per_forward(subject, steps=4)
    dual = _ms_per_forward(subject, steps=_BLOCK, cache="dual")
    yield Measurement("exact, block 32", exact, "ms per item-step")
    yield Measurement("dual cache", dual, "ms per item-step")
    yield Measurement("speed-up of the dual cache", exact / dual, "×")


def time_fp8(subject: Subject) -> Iterator[Measurement]:
    if not can_run_fp8(subject.mesh.devices.item()):
        notice("This GPU has no FP8, so that part is left out.")
        return
    quantized = dataclasses.replace(subject, network=subject.network.with_fp8())
    logits, exact_logits = (each.masked_logits(4, _BLOCK) for each in (quantized, subject))
    error = compare.relative_error(logits, exact_logits)
    yield Measurement("logit error of FP8", error, "relative")
    same = np.mean(logits.argmax(-1) == exact_logits.argmax(-1))
    yield Measurement("likeliest tokens kept by FP8", 100 * float(same), "%")
    steps = 2 if measure.on_cpu() else 4
    exact, fp8 = _ms_per_forward(subject, steps), _ms_per_forward(quantized, steps)
    yield Measurement("FP8", fp8, "ms per item-step")
    yield Measurement("speed-up of FP8", exact / fp8, "×")


def _ms_per_forward(subject: Subject, steps: int, cache: str | None = None) -> float:
    trial = compare.one_block(subject, _BLOCK, steps, schedule="even", cache=cache)
    timing = compare.time_engine(subject, trial)
    return 1e3 * timing.seconds / timing.usage.forwards
