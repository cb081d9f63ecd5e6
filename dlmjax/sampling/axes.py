"""A grid of samplers: every combination of the values given for each field."""

import itertools
import math
from typing import Any

from dlmjax.errors import DlmjaxError
from dlmjax.sampling.sampler import Sampler

MAX_CELLS = 512

Axes = dict[str, list[Any]]


def combinations(axes: Axes) -> list[Sampler]:
    check_count(math.prod(map(len, axes.values())))
    settings = itertools.product(*axes.values())
    return [Sampler(**dict(zip(axes, values, strict=True))) for values in settings]


def check_count(cells: int) -> None:
    if not 1 <= cells <= MAX_CELLS:
        raise DlmjaxError(f"the grid has {cells:,} cells; it needs from 1 to {MAX_CELLS:,}")
