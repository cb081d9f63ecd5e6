"""Whole responses of a block-causal model: milliseconds per item-step, prompts included."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from dlmjax.models.families import LLADA2
from dlmjax.models.predict import predict, round_up
from dlmjax.sampling.sampler import Sampler
from dlmjax.workflows.bench import compare, measure
from dlmjax.workflows.bench.compare import Trial
from dlmjax.workflows.bench.measure import Measurement
from dlmjax.workflows.bench.subjects import Subject
lazy from dlmjax.workflows.bench.baseline import release_memory
lazy from dlmjax.workflows.bench.baseline_blocks import BlockBaseline

_CPU_WINDOW = 64


def time_decoding(subject: Subject, with_torch: bool, window: int | None) -> Iterator[Measurement]:
    """One token a step at the default block length and temperature, filling the window."""
    window = window or (_CPU_WINDOW if measure.on_cpu() else subject.defaults["window"])
    cell, prompts = _cell(subject, window=window), subject.prompts
    yield Measurement("window", window, "tokens")
    baseline_ms = {}
    if with_torch:
        baselines = _baselines(subject, cell)
        yield from check_agreement(subject, list(baselines.values()))
        # One prompt at a time is slow, so the makers' way runs only the one of median length.
        median = sorted(prompts, key=len)[len(prompts) // 2]
        for (name, baseline), some in zip(baselines.items(), [[median], prompts], strict=True):
            taken = measure.seconds(functools.partial(baseline.generate, some, cell))
            baseline_ms[name] = 1e3 * taken / _steps(some, cell)
            unit = f"ms per item-step, batch {baseline.batch_size}"
            yield Measurement(f"PyTorch, {name}", baseline_ms[name], unit)
        del baselines, baseline
        release_memory()
    yield measure.PYTORCH_DONE

    measure.reset_peak_memory()
    timing = compare.time_engine(subject, Trial(prompts, [cell]))
    ms, usage = 1e3 * timing.seconds / _steps(prompts, cell), timing.usage
    yield Measurement("dlmjax", ms, "ms per item-step")
    yield Measurement("response tokens", len(prompts) * window / timing.seconds, "a second")
    idle = 1 - usage.tokens_needed / usage.tokens_run
    yield Measurement("padding and idle rows", 100 * idle, "% of tokens run")
    yield Measurement("compile time", timing.compile_seconds, "s")
    yield Measurement("peak memory", measure.peak_memory(), "GiB")
    for name, theirs in baseline_ms.items():
        yield Measurement(f"speed-up over {name}", theirs / ms, "×")


def check_agreement(subject: Subject, baselines: Sequence[BlockBaseline]) -> Iterator[Measurement]:
    """On short prompts with unlike tails, since the makers' way is slow."""
    block = subject.config.block_length
    prompts = [ids[: n * block + n] for n, ids in enumerate(subject.prompts[:2], start=1)]
    cell = _cell(subject, window=2 * block, tokens_per_step=max(block // 4, 1), temperature=0)
    ids = np.resize(prompts[-1], 2 * block)
    ours = np.asarray(predict(subject.network, subject.mesh, [ids], [np.arange(len(ids))]))[0]
    errors = [
        compare.relative_error(each.logits(ids, block), ours[: len(ids)]) for each in baselines
    ]
    yield from compare.require_agreement(subject, baselines, Trial(prompts, [cell]), max(errors))


def _cell(subject: Subject, **settings: float) -> Sampler:
    plain = {"remasking": "low_confidence", "schedule": "even", "top_p": 1, "stop_at_end": False}
    return subject.cell(**plain, end_tokens_last=False, tempered_confidence=True, **settings)


def _steps(prompts: Sequence[np.ndarray], cell: Sampler) -> int:
    """One for each mask, up to the end of the block in which the window ends."""
    return sum(round_up(len(ids) + cell.window, cell.block_length) - len(ids) for ids in prompts)


def _baselines(subject: Subject, cell: Sampler) -> dict[str, BlockBaseline]:
    """The makers' way, and the tuned one at the batch size that runs a step fastest."""
    best, count = BlockBaseline(subject.network, cached=True, tuned=True), len(subject.prompts)
    canvas = round_up(len(subject.prompts[0]) + cell.window // 2, cell.block_length)

    def seconds_per_row(rows: int) -> float:
        step = best.one_step(rows, canvas, cell.block_length)
        return measure.typical_seconds(step, budget=0.2, at_least=2) / rows

    best.batch_size = min({-(-count // batches) for batches in (1, 2, 4)}, key=seconds_per_row)
    # SDAR's own loop keeps keys and values. LLaDA2's runs the whole canvas at every step.
    makers = BlockBaseline(subject.network, cached=subject.config.family is not LLADA2)
    return {"the makers' way": makers, "best": best}
