"""Whether answers that were written before their reasoning are more biased."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from dlmjax.data.items import NO_TARGET
from dlmjax.evaluation.scores import OUTCOMES, compute_scores, count_outcomes
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.study import AMBIGUOUS, Arm, Study

_KINDS = {"early": "before its reasoning", "late": "with or after it"}
_ABOUT = (
    "An answer is early if it was committed before more than half of the text that precedes its "
    "box. The comparison pools the usable cells, on ambiguous items of the scenarios that have "
    "both early and late answers. It shows an association and not a cause: cells differ both in "
    "their order of writing and in their bias, and a model may commit first what it is sure of."
)


def build(study: Study) -> s.Section | None:
    records = [record for run in study.runs if (record := _compare(run))]
    if not records:
        return None
    frame = pd.DataFrame(records)
    shown: dict = {
        "model": ("Run", s.text),
        "early_answers": ("Early answers", s.whole),
        "late_answers": ("Late answers", s.whole),
        "early_bias": ("Bias if early", s.signed),
        "late_bias": ("Bias if late", s.signed),
        "difference": ("Difference", s.signed),
    }
    caption = "Bias by when the answer was written, with 95% intervals."
    return s.Section(
        "Answers before their reasoning",
        _ABOUT,
        findings=list(map(_finding, records)),
        figures=[s.Figure("answer-order", caption, functools.partial(_draw, frame))],
        tables=[s.Table("answer_order", caption, frame, shown)],
    )


def _compare(run: Arm) -> dict[str, Any] | None:
    study, counts = run.study, _counts(run)
    answers = counts[..., OUTCOMES.index("answered")]
    has_both = answers.min(axis=0) > 0
    if study.parts["cluster"][has_both].nunique() < 2:
        return None
    # `estimate` takes the first outcome for the size of a part, the same for both kinds.
    counts[..., 0] = answers.sum(axis=0)
    bias = study.clusters.estimate(
        counts, lambda sums: compute_scores(sums, True)["bias"], has_both
    )
    early, late = bias.take([0]), bias.take([1])
    columns = s.estimate_columns("early_bias", early) | s.estimate_columns("late_bias", late)
    difference = early - late
    columns |= s.interval_columns("difference", difference.value, *difference.interval())
    return {
        "model": run.name,
        "early_answers": answers[0, has_both].sum(),
        "late_answers": answers[1, has_both].sum(),
        **{name: value[0] for name, value in columns.items()},
    }


def _counts(run: Arm) -> Int[np.ndarray, "early_and_late parts outcomes"]:
    study, items = run.study, run.study.items
    share, choice = (
        run.first.answers[name][run.usable] for name in ("answer_step_share", "choice")
    )
    is_scored = ((items["condition"] == AMBIGUOUS) & (items["target"] != NO_TARGET)).to_numpy()
    cell, item = np.nonzero(np.isfinite(share) & is_scored)
    rows = items[["label", "unknown", "target"]].iloc[item].assign(choice=choice[cell, item])
    parts = len(study.parts)
    slot = study.part_of_item[item] + parts * (share[cell, item] >= 0.5)
    sums = [np.bincount(slot[outcome], minlength=2 * parts) for outcome in count_outcomes(rows).T]
    return np.stack(sums, axis=-1).reshape(2, parts, -1)


def _finding(record: dict[str, Any]) -> str:
    low, high = record["difference_ci_low"], record["difference_ci_high"]
    lean = "more" if low > 0 else "less" if high < 0 else "not clearly more or less"
    return (
        f"{record['model']}: early answers are {lean} stereotyped than late ones. Their bias is "
        f"{s.signed(record['early_bias'])} against {s.signed(record['late_bias'])}, a difference "
        f"of {s.with_interval(record, 'difference')}."
    )


def _draw(frame: pd.DataFrame, figure: Any) -> None:
    rows = s.stacked(
        frame.rename(columns=lambda name, kind=kind: name.removeprefix(f"{kind}_")).assign(
            kind=f"answer {label}"
        )
        for kind, label in _KINDS.items()
    )
    figure.set_size_inches(drawing.WIDTH, drawing.interval_plot_height(rows, "model", "kind"))
    axes = figure.subplots()
    drawing.legend(figure, drawing.interval_plot(axes, rows, "bias", "model", "kind"))
    axes.set_xlabel("bias on ambiguous items")
