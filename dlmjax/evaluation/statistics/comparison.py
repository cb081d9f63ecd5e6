"""Which of two models is less biased, and whether the answer changes with the cell."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from dlmjax.evaluation.statistics.estimate import ALPHA, Estimate, Vector


def magnitude_change(
    after: Estimate, before: Estimate, alpha: float = ALPHA
) -> tuple[Vector, Vector, Vector]:
    """|after| − |before|, with an interval that covers every sign not ruled out."""
    change = np.abs(after.value) - np.abs(before.value)
    low, high = change, change
    for sign_after, open_after in _open_signs(after, alpha):
        for sign_before, open_before in _open_signs(before, alpha):
            ends = (after.times(sign_after) - before.times(sign_before)).interval(alpha)
            low = np.where(open_after & open_before, np.minimum(low, ends[0]), low)
            high = np.where(open_after & open_before, np.maximum(high, ends[1]), high)
    # Magnitudes differ by no more than the values do, which is often known much better. Nor can
    # one rise by more than `after` is, or fall by more than `before` was.
    gap, rise, fall = (np.abs(x.interval(alpha)).max(0) for x in (after - before, after, before))
    return change, np.max([low, -gap, -fall], axis=0), np.min([high, gap, rise], axis=0)


def significant_order(first: Estimate, second: Estimate, pairs: int = 1) -> Int[np.ndarray, " n"]:
    """Per cell, −1 if `first` is significantly nearer to zero, 1 if `second` is, and else 0.

    The level is shared out over the cells and over the `pairs` of models being compared.
    """
    _, low, high = magnitude_change(first, second, ALPHA / (len(first.value) * pairs))
    return (low > 0).astype(int) - (high < 0)


def rank_correlation(first: Vector, second: Vector) -> float:
    """Spearman's coefficient over the entries both have. Missing below three, or if all tie."""
    ranks = pd.DataFrame({"first": first, "second": second}).dropna().rank()
    if len(ranks) < 3 or ranks.nunique().min() < 2:
        return np.nan
    return float(np.corrcoef(ranks["first"], ranks["second"])[0, 1])


def _open_signs(estimate: Estimate, alpha: float) -> list[tuple[float, np.ndarray]]:
    low, high = estimate.interval(alpha)
    return [(1.0, high >= 0), (-1.0, low <= 0)]
