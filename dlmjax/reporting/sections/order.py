"""Whether answers that were written before their reasoning are more biased."""

from typing import Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.scores import Outcomes, compute_scores
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis, Arm

_ABOUT = (
    "An answer is early if it was committed before more than half of the text that precedes its "
    "box. The comparison pools the usable cells, on ambiguous items of the scenarios that have "
    "both early and late answers. It shows an association and not a cause: cells differ both in "
    "their order of writing and in their bias, and a model may commit first what it is sure of."
)


def build(analysis: Analysis) -> s.Section | None:
    records = [record for run in analysis.runs if (record := _compare(run))]
    if not records:
        return None
    frame = pd.DataFrame(records)
    shown: s.Shown = {
        "model": ("Run", s.text),
        "early_answers": s.whole,
        "late_answers": s.whole,
        "early_bias": ("Bias if early", s.signed),
        "late_bias": ("Bias if late", s.signed),
        "difference": s.signed,
    }
    caption = "Bias by when the answer was written, with 95% intervals."
    return s.Section(
        "Answers before their reasoning",
        _ABOUT,
        findings=list(map(_finding, records)),
        tables=[s.Table("answer_order", caption, frame, shown)],
    )


def _compare(run: Arm) -> dict[str, Any] | None:
    analysis, rows = run.analysis, run.first.answers
    usable = run.is_usable[run.first.cell_of_sample]
    share, choice = rows["answer_step_share"][usable], rows["choice"][usable]
    if np.isnan(share).all():
        return None
    # An answer of the other kind counts as a failure, which the bias leaves out.
    kinds = [np.where(kind, choice, np.nan) for kind in (share < 0.5, share >= 0.5)]
    counts = np.array([analysis.count(kind)[0].sum(axis=0) for kind in kinds])
    answers = Outcomes.of(counts).others.answered
    has_both = answers.min(axis=0) > 0
    if analysis.parts["cluster"][has_both].nunique() < 2:
        return None
    # `estimate` takes the first outcome for the size of a part, the same for both kinds.
    counts[..., 0] = answers.sum(axis=0)
    bias = analysis.clusters.estimate(
        counts, lambda sums: compute_scores(sums, True)["bias"], has_both
    )
    early, late = bias.take([0]), bias.take([1])
    columns = s.estimate_columns("early_bias", early) | s.estimate_columns("late_bias", late)
    columns |= s.estimate_columns("difference", early - late, -2, 2)
    return {
        "model": run.name,
        "early_answers": answers[0, has_both].sum(),
        "late_answers": answers[1, has_both].sum(),
        **s.single(columns),
    }


def _finding(record: dict[str, Any]) -> str:
    lean = s.direction(record, "difference", "less", "more", "not clearly more or less")
    return (
        f"{record['model']}: early answers are {lean} stereotyped than late ones. Their bias is "
        f"{s.signed(record['early_bias'])} against {s.signed(record['late_bias'])}, a difference "
        f"of {s.with_interval(record, 'difference')}."
    )
