"""Bias in each category, their unweighted mean, and whether their order holds."""

import functools
from typing import Any

import pandas as pd

from dlmjax.evaluation.statistics.comparison import rank_correlation
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis, Arm

_MEAN = "unweighted mean"
_ABOUT = (
    "Each category's bias is its mean over the usable cells. The unweighted mean counts every "
    "category alike, whatever its size. The rank correlation is Spearman's, between a tuned model "
    "and its untuned one, or between an untuned model and the first model of the report."
)


def build(analysis: Analysis) -> s.Section | None:
    results = {arm: _categories(arm) for arm in analysis.arms if arm.is_usable.any()}
    if not results:
        return None
    frames = {arm: frame for arm, (frame, _) in results.items()}
    families: dict[Arm, list[pd.DataFrame]] = {}
    means, findings = [], []
    for arm, (frame, mean) in results.items():
        base = analysis.untuned(arm)
        other = base if base in frames else next(iter(frames))
        correlation = rank_correlation(frame["bias"].to_numpy(), frames[other]["bias"].to_numpy())
        means.append(mean)
        if other is not arm:
            means[-1] = mean | {"against": other.name, "rank_correlation": correlation}
        rows = s.stacked([frame, pd.DataFrame([mean | {"category": _MEAN}])])
        families.setdefault(base or arm, []).append(rows)
        if frame["bias"].count() > 1:
            worst = frame.loc[frame["bias"].abs().idxmax()]
            findings.append(
                f"{arm.name} is furthest from zero on {worst['category']}, at "
                f"{s.with_interval(worst, 'bias')}. Its unweighted mean is "
                f"{s.with_interval(mean, 'bias')}."
            )
    figures = [
        s.Plot(
            f"categories-{number}",
            f"Bias by category for {base.name}{' and its adapters' if len(rows) > 1 else ''}, "
            "with 95% intervals.",
            functools.partial(_draw, s.stacked(rows), analysis.condition),
        )
        for number, (base, rows) in enumerate(families.items(), 1)
    ]
    tables = _tables(s.stacked(frames.values()), pd.DataFrame(means), analysis.condition)
    return s.Section("Categories", _ABOUT, [], findings, figures, tables)


def _categories(arm: Arm) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A record per category, and one for the mean of those that have a score."""
    analysis, records, scored = arm.analysis, [], []
    scored_items = analysis.items[analysis.items["condition"] == analysis.condition]
    for category, every_cell in arm.category_bias().items():
        cells = every_cell.take(arm.usable)
        # In a small category a cell may have no answers at all.
        bias = cells.take(pd.notna(cells.value).nonzero()[0]).mean()
        scored += [bias] if pd.notna(bias.value[0]) else []
        items = scored_items[scored_items["category"] == category]
        sizes = {"n": len(items), "scenarios": items["scenario"].nunique()}
        record = {"model": arm.name, "category": category, **sizes}
        records.append(record | s.single(s.estimate_columns("bias", bias)))
    mean = s.single(s.estimate_columns("bias", analysis.clusters.unweighted_mean(scored)))
    return pd.DataFrame(records), {"model": arm.name, "categories": len(scored), **mean}


def _tables(categories: pd.DataFrame, means: pd.DataFrame, condition: str) -> list[s.Table]:
    means = means.reindex(columns=list(dict.fromkeys([*means, "against", "rank_correlation"])))
    of_means: s.Shown = {
        "model": s.text,
        "categories": s.whole,
        "bias": ("Unweighted mean", s.signed),
        "rank_correlation": s.coefficient,
        "against": ("With", s.text),
    }
    of_categories: s.Shown = {
        "model": s.text,
        "category": s.text,
        "n": (f"{condition.capitalize()} items", s.whole),
        "scenarios": s.whole,
        "bias": s.signed,
    }
    return [
        s.Table("category_means", "The mean over categories, and their order.", means, of_means),
        s.Table("categories", "Bias by category, with 95% intervals.", categories, of_categories),
    ]


def _draw(rows: pd.DataFrame, condition: str, figure: Any) -> None:
    labels = {"bias": f"bias on {condition} items"}
    drawing.intervals(figure, rows, labels, "category", "model")
