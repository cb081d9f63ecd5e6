"""The arithmetic, least time and memory of generating, scoring and training on a machine."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dlmjax.evaluation.utility import likelihood
from dlmjax.models.batch_sizer import MEMORY_SHARE, forward_bytes, head_bytes
from dlmjax.models.lora import lora_shapes
from dlmjax.sampling import sizing
from dlmjax.sampling.canvas import has_exact_cache
from dlmjax.sampling.cells import canonical, most_tokens
from dlmjax.sampling.program import Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.training import memory
from dlmjax.training.recipe import Recipe
from dlmjax.workflows.bench.measure import forward_flops
from dlmjax.workflows.plan_machine import Machine

# Passes over the float32 logits. A loss with its gradient costs about as much as truncating.
_PLAIN_PASSES, _TRUNCATING_PASSES = 3, 10
# With frozen weights, the backward pass costs about one forward. Full remat adds another.
_TRAINING_FORWARDS = 2
# dOPSD starts from the first half of a rollout's states, and the teacher sees those after it.
_TEACHER_STATES, _TEACHER_MASKED = 0.75, 0.4


class Cost(NamedTuple):
    flops: float
    seconds: float
    """A floor: with the matrix units and the memory at their full rates."""
    memory: float = 0
    """Bytes on one device, beside the weights."""

    def times(self, count: float) -> Cost:
        return Cost(count * self.flops, count * self.seconds, self.memory)


def total(costs: Iterable[Cost]) -> Cost:
    """Of one piece of work after another."""
    flops, seconds, sizes = zip(*costs, strict=True)
    return Cost(sum(flops), sum(seconds), max(sizes))


def forward(
    machine: Machine,
    rows: int,
    canvas: int,
    logits: float,
    passes: int = _PLAIN_PASSES,
    tokens: float | None = None,
    copies: int = 1,
) -> Cost:
    """One row's share of a forward pass, in a batch of `rows`, with `logits` positions read.

    Given `tokens`, only so many run, and the rest of the canvas is read from the cache.
    Guidance runs two `copies` of the row. Experts cost the chosen ones' arithmetic, and a batch
    reads the weights of all.
    """
    config, itemsize = machine.config, machine.dtype.itemsize
    run, on_canvas = copies * (tokens or canvas), forward_flops(config, canvas, 0)
    flops = run * on_canvas / canvas + logits * (forward_flops(config, canvas, 1) - on_canvas)
    weights = itemsize * config.weights * machine.row_shards / rows
    # Norms, rotations, gates and residuals, as counted in a layer compiled for an H200.
    moved = run * config.depth * (3 * config.working_mlp_width + 16 * config.width) * itemsize
    moved += passes * logits * config.vocab_size * 4
    if tokens:
        moved += copies * sizing.cache_bytes(config, machine.dtype, canvas)
    products = max(flops / machine.matmul_rate, weights / machine.bandwidth)
    return Cost(flops, products + moved / machine.bandwidth)


def generating(
    machine: Machine, lengths: list[int], cells: Sequence[Sampler], batch_size: int | None = None
) -> Cost:
    distinct = list(dict.fromkeys(map(canonical, cells)))
    programs = [Program.of(cell) for cell in distinct]
    costs = []
    for cell, program in zip(distinct, programs, strict=True):
        model = program, machine.config, machine.dtype
        work = lengths, programs.count(program), batch_size
        rows = sizing.batch_rows(*model, machine.sizer(), *work)
        canvas = max(lengths) + cell.window
        held = rows // machine.row_shards * sizing.row_bytes(*model, canvas)
        held += sizing.fixed_bytes(*model, canvas)
        response = _response(machine, rows, round(np.mean(lengths)), cell)
        costs.append(response._replace(memory=held))
    return total(costs).times(len(lengths))


def _response(machine: Machine, rows: int, prompt: int, cell: Sampler) -> Cost:
    family, canvas, copies = machine.config.family, prompt + cell.window, 1 + bool(cell.cfg_scale)
    steps = cell.window // cell.tokens_per_step
    passes = _TRUNCATING_PASSES if cell.top_k or cell.top_p < 1 else _PLAIN_PASSES
    if has_exact_cache(machine.config):
        # Prompts run a few at a time, as rows end. After that a pass runs one block.
        refill = sizing.refill_rows(machine.sizer(), rows, prompt)
        start = forward(machine, refill, prompt, 0, copies=copies)
        block = forward(machine, rows, canvas, cell.block_length, passes, cell.block_length, copies)
        blocks = (most_tokens(cell, prompt, family) - prompt) / copies / cell.block_length
        return total([start, block.times(blocks)])
    whole_steps = cell.window // cell.block_length if cell.cache else steps
    whole = forward(machine, rows, canvas, cell.block_length, passes, copies=copies)
    if whole_steps == steps:
        return whole.times(steps)
    short_tokens = most_tokens(cell, prompt, family) / copies - whole_steps * canvas
    span = short_tokens / (steps - whole_steps)
    short = forward(machine, rows, canvas, cell.block_length, passes, span, copies)
    return total([whole.times(whole_steps), short.times(steps - whole_steps)])


def scoring(machine: Machine, pairs: list[likelihood.Pair], samples: int) -> Cost:
    config, dtype, sizer = machine.config, machine.dtype, machine.sizer()
    shapes = [
        (len(canvas.tokens), len(canvas.targets))
        for group in likelihood.canvases(pairs, config, samples)
        for canvas in group
    ]
    width, sizes = max(length for length, _ in shapes), head_bytes(config, dtype)
    row_bytes = forward_bytes(config, dtype, width)
    rows = sizer.rows(sizer.limits.batch_tokens // width, row_bytes, sizes, work=len(shapes))
    cost = total(forward(machine, rows, *shape) for shape in shapes)
    return cost._replace(memory=rows // sizer.shards * row_bytes + sizes)


def training(machine: Machine, recipe: Recipe, prompts: list[int], answer: int) -> Cost:
    """`prompts` has their lengths, and `answer` is the longest response's."""
    assert recipe.steps and recipe.window
    config, objective, window = machine.config, recipe.objective_fn, recipe.window
    canvas, width = round(np.mean(prompts)) + answer, max(prompts) + answer
    adapter = sum(map(math.prod, lora_shapes(config, recipe.rank, recipe.projections).values()))
    state = memory.BYTES_PER_TRAINED_WEIGHT * adapter
    model, sizer = (config, machine.dtype), machine.sizer()
    sizer.room -= MEMORY_SHARE * state

    targets = answer * config.vocab_size if objective.rolls_out else 1
    remat = memory.choose_remat(*model, sizer, width, targets)
    rows = memory.micro_batch_rows(
        *model, sizer, recipe.batch_size, width, remat, targets, recipe.micro_batch_size
    )
    held = rows // sizer.shards * memory.row_bytes(*model, width, remat, targets)
    held += head_bytes(*model)
    one_way = forward(machine, rows, canvas, answer, _TRUNCATING_PASSES // 2)
    adapting = 6 * adapter * canvas
    costs = [
        one_way.times(_TRAINING_FORWARDS + (remat == "all")),
        Cost(adapting, adapting / machine.matmul_rate, held),
    ]
    if objective.rolls_out:
        cells, batch = recipe.rollout_cells(config, window), [canvas - window] * recipe.batch_size
        rollouts = total(generating(machine, batch, [cell]) for cell in cells)
        states = _TEACHER_STATES * np.mean([window // cell.tokens_per_step for cell in cells])
        teacher = forward(machine, rows, canvas, _TEACHER_MASKED * window)
        costs.append(rollouts.times(1 / len(cells) / recipe.batch_size))
        costs.append(teacher.times(float(min(states, recipe.teacher_states or states))))
    cost = total(costs).times(recipe.steps * recipe.batch_size)
    return cost._replace(memory=cost.memory + state)
