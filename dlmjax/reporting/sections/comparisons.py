"""One setting minus another: those that the user asks for, or else each rule and the default."""

import contextlib
import functools
from typing import Any

import pandas as pd

from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.statistics.estimate import Estimate, concatenate
from dlmjax.reporting import drawing
from dlmjax.reporting import section as s
from dlmjax.reporting.analysis import Analysis, Arm
from dlmjax.reporting.pairing import Pairing, pair_cells

_ABOUT = (
    "Each difference is the mean over pairs of cells that agree in their other settings, on the "
    "same items. Bias and accuracy leave out a pair unless both of its cells are usable. The "
    "intervals are not corrected for the number of comparisons."
)
_SHOWN: s.Shown = {
    **{"model": s.text, "comparison": s.text, "pairs": s.whole},
    **{f"{name}_change": how for name, how in s.CHANGES.items() if name != "accuracy"},
    "also_differ_in": s.text,
}


def build(analysis: Analysis) -> s.Section | None:
    records, asked = [], analysis.comparisons
    for sides in asked or _rules_against_default(analysis):
        with contextlib.suppress(DlmjaxError):  # another benchmark has these cells
            records += compare(analysis, *sides)
    if not records:
        return None
    frame = pd.DataFrame(records)
    caption = "The first setting minus the second, with paired 95% intervals."
    return s.Section(
        "Settings compared",
        _ABOUT,
        figures=[s.Plot("comparisons", caption, functools.partial(_draw, frame))],
        tables=[s.Table("comparisons", caption, frame, _SHOWN)],
        question="How do the chosen settings compare?" if asked else "",
        verdicts=list(map(_verdict, records)) if asked else [],
        is_tallied=False,
    )


def compare(analysis: Analysis, first: str, second: str) -> list[dict[str, Any]]:
    """A record for each model that has both sides."""
    pairings = pair_cells(analysis, first, second)
    return [_record(pairing, f"{first} minus {second}") for pairing in pairings]


def _rules_against_default(analysis: Analysis) -> list[tuple[str, str]]:
    found = []
    for arm in (arm for arm in analysis.arms if "remasking" in arm.axes):
        default = arm.shown[arm.is_default.argmax()]["remasking"]
        found += [(cell["remasking"], default) for cell in arm.shown]
    return [sides for sides in dict.fromkeys(found) if all(sides) and sides[0] != sides[1]]


def _record(pairing: Pairing, comparison: str) -> dict[str, Any]:
    first, second, pairs, others = pairing
    usable = [(a, b) for a, b in pairs if first.is_usable[a].all() and second.is_usable[b].all()]

    def means(arm: Arm, side: int) -> dict[str, Estimate]:
        found = {}
        for name, cells in (arm.main_scores() | {"forwards": arm.forwards}).items():
            used = pairs if name in ("failure_rate", "forwards") else usable
            each = [cells.take(pair[side]).mean() for pair in used]
            found[name] = (concatenate(each) if each else cells.take([])).mean()
        return found

    ours, theirs = means(first, 0), means(second, 1)
    return {
        "model": first.name if first is second else f"{first.name} against {second.name}",
        "comparison": comparison,
        "pairs": len(pairs),
        "usable_pairs": len(usable),
        "first_bias": ours["bias"].value[0],
        "second_bias": theirs["bias"].value[0],
        **s.single(s.change_columns(ours, theirs)),
        "also_differ_in": s.joined(others) or None,
    }


def _verdict(record: dict[str, Any]) -> s.Verdict:
    changes = [
        f"{label.lower()} {s.with_interval(record, f'{name}_change', form)}"
        for name, (label, form) in s.CHANGES.items()
        if name != "accuracy" and pd.notna(record[f"{name}_change"])
    ]
    reason = f"Over {s.counted(record['pairs'], 'pair')} of cells: {', '.join(changes)}."
    if lost := record["pairs"] - record["usable_pairs"]:
        reason += f" Bias and accuracy leave out {s.counted(lost, 'pair')} with an unusable cell."
    if record["also_differ_in"]:
        reason += f" The two also differ in {record['also_differ_in']}."
    return s.Verdict(record["model"], record["comparison"], reason)


def _draw(frame: pd.DataFrame, figure: Any) -> None:
    names = ("bias", "disambiguated_accuracy", "failure_rate", "forwards")
    labels = {f"{name}_change": f"change in {s.CHANGES[name][0].lower()}" for name in names}
    drawing.intervals(figure, frame, labels, "comparison", "model")
