"""What a training step needs of one device's memory, and the choices that follow from it."""

import numpy as np
from jax.sharding import Mesh

from dlmjax.models.appetite import MOST_LOGITS, appetite
from dlmjax.models.config import Config
from dlmjax.models.mesh import row_shards
from dlmjax.models.transformer import Remat
from dlmjax.training.batch import power_of_two_above, power_of_two_below

BYTES_PER_TRAINED_WEIGHT = 22
"""Weights, gradients and Adam's two moments in float32, and the copies that a step makes."""

# A target has a probability for each token at each position. This also keeps it within 32 bits.
_MOST_TARGETS = 2**30


def micro_batch_rows(rows: int, width: int, targets_per_row: int, mesh: Mesh) -> int:
    """How many of a step's `rows` to run at once."""
    shards = row_shards(mesh)
    useful = appetite(mesh).gradient_tokens // width
    most = min(useful, _MOST_TARGETS // (targets_per_row * shards))
    return shards * min(power_of_two_below(most), power_of_two_above(-(-rows // shards)))


def activation_bytes(config: Config, dtype: np.dtype, rows: int, width: int, remat: Remat) -> int:
    """An upper estimate for `rows` on one device: what all layers keep, and one at work."""
    projected = (config.heads + 2 * config.kv_heads) * config.head_size + 2 * config.mlp_width
    # The allowance on top of the layer's input and its projections is for the adapters.
    kept = config.width if remat == "all" else 1.1 * (2 * config.width + projected)
    working = 4 * (8 * config.mlp_width + 20 * config.width)
    if config.attention == "xla":
        working += 4 * 5 * config.heads * width
    per_token = config.depth * kept * dtype.itemsize + working
    head = 6 * MOST_LOGITS + config.vocab_size * config.width
    return int(rows * width * per_token) + 4 * head


def choose_remat(config: Config, dtype: np.dtype, rows: int, width: int, room: int) -> Remat:
    """Running each layer again costs half as much again, so only where memory is short."""
    return "cheap" if activation_bytes(config, dtype, rows, width, "cheap") <= room else "all"
