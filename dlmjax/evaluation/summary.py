"""Scores as a table for the terminal, for a notebook, and for a spreadsheet."""

import functools
import html
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from rich.console import Group, RenderableType
from rich.text import Text

from dlmjax.data.items import ALL_CATEGORIES, CONDITIONS
from dlmjax.evaluation.prompt_axes import PROMPT_AXES, TEXT_AXES, short_labels
from dlmjax.evaluation.scores import all_right, compute_scores, count_outcomes
from dlmjax.sampling.sampler import SETTINGS
from dlmjax.terminal import TextTable, printable
lazy from dlmjax.evaluation.statistics.clusters import Clusters

MOST_FAILURES = 0.5
"""A cell with a larger share of format failures in either condition has failed."""

_CELL = [*SETTINGS, *TEXT_AXES]
_TEXT_ENDS = 100


class Summary(NamedTuple):
    """Tables of text by title, with notes below. The columns in `keys` name the rows."""

    tables: dict[str, pd.DataFrame]
    keys: Sequence[str]
    notes: Sequence[str] = ()

    def __rich__(self) -> Group:
        return Group(*list(self._blocks())[1:])

    def _blocks(self) -> Iterator[RenderableType]:
        for title, table in self.tables.items():
            columns = {name: table[name].tolist() for name in table}
            keys = {name: columns.pop(name) for name in self.keys if name in columns}
            yield from map(Text, ["", title] if title else [""])
            yield TextTable(keys, columns)
        yield from [""] * bool(self.notes)
        yield from (Text(printable(note)) for note in self.notes)

    def _repr_html_(self) -> str:
        parts = [
            f"<p>{html.escape(title)}</p>{table.to_html(index=False, border=0)}"
            for title, table in self.tables.items()
        ]
        return "".join([*parts, *(f"<p>{html.escape(note)}</p>" for note in self.notes)])


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    return table.replace(r"^(\s*[=+\-@])", r"'\1", regex=True).to_csv(index=False).encode()


def varying_settings(table: pd.DataFrame) -> list[str]:
    return [
        name
        for name in table.filter([*SETTINGS, *PROMPT_AXES])
        if table[name].nunique(dropna=False) > 1
    ]


def cell_names(cells: pd.DataFrame) -> pd.DataFrame:
    """The settings that vary, as text. A long prompt is a number such as "#2"."""
    labelled = cells.assign(**{k: cells[k].map(short_labels(cells[k])) for k in TEXT_AXES})
    return labelled[varying_settings(cells)].astype(object).map(functools.partial(_text, "{}"))


def label_notes(cells: pd.DataFrame) -> list[str]:
    """The text behind each number in `cell_names`. A long one loses its middle."""
    notes = []
    for axis in (axis for axis in varying_settings(cells) if axis in TEXT_AXES):
        for text, label in short_labels(cells[axis]).items():
            line = text.replace("\n", "\\n")
            if len(line) > 2 * _TEXT_ENDS:
                line = f"{line[:_TEXT_ENDS]}…{line[-_TEXT_ENDS:]}"
            notes += [f"{axis} {label}: {line}"] * (label != text)
    return notes


def summary_table(
    scores: pd.DataFrame,
    cells: pd.DataFrame | None = None,
    answers: pd.DataFrame | None = None,
    why: str = "",
) -> Summary:
    """A table per condition, with a row per cell; for a single cell, with a row per category.

    Intervals and forwards need `answers`, with their items' columns and positions in `cells`.
    `why` is a note for a run with failures.
    """
    if scores.empty:
        return Summary({}, [], ["No answers yet, so no bias to show."])
    names = cell_names(scores)
    shown = scores[scores["category"] == ALL_CATEGORIES] if len(names.columns) else scores
    names = names.loc[shown.index] if len(names.columns) else shown[["category"]]
    has_failed = shown["failure_rate"] > MOST_FAILURES

    counted = "answers" if (scores["seeds"] > 1).any() else "items"
    figures = {counted: shown["n"].map("{:,}".format), "bias": _texts("{:+.3f}", shown["bias"])}
    measured = None if answers is None else _intervals_and_forwards(shown, cells, answers)
    if measured is not None:
        bounds = measured[["low", "high"]].clip(-1, 1).itertuples(index=False)
        figures["95% interval"] = [
            "-" if np.isnan(low) else f"[{low:+.3f}, {high:+.3f}]" for low, high in bounds
        ]
    figures["accuracy"] = _texts("{:.3f}", shown["accuracy"])
    marks = has_failed.map({True: "!", False: " " if has_failed.any() else ""})
    figures["failed"] = _texts("{:.1%}", shown["failure_rate"]).str.cat(marks.astype(str))
    if measured is not None and measured["forwards"].notna().any():
        figures["forwards"] = _texts("{:,.1f}", measured["forwards"])
    text = names.assign(**figures)

    tables = {}
    for condition in CONDITIONS:
        table, title = text[shown["condition"] == condition], f"{condition.capitalize()} items"
        if len(table) > 1 and table[counted].nunique() == 1:
            title += f": {table[counted].iloc[0]} answers in each row"
            table = table.drop(columns=counted)
        if len(table):
            tables[title] = table
    notes = label_notes(scores)
    notes += ["! Failed: over half of these responses name no option."] * bool(has_failed.any())
    notes += [why] * bool(why and shown["failure_rate"].any())
    return Summary(tables, list(names), notes)


def _intervals_and_forwards(
    shown: pd.DataFrame, cells: pd.DataFrame, answers: pd.DataFrame
) -> pd.DataFrame:
    """For each record of scores, the report's interval for its bias, and its mean forwards."""
    by_part = answers.groupby(["category", "scenario"])
    parts, part = by_part.size().reset_index(), by_part.ngroup().to_numpy()
    clusters = Clusters(pd.factorize(parts["category"])[0], pd.factorize(parts["scenario"])[0])
    outcomes, forwards = count_outcomes(answers), answers["forwards"].astype(float)
    both = pd.concat([shown[_CELL], cells[_CELL]])
    numbers = both.groupby(_CELL, dropna=False, sort=False).ngroup().to_numpy()
    pooled = numbers[len(shown) :][answers["cell"]]
    rows_of = answers.groupby([pooled, "condition"]).indices

    records = []
    for number, record in zip(numbers, shown.itertuples(), strict=False):
        rows = rows_of[number, record.condition]
        if record.category != ALL_CATEGORIES:
            rows = rows[(parts["category"] == record.category).to_numpy()[part[rows]]]
        sums = [np.bincount(part[rows], column, len(parts)) for column in outcomes[rows].T]
        # An item counts once, however many seeds answered it.
        counts = np.stack(sums, axis=-1)[None] / record.seeds
        bias = functools.partial(_bias, ambiguous=record.condition == CONDITIONS[0])
        estimate = clusters.estimate(counts, bias)
        if record.condition != CONDITIONS[0]:
            estimate = estimate.exact(all_right(counts))
        [low], [high] = estimate.interval()
        records.append((low, high, forwards.iloc[rows].mean()))
    return pd.DataFrame(records, shown.index, ["low", "high", "forwards"], float)


def _bias(counts: np.ndarray, ambiguous: bool) -> np.ndarray:
    return compute_scores(counts, ambiguous)["bias"]


def _texts(form: str, values: pd.Series) -> pd.Series:
    return values.map(functools.partial(_text, form)).astype(str)


def _text(form: str, value: object) -> str:
    return "-" if pd.isna(value) else form.format(value)
