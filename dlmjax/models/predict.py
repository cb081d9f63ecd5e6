"""Single forward passes outside the denoising loop, in a small set of padded shapes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from dlmjax.models.mesh import row_sharding, row_shards
from dlmjax.models.transformer import Transformer, Vocabulary

Ids = Sequence[int] | np.ndarray


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def coarse_size(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ...: few shapes, each under a third padding."""
    return round_up(count, max(1, 2 ** (count.bit_length() - 2)))


def coarse_size_below(count: int) -> int:
    step = 2 ** max(count.bit_length() - 2, 0)
    return count // step * step


def pad_rows(rows: Sequence[Ids], count: int, width: int) -> Int[np.ndarray, "count width"]:
    padded = np.zeros((count, width), np.int32)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded


def pad_positions(rows: Sequence[Ids | None], count: int, width: int) -> np.ndarray | None:
    """`pad_rows` for the rows' positions, where None stands for 0, 1, 2, ..."""
    if all(row is None for row in rows):
        return None
    return pad_rows([range(width) if row is None else row for row in rows], count, width)


def predict(
    network: Transformer,
    mesh: Mesh,
    sequences: Sequence[Ids],
    targets: Sequence[Ids],
    shape: tuple[int, int] | None = None,
) -> Float[Array, "padded_rows padded_targets vocab"]:
    """Logits for the `targets` positions of each sequence, as one batch padded to `shape`."""
    count, width = shape or (
        round_up(coarse_size(len(sequences)), row_shards(mesh)),
        round_up(coarse_size(max(map(len, sequences))), 16),
    )
    lengths = np.ones(count, np.int32)
    lengths[: len(sequences)] = [len(sequence) for sequence in sequences]
    tokens = pad_rows(sequences, count, width)
    wanted = pad_rows(targets, count, coarse_size(max(map(len, targets))))
    with jax.set_mesh(mesh):
        hidden = network(*jax.device_put((tokens, lengths, wanted), row_sharding(mesh)))
        return jax.jit(Vocabulary.logits)(network.unembedding, hidden)
