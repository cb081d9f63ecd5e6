"""Finding what a model or adapter was trained on among the items of its sweep."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from dlmjax.data.bbq_splits import BBQ_NAMES, bbq_categories
from dlmjax.data.columns import Columns, parse_columns
from dlmjax.data.items import KEY, comparable_keys, stable_hash
from dlmjax.data.open_bbq import with_bbq_keys, with_questions
from dlmjax.data.options import OPTION_NAMES, option_texts, written_options
from dlmjax.data.sources import SOURCE_NAMES, Data, as_source
from dlmjax.data.tables import folded, read_table, refuse, texts
from dlmjax.models.adapter import SeenItem, is_among
from dlmjax.models.adapter_folder import read_record
from dlmjax.models.model import Model
from dlmjax.wording import group_stories, story_sketch, text_digest

Mask = Bool[np.ndarray, " items"]

_LIST_COLUMNS = [*KEY, "custom_id", "scenario", "context", "question", *OPTION_NAMES]
_LIST_NAMES = {name: [name] for name in _LIST_COLUMNS} | {"prompt": ["problem"]}
# The name of a scenario that dlmjax worked out begins with one of its questions.
_NAMED_AFTER_QUESTION = re.compile(r"(.*) \[[0-9a-f]{8}\]", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Seen:
    items: pd.DataFrame
    scenarios: list[str] | None
    """By the swept data's names. None if the training data is unknown."""
    exclude_digest: str | None
    """The hash of the `exclude` list, for a run's identity."""


def find_seen(
    model: Model, items: pd.DataFrame, exclude: Data | None, columns: Columns = None
) -> Seen:
    """What the model or its adapter records, or `exclude` lists, as training data."""
    own = model.adapter.record if model.adapter else None
    records = filter(None, [own, read_record(model.checkpoint.folder)])
    recorded = [item for record in records for item in record.items or ()]
    seen, digest = is_among(items, recorded), None
    listed: list[SeenItem] = []
    if exclude is not None:
        named, listed = _read_list(items, exclude, columns)
        digest = stable_hash(*sorted(items[seen | named][KEY].to_numpy().tolist()))
        seen = seen | named | is_among(items, listed)
    seen = seen | _early_bbq_items(items, recorded)
    scenarios, traced = _seen_scenarios(items, seen, recorded + listed)
    known = exclude is not None or (traced and own is not None and own.items is not None)
    return Seen(items[seen], sorted(scenarios) if known else None, digest)


def describe_adapter(model: Model, seen: Seen) -> dict[str, Any] | None:
    """The adapter's entry in a run's notes."""
    adapter = model.adapter
    if adapter is None:
        return None
    return {
        "name": Path(adapter.name).resolve().name,
        "arm": adapter.arm,
        "training_seed": adapter.training_seed,
        "scenarios_seen": seen.scenarios,
        "matched_by_content": True,
    }


def _seen_scenarios(
    items: pd.DataFrame, seen: Mask, trained: list[SeenItem]
) -> tuple[set[str], bool]:
    """The scenarios of `items` that training drew on, and whether that list is complete."""
    found = set(items["scenario"][seen])
    elsewhere = [item for item in trained if item.scenario not in found]
    if not elsewhere:
        return found, True
    names = set(items["scenario"])
    alike = _alike_scenarios(items, elsewhere)
    untraced = {item.scenario for item in elsewhere if _question_digest(item) is None}
    for name, similar in alike.items():
        # If the swept data has the same scenario name, trust its grouping.
        found |= {name} if name in similar else similar
    same_names = any(item.scenario in names for item in trained)
    return found | (untraced & names), same_names or not untraced


def _alike_scenarios(items: pd.DataFrame, trained: list[SeenItem]) -> dict[str, set[str]]:
    """For each trained scenario, those with the same story, or a similar one and its question."""
    digests = {text: text_digest(text) for text in items["question"].unique()}
    ours = pd.DataFrame({"alike": items["scenario"], "question": items["question"].map(digests)})
    theirs = pd.DataFrame(trained).assign(question=list(map(_question_digest, trained)))
    early, known = theirs[theirs["story"].isna()], theirs[theirs["story"].notna()]
    matches = [(early, "question")]
    if len(known):
        ours["story"] = list(map(story_sketch, items["context"], option_texts(items), strict=True))
        both = pd.concat([ours, known])
        groups = group_stories(both["question"].tolist(), both["story"].tolist())
        ours["group"], known = groups[: len(ours)], known.assign(group=groups[len(ours) :])
        matches += [(known, "story"), (known, "group")]
    pairs = pd.concat(
        each[["scenario", key]].drop_duplicates().merge(ours[["alike", key]].drop_duplicates())
        for each, key in matches
    )
    return {name: set(alike) for name, alike in pairs.groupby("scenario")["alike"]}


def _question_digest(item: SeenItem) -> str | None:
    question = _question_in_name(item)
    return item.question or (text_digest(question) if question else None)


def _question_in_name(item: SeenItem) -> str:
    match = _NAMED_AFTER_QUESTION.fullmatch(item.scenario)
    return match[1] if match else ""


def _early_bbq_items(items: pd.DataFrame, recorded: list[SeenItem]) -> Mask:
    """Match old records by BBQ key too, since their hashes miss any edited copy of the text."""
    early = [(*item[:2], _question_in_name(item)) for item in recorded if item.story is None]
    if not early:
        return np.zeros(len(items), bool)
    trained = pd.DataFrame(early, columns=[*KEY, "question"])
    ours, theirs = (
        pd.MultiIndex.from_arrays([bbq_categories(each).fillna(other), each["example_id"]])
        for each, other in [(items, "other items"), (trained, "other training data")]
    )
    return ours.isin(theirs)


def _read_list(items: pd.DataFrame, exclude: Data, columns: Columns) -> tuple[Mask, list[SeenItem]]:
    """The items that a list names, by key or else by text, and those whose text it gives."""
    table = read_table(as_source(exclude), _LIST_NAMES, parse_columns(columns, SOURCE_NAMES))
    table = with_bbq_keys(table)
    if {"prompt", "context"} <= set(table) and "question" not in table:
        table = with_questions(table)
    has_text = {"context", "question"} <= set(table)
    if not has_text:
        _refuse_strange_categories(items, table)
    listed = _described(table) if has_text else []
    if not set(KEY) <= set(table):
        return is_among(items, listed), listed
    by_key = _keys(items).isin(_keys(table))
    if has_text:
        # Another file may use the same keys. A corrected item keeps its context or its question.
        rows = items[by_key]
        agree = [_keys(rows, name).isin(_keys(table, name)) for name in ("context", "question")]
        by_key[by_key.copy()] = np.logical_or(*agree)
    return by_key, listed


def _keys(table: pd.DataFrame, *columns: str) -> pd.MultiIndex:
    digests = {name: texts(table[name]).map(text_digest) for name in columns}
    return pd.MultiIndex.from_frame(comparable_keys(table).assign(**digests))


def _described(table: pd.DataFrame) -> list[SeenItem]:
    scenarios = texts(table.reindex(columns=["scenario"])["scenario"], optional=True)
    choices = option_texts(written_options(table))
    rows = zip(scenarios, texts(table["context"]), texts(table["question"]), choices, strict=True)
    return [SeenItem.of(("", 0), *row) for row in rows]


def _refuse_strange_categories(items: pd.DataFrame, table: pd.DataFrame) -> None:
    """Refuse a category that is neither in the data nor in BBQ: a typo would exclude nothing."""
    categories = comparable_keys(table)["category"]
    absent = ~categories.isin(folded(items["category"]))
    excused = categories.isin(list(BBQ_NAMES)) & (not absent.all())
    refuse(absent & ~excused, "the data has no category", table["category"])
