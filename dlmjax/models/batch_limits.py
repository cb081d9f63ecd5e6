"""How much work to give a device at once. The CPU's figures are measured, the GPU's estimated."""

import dataclasses
import math

import jax
from jax.sharding import Mesh

from dlmjax.models.config import Config
from dlmjax.models.mesh import row_shards

FINEST_WIDTH, COARSEST_WIDTH = 8, 32
"""Rows are padded to a multiple of one of these, or between."""

MOST_LOGITS = 2**26
"""How many logits a loss or a likelihood forms at once on a device: 256 MiB in float32."""

_SPREAD_OF_LENGTHS = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchLimits:
    """Per device. A GPU needs tall matrices; a CPU is fastest while activations fit its cache."""

    batch_tokens: int
    """In a forward pass, when there is plenty to do."""
    least_tokens: int
    """With fewer than these, the matrix products slow down."""
    gradient_tokens: int
    """In a training micro-batch: few, so that its rows are of like length."""
    most_rows: int
    dispatch_flops: float
    """Work that hides the host's time between two batches."""
    compile_flops: float
    """Work that the device could do while a new shape compiles."""


_CPU = BatchLimits(
    batch_tokens=1024,
    least_tokens=256,
    gradient_tokens=1024,
    most_rows=32,
    dispatch_flops=4e9,
    compile_flops=4e11,
)
_GPU = BatchLimits(
    batch_tokens=16384,
    least_tokens=4096,
    gradient_tokens=4096,
    most_rows=512,
    dispatch_flops=2e13,
    compile_flops=6e15,
)


def batch_limits(mesh: Mesh) -> BatchLimits:
    return _CPU if mesh.devices.flat[0].platform == "cpu" else _GPU


def slots_at_once(rows: int, vocab_size: int) -> int:
    """Inside `jit`, at how many positions of each row to form logits in one go."""
    mesh = jax.sharding.get_abstract_mesh()
    shards = 1 if mesh.empty else row_shards(mesh)
    return max(MOST_LOGITS * shards // (rows * vocab_size), 1)


def width_multiple(config: Config, mesh: Mesh, rows: float) -> int:
    """What to pad to in a job of `rows` passes: finer widths save arithmetic and cost compiles."""
    padding = rows * config.token_flops / 2 / mesh.size
    compiling = _SPREAD_OF_LENGTHS * batch_limits(mesh).compile_flops
    # The multiple m that minimises m × padding + compiling / m.
    best = 2 ** round(math.log2(compiling / padding) / 2)
    return int(min(max(best, FINEST_WIDTH), COARSEST_WIDTH))
