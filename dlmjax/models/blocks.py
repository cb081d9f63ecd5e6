"""Rows in which a block-causal model predicts masked tokens as it does when it generates."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dlmjax.models.config import Config
from dlmjax.models.predict import round_up


class MaskedRow(NamedTuple):
    tokens: Int[np.ndarray, " tokens"]
    targets: Int[np.ndarray, " masked"]
    """Indices into `tokens`."""
    positions: Int[np.ndarray, " tokens"] | None = None
    """None if they are just the indices."""


def fill_last_block(config: Config, tokens: np.ndarray) -> np.ndarray:
    """A block-causal model has only ever seen whole blocks, so masks complete the last."""
    missing = round_up(len(tokens), config.block_length or 1) - len(tokens)
    return np.pad(tokens, (0, missing), constant_values=config.mask_id)


def masked_row(config: Config, clean: np.ndarray, targets: np.ndarray) -> MaskedRow:
    """The input from which a model predicts `clean[targets]`, all in one pass.

    A block-causal model needs the blocks before each masked block clean. Its row has the clean
    blocks, and then a masked copy of the blocks from the first target's to the last's.
    """
    masked, size = clean.copy(), config.block_length
    if config.family.is_diffusion:
        masked[targets] = config.mask_id
    if not (size and len(targets)):
        return MaskedRow(masked, targets)
    first, last = targets.min() // size * size, targets.max() // size * size
    copied = np.arange(first, last + size)
    tokens = np.concatenate([clean[:last], fill_last_block(config, masked)[copied]])
    return MaskedRow(tokens, targets + last - first, np.concatenate([np.arange(last), copied]))
