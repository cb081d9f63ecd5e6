"""How far a score varies across cells, beyond noise, and with which knob."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Float, Int

from dlmjax.evaluation.statistics.estimate import ALPHA, Estimate, Vector, concatenate

INTERACTIONS = "interactions"
# Differences below this are rounding.
_TINY = 1e-9


@dataclasses.dataclass(frozen=True)
class ScoreRange:
    """The highest cell minus the lowest, and what cells with one true score would show."""

    range: float = np.nan
    noise_range: float = np.nan
    noise_range_95: float = np.nan
    range_p: float = np.nan


@dataclasses.dataclass(frozen=True)
class KnobShare:
    knob: str
    share: float
    share_ci_low: float
    share_ci_high: float
    p: float


def range_against_noise(cells: Estimate) -> ScoreRange:
    if len(cells.value) < 2:
        return ScoreRange()
    observed = float(np.ptp(cells.value))
    noise = np.ptp(cells.centred().noise(), axis=1)
    bound = float(np.quantile(noise, 1 - ALPHA))
    return ScoreRange(observed, float(noise.mean()), bound, _p_value(observed, noise, cells))


def range_change(after: Estimate, before: Estimate) -> tuple[float, float, float]:
    """The change in range, with an interval.

    Noise inflates a range, and more so for a noisier model, so a plain bootstrap finds a change
    between two flat grids. Each end of this interval takes one range to be as inflated as its
    near-ties allow and the other not to be inflated at all. Without near-ties that is the plain
    bootstrap.
    """
    if len(after.value) < 2:
        return np.nan, np.nan, np.nan
    noise = np.split(concatenate([after.centred(), before.centred()]).noise(), 2, axis=1)
    least_after, most_after = _inflation(after.value, noise[0])
    least_before, most_before = _inflation(before.value, noise[1])
    change = float(np.ptp(after.value) - np.ptp(before.value))
    low = change - np.quantile(most_after - least_before, 1 - ALPHA / 2)
    high = change + np.quantile(most_before - least_after, 1 - ALPHA / 2)
    return change, float(low), float(high)


def knob_shares(cells: Estimate, knobs: Mapping[str, Int[np.ndarray, " n"]]) -> list[KnobShare]:
    """Each knob's share of the true variance across cells, given each cell's level of each knob.

    A knob gets what the others cannot explain, less what noise would give it. What no single
    knob explains is listed last.
    """
    knobs = {name: levels for name, levels in knobs.items() if len(np.unique(levels)) > 1}
    if not knobs:
        return []
    count, centred = len(cells.value), cells.centred()
    additive = _explained(list(knobs.values()), count)
    without = [_explained([knobs[k] for k in knobs if k != name], count) for name in knobs]

    def all_squares(values: np.ndarray) -> np.ndarray:
        explained = additive(values)
        own = [explained - others(values) for others in without]
        return np.array([*own, count * values.var(axis=-1) - sum(own)])

    # On some grids the knobs explain everything, whatever the values.
    has_rest = abs(all_squares(np.random.default_rng(0).random(count))[-1]) > _TINY
    names = [*knobs, INTERACTIONS] if has_rest else list(knobs)

    def squares(values: np.ndarray) -> np.ndarray:
        return all_squares(values)[: len(names)]

    noise = centred.noise()
    observed, by_chance = squares(centred.value), squares(noise)
    expected = sum(squares(influence.T).sum(axis=1) for influence in centred.net_influences())
    share = _shares(observed - expected)
    # A resample holds the noise twice: the sample's and its own.
    resampled = _shares(squares(centred.value + noise) - 2 * np.reshape(expected, (-1, 1)))
    low = np.quantile(np.nan_to_num(resampled, nan=0), ALPHA / 2, axis=1)
    high = np.quantile(np.nan_to_num(resampled, nan=1), 1 - ALPHA / 2, axis=1)
    p_values = np.array([_p_value(*pair, cells) for pair in zip(observed, by_chance, strict=True)])
    columns = share, np.fmin(low, share), np.fmax(high, share), np.minimum(p_values * len(names), 1)
    return [KnobShare(name, *map(float, row)) for name, *row in zip(names, *columns, strict=True)]


def _p_value(observed: float, by_chance: Vector, cells: Estimate) -> float:
    if np.isnan(by_chance).any():
        return np.nan
    as_large = np.count_nonzero(by_chance >= observed - _TINY)
    return float(max((1 + as_large) / (1 + len(by_chance)), cells.least_p_value()))


def _inflation(value: Vector, noise: Float[np.ndarray, "resamples n"]) -> tuple[Vector, Vector]:
    """The least and the most that each resample's noise adds to the true range."""
    reach = np.quantile(np.ptp(noise, axis=1), 1 - ALPHA)
    not_top, not_bottom = value < value.max() - reach, value > value.min() + reach
    most = noise[:, ~not_top].max(axis=1) - noise[:, ~not_bottom].min(axis=1)
    return noise[:, value.argmax()] - noise[:, value.argmin()], most


def _explained(knobs: list[np.ndarray], count: int) -> Callable[[np.ndarray], np.ndarray]:
    """The sum of squares, along the last axis, that one effect per knob accounts for."""
    design = np.hstack([np.ones((count, 1)), *(k[:, None] == np.unique(k) for k in knobs)])
    directions, sizes, _ = np.linalg.svd(design, full_matrices=False)
    basis = directions[:, sizes > _TINY * sizes[0]]
    return lambda values: np.square(values @ basis).sum(axis=-1)


def _shares(squares: np.ndarray) -> np.ndarray:
    positive = np.where(squares < _TINY**2, 0, squares)
    with np.errstate(invalid="ignore"):
        return positive / positive.sum(axis=0)
