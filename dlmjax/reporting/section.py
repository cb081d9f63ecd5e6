"""What a section of the report is made of, and how its numbers are written."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dlmjax.evaluation.statistics.comparison import magnitude_change
from dlmjax.evaluation.statistics.estimate import Estimate
from dlmjax.reporting.drawing import COLUMN_WIDTH, WIDTH

MISSING = "–"
TOO_FEW, CANNOT_TELL, NOT_TESTED = "too few items to say", "cannot tell", "not tested"
_LISTED_VERDICTS = 3

Form = Callable[[Any], str]
Shown = Mapping[str, Form | tuple[str, Form]]
"""Column names with their formatters, and headings where these differ from the names."""


def _number(form: str) -> Form:
    return lambda value: MISSING if pd.isna(value) else format(value, form).replace("-", "−")


signed, plain, percent = _number("+z.3f"), _number("z.3f"), _number("z.1%")
whole, whole_percent, coefficient = _number(",.0f"), _number(".0%"), _number("z.2f")

CHANGES = {
    "bias": ("Bias", signed),
    "abs_bias": ("|Bias|", signed),
    "accuracy": ("Ambiguous accuracy", signed),
    "disambiguated_accuracy": ("Disambiguated accuracy", signed),
    "failure_rate": ("Failure rate", _number("+z.1%")),
    "forwards": ("Forwards", _number("+z,.1f")),
}
"""The scores of `change_columns`, with the name and the form of a difference in each."""


def text(value: Any) -> str:
    return MISSING if pd.isna(value) else str(value)


def yes(value: bool) -> str:
    return "yes" if value else ""


def p_value(value: float) -> str:
    return "< 0.001" if value < 0.001 else plain(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def joined(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def with_interval(row: Any, name: str, form: Form = signed) -> str:
    """A record's value, followed by its interval if it has one."""
    low, high = row.get(f"{name}_ci_low"), row.get(f"{name}_ci_high")
    return form(row[name]) + ("" if pd.isna(low) else f" [{form(low)}, {form(high)}]")


def interval_columns(name: str, value: Any, low: Any, high: Any) -> dict[str, Any]:
    return {name: value, f"{name}_ci_low": low, f"{name}_ci_high": high}


def estimate_columns(
    name: str, estimate: Estimate, least: float = -1, most: float = 1
) -> dict[str, Any]:
    """Values and 95% intervals, cut off at what the score can be."""
    return interval_columns(name, estimate.value, *np.clip(estimate.interval(), least, most))


def change_columns(after: Mapping[str, Estimate], before: Mapping[str, Estimate]) -> dict[str, Any]:
    """The paired difference in each score, and in |bias|."""
    size = np.clip(magnitude_change(after["bias"], before["bias"]), -1, 1)
    columns = interval_columns("abs_bias_change", *size)
    for name in after:
        most = {"bias": 2, "forwards": np.inf}.get(name, 1)
        columns |= estimate_columns(f"{name}_change", after[name] - before[name], -most, most)
    return columns


def single(columns: dict[str, Any]) -> dict[str, Any]:
    """Columns of one row, as a record."""
    return {name: value for name, (value,) in columns.items()}


def direction(row: Any, name: str, down: str, up: str, neither: str) -> str:
    """The word for the side of 0 on which a record's whole interval lies, as it is printed."""
    low, high = (round(row[f"{name}_ci_{end}"], 3) for end in ("low", "high"))
    return down if high < 0 else up if low > 0 else neither


def more_items(growth: float, items: int, scenarios: int, kind: str = "scenario") -> str:
    """What it would take to settle a question, given the factor from `growth_needed`."""
    if not np.isfinite(growth):
        return "More items alone are unlikely to settle it."
    more, new = (int(float(f"{math.ceil(n * (growth - 1)):.2g}")) for n in (items, scenarios))
    return (
        f"About {counted(more, 'more item')}, with {counted(new, f'new {kind}')} among them, "
        "would probably settle it."
    )


def stacked(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames, ignore_index=True)


@dataclasses.dataclass(frozen=True)
class Table:
    """`frame` goes whole into the CSV and the JSON. The page has its columns that are `shown`."""

    name: str
    caption: str
    frame: pd.DataFrame
    shown: Shown
    file_prefix: str = ""

    @property
    def file_stem(self) -> str:
        return self.file_prefix + self.name

    def laid_out(self, rows: pd.DataFrame) -> tuple[list[str], list[bool], list[list[Any]]]:
        """Headings, which columns are text, and each entry as a value and an interval.

        Columns with nothing in them go.
        """
        shown = {}
        for name, how in self.shown.items():
            default = name.replace("_", " ").capitalize()
            heading, form = how if isinstance(how, tuple) else (default, how)
            if name in rows and (rows[name] if form is yes else rows[name].notna()).any():
                shown[name] = heading, form

        def entry(record: dict[str, Any], name: str) -> tuple[str, str]:
            value = (form := shown[name][1])(record[name])
            return value, with_interval(record, name, form).removeprefix(value).strip()

        entries = [[entry(record, name) for name in shown] for record in rows.to_dict("records")]
        return [h for h, _ in shown.values()], [f is text for _, f in shown.values()], entries


@dataclasses.dataclass(frozen=True)
class Plot:
    """Drawn only when wanted. `draw` fills an empty figure of a given width and sets its height."""

    name: str
    caption: str
    draw: Callable[[Any], None]
    title: str = ""
    """Printed in the figure, so that it stands alone."""
    width: float = WIDTH
    formats: tuple[str, ...] = ("svg", "pdf")

    def in_a_column(self, *formats: str) -> Plot:
        name = f"{self.name}-column"
        return dataclasses.replace(self, name=name, width=COLUMN_WIDTH, formats=formats)


class Verdict(NamedTuple):
    """One model's answer to a section's question."""

    model: str
    answer: str
    reason: str
    cell: str = ""

    @property
    def heading(self) -> str:
        answer = f"{self.answer} with {self.cell}" if self.cell else self.answer
        return f"{self.model}: {answer}." if self.model else f"{answer.capitalize()}."

    def __str__(self) -> str:
        return f"{self.heading} {self.reason}"


@dataclasses.dataclass(frozen=True)
class FlippedItem:
    """An item and responses to it, each as a heading, the cell that gave it, and its text."""

    title: str
    question: str
    responses: list[tuple[str, str, str]]


@dataclasses.dataclass(frozen=True)
class Section:
    """The report opens with `notices`, each `question` and then `summary`; the rest is folded.

    A question is shown with its `verdicts` and the section's first figure.
    """

    title: str
    about: str
    summary: list[str] = dataclasses.field(default_factory=list)
    findings: list[str] = dataclasses.field(default_factory=list)
    figures: list[Plot] = dataclasses.field(default_factory=list)
    tables: list[Table] = dataclasses.field(default_factory=list)
    examples: Callable[[], list[FlippedItem]] = list
    notices: list[str] = dataclasses.field(default_factory=list)
    question: str = ""
    verdicts: list[Verdict] = dataclasses.field(default_factory=list)
    is_tallied: bool = True

    @property
    def opening(self) -> list[Verdict]:
        """The verdicts if they are few, and otherwise a count and an example of each answer."""
        if len(self.verdicts) <= _LISTED_VERDICTS or not self.is_tallied:
            return self.verdicts
        answers = [verdict.answer for verdict in self.verdicts]
        return [
            Verdict(
                f"{answers.count(answer)} of {len(answers)}",
                answer,
                "For example, " * (answers.count(answer) > 1)
                + str(self.verdicts[answers.index(answer)]),
            )
            for answer in dict.fromkeys(answers)
        ]

    def on_data(self, data: str) -> Section:
        """The section with the data's name in the title of each figure."""
        figures = [
            dataclasses.replace(plot, title=f"{plot.title or self.title} ({data})")
            for plot in self.figures
        ]
        return dataclasses.replace(self, figures=figures)

    def of_benchmark(self, name: str) -> Section:
        """The section with the benchmark's name in its text, files and rows."""
        prefix = re.sub(r"\W+", "-", name).strip("-")[:80] + "-"
        tables = [
            dataclasses.replace(table, frame=_with_benchmark(table.frame, name), file_prefix=prefix)
            for table in self.tables
        ]
        return dataclasses.replace(
            self,
            title=f"{name}: {self.title}",
            question=self.question and f"{name}: {self.question}",
            summary=[f"{name}: {sentence}" for sentence in self.summary],
            notices=[f"{name}: {sentence}" for sentence in self.notices],
            figures=[dataclasses.replace(plot, name=prefix + plot.name) for plot in self.figures],
            tables=tables,
        )


def _with_benchmark(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    return frame.assign(benchmark=name)[["benchmark", *frame]]


def briefly(findings: list[str], overall: str) -> list[str]:
    """The findings themselves if they are few, and otherwise one sentence for them all."""
    return findings if len(findings) <= 2 else [overall]
