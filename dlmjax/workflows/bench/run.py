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
from dlmjax.workflows.bench import block_decoding, choices, grid, measure, modes, subjects, training
from dlmjax.workflows.bench.measure import Measurement
from dlmjax.workflows.bench.subjects import Subject

PARTS = ("grid", "cache", "fp8", "sft", "dopsd", "choices")
_WITH_BASELINES = ("grid", "decoding", "sft", "dopsd")


@checked
def bench(
    shape: str | None = None,
    parts: Sequence[str] | None = None,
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
    default sampler over the whole grid, on the JSON Lines of `prompt_file`. By default, all
    the `parts` that apply to the model are run.
    """
    with_torch = all(map(importlib.util.find_spec, ["torch", "peft"]))
    refuse_two_cudnns(with_torch)
    if not with_torch:
        notice(
            "PyTorch or PEFT is not installed, so there is no baseline: install the `bench` extra."
        )
    runners: dict[str, Callable[[Subject], Iterator[Measurement]]] = {
        "grid": lambda subject: grid.time_grid(
            subject, with_torch and not subject.config.experts, whole_grid or bool(model)
        ),
        "decoding": lambda subject: block_decoding.time_decoding(subject, with_torch, window),
        "cache": modes.time_dual_cache,
        "fp8": modes.time_fp8,
        "sft": functools.partial(training.time_sft, with_torch=with_torch),
        "dopsd": functools.partial(training.time_dopsd, with_torch=with_torch, window=window),
        "choices": choices.compare_choices,
    }
    for part in parts or ():
        if part not in runners:
            raise unknown("part", part, runners)

    hardware = describe_hardware()
    records: list[dict[str, Any]] = []
    notice(f"{hardware['device']}, {hardware['cpu_cores']} CPU cores, jax {jax.__version__}")
    for subject in _subjects(shape, prompts, model, prompt_file):
        if window:
            subject = dataclasses.replace(subject, defaults={**subject.defaults, "window": window})
        started = {part: runners[part](subject) for part in _parts_for(subject, parts)}
        for part in [part for part in started if part in _WITH_BASELINES]:
            of_baselines = itertools.takewhile(
                lambda f: f is not measure.PYTORCH_DONE, started[part]
            )
            records += _show(subject, part, of_baselines)
        with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
            for part in started:
                records += _show(subject, part, started[part])
    return {"hardware": hardware, "jax": jax.__version__, "figures": records}


def _parts_for(subject: Subject, asked: Sequence[str] | None) -> Sequence[str]:
    config = subject.config
    own = ["decoding"] if config.block_length else ["grid", "cache"] if config.experts else PARTS
    for part in set(asked or ()) - set(own):
        raise DlmjaxError(f"{subject.name} has no part {part}: choose from {', '.join(own)}")
    return asked or own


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
    for name in subjects.GROUPS.get(shape, [shape]):
        if not (config := subjects.SHAPES.get(name)):
            raise unknown("shape", name, [*subjects.GROUPS, *subjects.SHAPES])
        on_cpu = 32 if config.block_length else 8  # a cached step needs more rows
        yield subjects.random_subject(name, config, count or (on_cpu if measure.on_cpu() else 192))
