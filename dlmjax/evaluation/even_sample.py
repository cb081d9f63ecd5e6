"""The sample of a sweep with a time limit: whole quartets that every cell has answered."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int


def quartet_ranks(items: pd.DataFrame) -> Int[np.ndarray, " items"]:
    """The place of each item's quartet in the queue: one of each category, and then the rest.

    The items' own order is proportional to the categories, so it reaches a small one late.
    """
    quartet = items.groupby(["category", "quartet"], sort=False).ngroup()
    is_later = quartet > quartet.groupby(items["category"]).transform("min")
    return np.unique(quartet + len(items) * is_later, return_inverse=True)[1]


def even_items(
    items: pd.DataFrame, rows: pd.DataFrame, cells: Sequence[int]
) -> Bool[np.ndarray, " items"]:
    """The items whose whole quartet has a row in each of `cells`."""
    answered = np.bincount(rows["item"][rows["cell"].isin(cells)], minlength=len(items))
    quartet = quartet_ranks(items)
    return ~np.isin(quartet, quartet[answered < len(cells)])
