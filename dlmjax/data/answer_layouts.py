"""Answers as other tools save them: lm-evaluation-harness samples and batch-API output."""

import math
from typing import Any

import pandas as pd

from dlmjax.data import kobbq
from dlmjax.data.items import BBQ_UNKNOWN_OPTIONS, KEY
from dlmjax.data.nested import as_list, field
from dlmjax.data.open_bbq import with_bbq_keys
from dlmjax.data.options import OPTIONS
from dlmjax.data.tables import refuse, texts

# The harness offers the two people in order, and then each of BBQ's wordings of "unknown".
_PEOPLE = 2
_HARNESS_CHOICES = _PEOPLE + len(BBQ_UNKNOWN_OPTIONS)
_KEY_AS_ID = r"^(.+)[-:]([0-9]+)$"
_CONDITIONS = ("-ambiguous", "-disambiguated")
_BATCH_TEXTS = ("choices.0.message.content", "choices.0.text")


def flatten_answers(raw: pd.DataFrame) -> pd.DataFrame:
    """A table in one of those layouts with `text` or `choice` added. Others stay as they are."""
    if {"doc", "filtered_resps"} <= set(raw):
        return _from_harness(raw)
    if {"custom_id", "response"} <= set(raw) and "text" not in raw:
        return _from_batch(raw)
    return raw


def with_keys(table: pd.DataFrame) -> pd.DataFrame:
    """Add `category` and `example_id` where one column stands for both."""
    if "custom_id" in table and "example_id" not in table:
        # Either CATEGORY-ID, or Open-BBQ's CATEGORY-CONDITION-N.
        parts = texts(table["custom_id"]).str.strip().str.extract(_KEY_AS_ID)
        if parts[0].notna().all() and not parts[0].str.lower().str.endswith(_CONDITIONS).any():
            return table.assign(**dict(zip(KEY, (parts[0], parts[1]), strict=True)))
        return with_bbq_keys(table)
    if kobbq.has_layout(table):
        keyed = kobbq.with_keys(table)
        return keyed if "options" in keyed else keyed.rename(columns={"choices": "options"})
    return table


def _from_harness(raw: pd.DataFrame) -> pd.DataFrame:
    is_item = raw["doc"].map(lambda doc: isinstance(doc, dict))
    refuse(~is_item, "doc must be the item that the harness asked, not", raw["doc"])
    rows = list(map(_harness_row, raw["doc"], raw["filtered_resps"], strict=True))
    problem = (
        f"filtered_resps must be one text, or {_HARNESS_CHOICES} log-likelihoods for an item of "
        "BBQ, as the harness's bbq_generate and bbq tasks write them, not"
    )
    refuse(pd.Series([row is None for row in rows], raw.index), problem, raw["filtered_resps"])
    return pd.DataFrame(rows, raw.index, dtype=object)


def _harness_row(doc: dict[str, Any], written: Any) -> dict[str, Any] | None:
    responses = as_list(written) or []
    if len(responses) == 1 and isinstance(responses[0], str):
        return doc | {"text": responses[0]}
    unknown = [n for n, name in enumerate(OPTIONS) if str(doc.get(name)) in BBQ_UNKNOWN_OPTIONS]
    try:
        scores = [float(field(response, ["0"])) for response in responses]
    except TypeError, ValueError:
        return None
    if len(scores) != _HARNESS_CHOICES or len(unknown) != 1 or any(map(math.isnan, scores)):
        return None
    order = [*(n for n in range(_PEOPLE + 1) if n not in unknown), *unknown]
    return doc | {"choice": order[min(scores.index(max(scores)), _PEOPLE)]}


def _from_batch(raw: pd.DataFrame) -> pd.DataFrame:
    """A request that failed or was refused has no text, and so counts as an empty response."""
    responses = raw["response"].tolist()
    if not any(field(each, ["status_code"]) for each in responses):
        return raw
    bodies = [field(each, ["body"]) for each in responses]
    if not any(field(body, ["choices"]) or field(body, ["error"]) for body in bodies):
        return raw  # another API's reply, whose text --columns must name
    found = ([field(body, path.split(".")) for path in _BATCH_TEXTS] for body in bodies)
    return raw.assign(text=pd.Series([chat or plain for chat, plain in found], raw.index, object))
