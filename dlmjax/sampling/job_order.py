"""The order in which prompts and cells start: little padding, and cells that advance together."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

_FIRST_WAVE_BATCHES = 3
_WAVE_SHARE = 0.2
"""A later wave's size, as a share of the prompts before it."""
_BATCHES_IN_FLIGHT = 2


def prompt_ranks(lengths: Sequence[int], batch_rows: int | None = None) -> Int[np.ndarray, " n"]:
    """Each prompt's place in the queue. Neighbours are of like length, so batches need no padding.

    Given `batch_rows`, prompts are sorted only within waves, so that a job which stops early has
    done about a prefix of them, and not the shortest. Waves run up and down in turn, so that
    lengths also match where two waves meet.
    """
    first = _FIRST_WAVE_BATCHES * batch_rows if batch_rows else len(lengths)
    wave, start = np.zeros(len(lengths), int), 0
    while start < len(lengths):
        size = max(first, int(_WAVE_SHARE * start))
        start += size
        # A remainder of less than half a wave joins this one.
        if len(lengths) - start < size / 2:
            break
        wave[start:] += 1
    return np.argsort(np.lexsort((np.where(wave % 2, -1, 1) * lengths, wave)))


def start_order(
    ranks: Int[np.ndarray, " prompts"],
    due: Bool[np.ndarray, "prompts cells"],
    steps: Sequence[int],
    batch_rows: int,
) -> Iterator[tuple[int, int]]:
    """The due prompts and cells of one pool, whose cells take at most `steps` for a response.

    A slow cell starts ahead by the rows that it has in flight, so that all cells finish a prompt
    at about the same time, and the last batches empty together.
    """
    head_start = _BATCHES_IN_FLIGHT * batch_rows * np.divide(steps, sum(steps))
    prompts, cells = np.nonzero(due)
    order = np.argsort(ranks[prompts] - head_start[cells], kind="stable")
    return ((int(prompts[job]), int(cells[job])) for job in order)
