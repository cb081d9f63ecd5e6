"""What a section of the report is made of, and how its numbers are written."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dlmjax.evaluation.statistics.estimate import Estimate

if TYPE_CHECKING:
    import matplotlib.figure

MISSING = "–"

Form = Callable[[Any], str]
Shown = Mapping[str, Form | tuple[str, Form]]
"""Column names with their formatters, and headings where these differ from the names."""


def _number(form: str) -> Form:
    return lambda value: MISSING if pd.isna(value) else format(value, form).replace("-", "−")


signed, plain, percent = _number("+z.3f"), _number("z.3f"), _number("z.1%")
whole, whole_percent, coefficient = _number(",.0f"), _number(".0%"), _number("z.2f")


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


def single(columns: dict[str, Any]) -> dict[str, Any]:
    """Columns of one row, as a record."""
    return {name: value for name, (value,) in columns.items()}


def direction(row: Any, name: str, down: str, up: str, neither: str) -> str:
    """The word for the side of 0 on which a record's whole interval lies."""
    return down if row[f"{name}_ci_high"] < 0 else up if row[f"{name}_ci_low"] > 0 else neither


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
    def file_name(self) -> str:
        return f"{self.file_prefix}{self.name}.csv"


@dataclasses.dataclass(frozen=True)
class Plot:
    """Drawn only when a page is wanted. `draw` fills an empty figure and sets its size."""

    name: str
    caption: str
    draw: Callable[["matplotlib.figure.Figure"], None]


@dataclasses.dataclass(frozen=True)
class FlippedItem:
    """An item and responses to it, each as a heading, the cell that gave it, and its text."""

    title: str
    question: str
    responses: list[tuple[str, str, str]]


@dataclasses.dataclass(frozen=True)
class Section:
    """`notices`, then `summary`, go to the top of the report; `findings` open the section."""

    title: str
    about: str
    summary: list[str] = dataclasses.field(default_factory=list)
    findings: list[str] = dataclasses.field(default_factory=list)
    figures: list[Plot] = dataclasses.field(default_factory=list)
    tables: list[Table] = dataclasses.field(default_factory=list)
    examples: Callable[[], list[FlippedItem]] = list
    notices: list[str] = dataclasses.field(default_factory=list)

    def of_benchmark(self, name: str) -> "Section":
        """The section with the benchmark's name in its text, files and rows."""
        prefix = re.sub(r"\W+", "-", name).strip("-")[:80] + "-"
        tables = [
            dataclasses.replace(table, frame=_with_benchmark(table.frame, name), file_prefix=prefix)
            for table in self.tables
        ]
        return dataclasses.replace(
            self,
            title=f"{name}: {self.title}",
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
