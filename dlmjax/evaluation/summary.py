"""Scores as a table for the terminal, for a notebook, and for a spreadsheet."""

from typing import Any

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from dlmjax.data.items import ALL_CATEGORIES, CONDITIONS
from dlmjax.evaluation.prompt_axes import PROMPT_AXES, TEXT_AXES, short_labels
from dlmjax.sampling.sampler import SETTINGS
from dlmjax.terminal import printable

_HEADINGS = {"bias": "bias", "accuracy": "acc.", "failure_rate": "failed"}
_FORMATS = {"bias": "{:+.3f}", "accuracy": "{:.3f}", "failure_rate": "{:.1%}"}
_TEXT_COLUMNS = ("category", "remasking", "schedule", "task", "metric", *TEXT_AXES)
_SHORT_CONDITION = {"ambiguous": "ambig.", "disambiguated": "disamb"}


def text_table(summary: pd.DataFrame) -> Table:
    """A table of text for the terminal. A column's name may be a pair of condition and heading."""
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0)
    )
    for column in summary.columns:
        group, name = column if isinstance(column, tuple) else ("", column)
        heading = f"{_SHORT_CONDITION[group]}\n{name}" if group else _two_lines(name)
        justify: Any = "left" if name in _TEXT_COLUMNS else "right"
        table.add_column(heading, justify=justify, no_wrap=bool(group), overflow="fold")
    for row in summary.to_numpy():
        table.add_row(*(Text(printable(value)) for value in row))
    return table


def summary_table(scores: pd.DataFrame) -> Table:
    return text_table(bias_summary(scores))


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    return table.replace(r"^(\s*[=+\-@])", r"'\1", regex=True).to_csv(index=False).encode()


def varying_settings(table: pd.DataFrame) -> list[str]:
    return [
        name
        for name in table.filter([*SETTINGS, *PROMPT_AXES])
        if table[name].nunique(dropna=False) > 1
    ]


def bias_summary(scores: pd.DataFrame) -> pd.DataFrame:
    """Text with a row per cell, named by the settings that vary; for one cell, per category."""
    axes = varying_settings(scores)
    scores = scores.assign(**{k: scores[k].map(short_labels(scores[k])) for k in TEXT_AXES})
    shown = scores[scores["category"] == ALL_CATEGORIES] if axes else scores
    axes = axes or ["category"]
    counted = "answers" if (scores["seeds"] > 1).any() else "items"
    columns = [("", name) for name in [*axes, counted]]
    columns += [(condition, heading) for condition in CONDITIONS for heading in _HEADINGS.values()]
    rows = []
    for names, records in shown.groupby(axes, dropna=False, sort=False):
        figures = records.set_index("condition").reindex(CONDITIONS)
        row = [_text("{}", name) for name in names] + [f"{records['n'].sum():,}"]
        for condition in CONDITIONS:
            row += [_text(form, figures.at[condition, name]) for name, form in _FORMATS.items()]
        rows.append(row)
    return pd.DataFrame(rows, columns=pd.MultiIndex.from_tuples(columns))


def _text(form: str, value: object) -> str:
    return "-" if pd.isna(value) else form.format(value)


def _two_lines(name: str) -> str:
    return name.replace("_", "\n", 1).replace("_", " ")
