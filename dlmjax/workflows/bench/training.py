"""An optimiser step of SFT and of dOPSD, with rank-32 LoRA on all seven projections."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.training.batch import Example
from dlmjax.training.recipe import Recipe, load_recipe
from dlmjax.training.trainer import Trainer
from dlmjax.workflows.bench import measure
from dlmjax.workflows.bench.measure import Measurement
from dlmjax.workflows.bench.subjects import Subject
lazy from dlmjax.workflows.bench.baseline import Baseline, release_memory
lazy from dlmjax.workflows.bench.baseline_training import BaselineTrainer

_ANSWER_TOKENS = 5
_SFT_RUNS = 3
_SHORT_WINDOW = 32
_UNIT = "ms per example"


def time_sft(subject: Subject, with_torch: bool) -> Iterator[Measurement]:
    recipe = load_recipe("sft", subject.config.family, steps=1000)
    prompts = (subject.prompts * recipe.batch_size)[: recipe.batch_size]
    examples = [Example(ids, np.resize(ids, _ANSWER_TOKENS)) for ids in prompts]
    baseline_ms, losses = {}, []
    for name, peft in _baselines(subject, recipe) if with_torch else ():
        losses.append(peft.step(examples))
        baseline_ms[name] = _ms_each(functools.partial(peft.step, examples), examples, _SFT_RUNS)
        yield Measurement(f"PyTorch with PEFT, {name}", baseline_ms[name], _UNIT)
    yield measure.PYTORCH_DONE

    trainer = Trainer(subject.network, subject.mesh, recipe)
    loss = trainer.step(examples)["loss"]
    tolerance = 1e-4 if subject.dtype == np.float32 else 0.02
    if not all(math.isclose(loss, other, rel_tol=tolerance) for other in losses):
        raise DlmjaxError(f"the first loss is {loss} in dlmjax and {losses} in PyTorch")
    ms = _ms_each(lambda: (trainer.step(examples), trainer.weights), examples, _SFT_RUNS)
    yield from _against("SFT", ms, baseline_ms)


def time_dopsd(subject: Subject, with_torch: bool, window: int | None) -> Iterator[Measurement]:
    """The cost grows faster than the window, so by default that is much less than 256."""
    window = window or _SHORT_WINDOW
    yield Measurement("window", window, "tokens")
    exact, sampled = (
        load_recipe(name, subject.config.family, steps=1000, window=window)
        for name in ("dopsd", "dopsd-sampled")
    )
    examples = [Example(ids) for ids in subject.prompts[: exact.batch_size]]
    yield Measurement("batch", len(examples), "examples")
    [rollout], baseline_ms = exact.rollout_cells(subject.config, window), {}
    for name, peft in _baselines(subject, exact) if with_torch else ():
        # `torch.compile` must see every batch size before the timed step.
        if peft.baseline.tuned and not measure.on_cpu():
            peft.step(examples, rollout)
        else:
            peft.step(examples[:2], rollout.replace(window=4, block_length=4))
        baseline_ms[name] = _ms_each(functools.partial(peft.step, examples, rollout), examples)
        yield Measurement(f"PyTorch with PEFT, {name}", baseline_ms[name], _UNIT)
    yield measure.PYTORCH_DONE

    for name, recipe in [("exact", exact), ("sampled", sampled)]:
        # `tokens_per_step` is not compiled in, so a quick rollout compiles nearly every shape.
        quick = recipe.replace(rollout={"tokens_per_step": math.gcd(window, window // 4)})
        _first_step(Trainer(subject.network, subject.mesh, quick), examples)
        trainer = Trainer(subject.network, subject.mesh, recipe)
        taken, _ = measure.without_compiling(functools.partial(_first_step, trainer, examples))
        yield from _against(name, 1e3 * taken / len(examples), baseline_ms)


def _first_step(trainer: Trainer, examples: list[Example]) -> None:
    trainer.steps_done = 0  # so that the student's states are drawn as the baselines' were
    trainer.step(examples)
    jax.block_until_ready(trainer.weights)


def _baselines(subject: Subject, recipe: Recipe) -> Iterator[tuple[str, Any]]:
    tuned = Baseline(subject.network, 4 if measure.on_cpu() else 16, tuned=True)
    yield "published", BaselineTrainer(Baseline(subject.network), recipe)
    yield "tuned", BaselineTrainer(tuned, recipe)
    release_memory()


def _ms_each(step: Callable[[], Any], examples: list[Example], runs: int = 1) -> float:
    return 1e3 * statistics.median(measure.seconds(step) for _ in range(runs)) / len(examples)


def _against(name: str, ms: float, baseline_ms: dict[str, float]) -> Iterator[Measurement]:
    yield Measurement(f"dlmjax, {name}", ms, _UNIT)
    for baseline, theirs in baseline_ms.items():
        yield Measurement(f"speed-up of {name} over {baseline}", theirs / ms, "×")
