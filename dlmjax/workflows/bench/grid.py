"""The headline: milliseconds per item-step over the paper's grid."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from dlmjax.evaluation.grid import grid_cells
from dlmjax.models.weights import random_transformer
from dlmjax.sampling.cells import Axes
from dlmjax.sampling.sampler import Sampler
from dlmjax.workflows.bench import compare, measure
from dlmjax.workflows.bench.compare import Trial
from dlmjax.workflows.bench.measure import Measurement
from dlmjax.workflows.bench.subjects import Subject

_SAMPLED_STEPS = 4
_COUNTED_PROMPTS = 8


@dataclasses.dataclass(frozen=True)
class WeightedTrial:
    """A trial, and the number of steps of one item's grid that it represents."""

    trial: Trial
    steps: int
    forwards: float | None = None
    """The forward passes that dlmjax needs for `steps`; None if the trial is the whole grid."""


def time_grid(subject: Subject, with_torch: bool, whole: bool) -> Iterator[Measurement]:
    """Unless `whole`, a few steps are timed for each block length and rule, and weighted."""
    # Naming the rules leaves out a default cell that is not on the paper's grid.
    rules = subject.config.family.grid["remasking"]
    axes: Axes = {"remasking": list(rules), "stop_at_end": [subject.stop_at_end]}
    cells = grid_cells(subject.config, subject.defaults, axes)
    trial = Trial(subject.prompts, cells)
    shares = [WeightedTrial(trial, trial.steps)] if whole else _sample(subject, cells)
    steps = sum(share.steps for share in shares)

    baseline_ms = {}
    if with_torch:
        baselines = compare.sampling_baselines(subject, shares[len(shares) // 2].trial)
        yield from compare.check_agreement(subject, list(baselines.values()))
        for name, baseline in baselines.items():
            taken = [
                compare.time_baseline(baseline, s.trial) * s.steps / s.trial.steps for s in shares
            ]
            baseline_ms[name] = 1e3 * sum(taken) / steps
            unit = f"ms per item-step, batch {baseline.batch_size}"
            yield Measurement(f"PyTorch, {name}", baseline_ms[name], unit)
    yield measure.PYTORCH_DONE

    rate = measure.matmul_rate(subject.dtype)
    yield Measurement("matmul rate", rate / 1e12, "TFLOP/s")
    measure.reset_peak_memory()
    timings = [compare.time_engine(subject, share.trial) for share in shares]
    scale = [
        share.forwards / timing.usage.forwards if share.forwards else 1 / len(subject.prompts)
        for share, timing in zip(shares, timings, strict=True)
    ]
    totals = [
        (t.seconds, t.useful_flops, t.usage.forwards, t.usage.tokens_needed, t.usage.tokens_run)
        for t in timings
    ]
    seconds, flops, forwards, needed, run = np.dot(scale, totals)
    yield Measurement("dlmjax", 1e3 * seconds / steps, "ms per item-step")
    yield Measurement("useful arithmetic", flops / seconds / 1e12, "TFLOP/s")
    yield Measurement("share of the matmul rate", 100 * flops / seconds / rate, "%")
    yield Measurement("steps that need a forward", 100 * forwards / steps, "%")
    yield Measurement("padding and idle rows", 100 * (1 - needed / run), "% of tokens run")
    yield Measurement("compile time", sum(timing.compile_seconds for timing in timings), "s")
    yield Measurement("peak memory", measure.peak_memory(), "GiB")
    for name, ms in baseline_ms.items():
        yield Measurement(f"speed-up over {name}", ms / (1e3 * seconds / steps), "×")


def _sample(subject: Subject, cells: list[Sampler]) -> list[WeightedTrial]:
    forwards = _count_forwards(subject, cells)
    shares = []
    for (rule, block), group in itertools.groupby(cells, lambda c: (c.remasking, c.block_length)):
        steps = Trial([], list(group)).steps
        trial = compare.one_block(subject, block, _SAMPLED_STEPS, remasking=rule)
        shares.append(WeightedTrial(trial, steps, forwards[rule, block]))
    return shares


def _count_forwards(subject: Subject, cells: list[Sampler]) -> dict[tuple[str, int], float]:
    """Run the whole grid on a tiny model: the steps skipped do not depend on the weights."""
    sizes = dict.fromkeys(["width", "head_size", "mlp_width", "vocab_size"], 8)
    config = subject.config.replace(
        **sizes, depth=1, heads=1, kv_heads=1, mask_id=0, end_ids=(1,), attention="xla"
    )
    tiny = dataclasses.replace(
        subject, network=random_transformer(config, subject.dtype, subject.mesh)
    )
    trial = Trial([np.arange(2, 8)] * _COUNTED_PROMPTS, cells)
    _, responses = compare.run_engine(tiny, trial)
    counts: collections.Counter[tuple[str, int]] = collections.Counter()
    for response in responses:
        counts[cells[response.cell].remasking, cells[response.cell].block_length] += (
            response.forwards
        )
    return {group: count / _COUNTED_PROMPTS for group, count in counts.items()}
