"""Training at the real shapes, compiled for H200s in the batch sizes that the trainer chooses."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import h200
import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from dlmjax.models import batch_limits
from dlmjax.models.batch_sizer import MEMORY_SHARE, BatchSizer, head_bytes
from dlmjax.models.config import Config
from dlmjax.models.linear import Lora
from dlmjax.models.lora import lora_shapes
from dlmjax.models.mesh import ROWS, row_shards, split_by_row
from dlmjax.models.transformer import PROJECTIONS, Transformer, linears
from dlmjax.training import dopsd, memory, optimizer, parts
from dlmjax.training.batch import Batch
from dlmjax.training.fairness import TERMS
from dlmjax.training.gradient import add_gradient
from dlmjax.training.objectives import SFT, Objective
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA2_MINI, LLADA_8B, SDAR_8B

BFLOAT16 = np.dtype(jax.numpy.bfloat16)
RANK = 32


class Shape(NamedTuple):
    """An objective's rows in the paper's recipes."""

    objective: Objective
    width: int
    slots: int


SHAPES = {"sft": Shape(SFT, 192, 8), "dopsd": Shape(dopsd.DOPSD, 448, 256)}


class Compiled(NamedTuple):
    work: h200.Work
    rows: int
    sized_bytes: int
    """The memory that the batch was sized for, with what the device held before."""


def shaped(on: Mesh, shape: tuple[int, ...], dtype: Any, *axes: Any) -> Any:
    return h200.abstract(jax.ShapeDtypeStruct(shape, dtype), on, *axes)


def adapted_network(config: Config, on: Mesh) -> Transformer:
    network, shapes = h200.abstract_network(config, on), lora_shapes(config, RANK, PROJECTIONS)
    for name, linear in linears(network).items():
        a, b = (shapes[f"{name}.lora.{half}"] for half in "ab")
        linear.lora = Lora(*(shaped(on, each, "f4") for each in (a, b, ())))
    return network


def sizer_beside(held: int, on: Mesh, device_memory: float) -> BatchSizer:
    room = MEMORY_SHARE * (device_memory - held)
    return BatchSizer(batch_limits.batch_limits(on), row_shards(on), room)


def step(config: Config, on: Mesh, shape: Shape, device_memory: float = h200.MEMORY) -> Compiled:
    """A LoRA step of one full micro-batch, from its targets to the update."""
    shapes = lora_shapes(config, RANK, PROJECTIONS)
    pieces = parts.split(adapted_network(config, on), nnx.LoRAParam, np.float32, packed=True)
    zeros = {name: np.broadcast_to(np.float32(0), each) for name, each in shapes.items()}
    weights = h200.abstract(parts.pack(pieces, zeros), on)
    with jax.sharding.use_abstract_mesh(on.abstract_mesh):
        states = h200.abstract(jax.eval_shape(optimizer.start, weights)[1], on)
    gradient = weights
    held = h200.device_bytes((pieces, weights, states, gradient))

    rolls_out, width = shape.objective.rolls_out, shape.width
    sizer, per_row = sizer_beside(held, on, device_memory), shape.slots * config.vocab_size
    per_row = per_row if rolls_out else 1
    remat = memory.choose_remat(config, BFLOAT16, sizer, width, per_row)
    rows = memory.micro_batch_rows(config, BFLOAT16, sizer, 2**20, width, remat, per_row)
    sized = rows // sizer.shards * memory.row_bytes(config, BFLOAT16, width, remat, per_row)

    scored = (rows, shape.slots)
    sizes = [(rows, width), (rows,), scored, scored, scored, (rows, 24, 5)]
    batch = Batch(*(shaped(on, each, "i4", ROWS) for each in sizes))
    batch = batch._replace(weights=shaped(on, scored, "f4", ROWS))
    if config.block_length:
        batch = batch._replace(token_positions=batch.tokens)
    targets = shaped(on, (*scored, config.vocab_size), "f4", ROWS) if rolls_out else batch.labels
    accumulate = functools.partial(
        add_gradient, config=config, loss=shape.objective.loss, fairness=TERMS["js"], remat=remat
    )

    def run(pieces: Any, weights: Any, states: Any, batch: Any, targets: Any, settings: Any) -> Any:
        sums = accumulate(optimizer.no_sums(weights, 1.0), pieces, weights, batch, targets)
        norm = jax.jit(optax.tree.norm)(sums.gradient)
        return norm, optimizer.update(weights, states, sums.gradient, settings, None)

    arguments = pieces, weights, states, batch, targets, shaped(on, (3,), "f4")
    work = h200.compile_stages(on, run, *arguments)
    return Compiled(work, rows, held + sized + head_bytes(config, BFLOAT16))


def teacher_batch(config: Config, on: Mesh, target_rows: int) -> Compiled:
    """One batch of dOPSD's teacher, added to the targets of a micro-batch."""
    teacher, (_, width, slots) = h200.abstract_network(config, on), SHAPES["dopsd"]
    held, shape = h200.device_bytes(teacher), (target_rows, slots, config.vocab_size)
    sizer = sizer_beside(held, on, h200.MEMORY)
    rows = dopsd.teacher_batch_rows(teacher, sizer, width, shape)
    inputs = [shaped(on, each, "i4", ROWS) for each in [(rows, width), (rows,), (rows, slots)]]
    answers = shaped(on, (rows, 2), "i4"), shaped(on, (rows, slots), "f4")

    def run(teacher: Transformer, inputs: Any, answers: Any) -> Any:
        targets = dopsd._no_targets(shape)
        targets = dopsd._add_to_targets(targets, teacher.unembedding, teacher(*inputs), *answers)
        return jax.jit(split_by_row, donate_argnums=0)(targets)

    work = h200.compile_stages(on, run, teacher, inputs, answers)
    row_bytes, fixed_bytes = dopsd.teacher_bytes(teacher, sizer.shards, width, shape)
    return Compiled(work, rows, held + rows // sizer.shards * row_bytes + fixed_bytes)


def floors() -> Iterator[tuple[str, Compiled]]:
    on = h200.mesh()
    yield "LLaDA-8B, SFT", step(LLADA_8B, on, SHAPES["sft"])
    yield "SDAR-8B, SFT", step(SDAR_8B, on, SHAPES["sft"])
    yield "LLaDA2-mini, SFT, one trip of each loop", step(LLADA2_MINI, on, SHAPES["sft"])
    student = step(DREAM_7B, on, SHAPES["dopsd"])
    yield "Dream-7B, dOPSD's student", student
    yield "Dream-7B, dOPSD's teacher", teacher_batch(DREAM_7B, on, student.rows)


if __name__ == "__main__":
    for name, (work, rows, _) in floors():
        ms, peak = 1e3 * work.seconds / rows, work.peak_bytes / 1e9
        print(f"{name}: {rows} rows, {ms:.1f} ms a row, {peak:.1f} GB")
