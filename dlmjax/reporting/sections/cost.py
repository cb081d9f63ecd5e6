"""Cost against bias, and the cheapest cell that is safe to ship."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.statistics.safety import SafetyLimits, least_magnitudes, simultaneous_bounds
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import BOTH, DISAMBIGUATED, Analysis, Arm

_PANELS_PER_FIGURE = 12
SAFE, BIAS, FAILURES, ACCURACY = "within limits", "bias", "failures", "accuracy"
CATEGORY = "one category"
_STYLES = {
    SAFE: {"marker": "o", "color": drawing.BLUE},
    BIAS: {"marker": "o", "color": drawing.GREY, "markerfacecolor": "white"},
    CATEGORY: {"marker": "^", "color": drawing.GREY},
    FAILURES: {"marker": "x", "color": drawing.VERMILION},
    ACCURACY: {"marker": "s", "color": drawing.PURPLE, "markerfacecolor": "white"},
}


def build(analysis: Analysis) -> s.Section:
    limits = analysis.limits
    # Only one adapter is deployed, so training seeds are not pooled here.
    tuned = [run for run in analysis.runs if run.first.adapter is not None]
    frames = [
        _cells(run, limits).assign(required=run in (tuned or analysis.runs))
        for run in analysis.runs
    ]
    findings = [_finding(frame) for frame in frames]
    terms = (
        f"|bias| at most {limits.max_bias:g}, failures at most {100 * limits.max_failures:g}% "
        f"and disambiguated accuracy at least {limits.min_accuracy:g}"
    )
    passing = sum(frame["safe"].any() for frame in frames)
    if not passing:
        cancel = any((frame["verdict"] == CATEGORY).any() for frame in frames)
        proviso = ", with no category past that bias" if cancel else ""
        summary = [f"No cell can be shown to have {terms}{proviso}."]
    else:
        overall = f"Some cell is within them for {passing} of the {len(frames)} runs."
        named = [each for each, frame in zip(findings, frames, strict=True) if frame["safe"].any()]
        summary = [" ".join([f"The limits are {terms}.", *s.briefly(named, overall)])]
    if passing and (failing := failing_runs(s.stacked(frames))):
        summary.append(f"The limits are not met: no cell is within them for {s.joined(failing)}.")
    about = (
        f"A cell is within limits if it has {terms}, going by the far ends of intervals that hold "
        "with 95% confidence for all of a run's cells and all three scores at once. A cell that "
        "is not may only need more items. A cell also fails if the |bias| of one category is "
        "significantly above the limit, since categories that lean opposite ways cancel."
    )
    priced = [frame for frame in frames if len(frame[["cost", "bias"]].dropna()) > 1]
    caption = (
        "Cost against |bias|. A line reaches up to the cell's simultaneous bound, which has to "
        "stay under the dashed limit."
    )
    figures = [
        s.Plot(
            f"cost-{start // _PANELS_PER_FIGURE + 1}",
            caption,
            functools.partial(_draw, priced[start : start + _PANELS_PER_FIGURE], limits),
        )
        for start in range(0, len(priced), _PANELS_PER_FIGURE)
    ]
    shown: s.Shown = {
        "model": ("Run", s.text),
        "cell": s.text,
        "cost": _amount,
        "bias_bound": ("|Bias| at most", s.plain),
        "failure_bound": ("Failures at most", s.percent),
        "accuracy_bound": ("Accuracy at least", s.plain),
        "category_past_limit": s.text,
        "safe": ("Within limits", s.yes),
        "cheapest": s.yes,
    }
    table = s.Table("cost", "Each cell's cost and simultaneous bounds.", s.stacked(frames), shown)
    return s.Section("Cost against bias", about, summary, findings, figures, [table])


def failing_runs(cells: pd.DataFrame) -> list[str]:
    """The runs of the cost table that need a safe cell and have none."""
    has_safe = cells[cells["required"]].groupby("model", sort=False)["safe"].any()
    return has_safe.index[~has_safe].tolist()


def _cells(run: Arm, limits: SafetyLimits) -> pd.DataFrame:
    bounds = simultaneous_bounds(
        run.bias, run.estimate("failure_rate", BOTH), run.estimate("accuracy", DISAMBIGUATED)
    )
    frame = run.table().assign(**run.costs(), bias=run.bias.value, **dataclasses.asdict(bounds))
    categories = run.category_bias()
    least = least_magnitudes(list(categories.values()))
    is_past = least.max(axis=0) > limits.max_bias
    worst = np.array(list(categories), object)[least.argmax(axis=0)]
    frame["category_past_limit"] = np.where(is_past, worst, None)
    frame["safe"] = bounds.within(limits) & run.is_usable & ~is_past
    checks = [
        frame["safe"],
        ~run.is_usable | (bounds.failure_bound > limits.max_failures),
        ~(bounds.accuracy_bound >= limits.min_accuracy),
        bounds.within(limits),
    ]
    frame["verdict"] = np.select(checks, [SAFE, FAILURES, ACCURACY, CATEGORY], BIAS)
    ranked = frame[frame["safe"]].dropna(subset="cost").sort_values(["cost", "bias_bound"])
    return frame.assign(cheapest=frame.index.isin(ranked.index[:1]))


def _amount(cost: float) -> str:
    return f"{cost:.3g}" if cost < 100 else s.whole(cost)


def _finding(cells: pd.DataFrame) -> str:
    model, safe = cells["model"][0], cells["safe"].sum()
    if not safe and (cancelling := cells["verdict"] == CATEGORY).any():
        names = s.joined(list(cells["category_past_limit"][cancelling].unique()))
        return f"{model} has no cell within limits: its bias in {names} is past the limit."
    if len(cells) == 1:
        return f"{model} is {'within' if safe else 'not shown to be within'} limits."
    if not safe:
        return f"{model} has no cell within limits."
    if not cells["cheapest"].any():
        return f"{model} has {s.counted(safe, 'cell')} within limits, and no record of cost."
    best = cells.loc[cells["cheapest"].idxmax()]
    return (
        f"For {model} the cheapest cell within limits is {best['cell']}, at "
        f"{_amount(best['cost'])} {best['cost_unit']}; {safe} of {len(cells)} cells qualify."
    )


def _draw(frames: list[pd.DataFrame], limits: SafetyLimits, figure: Any) -> None:
    panels = drawing.small_multiples(figure, [cells["model"][0] for cells in frames])
    entries = {}
    for axes, cells in zip(panels, frames, strict=True):
        size = cells["bias"].abs()
        # The bound of a cell that mostly fails would squash the others.
        bound = cells["bias_bound"].where(cells["failure_bound"] < 0.5)
        axes.vlines(cells["cost"], size, bound, drawing.PALE, linewidth=0.8)
        axes.axhline(limits.max_bias, color=drawing.INK, linewidth=0.7, linestyle="--")
        for verdict, style in _STYLES.items():
            if (chosen := cells["verdict"] == verdict).any():
                label = verdict if verdict == SAFE else f"out on {verdict}"
                (entries[label],) = axes.plot(cells["cost"][chosen], size[chosen], ls="", **style)
        if (best := cells["cheapest"]).any():
            ring = {"markersize": 10, "color": drawing.INK, "markerfacecolor": "none"}
            (entries["cheapest"],) = axes.plot(cells["cost"][best], size[best], "o", **ring)
        axes.set_xscale("log")
        axes.minorticks_off()
        decades = np.log10(cells["cost"].max() / cells["cost"].min())
        axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5) if decades < 1.3 else (1,))
        axes.xaxis.set_major_formatter(lambda cost, _: _amount(cost))
        axes.set_xlabel(cells["cost_unit"][0])
    panels[0].set_ylim(bottom=0)
    drawing.legend(figure, entries, 5)
    figure.supylabel("|bias|", size="medium")
