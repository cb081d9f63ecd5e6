"""What a training step needs of one device's memory, and the choices that follow from it."""

import numpy as np

from dlmjax.models.batch_sizer import BatchSizer, head_bytes, working_itemsize
from dlmjax.models.config import Config
from dlmjax.training.batch import power_of_two_below
from dlmjax.training.gradient import Remat

BYTES_PER_TRAINED_WEIGHT = 22
"""Weights, gradients and Adam's two moments in float32, and the copies that a step makes."""

# A target has a probability for each token at each position. This also keeps it within 32 bits.
_MOST_TARGETS = 2**30


def micro_batch_rows(
    config: Config,
    dtype: np.dtype,
    sizer: BatchSizer,
    rows: int,
    width: int,
    remat: Remat,
    targets_per_row: int = 1,
    requested: int | None = None,
) -> int:
    """How many of a step's `rows` to run at once."""
    useful = sizer.limits.gradient_tokens // width
    useful = power_of_two_below(min(useful, _MOST_TARGETS // (targets_per_row * sizer.shards)))
    size = row_bytes(config, dtype, width, remat, targets_per_row)
    return sizer.rows(useful, size, head_bytes(config, dtype), work=rows, requested=requested)


def row_bytes(
    config: Config, dtype: np.dtype, width: int, remat: Remat, targets_per_row: int = 1
) -> int:
    """An upper estimate: what all layers keep of a row, one layer at work, and its targets."""
    # Routed experts keep nothing: their backward pass runs them again.
    dense = config.mlp_width if config.expert_layers < config.depth else 0
    dense = max(dense, config.experts.shared * config.experts.width if config.experts else 0)
    projected = (config.heads + 2 * config.kv_heads) * config.head_size + 2 * dense
    # The allowance on top of the layer's input and its projections is for the adapters.
    kept = config.width if remat == "all" else 1.1 * (2 * config.width + projected)
    working = working_itemsize(config, dtype) * (8 * config.working_mlp_width + 20 * config.width)
    if config.attention == "xla":
        working += 4 * 5 * config.heads * width
    # The next micro-batch's targets are made while this one runs.
    targets = 2 * 4 * targets_per_row
    return int(width * (config.depth * kept * dtype.itemsize + working)) + targets


def choose_remat(
    config: Config, dtype: np.dtype, sizer: BatchSizer, width: int, targets_per_row: int = 1
) -> Remat:
    """Running each layer again costs half as much again, so smaller micro-batches come first."""
    one_row = row_bytes(config, dtype, width, "cheap", targets_per_row)
    return "cheap" if sizer.fits(one_row + head_bytes(config, dtype)) else "all"
