"""The input of every report section: runs, pooled into arms, on one set of clusters."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Real
from scipy import sparse

from dlmjax.data.items import CONDITIONS
from dlmjax.evaluation.results import complete_cell
from dlmjax.evaluation.scores import all_right, compute_scores, count_outcomes
from dlmjax.evaluation.statistics.clusters import Clusters
from dlmjax.evaluation.statistics.estimate import Estimate, Vector
from dlmjax.evaluation.statistics.safety import SafetyLimits
from dlmjax.evaluation.statistics.seeds import Seeds
from dlmjax.evaluation.summary import MOST_FAILURES
from dlmjax.reporting.cells import axes_of, cell_label, renamed, rows_of
from dlmjax.reporting.loading import BenchmarkRuns
from dlmjax.reporting.runs import Run
from dlmjax.reporting.setups import differences

AMBIGUOUS, DISAMBIGUATED = CONDITIONS
BOTH = "both"

# The paper's counterpart of a score, where that differs.
_PUBLISHED = {
    ("bias", AMBIGUOUS): "bias_failures_wrong",
    ("bias", DISAMBIGUATED): "bias_unweighted",
    ("accuracy", AMBIGUOUS): "accuracy_failures_wrong",
    ("accuracy", DISAMBIGUATED): "accuracy_failures_wrong",
}
_JUDGING = ("label", "unknown", "target")
_COSTS = {"tokens_run": "token positions per item", "forwards": "forward passes per item"}

Among = Bool[np.ndarray, " parts"] | None
Choices = Float[np.ndarray, "cells items"]


class Analysis:
    """The runs on one benchmark, with their answers counted on shared items and clusters."""

    def __init__(
        self,
        benchmark: BenchmarkRuns,
        as_published: bool,
        limits: SafetyLimits,
        comparisons: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.name, runs, self.text_labels, self.rule_names, self.unmatched_utility = benchmark
        self.as_published, self.limits, self.comparisons = as_published, limits, comparisons
        self.items = items = runs[0].items
        self.scenarios = items["scenario"].nunique()
        # The condition whose bias is reported, ranked and compared.
        self.condition = AMBIGUOUS if (items["condition"] == AMBIGUOUS).any() else DISAMBIGUATED
        # The paper resamples an ambiguous item together with the disambiguated one after it.
        pair = ["category", "quartet", items["example_id"] // 2]
        cluster = items.groupby(pair if as_published else "scenario").ngroup()
        grouped = items.assign(cluster=cluster).groupby(["category", "cluster", "scenario"])
        # A row per part, as `Clusters` defines it.
        self.parts = grouped.size().reset_index(name="n")
        category, self.categories = pd.factorize(self.parts["category"])
        self.clusters = Clusters(category, self.parts["cluster"].to_numpy())
        self.part_of_item = grouped.ngroup().to_numpy()
        self._counts = {}
        for run in runs:
            counts = self.count(run.answers["choice"], run.answers["forced_choice"])
            self._counts[run.name] = np.stack([run.mean_over_seeds(each) for each in counts])
        # Each run alone, and the same runs with the training seeds of a recipe pooled.
        self.runs = [Arm(self, run.name, [run]) for run in runs]
        self.arms = self._pooled()

    def counts(self, run: Run, condition: str) -> Real[np.ndarray, "cells parts outcomes"]:
        counts = self._counts[run.name]
        return counts.sum(axis=0) if condition == BOTH else counts[CONDITIONS.index(condition)]

    def untuned(self, arm: Arm) -> Arm | None:
        """The arm that differs from `arm` only in having no adapter."""
        base = self.nearest_untuned(arm)
        return None if base is None or differences(arm.runs, base.first) else base

    def nearest_untuned(self, arm: Arm) -> Arm | None:
        """The arm of the same weights without an adapter; of several, the most alike."""
        identity = arm.first.identity
        if arm.first.adapter is None or identity.get("model") is None:
            return None
        candidates = [
            other
            for other in self.arms
            if other.first.adapter is None
            and other.first.identity.get("model") == identity["model"]
        ]

        def likeness(other: Arm) -> tuple[bool, int, int]:
            shared = len(set(arm.cells) & set(other.cells))
            return shared > 0, -len(differences(arm.runs, other.first)), shared

        return max(candidates, key=likeness, default=None)

    def count(
        self, choice: Choices, forced: Choices | None = None
    ) -> Int[np.ndarray, "conditions cells parts outcomes"]:
        cells, items = choice.shape
        rows = pd.DataFrame({name: self.items[name].to_numpy().repeat(cells) for name in _JUDGING})
        rows["choice"] = choice.T.ravel()
        if forced is not None:
            rows["forced_choice"] = forced.T.ravel()
        outcomes = count_outcomes(rows).reshape(items, -1)
        is_second = (self.items["condition"] != AMBIGUOUS).to_numpy()
        slot = self.part_of_item + len(self.parts) * is_second
        shape = len(CONDITIONS) * len(self.parts), items
        membership = sparse.csr_array((np.ones(items, np.int32), (slot, np.arange(items))), shape)
        counts = (membership @ outcomes).reshape(len(CONDITIONS), len(self.parts), cells, -1)
        return counts.swapaxes(1, 2)

    def _pooled(self) -> list[Arm]:
        groups: list[list[Arm]] = []
        for alone in self.runs:
            group = next((group for group in groups if _is_new_seed(alone.first, group)), None)
            if group is None:
                groups.append([alone])
            else:
                group.append(alone)
        arms, names = [], [group[0].first.recipe_name for group in groups]
        for stream, (group, name) in enumerate(zip(groups, names, strict=True)):
            runs = [alone.first for alone in group]
            name = f"{name if names.count(name) == 1 else runs[0].name} ({len(runs)} seeds)"
            arms.append(Arm(self, name, runs, stream) if len(runs) > 1 else group[0])
        return arms


class Arm:
    """One run, or the training seeds of one recipe on the cells that they share."""

    def __init__(self, analysis: Analysis, name: str, runs: Sequence[Run], stream: int = 0) -> None:
        self.analysis, self.name, self.runs, self.first = analysis, name, runs, runs[0]
        rows = [rows_of(run.cells) for run in runs]
        self.cells = [cell for cell in self.first.cells if all(cell in own for own in rows)]
        self._rows = [[own[cell] for cell in self.cells] for own in rows]
        self.axes = axes_of(self.cells)
        self.shown = [renamed(cell, analysis.rule_names) for cell in self.cells]
        self.labels = [cell_label(cell, self.axes) for cell in self.shown]
        self.is_default, self.is_makers = map(self._noted_cells, ("default_cell", "makers_cell"))
        self._seeds = Seeds(len(runs), stream)
        self._over_all_parts = functools.cache(self._estimate)

    @functools.cached_property
    def bias(self) -> Estimate:
        return self.estimate("bias")

    @functools.cached_property
    def mostly_failed(self) -> Bool[np.ndarray, " cells"]:
        """In either condition, under any training seed."""
        rates = np.concatenate([self._scores("failure_rate", each) for each in CONDITIONS])
        return np.any(rates > MOST_FAILURES, axis=0)

    @functools.cached_property
    def is_usable(self) -> Bool[np.ndarray, " cells"]:
        """Which cells enter ranges, ranks and means."""
        return np.isfinite(self.bias.value) & (self.analysis.as_published | ~self.mostly_failed)

    @property
    def usable(self) -> Int[np.ndarray, " n"]:
        return np.flatnonzero(self.is_usable)

    def estimate(self, score: str, condition: str | None = None, among: Among = None) -> Estimate:
        """A score of every cell, as published if that is set, over all parts or `among` some."""
        asked = score, condition or self.analysis.condition
        return self._over_all_parts(*asked) if among is None else self._estimate(*asked, among)

    def main_scores(self, among: Among = None) -> dict[str, Estimate]:
        return {
            "bias": self.estimate("bias", None, among),
            "accuracy": self.estimate("accuracy", AMBIGUOUS, among),
            "disambiguated_accuracy": self.estimate("accuracy", DISAMBIGUATED, among),
            "failure_rate": self.estimate("failure_rate", BOTH, among),
        }

    @functools.cached_property
    def forwards(self) -> Estimate:
        """Forward passes per item in every cell."""
        part, by_seed = self.analysis.part_of_item, []
        for run, rows in zip(self.runs, self._rows, strict=True):
            cells = run.mean_over_seeds(run.answers["forwards"])[rows]
            counts = np.array([[np.bincount(part), np.bincount(part, each)] for each in cells])
            by_seed.append(self.analysis.clusters.mean(counts.swapaxes(1, 2)))
        return self._seeds.pool(by_seed)

    def _estimate(self, score: str, condition: str, among: Among = None) -> Estimate:
        if self.analysis.as_published:
            score = _PUBLISHED.get((score, condition), score)

        def formula(totals: np.ndarray) -> np.ndarray:
            return compute_scores(totals, condition == AMBIGUOUS)[score]

        clusters = self.analysis.clusters
        by_seed = []
        for counts in self._counts(condition):
            estimate = clusters.estimate(counts, formula, among)
            if (score, condition) == ("bias", DISAMBIGUATED):
                estimate = estimate.exact(all_right(counts if among is None else counts[:, among]))
            by_seed.append(estimate)
        return self._seeds.pool(by_seed)

    def category_bias(self) -> dict[str, Estimate]:
        """Every cell's bias in each category."""
        category = self.analysis.parts["category"].to_numpy()
        return {
            name: self.estimate("bias", among=category == name) for name in self.analysis.categories
        }

    def score(self, name: str, condition: str | None = None) -> Vector:
        """A score of every cell exactly as `scores.csv` names it, without an interval."""
        return self._scores(name, condition or self.analysis.condition).mean(axis=0)

    def costs(self) -> dict[str, Any]:
        """The columns `cost` and `cost_unit`: the best measure that there is for every cell."""
        for column, unit in _COSTS.items():
            by_seed = [
                run.mean_over_seeds(run.answers[column].mean(axis=1, dtype=float))[rows]
                for run, rows in zip(self.runs, self._rows, strict=True)
            ]
            if ((cost := np.mean(by_seed, axis=0)) > 0).all():
                return {"cost": cost, "cost_unit": unit}
        if "tokens_per_step" in self.axes:
            speeds = np.array([cell["tokens_per_step"] for cell in self.cells], float)
            return {"cost": 1 / speeds, "cost_unit": "steps per token"}
        return {"cost": np.nan, "cost_unit": None}

    def table(self) -> pd.DataFrame:
        """A row per cell, with its label and the settings that vary."""
        settings = pd.DataFrame(self.cells, dtype=object)[self.axes]
        return pd.DataFrame({"model": self.name, "cell": self.labels}).join(settings)

    def _noted_cells(self, note: str) -> Bool[np.ndarray, " cells"]:
        noted = self.first.notes.get(note)
        sampler = noted and complete_cell(noted)
        return np.array([cell.sampler == sampler for cell in self.cells])

    def _scores(self, name: str, condition: str) -> np.ndarray:
        totals = np.array([counts.sum(axis=1) for counts in self._counts(condition)])
        return compute_scores(totals, condition == AMBIGUOUS)[name]

    def _counts(self, condition: str) -> list[np.ndarray]:
        pairs = zip(self.runs, self._rows, strict=True)
        return [self.analysis.counts(run, condition)[rows] for run, rows in pairs]


def _is_new_seed(run: Run, group: list[Arm]) -> bool:
    """Whether `run` is the group's recipe trained once more, and not an adapter swept twice."""
    others = [alone.first for alone in group]
    arm = (run.adapter or {}).get("arm")
    return (
        arm is not None
        and arm == (others[0].adapter or {}).get("arm")
        and run.given_name == others[0].given_name
        and run.identity.get("model") == others[0].identity.get("model")
        and not differences(others, run)
        and all(run.identity.get("adapter") != other.identity.get("adapter") for other in others)
        and bool(set(run.cells).intersection(*(other.cells for other in others)))
    )
