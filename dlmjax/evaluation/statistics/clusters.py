"""The bootstrap over clusters of items, drawn within categories.

A score is a smooth function of counts, so a resample moves it by a weighted sum of each cluster's
influence. One matrix product then scores every resample for every cell, and a standard error
needs no resamples at all.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from dlmjax.evaluation.statistics.estimate import (
    RESAMPLES,
    ErrorSource,
    ErrorTerm,
    Estimate,
    concatenate,
    satterthwaite,
)

Score = Callable[[Float[np.ndarray, "... outcomes"]], Float[np.ndarray, " ..."]]

# How alike a cluster's answers are taken to be, in the small-sample correction alone.
_WORKING_CORRELATION = 0.1
# No standard error is below this many answers. With none seen in n, the bound is then about 4/n.
_LEAST_ANSWERS = 2
_STEP = 1e-4


class Clusters(ErrorSource):
    """Clusters of items. Counts are given per *part*: one cluster's items in one category."""

    def __init__(
        self, category: Int[np.ndarray, " parts"], cluster: Int[np.ndarray, " parts"]
    ) -> None:
        """Both are numbered from 0. A cluster is drawn with the category of its first part."""
        self.category = category
        self._home = category[np.unique(cluster, return_index=True)[1]]
        parts = np.arange(len(cluster))
        self._parts_to_clusters = sparse.csr_array((np.ones(len(parts)), (cluster, parts)))
        self._cluster = cluster

    def __len__(self) -> int:
        return len(self._home)

    @functools.cached_property
    def resamples(self) -> Float[np.ndarray, "resamples clusters"]:
        random = np.random.default_rng(1)
        extra = np.zeros((RESAMPLES, len(self)), np.float32)
        for members in _strata(self._home):
            size = len(members)
            extra[:, members] = random.multinomial(size, np.full(size, 1 / size), RESAMPLES) - 1
        return extra

    def estimate(
        self,
        counts: Float[np.ndarray, "cells parts outcomes"],
        score: Score,
        among: Bool[np.ndarray, " parts"] | None = None,
    ) -> Estimate:
        """The score of each cell's summed counts.

        The first outcome is the number of items, which is the same in every cell.
        """
        sizes = counts[0, :, 0].astype(float)
        parts = np.flatnonzero(sizes if among is None else sizes * among)
        counts = counts[:, parts].astype(float)
        totals = counts.sum(axis=1)
        value = score(totals)
        steps = _STEP * np.eye(totals.shape[-1])
        gradient = (score(totals[:, None] + steps) - value[:, None]) / _STEP
        effect = np.matmul(counts, gradient[:, :, None])[..., 0]

        influence = np.zeros((len(counts), len(self.category)))
        degrees_of_freedom = 1.0
        if np.unique(self._cluster[parts]).size < 2:
            influence[:] = np.nan
        else:
            variances, degrees = [], []
            for members in _strata(self.category[parts]):
                size = sizes[parts[members]]
                variance, widening, stratum_degrees = _correction(size)
                # A category's share of the items is fixed, so its own level is no error.
                expected = np.outer(effect[:, members].sum(axis=1), size / size.sum())
                influence[:, parts[members]] = (effect[:, members] - expected) * widening
                variances.append(variance)
                degrees.append(stratum_degrees)
            degrees_of_freedom = float(satterthwaite(np.array(variances), np.array(degrees)))
        error = ErrorTerm((self._parts_to_clusters @ influence.T).T, degrees_of_freedom)
        return Estimate(value, {self: error}, _LEAST_ANSWERS * np.abs(gradient).max(axis=1))

    def mean(self, counts: Float[np.ndarray, "cells parts 2"]) -> Estimate:
        """Each cell's mean of a quantity, from each part's size and sum."""
        return self.estimate(counts, lambda sums: sums[..., 1] / sums[..., 0])

    def unweighted_mean(self, by_category: Sequence[Estimate]) -> Estimate:
        """The mean of one value per category. Their degrees of freedom add up."""
        mean = concatenate(by_category).mean()
        errors = [estimate.errors[self] for estimate in by_category]
        variances = np.array([np.square(error.influence).sum() for error in errors])
        degrees_of_freedom = float(
            satterthwaite(variances, np.array([error.degrees_of_freedom for error in errors]))
        )
        return dataclasses.replace(
            mean,
            errors=mean.errors | {self: ErrorTerm(mean.errors[self].influence, degrees_of_freedom)},
            least_error=mean.least_error / np.sqrt(len(by_category)),
        )


def _strata(category: Int[np.ndarray, " n"]) -> list[np.ndarray]:
    """The members of each category. Categories of one member have no variance, and are merged."""
    groups = [np.flatnonzero(category == each) for each in np.unique(category)]
    alone = [group for group in groups if len(group) == 1]
    strata = sorted((group for group in groups if len(group) > 1), key=len, reverse=True)
    if len(alone) == 1 and strata:
        alone.append(strata.pop())
    return [*strata, np.concatenate(alone)] if alone else strata


def _correction(size: Float[np.ndarray, " n"]) -> tuple[float, float, float]:
    """A stratum's working variance, the factor that unbiases its residuals, and their d.f.

    The residuals have covariance M = (I − h1')V(I − 1h') for item shares h and working variances
    V. Scaling by tr V / tr M makes their squares unbiased, and (tr M)² / tr M² is Bell and
    McCaffrey's degrees of freedom. For n equal clusters these are n / (n − 1) and n − 1.
    """
    share = size / size.sum()
    variance = size * (1 + _WORKING_CORRELATION * (size - 1))
    # M = V − h u' − u h', which gives both traces without forming it.
    u = variance - variance.sum() * share / 2
    trace = variance.sum() - 2 * share @ u
    square_trace = (
        variance @ variance
        - 4 * (variance * share) @ u
        + 2 * (share @ u) ** 2
        + 2 * (share @ share) * (u @ u)
    )
    return variance.sum(), np.sqrt(variance.sum() / trace), trace**2 / square_trace
