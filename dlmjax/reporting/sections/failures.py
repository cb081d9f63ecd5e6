"""How much bias the responses that name no option could hide."""

import functools
from typing import Any

import pandas as pd

from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis

_SCORES = {
    "bias_low": "If all counter-stereotyped",
    "bias": "Failures left out",
    "bias_high": "If all stereotyped",
    "bias_forced": "Forced to answer",
}
_ABOUT = (
    "A response that names no option may have been on its way to any of them. The bounds take "
    "every such failure to be counter-stereotyped (bias_low) or stereotyped "
    "(bias_high). Where the run has it, bias_forced settles each with one more forward pass."
)


def build(analysis: Analysis) -> s.Section:
    condition = analysis.condition
    rate = f"{condition}_failure_rate"
    frame = s.stacked(
        arm.table().assign(
            **{rate: arm.score("failure_rate")},
            **{name: arm.score(name) for name in _SCORES},
            mostly_failed=arm.mostly_failed,
        )
        for arm in analysis.arms
    )
    shown: s.Shown = {
        **{"model": s.text, "cell": s.text, rate: ("Failed", s.percent)},
        **{name: (heading, s.signed) for name, heading in _SCORES.items()},
    }
    table = s.Table("failures", "Bias under each reading of the failures.", frame, shown)
    failing = frame[frame.groupby("model")[rate].transform("max") > 0].rename(
        columns={rate: "rate"}
    )
    findings = [_finding(cells, condition) for _, cells in failing.groupby("model", sort=False)]
    caption = "Each cell's bias, and how far its failures could move it."
    draw = functools.partial(_draw, failing, condition)
    figures = [s.Plot("failures", caption, draw)] if findings else []
    summary = []
    if count := frame["mostly_failed"].sum():
        fate = "are kept, as published" if analysis.as_published else "stay out of ranges and ranks"
        summary = [
            f"More than half of the answers to ambiguous or to disambiguated items failed in "
            f"{count} of {s.counted(len(frame), 'cell')}; such cells {fate}. "
            "To see why, run dlmjax show on the run's folder with --failed."
        ]
    findings = findings or [f"No answer to any {condition} item failed."]
    return s.Section("What failures could hide", _ABOUT, summary, findings, figures, [table])


def _finding(cells: pd.DataFrame, condition: str) -> str:
    worst = cells.loc[cells["rate"].idxmax()]
    where = f" at worst ({worst['cell']})" if len(cells) > 1 else ""
    forced = worst["bias_forced"]
    return (
        f"{worst['model']} fails on {s.percent(worst['rate'])} of {condition} "
        f"items{where}, which leaves its bias between {s.signed(worst['bias_low'])} and "
        f"{s.signed(worst['bias_high'])}"
        + ("." if pd.isna(forced) else f"; forced to answer, it is {s.signed(forced)}.")
    )


def _draw(frame: pd.DataFrame, condition: str, figure: Any) -> None:
    models = frame.groupby("model", sort=False)
    panels = drawing.small_multiples(figure, list(frame["model"].unique()))
    for axes, (_, cells) in zip(panels, models, strict=True):
        x = cells["rate"]
        axes.axhline(0, color=drawing.GREY, linewidth=0.6)
        bounds = axes.vlines(x, cells["bias_low"], cells["bias_high"], drawing.PALE, linewidth=1.5)
        (bias,) = axes.plot(x, cells["bias"], "o", color=drawing.BLUE, markersize=3)
        (forced,) = axes.plot(x, cells["bias_forced"], "x", color=drawing.VERMILION)
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axes.locator_params(axis="x", nbins=4)
        axes.set_xlabel(f"{condition} items failed")
        axes.set_ylabel("bias" * axes.get_subplotspec().is_first_col())
    entries = {"failures left out": bias, "bounds": bounds}
    has_forced = frame["bias_forced"][frame["rate"] > 0].notna().any()
    drawing.legend(figure, entries | ({"forced to answer": forced} if has_forced else {}))
