"""`show`: finding a run's responses, and rebuilding the order in which one was written."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.api.types import is_list_like
from rich.console import Group

from dlmjax.arguments import checked
from dlmjax.data.items import KEY
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.evaluation import response_views
from dlmjax.evaluation.answers import Failure
from dlmjax.evaluation.prompt_axes import (
    PROMPT_AXES,
    TEXT_AXES,
    read_seeds,
    read_texts,
    short_labels,
)
from dlmjax.evaluation.results import END_TOKEN, TRACE_SCHEMA, Results
from dlmjax.evaluation.rule_labels import means
from dlmjax.evaluation.run_folder import is_utility_run
from dlmjax.sampling.sampler import SETTINGS, read_setting
from dlmjax.settings import Count, Whole
lazy from dlmjax.sampling.traces import Generation

_END_MARK, _LISTED = "∎", 10
_COLUMNS = [*KEY, "item", "cell", "choice", "failure", "forced_choice", "forwards"]


@checked
def show(
    run: Results | str | os.PathLike[str],
    *,
    failed: bool = False,
    reason: str | None = None,
    item: str | None = None,
    cell: int | None = None,
    **settings: Any,
) -> Responses:
    """Find a run's responses by item, cell or failure reason.

    Args:
        run: A run, or its folder.
        failed: Only responses that name no option.
        reason: Only this failure: "empty", "cut off", "no answer" or "not an option".
        item: Only this item, as "CATEGORY:ID", or this category.
        cell: Only the cell at this position in the run's `cells()`.
        **settings: Only cells with this value, or one of a list, of a `Sampler` field, `prompt`,
            `system`, `response` or `seed`.

    Returns:
        The responses, which `rich.print` and a notebook list. Their `table()` is a DataFrame, and
        `generation(n)` is the n-th as a `Generation`, in the order it was written.

    Example:
        >>> failures = dlmjax.show("runs/base", failed=True, block_length=8)  # doctest: +SKIP
        >>> failures.generation(0).commit_step  # doctest: +SKIP
    """
    for name in settings.keys() - {*SETTINGS, *PROMPT_AXES}:
        raise unknown("sampler setting", name, [*SETTINGS, *PROMPT_AXES])
    results = run if isinstance(run, Results) else Results(run)
    if is_utility_run(results.folder):
        raise DlmjaxError(f"{run} is a utility run: dlmjax.UtilityResults has its `answers()`")
    is_item, cells = (
        _matching_items(results.items(), item),
        _matching_cells(results, cell, settings),
    )
    rows = results.generations(_COLUMNS)
    rows["is_searched"] = is_item[rows["item"]] & rows["cell"].isin(cells)
    found = rows.loc[rows["is_searched"] & (rows["failure"].notna() | (not failed)), _COLUMNS]
    if reason is not None:
        if (failure := reason.lower().replace("-", " ").replace("_", " ")) not in list(Failure):
            raise unknown("failure reason", reason, map(str, Failure))
        found = found[found["failure"] == failure]
    return Responses(results, rows, found.sort_values(["item", "cell"], ignore_index=True))


class Responses:
    """What `show` found, in the order of the items. Text is read only when it is needed."""

    def __init__(self, results: Results, rows: pd.DataFrame, found: pd.DataFrame) -> None:
        self._results, self._rows, self._found = results, rows, found

    def __len__(self) -> int:
        return len(self._found)

    @checked
    def table(self, limit: Whole | None = None, traces: bool = False) -> pd.DataFrame:
        """A row for each of the first `limit` responses, with its settings and text.

        With `traces`, also `commit_step` and `token_length`, which older rows have as null.
        """
        return self._with_text(self._found.iloc[:limit], traces)

    def has_trace(self, n: int = 0) -> bool:
        """Whether the run stores the order in which the n-th response was written."""
        return isinstance(self._row(n)["commit_step"], np.ndarray)

    def generation(self, n: int = 0) -> Generation:
        """The n-th response. A run stores no ids, so `tokens` is empty; an end token reads ∎."""
        if generation := _generation(self._row(n)):
            return generation
        raise DlmjaxError(response_views.NO_TRACE)

    @checked
    def view(self, limit: Whole | None = None, frames: Count = 4) -> Group:
        """For `rich.print`: a list, or a single response at `frames` stages of its writing."""
        if len(self) == 1:
            row = self._row(0)
            return response_views.one_response(self._results, row, _generation(row), frames)
        if limit is None and self._found["item"].nunique() > 1:
            limit = _LISTED
        return response_views.listing(self._results, self._rows, self._found, self.table(limit))

    def __rich__(self) -> Group:
        return self.view()

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return response_views.for_notebook(self.view())

    def __repr__(self) -> str:
        return f"<{len(self):,} responses of {self._results!r}>"

    def _row(self, n: int) -> pd.Series:
        if not -len(self) <= n < len(self):
            raise DlmjaxError(f"there is no response {n}: {len(self):,} were found")
        return self._with_text(self._found.iloc[[n]], traces=True).iloc[0]

    def _with_text(self, rows: pd.DataFrame, traces: bool) -> pd.DataFrame:
        columns, key = ["text", *TRACE_SCHEMA.names * traces], [*KEY, "cell"]
        where = pc.field("example_id").isin(rows["example_id"].to_numpy(np.int64))
        stored = self._results.stored_rows(columns, where)[[*key, *columns]]
        return rows.join(self._results.cells(), on="cell").merge(stored, "left", key)


def _generation(row: pd.Series) -> Generation | None:
    if not isinstance(lengths := row["token_length"], np.ndarray):
        return None
    text, ends = row["text"], np.cumsum(lengths.clip(0))
    # Bytes that never became a character are in the text and in no token's length.
    ends[max(np.flatnonzero(lengths != END_TOKEN), default=0) :] = len(text)
    spans = zip([0, *ends[:-1]], ends, lengths, strict=True)
    pieces = [_END_MARK if length == END_TOKEN else text[start:end] for start, end, length in spans]
    return Generation(text, [], row["commit_step"].tolist(), int(row["forwards"]), pieces)


def _matching_items(items: pd.DataFrame, item: str | None) -> np.ndarray:
    if item is None:
        return np.ones(len(items), bool)
    category, colon, number = item.rpartition(":")
    if not (colon and number.removeprefix("-").isdecimal()) or (items["category"] == item).any():
        category, number = item, ""
    if not (matches := items["category"] == category).any():
        raise unknown("category", category, items["category"].unique())
    if number and not (matches := matches & (items["example_id"] == int(number))).any():
        first = items["example_id"][items["category"] == category].iloc[0]
        raise DlmjaxError(f"the run has no item {item}; its first of these is {category}:{first}")
    return matches.to_numpy()


def _matching_cells(results: Results, cell: int | None, settings: Mapping[str, Any]) -> list[int]:
    cells = dict(enumerate(results.stored_cells))
    if cell is not None:
        if cell not in cells:
            raise DlmjaxError(f"the run has no cell {cell}: they count from 0 to {len(cells) - 1}")
        cells = {cell: cells[cell]}
    for name, given in settings.items():
        labels = short_labels(each[name] for each in results.stored_cells if name in TEXT_AXES)
        wanted, present = _values(name, given), [each[name] for each in cells.values()]
        cells = {
            number: each
            for number, each in cells.items()
            if any(_fits(value, name, each[name], labels) for value in wanted)
        }
        if not cells:
            choices = ", ".join(dict.fromkeys(str(labels.get(value, value)) for value in present))
            raise DlmjaxError(f"no matching cell has {name} {given!r:.60}: choose from {choices}")
    return list(cells)


def _values(name: str, given: Any) -> list[Any]:
    if name in TEXT_AXES:
        return read_texts(name, given)
    if name == "seed":
        return read_seeds(given)
    if isinstance(given, str):
        given = re.split(r",(?![^(]*\))", given)  # not at the commas between a rule's parameters
    return [read_setting(name, each) for each in (given if is_list_like(given) else [given])]


def _fits(given: Any, name: str, value: Any, labels: Mapping[str, str]) -> bool:
    """Whether `given` is a stored value or a short form: a prompt's label, or a rule's name."""
    if not (isinstance(given, str) and isinstance(value, str)):
        return given == value
    return given in (value, labels[value]) if name in TEXT_AXES else means(given, value)
