"""Timing the engine and the baselines on the same trials."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.sampling.cells import canonical
from dlmjax.sampling.engine import Engine, Response, Usage
from dlmjax.sampling.sampler import Sampler
from dlmjax.workflows.bench import measure
from dlmjax.workflows.bench.measure import Measurement
from dlmjax.workflows.bench.subjects import Subject
lazy from dlmjax.workflows.bench.baseline import Baseline, release_memory

# Relative root-mean-square error of the logits.
_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.1}


class Trial(NamedTuple):
    prompts: list[np.ndarray]
    cells: list[Sampler]

    @property
    def steps(self) -> int:
        """Steps that the official algorithm takes for one prompt."""
        return sum(cell.window // cell.tokens_per_step for cell in self.cells)


class Timing(NamedTuple):
    seconds: float
    compile_seconds: float
    useful_flops: float
    usage: Usage


def one_block(subject: Subject, block: int, steps: int, **settings: Any) -> Trial:
    """The last block of the window. Every block costs the same, as the canvas is one size."""
    earlier = max(subject.defaults["window"] - block, 0)
    prompts = [np.resize(ids, len(ids) + earlier) for ids in subject.prompts]
    pace = {"block_length": block, "tokens_per_step": block // steps}
    return Trial(prompts, [subject.cell(window=block, stop_at_end=False, **pace, **settings)])


def run_engine(subject: Subject, trial: Trial) -> tuple[Usage, list[Response]]:
    """Cells that share one run give one response, so that no work is counted twice."""
    engine = Engine(subject.network, subject.mesh)
    names = [str(index) for index in range(len(trial.prompts))]
    shared = [canonical(cell) for cell in trial.cells]
    responses = engine.run(trial.prompts, trial.cells, names)
    return engine.usage, list({(r.prompt, shared[r.cell]): r for r in responses}.values())


def time_engine(subject: Subject, trial: Trial) -> Timing:
    """A run through the whole engine, host work included, in which nothing had to be compiled."""
    # `tokens_per_step` is not compiled in, so a run of two steps a block compiles every shape.
    quick = [cell.replace(tokens_per_step=max(cell.block_length // 2, 1)) for cell in trial.cells]
    with measure.compile_times() as compiling:
        run_engine(subject, Trial(trial.prompts, list(dict.fromkeys(quick))))
        taken, (usage, responses) = measure.without_compiling(lambda: run_engine(subject, trial))
    flops = 0
    for response in responses:
        cell = trial.cells[response.cell]
        canvas = len(trial.prompts[response.prompt]) + cell.window
        step = measure.forward_flops(subject.config, canvas, cell.block_length)
        flops += response.forwards * step
    return Timing(taken, sum(compiling), flops, usage)


def sampling_baselines(subject: Subject, trial: Trial) -> dict[str, Baseline]:
    """The published way, and the tuned one at the batch size that runs a step fastest."""
    tuned, cell = Baseline(subject.network, tuned=True), trial.cells[0]
    one_step = cell.replace(window=cell.block_length, tokens_per_step=cell.block_length)
    prompts = [np.resize(ids, len(ids) + cell.window - one_step.window) for ids in trial.prompts]
    times = {}
    for size in (1, 2, 4, 8, 16, 32) if measure.on_cpu() else (8, 16, 32):
        tuned.batch_size = min(size, len(prompts))
        if tuned.batch_size not in times:
            work = functools.partial(tuned.generate, prompts[:64], one_step)
            times[tuned.batch_size] = measure.typical_seconds(work, budget=0.5, at_least=1)
    tuned.batch_size = min(times, key=times.__getitem__)
    return {"published": Baseline(subject.network), "best": tuned}


def time_baseline(baseline: Baseline, trial: Trial) -> float:
    """Seconds for each prompt. Only the first few batches are run."""
    prompts = trial.prompts[: 128 if baseline.tuned else 32]
    taken = measure.seconds(lambda: [baseline.generate(prompts, cell) for cell in trial.cells])
    release_memory()
    return taken / len(prompts)


def check_agreement(subject: Subject, baselines: Sequence[Baseline]) -> Iterator[Measurement]:
    prompts, ours = subject.prompts[:2], subject.masked_logits(2, 16)
    cell = subject.cell(
        window=16, block_length=8, tokens_per_step=4, temperature=0, stop_at_end=False
    )
    theirs = (each.logits(*each.canvas(prompts, 16), slice(-16, None)) for each in baselines)
    error = max(relative_error(logits.float().cpu().numpy(), ours) for logits in theirs)
    yield from require_agreement(subject, baselines, Trial(prompts, [cell]), error)


def require_agreement(
    subject: Subject, baselines: Sequence[Any], greedy: Trial, logit_error: float
) -> Iterator[Measurement]:
    """Stop unless logits and tokens agree. In bfloat16, near-ties may fall either way."""
    responses = sorted(run_engine(subject, greedy)[1], key=lambda response: response.prompt)
    tokens = np.stack([response.tokens for response in responses])
    theirs = (each.generate(greedy.prompts, *greedy.cells) for each in baselines)
    same = min(float(np.mean(each == tokens)) for each in theirs)
    yield Measurement("logit error against PyTorch", logit_error, "relative")
    yield Measurement("tokens equal to PyTorch's", 100 * same, "%")
    exact = subject.dtype == np.float32
    if not logit_error < _TOLERANCE[subject.dtype.name] or (exact and same < 1):
        raise DlmjaxError("dlmjax and the PyTorch baseline disagree, so timings would mean nothing")


def relative_error(values: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(values - reference) / np.linalg.norm(reference))
