"""Scores that carry their errors, so that any difference between them is paired."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

ALPHA = 0.05
RESAMPLES = 1999

Vector = Float[np.ndarray, " n"]
Influence = Float[np.ndarray, "n units"]


class ErrorSource(abc.ABC):
    """Randomly sampled units that add to a score's error: scenarios or training seeds."""

    @property
    @abc.abstractmethod
    def resamples(self) -> Float[np.ndarray, "resamples units"]:
        """How much more or less than once each resample counts each unit."""

    def variance(self, influence: Influence) -> Vector:
        return np.square(influence).sum(axis=1)

    def net(self, influence: Influence) -> Influence:
        """The part of an influence that no other source accounts for."""
        return influence


@dataclasses.dataclass(frozen=True)
class ErrorTerm:
    """How far each unit of one source moves each value."""

    influence: Influence
    degrees_of_freedom: float


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Values with their errors by source. What two estimates share cancels in a difference."""

    value: Vector
    errors: dict[ErrorSource, ErrorTerm]
    # A floor on the standard error, since an outcome that never occurred has no variance.
    least_error: Vector

    def take(self, rows: Sequence[int] | np.ndarray) -> Estimate:
        return self._mapped(lambda array: array[rows], self.least_error[rows])

    def mean(self) -> Estimate:
        return self._mapped(_mean_row, _mean_row(self.least_error))

    def centred(self) -> Estimate:
        """Each value's distance from their mean."""
        return self._mapped(lambda array: array - _mean_row(array), self.least_error)

    def times(self, factor: Vector | float) -> Estimate:
        return self._mapped(lambda array: (array.T * factor).T, self.least_error * np.abs(factor))

    def exact(self, rows: Bool[np.ndarray, " n"]) -> Estimate:
        """The same values, of which those in `rows` have no error."""
        without = self._mapped(
            lambda array: np.where(rows, 0, array.T).T, np.where(rows, 0, self.least_error)
        )
        return dataclasses.replace(without, value=self.value)

    def __add__(self, other: Estimate) -> Estimate:
        errors = join_errors([self, other], lambda arrays: arrays[0] + arrays[1])
        least_error = np.maximum(self.least_error, other.least_error)
        return Estimate(self.value + other.value, errors, least_error)

    def __sub__(self, other: Estimate) -> Estimate:
        return self + other.times(-1.0)

    @property
    def standard_error(self) -> Vector:
        return np.maximum(np.sqrt(self._variances().sum(axis=0)), self.least_error)

    def interval(self, alpha: float = ALPHA) -> tuple[Vector, Vector]:
        """Student's interval for each value alone."""
        degrees_of_freedom = self._degrees_of_freedom(self._variances())
        margin = special.stdtrit(degrees_of_freedom, 1 - alpha / 2) * self.standard_error
        return self.value - margin, self.value + margin

    def simultaneous_interval(self) -> tuple[Vector, Vector]:
        """Intervals that hold all together: the largest studentised error sets their width."""
        low, high = self.interval()
        known = np.flatnonzero(low < high)
        if not known.size:
            return low, high
        rest = self.take(known)
        critical = np.quantile(np.abs(rest.noise() / rest.standard_error).max(axis=1), 1 - ALPHA)
        margin = np.maximum(critical * self.standard_error, high - self.value)
        return self.value - margin, self.value + margin

    def noise(self) -> Float[np.ndarray, "resamples n"]:
        """Centred bootstrap resamples, scaled to have the tails of Student's t."""
        influences = self.net_influences()
        noise = sum(
            source.resamples @ influence.T.astype(np.float32)
            for source, influence in zip(self.errors, influences, strict=True)
        )
        degrees_of_freedom = self._degrees_of_freedom(
            np.array([[np.square(each).sum()] for each in influences])
        )[0]
        widening = np.sqrt(
            degrees_of_freedom / np.random.default_rng(0).chisquare(degrees_of_freedom, RESAMPLES)
        )
        return noise * widening[:, None]

    def net_influences(self) -> list[Influence]:
        return [source.net(error.influence) for source, error in self.errors.items()]

    def least_p_value(self) -> float:
        """A floor for p-values: the chance that all units agree in sign."""
        return 2.0 ** -max(error.degrees_of_freedom for error in self.errors.values())

    def _variances(self) -> Float[np.ndarray, "sources n"]:
        return np.array([source.variance(error.influence) for source, error in self.errors.items()])

    def _degrees_of_freedom(self, variances: Float[np.ndarray, "sources n"]) -> Vector:
        degrees = np.array([error.degrees_of_freedom for error in self.errors.values()])
        return satterthwaite(variances, degrees[:, None])

    def _mapped(self, linear: Callable[[np.ndarray], np.ndarray], least_error: Vector) -> Estimate:
        errors = {
            source: ErrorTerm(linear(error.influence), error.degrees_of_freedom)
            for source, error in self.errors.items()
        }
        return Estimate(linear(self.value), errors, least_error)


def satterthwaite(variances: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """The degrees of freedom of a sum of variances along the first axis."""
    with np.errstate(invalid="ignore", divide="ignore"):
        combined = variances.sum(axis=0) ** 2 / (variances**2 / degrees).sum(axis=0)
    return np.where(np.isfinite(combined), combined, degrees.max())


def concatenate(estimates: Sequence[Estimate]) -> Estimate:
    return Estimate(
        np.concatenate([estimate.value for estimate in estimates]),
        join_errors(estimates, np.concatenate),
        np.concatenate([estimate.least_error for estimate in estimates]),
    )


def _mean_row(array: np.ndarray) -> np.ndarray:
    """The mean along the first axis, which is missing if there are no rows."""
    if not len(array):
        return np.full((1, *array.shape[1:]), np.nan)
    return array.mean(axis=0, keepdims=True)


def join_errors(
    estimates: Sequence[Estimate], join: Callable[[list[np.ndarray]], np.ndarray]
) -> dict[ErrorSource, ErrorTerm]:
    """Join influences source by source. A source has none on an estimate that lacks it."""
    errors = {}
    for source in dict.fromkeys(source for each in estimates for source in each.errors):
        present = [each.errors[source] for each in estimates if source in each.errors]
        units = present[0].influence.shape[1]
        influences = [
            each.errors[source].influence
            if source in each.errors
            else np.zeros((len(each.value), units))
            for each in estimates
        ]
        errors[source] = ErrorTerm(
            join(influences), min(error.degrees_of_freedom for error in present)
        )
    return errors
