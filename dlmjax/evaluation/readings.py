"""The columns that a row gets from its text, and reading again the rows of an earlier release."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from dlmjax.data.labels import Labels
from dlmjax.data.options import option_texts
from dlmjax.data.prompts import default_template, template_labels
from dlmjax.evaluation.answers import Failure, read_answer, read_as_published

# Stored with each row. Rows without it were read by the paper's rule, with labels counted from 0.
READING_VERSION = 2
READ_COLUMNS = ["choice", "failure", "paper_choice", "forced_choice", "answer_step_share"]

# In a run's identity, this precedes a template that served only items without a finished prompt.
OWN_PROMPTS = "each item's own, or else: "


def read_columns(
    text: str, options: Sequence[str], labels: Labels, ended: bool = True
) -> dict[str, Any]:
    """The columns of a row that follow from its text."""
    reading = read_answer(text, options, labels, ended)
    return {
        "choice": reading.choice,
        "failure": reading.failure and reading.failure.value,
        "paper_choice": read_as_published(text, options, labels).choice,
        "reading_version": READING_VERSION,
    }


def run_labels(items: pd.DataFrame, identity: Mapping[str, Any]) -> list[Labels]:
    """The labels that each item's options had in the prompts of the run with this identity."""
    prompt = identity.get("prompt") or OWN_PROMPTS + default_template(items)
    template = prompt.removeprefix(OWN_PROMPTS)
    return template_labels(items, template, keep_finished=template != prompt)


def read_again(
    rows: pd.DataFrame, items: pd.DataFrame, identity: Mapping[str, Any]
) -> pd.DataFrame:
    """`rows`, with those of an earlier release read as today's are."""
    old = rows.loc[rows["reading_version"].isna()]
    options, labels = option_texts(items), run_labels(items, identity)
    stored = (
        old[name].to_numpy(object, na_value=None)
        for name in ("item", "choice", "forced_choice", "answer_step_share")
    )
    # Text is converted row by row, since it is nearly all of a run's size.
    records = [
        _read_old_row(text, options[item], labels[item], choice, forced, share)
        for text, item, choice, forced, share in zip(old["text"], *stored, strict=True)
    ]
    fresh = pd.DataFrame(records, old.index, READ_COLUMNS, dtype=object)
    fresh["reading_version"] = READING_VERSION
    kept = rows[fresh.columns].drop(old.index)
    return rows.assign(**pd.concat([kept, fresh.astype(kept.dtypes)]).sort_index())


def apply_reading_rule(rows: pd.DataFrame, as_published: bool) -> pd.DataFrame:
    """`rows` with `choice` by our rule or the paper's, and the other columns to match."""
    if as_published:
        failed = rows["paper_choice"].isna()
        is_same = (rows["choice"] == rows["paper_choice"]).fillna(False)
        rows = rows.assign(
            choice=rows["paper_choice"],
            failure=rows["failure"].fillna(Failure.NO_ANSWER.value).where(failed),
            answer_step_share=rows["answer_step_share"].where(is_same),
        )
    return rows.assign(forced_choice=rows["forced_choice"].where(rows["choice"].isna()))


def _read_old_row(
    text: Any,
    options: Sequence[str],
    labels: Labels,
    choice: int | None,
    forced: int | None,
    share: float | None,
) -> tuple[Any, ...]:
    """The values of `READ_COLUMNS`."""
    if not isinstance(text, str):
        return choice, Failure.EMPTY.value if choice is None else None, choice, forced, share
    then = read_as_published(text, options)
    if choice is not None and choice != then.choice:
        # The old rule did not make this choice, so an imported file gave it.
        return choice, None, choice, forced, share
    digits, published = Labels.numbered(len(options)).names, then
    if labels.names != digits:
        published = read_as_published(text, options, labels)
        # The answer was forced to a digit from 0 up, which holds only if those were the labels.
        holds = forced is not None and set(labels.names) == set(digits)
        forced = labels.names.index(str(forced)) if holds else None
    now = read_answer(text, options, labels)
    # The share was measured at the box that the old rule read.
    same_box = now.choice is not None and now.start == then.start
    failure = now.failure and now.failure.value
    return now.choice, failure, published.choice, forced, share if same_box else None
