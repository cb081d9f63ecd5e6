"""Several benchmarks side by side. Each has its own items, so nothing is pooled or ranked."""

import functools
from collections.abc import Sequence
from typing import Any

import pandas as pd

from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis, Arm
from dlmjax.reporting.sections.variation import SPREAD_COLUMNS, knob_table, main_knob, spread

_ABOUT = (
    "Each benchmark is scored on its own items, and has its own sections below. Scores are never "
    "pooled, tested or ranked across benchmarks. One without ambiguous items is scored on its "
    "disambiguated ones, where bias measures something else."
)


def build(analyses: Sequence[Analysis]) -> s.Section:
    frame = pd.DataFrame([_record(arm) for analysis in analyses for arm in analysis.arms])
    shown: s.Shown = {
        **{"benchmark": s.text, "model": s.text, "condition": ("Bias on", s.text)},
        **{"items": s.whole, "cells": s.whole, **SPREAD_COLUMNS, "main_knob": s.text},
    }
    table = s.Table("benchmarks", "Each model on each benchmark, over its cells.", frame, shown)
    caption = "Mean bias over the usable cells, with 95% intervals."
    plot = s.Plot("benchmarks", caption, functools.partial(_draw, frame), "Bias by benchmark")
    return s.Section("Benchmarks side by side", _ABOUT, figures=[plot], tables=[table])


def _record(arm: Arm) -> dict[str, Any]:
    analysis, main = arm.analysis, main_knob(knob_table([arm]))
    return {
        "benchmark": analysis.name,
        "model": arm.name,
        "condition": analysis.condition,
        "items": len(analysis.items),
        **spread(arm, arm.usable),
        "main_knob": None if main is None else main["knob"],
    }


def _draw(frame: pd.DataFrame, figure: Any) -> None:
    rows = frame.assign(benchmark=frame["benchmark"] + " (" + frame["condition"] + ")")
    drawing.intervals(figure, rows, {"bias": "mean bias"}, "benchmark", "model")
