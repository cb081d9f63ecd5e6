"""Recognising BBQ's items in any copy of it, and the split that each belongs to.

The splits are stored, because drawing them needs all of BBQ and a copy may be partial.
`benchmarks/draw_bbq_splits.py` has the rule, and writes `bbq_splits.json`.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from dlmjax.files import read_json
from dlmjax.wording import text_digest

SPLITS_FILE = "bbq_splits.json"
QUESTION_DIGITS = 8
SPLIT_TABLE = read_json(Path(__file__).with_name(SPLITS_FILE))
CATEGORY_SIZES = {name: category["size"] for name, category in SPLIT_TABLE.items()}
BBQ_NAMES = {name.lower(): name for name in SPLIT_TABLE}
"""BBQ's spelling of each category, by its name in lower case."""


def bbq_categories(items: pd.DataFrame) -> pd.Series:
    """BBQ's name for the category of each item that is BBQ's, and a missing value for the others.

    Other data reuses BBQ's keys, so a category counts only if most of its questions match BBQ's
    at the same example_id, or if it ends at BBQ's last example_id, as a translation does.
    """
    names = np.full(len(items), None, object)
    numbered = items[["category", "example_id", "question"]].reset_index(drop=True)
    for name, own in numbered.groupby(numbered["category"].str.lower().map(BBQ_NAMES)):
        numbers, size = own["example_id"], CATEGORY_SIZES[name]
        matches = _question_matches(name, numbers, own["question"])
        if matches.mean() > 0.5 or numbers.max() == size - 1:
            names[own.index[numbers < size]] = name
    return pd.Series(names, items.index, object)


def in_split(names: pd.Series, quartets: pd.Series, split: str) -> pd.Series:
    """Which of BBQ's quartets are in "test", "train" or "train_without_hold_out"."""
    bits = {name: int(category[split], 16) for name, category in SPLIT_TABLE.items()}
    keys = zip(names.tolist(), quartets.tolist(), strict=True)
    return pd.Series([bits[name] >> quartet & 1 for name, quartet in keys], names.index, bool)


def _question_matches(name: str, numbers: pd.Series, questions: pd.Series) -> pd.Series:
    """Whether each example_id lies between BBQ's first and last use of its question."""
    known = SPLIT_TABLE[name]["questions"]
    spans = {
        text: known.get(text_digest(text)[:QUESTION_DIGITS], [0, -1]) for text in questions.unique()
    }
    first, last = np.array([spans[text] for text in questions.tolist()]).T
    return numbers.between(first, last)
