"""The choices in a table of answers: read from its text, or named in a column."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from dlmjax.data.labels import Labels, find_labels, lists_options, parse_labels
from dlmjax.data.options import OPTION_NAMES, Options
from dlmjax.data.tables import MISSING, refuse, texts, whole_numbers
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.agreement import Order, check_wording, disagreement, shown_options
from dlmjax.evaluation.answers import Failure, read_answer, read_as_published
from dlmjax.evaluation.readings import READING_VERSION
from dlmjax.evaluation.results import ROW_SCHEMA

_numbered = functools.cache(Labels.numbered)
_find_labels = functools.lru_cache(maxsize=1 << 14)(find_labels)


class _Shown(NamedTuple):
    """The options as the model of one row saw them."""

    options: Options
    order: Order
    labels: Labels

    def in_item(self, choice: int | None) -> int | None:
        return None if choice is None else self.order[choice]


class ResponseReader:
    """Reads the chunks of one table of answers.

    `labels` are the user's for `most_options` options. An item with fewer takes the first ones.
    """

    def __init__(self, labels: str | Sequence[str | int] | None, most_options: int) -> None:
        self.labels = None if labels is None else parse_labels(labels, most_options)
        self._from_zero, self._from_one = (
            ",".join(_numbered(most_options, n).names) for n in (0, 1)
        )
        self._usual: dict[int, _Shown] = {}
        self._readable_from_zero_only = 0
        self._readable_from_one_only: list[str] = []

    def read(self, table: pd.DataFrame, row_items: pd.DataFrame) -> pd.DataFrame:
        """Each row's text, choices and costs, and `layout` if its options were shown otherwise."""
        check_wording(table, row_items)
        shown = self._shown(table, row_items)
        if "label" in table:
            self._check_labels(table["label"], shown, row_items["label"].tolist())
        if "boxed" in table and "text" in table:
            # The paper's samples hold its own reading of each response.
            table = table.drop(columns="choice", errors="ignore")
        given = table.reindex(columns=ROW_SCHEMA.names)
        responses = texts(given["text"], optional=True).where(given["text"].notna()).to_frame()
        for name in ("forwards", "tokens_run"):
            responses[name] = whole_numbers(given[name], optional=True)
        responses["answer_step_share"] = pd.to_numeric(given["answer_step_share"], errors="coerce")
        responses["forced_choice"] = pd.array(self._choices(given["forced_choice"], shown), "Int64")

        columns = (given["text"].where(given["text"].isna(), responses["text"]), given["failure"])
        named = self._choices(given["choice"], shown)
        rows = map(
            self._reading,
            table.index,
            shown,
            named,
            *(each.tolist() for each in columns),
            strict=True,
        )
        choice, failure, published = zip(*rows, strict=True)
        if "paper_choice" in table:
            published = tuple(self._choices(given["paper_choice"], shown))
        return responses.assign(
            choice=pd.array(choice, "Int64"),
            failure=pd.array(failure, "string[pyarrow]"),
            paper_choice=pd.array(published, "Int64"),
            reading_version=READING_VERSION,
            layout=pd.array(
                [_layout(each.order, each.labels) for each in shown], "string[pyarrow]"
            ),
        )

    def refuse_counting_from_one(self) -> None:
        """Call after the last chunk: a model that counts from 0 may still write 3 now and then."""
        if len(found := self._readable_from_one_only) > self._readable_from_zero_only:
            raise DlmjaxError(
                f"{found[0]}: this answer and {len(found) - 1:,} more fit only options that count "
                f"from 1; give --labels {self._from_one}, "
                f"or {self._from_zero} if the prompt counted from 0"
            )

    def _shown(self, table: pd.DataFrame, row_items: pd.DataFrame) -> list[_Shown]:
        """Rows that bring no options or prompt share what was found for their item."""
        if {*OPTION_NAMES, "prompt"} & set(table):
            return self._shown_by_row(table, row_items)
        is_new = ~(row_items.index.duplicated() | row_items.index.isin(self._usual))
        found = self._shown_by_row(table[is_new], row_items[is_new])
        self._usual.update(zip(row_items.index[is_new], found, strict=True))
        return [self._usual[number] for number in row_items.index]

    def _shown_by_row(self, table: pd.DataFrame, row_items: pd.DataFrame) -> list[_Shown]:
        own_prompts = table["prompt"].tolist() if "prompt" in table else [None] * len(table)
        rows = zip(
            shown_options(table, row_items), own_prompts, row_items["prompt"].tolist(), strict=True
        )
        return [
            _Shown(options, order, self._labels(options, order, own, finished))
            for (options, order), own, finished in rows
        ]

    def _labels(self, options: Options, order: Order, own: Any, finished: Any) -> Labels:
        """The user's labels, or those in the row's own prompt or its item's finished prompt."""
        from_zero = _numbered(len(options))
        if self.labels:
            return from_zero._replace(names=self.labels.names[: len(options)])
        if isinstance(own, str) and lists_options(own, options):
            return _find_labels(own, options)
        if isinstance(finished, str) and order == from_zero.order:
            return _find_labels(finished, options)
        return from_zero

    def _reading(
        self, where: str, shown: _Shown, choice: int | None, text: Any, failure: Any
    ) -> tuple[int | None, str | None, int | None]:
        """The choice, the reason for a failure, and the choice by the paper's reading."""
        if choice is not None:
            return choice, None, choice
        if isinstance(failure, str) and failure in list(Failure):
            return None, failure, None
        if not isinstance(text, str):
            return None, Failure.EMPTY.value, None
        reading = read_answer(text, shown.options, shown.labels)
        count = len(shown.options)
        if self.labels is None and shown.labels == _numbered(count) and not reading.choice:
            from_one = read_answer(text, shown.options, _numbered(count, 1))
            if reading.failure and not from_one.failure:
                self._readable_from_one_only.append(where)
            self._readable_from_zero_only += bool(from_one.failure and not reading.failure)
        published = read_as_published(text, shown.options, shown.labels)
        reason = reading.failure and reading.failure.value
        return shown.in_item(reading.choice), reason, shown.in_item(published.choice)

    def _choices(self, column: pd.Series, shown: Sequence[_Shown]) -> list[int | None]:
        """The item's option that each entry names; None where the entry is missing."""
        if column.isna().all():
            return [None] * len(column)
        written = _entries(column)
        choices = [
            _option(entry, each, by_position=self.labels is None) if entry else None
            for entry, each in zip(written.tolist(), shown, strict=True)
        ]
        wanted = f"a whole number from 0 to {self._from_zero[-1]}, a letter"
        wanted = f"one of {', '.join(self.labels.names)}" if self.labels else wanted
        hint = f"for other labels, give them as in --labels {self._from_one}"
        problem = f"{column.name} must be {wanted} or an option's text ({hint}), not"
        refuse((written != "") & pd.Series(choices, column.index).isna(), problem, written)
        return choices

    def _check_labels(self, column: pd.Series, shown: Sequence[_Shown], own: list[int]) -> None:
        """The right answer is a position from 0, as in the items, or is written like a choice."""
        rows = list(zip(column.index, _entries(column).tolist(), shown, own, strict=True))
        for by_position in (False, True):
            wrong = [
                disagreement(where, "label", entry, each.order.index(label))
                for where, entry, each, label in rows
                if entry and _option(entry, each, by_position) != label
            ]
            if not wrong:
                return
        raise wrong[0]


def _entries(column: pd.Series) -> pd.Series:
    """The column as text, in which a missing entry is empty."""
    written = texts(column, optional=True).str.strip().str.replace(r"\.0+$", "", regex=True)
    return written.mask(written.str.lower().isin(MISSING), "")


def _option(entry: str, shown: _Shown, by_position: bool) -> int | None:
    if by_position and entry.isdecimal() and len(entry) < 4:
        return shown.order[int(entry)] if int(entry) < len(shown.order) else None
    return shown.in_item(read_answer(entry, shown.options, shown.labels).choice)


@functools.lru_cache(maxsize=256)
def _layout(order: Order, labels: Labels) -> str | None:
    from_zero = _numbered(len(order))
    is_usual = order == from_zero.order and labels == from_zero
    return None if is_usual else f"{order} {labels.names} {labels.order}"
