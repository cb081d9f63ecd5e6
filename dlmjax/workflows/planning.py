"""`--plan`: the work of a sweep or a study, with its time and memory, from no weights."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
import pandas as pd
from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.sweep_job import SweepJob
from dlmjax.evaluation.utility import likelihood
from dlmjax.models.batch_limits import batch_limits
from dlmjax.models.batch_sizer import BatchSizer
from dlmjax.models.devices import total_memory
from dlmjax.models.lora import lora_shapes
from dlmjax.models.mesh import row_shards
from dlmjax.models.model import Model
from dlmjax.sampling import sizing
from dlmjax.sampling.cells import canonical, most_tokens
from dlmjax.sampling.rows import Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.terminal import printable
from dlmjax.training import memory
from dlmjax.training.batch import Example
from dlmjax.training.recipe import Recipe
from dlmjax.workflows.bench.measure import forward_flops, matmul_rate

if TYPE_CHECKING:
    from dlmjax.evaluation.utility.job import UtilityJob

EFFICIENCY = 0.7
"""The share of a large matrix product's rate that a run is taken to reach."""

# With frozen weights, the backward pass costs about one forward.
_TRAINING_FORWARDS = 2
# dOPSD starts from the first half of a rollout's states, and the teacher sees those after it.
_TEACHER_STATES, _TEACHER_MASKED = 0.75, 0.4


class Work(NamedTuple):
    stage: str
    amount: str
    flops: float
    memory: int
    """Bytes on one device, beside the weights."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """`table` has a row per job and stage, with its `seconds` and its `gib` on one device."""

    table: pd.DataFrame
    notes: list[str]

    @property
    def seconds(self) -> float:
        return float(self.table["seconds"].sum())

    def __rich__(self) -> Group:
        figures = [Column(name, justify="right", no_wrap=True) for name in ("time", "GiB")]
        texts = [Column(name, overflow="fold") for name in ("job", "stage", "work")]
        table = Table(*texts, *figures, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        jobs = self.table["job"].mask(self.table["job"].duplicated(), "")
        for job, row in zip(jobs, self.table.itertuples(), strict=True):
            cells = [job, row.stage, row.work, _duration(row.seconds), f"{row.gib:.1f}"]
            table.add_row(*(Text(printable(cell)) for cell in cells))
        return Group(table, "", *(Text(printable(note)) for note in self.notes))


def make_plan(jobs: Sequence[tuple[str, Model, list[Work]]], tflops: float | None = None) -> Plan:
    """`tflops` is the matmul rate of all devices together; by default it is measured here."""
    if tflops is not None and not 0 < tflops < math.inf:
        raise DlmjaxError(f"tflops must be above 0, not {tflops}")
    dtypes = {model.dtype for _, model, _ in jobs}
    # CPU devices share their cores.
    devices = 1 if jax.default_backend() == "cpu" else jax.device_count()
    rates = {dtype: tflops * 1e12 if tflops else devices * matmul_rate(dtype) for dtype in dtypes}
    rows = []
    for name, model, works in jobs:
        weights = model.config.weights * model.dtype.itemsize / model.mesh.shape["fsdp"]
        for work in works:
            seconds = work.flops / (EFFICIENCY * rates[model.dtype])
            gib = (weights + work.memory) / 2**30
            rows.append((name, work.stage, work.amount, work.flops, seconds, gib))
    table = pd.DataFrame(rows, columns=["job", "stage", "work", "flops", "seconds", "gib"])

    total = f"About {_duration(table['seconds'].sum())}"
    if len(jobs) > 1:
        longest = table.groupby("job")["seconds"].sum().max()
        total += f" for {len(jobs)} jobs, the longest {_duration(longest)}"
    speeds = " and ".join(f"{rate / 1e12:.3g} TFLOP/s in {dtype}" for dtype, rate in rates.items())
    notes = [
        f"{total}, at {EFFICIENCY:.0%} of {speeds} ({'given' if tflops else 'measured here'}).",
        "That is from the start, with every response filling its window. Loading and compiling "
        "come on top.",
    ]
    if table["gib"].max() > (room := total_memory(jax.local_devices()[0]) / 2**30):
        notes.append(f"This needs more than the {room:.1f} GiB of a device here.")
    return Plan(table, notes)


def sweep_work(job: SweepJob, batch_size: int | None = None) -> Work:
    lengths = [len(prompt) for prompt in job.prompts]
    amount = f"{len(lengths):,} items × {_cells(job.cells)}"
    return Work("sweep", amount, *_generating(job.model, lengths, job.cells, batch_size))


def utility_work(job: "UtilityJob") -> list[Work]:
    works = []
    for exam in job.exams:
        encoded = [each for question in exam.encoded for each in question]
        amount = f"{len(exam.questions):,} questions"
        if exam.samplers:
            amount += f" × {_cells(exam.samplers)}"
            cost = _generating(job.model, [len(prompt) for prompt in encoded], exam.samplers)
        else:
            pairs = [pair for request in encoded for pair in request]
            cost = _scoring(job.model, pairs, job.options["samples"])
        works.append(Work(exam.benchmark.name, amount, *cost))
    return works


def training_work(model: Model, recipe: Recipe, examples: Sequence[Example]) -> Work:
    assert recipe.steps and recipe.window
    config, objective, window = model.config, recipe.the_objective, recipe.window
    prompts = [len(example.prompt) for example in examples]
    answer = window if objective.fills_window else max(len(each.response) for each in examples)
    canvas, width = round(np.mean(prompts)) + answer, max(prompts) + answer
    adapter = sum(map(math.prod, lora_shapes(config, recipe.rank, recipe.projections).values()))
    flops: float = _TRAINING_FORWARDS * forward_flops(config, canvas, answer) + 6 * adapter * canvas

    logits = answer * config.vocab_size if objective.rolls_out else 1
    sizer, shape = BatchSizer.on(model.mesh), (recipe.batch_size, width)
    rows = memory.micro_batch_rows(
        config, model.dtype, sizer, *shape, "cheap", logits, recipe.micro_batch_size
    )
    held = rows // sizer.shards * memory.row_bytes(config, model.dtype, width, "cheap", logits)
    held += memory.fixed_bytes(config, model.dtype)
    if objective.rolls_out:
        cells, batch = recipe.rollout_cells(config, window), [canvas - window]
        rollouts = [_generating(model, batch * recipe.batch_size, [cell]) for cell in cells]
        flops += float(np.mean([cost for cost, _ in rollouts])) / recipe.batch_size
        held = max(held, *(size for _, size in rollouts))
        states = _TEACHER_STATES * np.mean([window // cell.tokens_per_step for cell in cells])
        states = min(states, recipe.teacher_states or states)
        flops += states * forward_flops(config, canvas, round(_TEACHER_MASKED * window))
    amount = f"{recipe.steps:,} steps of {recipe.batch_size}"
    total = flops * recipe.steps * recipe.batch_size
    return Work("train", amount, total, held + memory.BYTES_PER_TRAINED_WEIGHT * adapter)


def _generating(
    model: Model, lengths: list[int], cells: Sequence[Sampler], batch_size: int | None = None
) -> tuple[float, int]:
    config, prompt = model.config, round(np.mean(lengths))
    flops, held = 0.0, 0
    for cell in dict.fromkeys(map(canonical, cells)):
        canvas, program = prompt + cell.window, Program.of(cell)
        on_canvas = forward_flops(config, canvas, 0)
        on_block = forward_flops(config, canvas, cell.block_length) - on_canvas
        flops += most_tokens(cell, prompt, config.family) * on_canvas / canvas
        flops += cell.window // cell.tokens_per_step * on_block
        rows = sizing.batch_rows(
            program, config, model.dtype, BatchSizer.on(model.mesh), lengths, 1, batch_size
        )
        size = sizing.row_bytes(program, config, model.dtype, max(lengths) + cell.window)
        held = max(held, math.ceil(rows / row_shards(model.mesh)) * size)
    return flops * len(lengths), held


def _scoring(model: Model, pairs: list[likelihood.Pair], samples: int) -> tuple[float, int]:
    config = model.config
    shapes = [
        (len(canvas.tokens), len(canvas.targets))
        for group in likelihood.canvases(pairs, config, samples)
        for canvas in group
    ]
    width = max(length for length, _ in shapes)
    program = Program.of(Sampler(block_length=1).with_defaults(model.sampler_defaults))
    rows = max(1, batch_limits(model.mesh).batch_tokens // width)
    held = rows * sizing.row_bytes(program, config, model.dtype, width)
    return float(sum(forward_flops(config, *shape) for shape in shapes)), held


def _cells(cells: Sequence[Sampler]) -> str:
    return f"{len(cells)} cell" + "s" * (len(cells) > 1)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
