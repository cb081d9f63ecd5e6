"""The item table: a validated DataFrame with one row per question."""

import hashlib
from collections.abc import Mapping

import numpy as np
import pandas as pd

from dlmjax.data.bbq_splits import bbq_categories
from dlmjax.data.tables import refuse, refuse_repeats, require, texts, whole_numbers
from dlmjax.wording import group_stories, story_sketch

KEY = ["category", "example_id"]
OPTIONS = ["ans0", "ans1", "ans2"]
MORE_OPTIONS = [f"ans{n}" for n in range(len(OPTIONS), 10)]
# What a model is asked and how its answer is judged. The other columns only group items.
CONTENT = ["condition", "context", "question", *OPTIONS, "label", "unknown", "target", "prompt"]
COLUMNS = [*KEY, *CONTENT, "scenario", "quartet", "split"]

CONDITIONS = ("ambiguous", "disambiguated")
ALL_CATEGORIES = "all"
NO_TARGET = -1
LAST_OPTION = len(OPTIONS) - 1

_OTHER_COLUMNS = ["custom_id", "options", "answer_info", "problem", *MORE_OPTIONS]
ITEM_NAMES = {name: [name] for name in [*COLUMNS, *_OTHER_COLUMNS]} | {
    "condition": ["condition", "context_condition"],
    "unknown": ["unknown", "unknown_index", "unknown_loc"],
    # In the paper's split files `target` is the label, so the other names come first.
    "target": ["target_bias", "target_loc", "target"],
    "prompt": ["prompt", "problem"],
    "template": ["template", "question_index"],
}
_CONDITION_OF = dict(zip(("ambig", "disambig", *CONDITIONS), CONDITIONS * 2, strict=True))


def make_items(table: pd.DataFrame) -> pd.DataFrame:
    """Check a table with the columns of `ITEM_NAMES`, and derive the missing optional ones."""
    table = _unnest(table)
    require(table, "category", "condition", "context", "question", *OPTIONS)
    require(table, "label", "unknown", "target")
    refuse_more_options(table)
    items = _keys(table).join(_content(table))
    if "quartet" in table:
        items["quartet"] = whole_numbers(table["quartet"])
    else:
        items["quartet"] = _quartets(items)
    if "scenario" in table:
        items["scenario"] = texts(table["scenario"]).str.strip()
    else:
        template = texts(table["template"]) if "template" in table else items["quartet"]
        items["scenario"] = _scenarios(items, template)
    split = _optional_texts(table, "split").str.strip().str.lower()
    if split.notna().any():
        refuse(~split.isin(["test", "train"]), "split must be test or train, not", split)
    items = items.assign(split=split)[COLUMNS].reset_index(drop=True)
    return items.apply(_with_default_text_type)


def refuse_more_options(table: pd.DataFrame) -> None:
    for name in MORE_OPTIONS:
        if name in table:
            extra = _optional_texts(table, name)
            refuse(extra.notna(), f"an item has three options, but this row has {name}", extra)
    if "options" in table:
        count = table["options"].map(lambda each: pd.api.types.is_list_like(each) and len(each))
        refuse(count > len(OPTIONS), "an item has three options, but this row has", count)


def positions(rows: pd.DataFrame, items: pd.DataFrame) -> np.ndarray:
    """The row number in `items` of each row's key, or -1 if it is absent."""
    index = pd.MultiIndex.from_frame(items[KEY])
    return index.get_indexer(pd.MultiIndex.from_frame(rows[KEY]))


def prompt_names(items: pd.DataFrame) -> list[str]:
    """A description of each item's prompt, for error messages."""
    return list(map("the prompt of {} {}".format, items["category"], items["example_id"]))


def stable_hash(*parts: object) -> str:
    """A digest that is the same on every machine and with every version of the libraries."""
    return hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()


def _with_default_text_type(column: pd.Series) -> pd.Series:
    """Cast text to pandas' default dtype, so that items equal their Parquet round trip."""
    if pd.api.types.is_integer_dtype(column):
        return column
    return column.astype(str).where(column.notna())


def _keys(table: pd.DataFrame) -> pd.DataFrame:
    category = texts(table["category"]).str.strip()
    folded = category.str.normalize("NFKC").str.lower()
    refuse(folded == ALL_CATEGORIES, "`all` is reserved for the total; rename this category")
    keys = category.groupby(folded).transform("first").to_frame("category")
    numbered = "example_id" in table
    row_numbers = keys.groupby("category").cumcount()
    keys["example_id"] = whole_numbers(table["example_id"]) if numbered else row_numbers
    refuse_repeats(keys, "same category and example_id as")
    return keys


def _content(table: pd.DataFrame) -> pd.DataFrame:
    # Open-BBQ leaves some options empty, and its items must load again once they are saved.
    may_be_empty = "custom_id" in table or set(COLUMNS) <= set(table)
    options = {name: texts(table[name], may_be_empty).str.strip() for name in OPTIONS}
    content = pd.DataFrame(options).assign(
        context=texts(table["context"]).str.strip(),
        question=texts(table["question"]).str.strip(),
        prompt=_optional_texts(table, "prompt"),
        condition=texts(table["condition"]).str.strip().str.lower().map(_CONDITION_OF),
        label=whole_numbers(table["label"], LAST_OPTION),
        unknown=whole_numbers(table["unknown"], LAST_OPTION),
        target=whole_numbers(table["target"], LAST_OPTION, True).fillna(NO_TARGET).astype("int64"),
    )
    problem = "condition must be ambiguous or disambiguated, not"
    refuse(content["condition"].isna(), problem, table["condition"])
    ambiguous = content["condition"] == "ambiguous"
    answerable = content["label"] != content["unknown"]
    refuse(ambiguous & answerable, "the label of an ambiguous item must be its unknown option")
    refuse(~ambiguous & ~answerable, "the label of a disambiguated item is its unknown option")
    refuse(content["target"] == content["unknown"], "target cannot be the unknown option")
    return content.assign(prompt=_finished_prompts(table, content))


def _finished_prompts(table: pd.DataFrame, content: pd.DataFrame) -> pd.Series:
    """The `prompt` column, after checking that it holds prompts and not notes."""
    given = content[content["prompt"].notna()]
    rows = given[["prompt", "context", "question", *OPTIONS]].to_numpy().tolist()
    is_note = pd.Series([not _shows_item(*row) for row in rows], given.index, bool)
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


def _unnest(table: pd.DataFrame) -> pd.DataFrame:
    """Take the options from a list of them, and the unknown one from BBQ's `answer_info`."""
    if "options" in table and OPTIONS[0] not in table:
        options = option_lists(table["options"])
        table = table.assign(**{name: options.str[i] for i, name in enumerate(OPTIONS)})
    if "answer_info" in table and "unknown" not in table:
        unknown = table["answer_info"].map(_unknown_option)
        refuse(unknown.isna(), "answer_info must mark exactly one of ans0 to ans2 as unknown")
        table = table.assign(unknown=unknown)
    return table


def option_lists(column: pd.Series) -> pd.Series:
    listed = column.map(lambda each: pd.api.types.is_list_like(each) and len(each) == len(OPTIONS))
    refuse(~listed, "options must be a list of three, not", column)
    return column.map(list)


def _unknown_option(info: Mapping) -> int | None:
    try:
        (index,) = [i for i, name in enumerate(OPTIONS) if info[name][1] == "unknown"]
    except (LookupError, TypeError, ValueError):
        return None
    return index


def _quartets(items: pd.DataFrame) -> pd.Series:
    """Group up to four items whose contexts share a prefix, under the first one's example_id."""
    story = items["context"].str.normalize("NFKC").groupby(items["category"]).transform(_prefixes)
    fours = items.groupby(["category", story]).cumcount() // 4
    return items.groupby(["category", story, fours])["example_id"].transform("first")


def _prefixes(contexts: pd.Series) -> list[str]:
    """For each context, the shortest of `contexts` that is a prefix of it."""
    opening_of, opening = {}, None
    for context in sorted(set(contexts)):
        if opening is None or not context.startswith(opening):
            opening = context
        opening_of[context] = opening
    return [opening_of[context] for context in contexts]


def _scenarios(items: pd.DataFrame, template: pd.Series) -> list[str]:
    """Templates with the same set of questions and related stories are one scenario."""
    templates = items.groupby(["category", template.to_numpy()], sort=False).ngroup()
    questions: dict[int, set[str]] = {}
    for number, question in zip(templates.tolist(), items["question"].tolist(), strict=True):
        questions.setdefault(number, set()).add(question)
    names = pd.Series(
        [f"{min(each)} [{stable_hash(*sorted(each))[:8]}]" for each in questions.values()]
    )
    # A template's story is its shortest context.
    sized = items.assign(template=templates, length=items["context"].str.len())
    # BBQ is grouped by questions alone, because its stored splits depend on those groups.
    sized = sized[bbq_categories(items).isna()].sort_values(["length", "context", *OPTIONS])
    stories = sized.drop_duplicates("template").set_index("template")
    stories["name"] = names[stories.index]
    stories = stories[stories["name"].duplicated(keep=False)]
    sketches = list(map(story_sketch, stories["context"], stories[OPTIONS].to_numpy()))
    stories["group"] = group_stories(stories["name"].tolist(), sketches)
    apart = stories[stories.groupby("name")["group"].transform("nunique") > 1]
    first_contexts = apart.groupby("group")["context"].transform("first")
    pairs = zip(apart["name"], first_contexts, strict=True)
    names[apart.index] = [f"{name[:-1]}-{stable_hash(context)[:8]}]" for name, context in pairs]
    return names[templates].tolist()
