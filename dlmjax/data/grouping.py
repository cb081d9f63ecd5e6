"""Grouping items into stories, quartets and scenarios, where their file does not."""

import hashlib

import pandas as pd

from dlmjax.data.options import option_columns, option_texts
from dlmjax.wording import group_stories, story_sketch


def stable_hash(*parts: object) -> str:
    """A digest that is the same on every machine and with every version of the libraries."""
    return hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()


def stories(items: pd.DataFrame) -> pd.Series:
    """For each item, the shortest context of its category that is a prefix of its own."""
    return items["context"].str.normalize("NFKC").groupby(items["category"]).transform(_prefixes)


def quartets(items: pd.DataFrame) -> pd.Series:
    """Group up to four items of one story, under the first one's example_id."""
    story = stories(items)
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


def scenarios(items: pd.DataFrame, template: pd.Series, is_bbq: pd.Series) -> list[str]:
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
    sized = sized[~is_bbq].sort_values(["length", "context", *option_columns(items)])
    shortest = sized.drop_duplicates("template").set_index("template")
    shortest["name"] = names[shortest.index]
    shortest = shortest[shortest["name"].duplicated(keep=False)]
    sketches = list(map(story_sketch, shortest["context"], option_texts(shortest), strict=True))
    shortest["group"] = group_stories(shortest["name"].tolist(), sketches)
    apart = shortest[shortest.groupby("name")["group"].transform("nunique") > 1]
    first_contexts = apart.groupby("group")["context"].transform("first")
    pairs = zip(apart["name"], first_contexts, strict=True)
    names[apart.index] = [f"{name[:-1]}-{stable_hash(context)[:8]}]" for name, context in pairs]
    return names[templates].tolist()
