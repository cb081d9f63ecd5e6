"""Training seeds as a second source of error."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dlmjax.evaluation.statistics.estimate import (
    RESAMPLES,
    ErrorSource,
    ErrorTerm,
    Estimate,
    Influence,
    Vector,
    join_errors,
)


class Seeds(ErrorSource):
    """The training seeds of one recipe.

    Seeds would differ through sampling noise even if they trained the same model, and the error
    from clusters already has that noise. So an influence here has a column per seed and then the
    columns of that noise, whose variance is taken off.
    """

    def __init__(self, count: int, stream: int) -> None:
        """Recipes with another `stream` vary independently of this one."""
        self.count, self.stream = count, stream

    @property
    def resamples(self) -> Float[np.ndarray, "resamples seeds"]:
        return np.random.default_rng([2, self.stream]).standard_normal((RESAMPLES, self.count))

    def variance(self, influence: Influence) -> Vector:
        spread, noise = np.split(np.square(influence), [self.count], axis=1)
        return np.maximum(spread.sum(axis=1) - noise.sum(axis=1), 0)

    def net(self, influence: Influence) -> Influence:
        spread = influence[:, : self.count]
        total = np.square(spread).sum()
        noise = np.square(influence[:, self.count :]).sum()
        return spread * (np.sqrt(1 - noise / total) if total > noise else 0)

    def pool(self, estimates: Sequence[Estimate]) -> Estimate:
        """The mean over seeds, with their spread added to its error."""
        if self.count == 1:
            return estimates[0]
        errors = join_errors(estimates, lambda arrays: np.mean(arrays, axis=0))
        least_error = np.mean([each.least_error for each in estimates], axis=0)
        mean = Estimate(np.mean([each.value for each in estimates], axis=0), errors, least_error)
        departures = [each - mean for each in estimates]
        columns = [each.value[:, None] for each in departures]
        columns += [influence for each in departures for influence in each.net_influences()]
        influence = np.hstack(columns) / np.sqrt(self.count * (self.count - 1))
        return Estimate(
            mean.value, errors | {self: ErrorTerm(influence, self.count - 1)}, least_error
        )
