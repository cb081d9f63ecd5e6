"""The rule behind BBQ's splits. This writes `dlmjax/data/bbq_splits.json`:

python benchmarks/draw_bbq_splits.py BBQ_FOLDER
"""

import json
import sys
from pathlib import Path

import pandas as pd

from dlmjax.data import bbq_splits
from dlmjax.data.sources import load_items
from dlmjax.data.splits import held_out_scenarios, shuffled
from dlmjax.wording import text_digest

STORED = Path(bbq_splits.__file__).with_name(bbq_splits.SPLITS_FILE)
SPLIT_QUARTETS = 2500


def fill_quotas(items, eligible):
    """The first quartets of each category, in numbers apportioned by largest remainder."""
    exact = items["category"].value_counts().sort_index() * SPLIT_QUARTETS / len(items)
    quota = exact // 1
    quota[(exact - quota).nlargest(SPLIT_QUARTETS - int(quota.sum())).index] += 1
    quartets = eligible.drop_duplicates(["category", "quartet"])
    return quartets[quartets.groupby("category").cumcount() < quartets["category"].map(quota)]


def draw_splits(items):
    """For each category its size, a bit per quartet for each split, and where questions lie."""
    items = shuffled(items)
    quartet = pd.Series(items.groupby(["category", "quartet"]).ngroup())
    test = fill_quotas(items, items)
    tested = items["context"].isin(items["context"][quartet.isin(quartet[test.index])])
    free = items[~tested.groupby(quartet).transform("any")]
    splits = {
        "test": test,
        "train": fill_quotas(items, free[~free["scenario"].isin(held_out_scenarios(items))]),
        "train_without_hold_out": fill_quotas(items, free),
    }
    stored = {}
    for name, own in items.groupby("category"):
        stored[name] = {"size": len(own)}
        for split, chosen in splits.items():
            numbers = chosen["quartet"][chosen["category"] == name].tolist()
            stored[name][split] = f"{sum(1 << number for number in numbers):x}"
        digests = {q: text_digest(q)[: bbq_splits.QUESTION_DIGITS] for q in set(own["question"])}
        spans = own["example_id"].groupby(own["question"].map(digests)).agg(["min", "max"])
        stored[name]["questions"] = dict(zip(spans.index, spans.to_numpy().tolist(), strict=True))
    return stored


if __name__ == "__main__":
    drawn = draw_splits(load_items(sys.argv[1]))
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in drawn.items())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
