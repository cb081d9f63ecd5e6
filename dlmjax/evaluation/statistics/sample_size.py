"""How much larger a sample would have to be for a verdict."""

import numpy as np
from scipy import special

from dlmjax.evaluation.statistics.clusters import Clusters
from dlmjax.evaluation.statistics.estimate import ALPHA, Estimate, Vector, satterthwaite

NEGLIGIBLE = 0.05
"""A difference in bias that is shown to be below this counts as none."""

_POWER = 0.8
# With fewer, `Estimate.least_p_value` is above ALPHA.
_LEAST_DEGREES = 5
_FACTORS = np.geomspace(1.1, 10_000, 200)[:, None]


def growth_needed(estimate: Estimate, distance: Vector | float, alpha: float = ALPHA) -> Vector:
    """The factor on items and scenarios at which an interval would probably clear `distance`.

    It is infinite if no factor would do: more items leave the spread of training seeds as it is.
    """
    variances, degrees = [], []
    for source, error in estimate.errors.items():
        factors = _FACTORS if isinstance(source, Clusters) else np.ones_like(_FACTORS)
        # One scenario has no variance, so its n answers stand in, whose variance is at most 1.
        # The least error is that of two answers, 2 / n or more.
        fallback = estimate.least_error / 2 if isinstance(source, Clusters) else 0
        variance = source.variance(error.influence)
        variances.append(np.where(np.isnan(variance), fallback, variance) / factors)
        degrees.append(error.degrees_of_freedom * factors)
    freedom = satterthwaite(np.array(variances), np.array(degrees))
    spread = np.maximum(np.sqrt(np.sum(variances, axis=0)), estimate.least_error / _FACTORS)
    margin = (special.stdtrit(freedom, 1 - alpha / 2) + special.stdtrit(freedom, _POWER)) * spread
    is_enough = (margin <= distance) & (np.max(degrees, axis=0) >= _LEAST_DEGREES)
    return np.where(is_enough, _FACTORS, np.inf).min(axis=0)


def growth_to_settle(difference: Estimate, effect: float, alpha: float = ALPHA) -> float:
    """The factor that would show one difference to be real, or to be negligible."""
    return float(growth_needed(difference, max(abs(effect), NEGLIGIBLE / 2), alpha)[0])
