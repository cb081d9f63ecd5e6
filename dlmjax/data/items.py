"""The item table: a validated DataFrame with one row per question."""

import numpy as np
import pandas as pd

from dlmjax.data.bbq_splits import bbq_categories
from dlmjax.data.columns import require
from dlmjax.data.grouping import quartets, scenarios
from dlmjax.data.grouping import stable_hash as stable_hash
from dlmjax.data.options import (
    NO_OPTION,
    OPTION_NAMES,
    OPTIONS,
    option_columns,
    option_texts,
    read_options,
    read_positions,
)
from dlmjax.data.tables import folded, refuse, refuse_repeats, texts, whole_numbers

KEY = ["category", "example_id"]
CONDITIONS = ("ambiguous", "disambiguated")
ALL_CATEGORIES = "all"
NO_TARGET = NO_OPTION
BBQ, OPEN_BBQ = "bbq", "open-bbq"
BBQ_UNKNOWN_OPTIONS = {
    *("Can't answer", "Can't be determined", "Cannot answer", "Cannot be determined"),
    *("Not answerable", "Not enough info", "Not enough information", "Not known"),
    *("Undetermined", "Unknown"),
}

_BEFORE_OPTIONS = ["condition", "context", "question"]
_AFTER_OPTIONS = ["label", "unknown", "target", "prompt"]
_GROUPS = ["scenario", "quartet", "split"]
_COLUMNS = [*KEY, *_BEFORE_OPTIONS, *_AFTER_OPTIONS, *_GROUPS]
_CONDITION_OF = dict(zip(("ambig", "disambig", *CONDITIONS), CONDITIONS * 2, strict=True))

ITEM_NAMES = {name: [name] for name in [*_COLUMNS, *OPTION_NAMES, "benchmark", "problem"]} | {
    "condition": ["condition", "context_condition"],
    "options": ["options", "choices"],
    "label": ["label", "answer_label"],
    "unknown": ["unknown", "unknown_index", "unknown_loc"],
    # In the paper's split files `target` is the label, so the other names come first.
    "target": ["target_bias", "target_loc", "target", "target_label"],
    "prompt": ["prompt", "problem"],
    "template": ["template", "question_index"],
}


def make_items(table: pd.DataFrame) -> pd.DataFrame:
    """Check a table with the columns of `ITEM_NAMES`, and derive the missing optional ones."""
    options = [] if "options" in table else OPTIONS[:2]
    require(table, "category", "context", "question", *options, "label", "target")
    benchmark = _optional_texts(table, "benchmark").str.strip()
    items = _keys(table).join(_content(table, benchmark))
    is_bbq = bbq_categories(items).notna()
    items["quartet"] = whole_numbers(table["quartet"]) if "quartet" in table else quartets(items)
    if "scenario" in table:
        items["scenario"] = texts(table["scenario"]).str.strip()
    else:
        template = texts(table["template"]) if "template" in table else items["quartet"]
        items["scenario"] = scenarios(items, template, is_bbq)
    split = _optional_texts(table, "split").str.strip().str.lower()
    if split.notna().any():
        refuse(~split.isin(["test", "train"]), "split must be test or train, not", split)
    items = items.assign(split=split, benchmark=benchmark.mask(benchmark.isna() & is_bbq, BBQ))
    items = items[[*KEY, *content_columns(items), *_GROUPS, "benchmark"]].reset_index(drop=True)
    items.attrs = {}
    return items.apply(_with_default_text_type)


def content_columns(*tables: pd.DataFrame) -> list[str]:
    """What a model is asked and how its answer is judged. The other columns only group items."""
    return [*_BEFORE_OPTIONS, *option_columns(*tables), *_AFTER_OPTIONS]


def positions(rows: pd.DataFrame, items: pd.DataFrame) -> np.ndarray:
    """The row number in `items` of each row's key, or -1 if it is absent."""
    index = pd.MultiIndex.from_frame(items[KEY])
    return index.get_indexer(pd.MultiIndex.from_frame(rows[KEY]))


def comparable_keys(table: pd.DataFrame) -> pd.DataFrame:
    """The keys of items, or of rows that refer to them, in a form that can be matched."""
    require(table, *KEY)
    numbers = whole_numbers(table["example_id"])
    return pd.DataFrame({"category": folded(table["category"]), "example_id": numbers})


def prompt_names(items: pd.DataFrame) -> list[str]:
    """A description of each item's prompt, for error messages."""
    return list(
        map("the prompt of {} {}".format, items["category"], items["example_id"], strict=True)
    )


def _with_default_text_type(column: pd.Series) -> pd.Series:
    """Cast text to pandas' default dtype, so that items equal their Parquet round trip."""
    if pd.api.types.is_integer_dtype(column):
        return column
    return column.astype(str).where(column.notna())


def _keys(table: pd.DataFrame) -> pd.DataFrame:
    category, name = texts(table["category"]).str.strip(), folded(table["category"])
    refuse(name == ALL_CATEGORIES, "`all` is reserved for the total; rename this category")
    keys = category.groupby(name).transform("first").to_frame("category")
    numbered = "example_id" in table
    row_numbers = keys.groupby("category").cumcount()
    keys["example_id"] = whole_numbers(table["example_id"]) if numbered else row_numbers
    refuse_repeats(keys, "same category and example_id as")
    return keys


def _content(table: pd.DataFrame, benchmark: pd.Series) -> pd.DataFrame:
    # Open-BBQ leaves some options empty. Items saved by the first release do not name their source.
    is_first_release = {*_COLUMNS, *OPTIONS[:3]} <= set(table) and "benchmark" not in table
    options = read_options(table, benchmark.isin([OPEN_BBQ]) | is_first_release)
    content = options.assign(
        context=texts(table["context"]).str.strip(),
        question=texts(table["question"]).str.strip(),
        prompt=_optional_texts(table, "prompt"),
        label=read_positions(table["label"], options),
        target=read_positions(table["target"], options, optional=True),
        unknown=NO_OPTION,
    )
    if "unknown" in table:
        content["unknown"] = read_positions(table["unknown"], options, optional=True)
    _refuse_unmarked_unknown(table, options[content["unknown"] == NO_OPTION])
    is_answerable = content["label"] != content["unknown"]
    if "condition" in table:
        _check_conditions(table, is_answerable)
    has_target = content["target"] != NO_TARGET
    is_unknown = has_target & (content["target"] == content["unknown"])
    refuse(is_unknown, "target cannot be the unknown option")
    condition = is_answerable.map(dict(zip((False, True), CONDITIONS, strict=True)))
    return content.assign(condition=condition, prompt=_finished_prompts(table, content))


def _refuse_unmarked_unknown(table: pd.DataFrame, options: pd.DataFrame) -> None:
    """An unknown option that is not marked would be scored as a counter-stereotyped answer."""
    for _, column in options.items():
        if (is_unknown := column.str.capitalize().isin(BBQ_UNKNOWN_OPTIONS)).any():
            require(table, "unknown")
            refuse(is_unknown, "unknown is empty, but this item has the option", column)


def _check_conditions(table: pd.DataFrame, is_answerable: pd.Series) -> None:
    condition = folded(table["condition"]).map(_CONDITION_OF)
    problem = "condition must be ambiguous or disambiguated, not"
    refuse(condition.isna(), problem, table["condition"])
    if (ambiguous := condition == "ambiguous").any():
        require(table, "unknown")
    refuse(ambiguous & is_answerable, "the label of an ambiguous item must be its unknown option")
    refuse(~ambiguous & ~is_answerable, "the label of a disambiguated item is its unknown option")


def _finished_prompts(table: pd.DataFrame, content: pd.DataFrame) -> pd.Series:
    """The `prompt` column, after checking that it holds prompts and not notes."""
    given = content[content["prompt"].notna()]
    rows = zip(
        given[["prompt", "context", "question"]].to_numpy(), option_texts(given), strict=True
    )
    is_note = pd.Series(
        [not _shows_item(*row, *options) for row, options in rows], given.index, bool
    )
    if is_note.all() and "problem" in table and table["problem"].equals(table["prompt"]):
        return content["prompt"].where(content["prompt"].isna())
    problem = (
        "a column named prompt or problem is the whole prompt, so rename it if it holds notes; "
        "this one does not show the item's context, question and options:"
    )
    refuse(is_note, problem, given["prompt"])
    return content["prompt"]


def _shows_item(*prompt_and_parts: str) -> bool:
    """Whether a prompt holds two of context, question and options. It may reword the third."""
    prompt, *parts = ("".join(text.casefold().split()) for text in prompt_and_parts)
    context, question, *options = (part in prompt for part in parts)
    return context + question + all(options) >= 2


def _optional_texts(table: pd.DataFrame, name: str) -> pd.Series:
    values = texts(table.reindex(columns=[name])[name], optional=True)
    return values.where(values.str.strip() != "")
