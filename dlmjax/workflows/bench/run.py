"""Running the parts of the benchmark."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.models.devices import describe_hardware, refuse_two_cudnns
from dlmjax.models.model import Model
from dlmjax.settings import Count
from dlmjax.terminal import notice
from dlmjax.workflows.bench import choices, grid, measure, modes, subjects, training
from dlmjax.workflows.bench.measure import Measurement
from dlmjax.workflows.bench.subjects import Subject

PARTS = ("grid", "cache", "fp8", "sft", "dopsd", "choices")
_WITH_BASELINES = ("grid", "sft", "dopsd")


@checked
def bench(
    shape: str | None = None,
    parts: Sequence[str] = PARTS,
    *,
    prompts: Count | None = None,
    whole_grid: bool = False,
    model: str | None = None,
    prompt_file: Path | None = None,
    window: int | None = None,
    trace: Path | None = None,
) -> dict[str, Any]:
    """Print each figure as it is measured, and return them all.

    A `shape` gets random weights and prompts, and fills the whole window. A `model` runs its
    default sampler over the whole grid, on the JSON Lines of `prompt_file`.
    """
    with_torch = all(map(importlib.util.find_spec, ["torch", "peft"]))
    refuse_two_cudnns(with_torch)
    if not with_torch:
        notice(
            "PyTorch or PEFT is not installed, so there is no baseline: install the `bench` extra."
        )
    runners: dict[str, Callable[[Subject], Iterator[Measurement]]] = {
        "grid": functools.partial(
            grid.time_grid, with_torch=with_torch, whole=whole_grid or bool(model)
        ),
        "cache": modes.time_dual_cache,
        "fp8": modes.time_fp8,
        "sft": functools.partial(training.time_sft, with_torch=with_torch),
        "dopsd": functools.partial(training.time_dopsd, with_torch=with_torch, window=window),
        "choices": choices.compare_choices,
    }
    for part in parts:
        if part not in runners:
            raise unknown("part", part, runners)

    hardware = describe_hardware()
    records: list[dict[str, Any]] = []
    notice(f"{hardware['device']}, {hardware['cpu_cores']} CPU cores, jax {jax.__version__}")
    for subject in _subjects(shape, prompts, model, prompt_file):
        if window:
            subject = dataclasses.replace(subject, defaults={**subject.defaults, "window": window})
        started = {part: runners[part](subject) for part in parts}
        for part in [part for part in parts if part in _WITH_BASELINES]:
            of_baselines = itertools.takewhile(
                lambda f: f is not measure.PYTORCH_DONE, started[part]
            )
            records += _show(subject, part, of_baselines)
        with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
            for part in parts:
                records += _show(subject, part, started[part])
    return {"hardware": hardware, "jax": jax.__version__, "figures": records}


def _show(subject: Subject, part: str, figures: Iterator[Measurement]) -> Iterator[dict[str, Any]]:
    for index, figure in enumerate(figures):
        if index == 0:
            notice(f"\n{subject.name}, {subject.dtype.name}: {part}")
        notice(f"  {figure.name:<38}{figure.value:>10.4g} {figure.unit}")
        yield {"shape": subject.name, "part": part, **figure._asdict()}


def _subjects(
    shape: str | None, count: int | None, model: str | None, prompt_file: Path | None
) -> Iterator[Subject]:
    if model or prompt_file:
        if not (model and prompt_file) or shape:
            raise DlmjaxError("give either a shape, or a model together with a file of prompts")
        yield subjects.real_subject(Model(model, mesh=subjects.one_device()), prompt_file, count)
        return
    shape = shape or ("small" if measure.on_cpu() else "llada-8b")
    for name in ["llada-small", "dream-small"] if shape == "small" else [shape]:
        if not (config := subjects.SHAPES.get(name)):
            raise unknown("shape", name, ["small", *subjects.SHAPES])
        yield subjects.random_subject(name, config, count or (8 if measure.on_cpu() else 192))
