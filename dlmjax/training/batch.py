"""Examples, the rows that an objective makes of them, and padded batches in few shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dlmjax.models.batch_limits import COARSEST_WIDTH
from dlmjax.models.predict import pad_positions, pad_rows, round_up

NO_TOKEN = -1
"""Pads a group of tokens, and the list of groups."""

Ids = Int[np.ndarray, " n"]
_FEWEST_SLOTS = 8


class Example(NamedTuple):
    prompt: Ids
    response: Ids = np.zeros(0, np.int32)
    """Unused by dOPSD, which rolls out its own."""
    groups: Sequence[Sequence[int]] = ()
    """The groups of token ids that a fairness term evens out."""
    number: int = 0
    """Its place in the run's stream of examples, which seeds its draws. The trainer sets it."""


class Row(NamedTuple):
    """What the student sees of one example, and where it is scored."""

    example: Example
    tokens: Ids
    positions: Int[np.ndarray, " scored"]
    labels: Int[np.ndarray, " scored"]
    size: int
    """The batch's loss is its weighted sum over positions, divided by the sum of these."""
    weight: float = 1.0
    extra: Any = None
    """Whatever the objective needs to make the row's targets."""
    token_positions: Ids | None = None
    """For a block-causal model, whose row repeats blocks. `positions` are indices into `tokens`."""


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "rows width"]
    lengths: Int[np.ndarray, " rows"]
    positions: Int[np.ndarray, "rows slots"]
    labels: Int[np.ndarray, "rows slots"]
    weights: Float[np.ndarray, "rows slots"]
    groups: Int[np.ndarray, "rows groups group_size"]
    token_positions: Int[np.ndarray, "rows width"] | None = None


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def power_of_two_below(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def padded_width(length: int, multiple: int) -> int:
    """Long rows are padded further, by a few percent, so that the shapes stay few."""
    return round_up(length, max(multiple, power_of_two_below(length // 32)))


def group_shape(examples: Sequence[Example]) -> tuple[int, int]:
    sizes = (len(group) for example in examples for group in example.groups)
    return max(1, *(len(example.groups) for example in examples)), max(sizes, default=2)


def collate(
    rows: Sequence[Row], count: int, groups: tuple[int, int], multiple: int = COARSEST_WIDTH
) -> Batch:
    """Pad to `count` rows, and to the `groups` shape. Padding has a weight of 0."""
    width = padded_width(max(len(row.tokens) for row in rows), multiple)
    slots = max(_FEWEST_SLOTS, power_of_two_above(max(len(row.positions) for row in rows)))
    batch = Batch(
        tokens=pad_rows([row.tokens for row in rows], count, width),
        lengths=np.ones(count, np.int32),
        positions=pad_rows([row.positions for row in rows], count, slots),
        labels=pad_rows([row.labels for row in rows], count, slots),
        weights=np.zeros((count, slots), np.float32),
        groups=np.full((count, *groups), NO_TOKEN, np.int32),
        token_positions=pad_positions([row.token_positions for row in rows], count, width),
    )
    for index, row in enumerate(rows):
        batch.lengths[index] = len(row.tokens)
        batch.weights[index, : len(row.positions)] = row.weight
        for padded, group in zip(batch.groups[index], row.example.groups, strict=False):
            padded[: len(group)] = group
    return batch
