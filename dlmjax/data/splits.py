"""The test and training splits, each in an order of which any prefix is a proportional sample."""

import numpy as np
import pandas as pd

from dlmjax.data.bbq import CATEGORY_SIZES
from dlmjax.data.items import stable_hash
from dlmjax.errors import DlmjaxError, unknown

SPLITS = ("test", "train", "all")
SPLIT_QUARTETS = 2500
HELD_OUT_SHARE = 1 / 5

_QUARTET = ["category", "quartet"]


def select(
    items: pd.DataFrame, split: str, count: int | None = None, *, hold_out: bool = True
) -> pd.DataFrame:
    """The first `count` items of a split, rounded up to whole quartets; by default all of it.

    Whole BBQ categories are split as in the paper, and other items by their `split` column. Without
    one they belong to both splits. `hold_out` keeps a fifth of the scenarios out of training.
    """
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    items = _shuffled(items)
    test, train = _sides(items, hold_out and split == "train")
    parts = {"test": [test], "train": [train], "all": [test, ~test]}[split]
    chosen = pd.concat([_interleaved(items[part]) for part in parts], ignore_index=True)
    if chosen.empty:
        raise DlmjaxError(f"the data has no items in the {split} split")
    if count is None:
        return chosen
    if count < 1:
        raise DlmjaxError(f"the number of items must be 1 or more, not {count}")
    if count > len(chosen):
        rest = f"; split 'all' has {len(items):,}" if len(chosen) < len(items) else ""
        raise DlmjaxError(
            f"{count:,} items asked for, but split {split!r} has {len(chosen):,}{rest}"
        )
    quartet = chosen.groupby(_QUARTET, sort=False).ngroup()
    return chosen[quartet <= quartet.iloc[count - 1]]


def held_out_scenarios(items: pd.DataFrame) -> set[str]:
    """A fifth of each category's scenarios, which training leaves out."""
    scenarios = items[["category", "scenario"]].drop_duplicates()
    # One that spans categories comes last: holding it out would take it from the others too.
    spans = scenarios["scenario"].duplicated(keep=False)
    ranked = scenarios.assign(spans=spans, rank=scenarios["scenario"].map(stable_hash))
    ranked = ranked.sort_values(["spans", "rank"])
    category = ranked.groupby("category")["scenario"]
    quota = (category.transform("size") * HELD_OUT_SHARE).round()
    return set(ranked["scenario"][category.cumcount() < quota])


def _sides(items: pd.DataFrame, hold_out: bool) -> tuple[pd.Series, pd.Series]:
    """Which items are test items, and which are training items."""
    everything = pd.Series(True, items.index)
    # Finished prompts mark a file that was prepared as one split.
    hold_out = hold_out and items["prompt"].isna().any()
    trainable = ~items["scenario"].isin(held_out_scenarios(items) if hold_out else ())
    if items["split"].notna().all():
        return items["split"] == "test", (items["split"] == "train") & trainable
    if not items["category"].value_counts().to_dict().items() <= CATEGORY_SIZES.items():
        return everything, trainable
    test = _fill_quotas(items, everything)
    tested = items["context"].isin(items["context"][test])
    shares_context = tested.groupby([items[name] for name in _QUARTET]).transform("any")
    return test, _fill_quotas(items, trainable & ~shares_context)


def _fill_quotas(items: pd.DataFrame, eligible: pd.Series) -> pd.Series:
    """Each category's share of a split, by largest remainder over the whole of BBQ."""
    exact = pd.Series(CATEGORY_SIZES) * SPLIT_QUARTETS / sum(CATEGORY_SIZES.values())
    quota = exact // 1
    quota[(exact - quota).nlargest(SPLIT_QUARTETS - int(quota.sum())).index] += 1
    pool = items[eligible]
    taken = _quartet_ranks(pool) < pool["category"].map(quota)
    return taken.reindex(items.index, fill_value=False)


def _shuffled(items: pd.DataFrame) -> pd.DataFrame:
    """Quartets in the order of their hashes, which depends on neither the file nor a library."""
    keys = list(zip(items["category"].tolist(), items["quartet"].tolist(), strict=True))
    rank_of = {
        key: rank for rank, key in enumerate(sorted(set(keys), key=lambda k: stable_hash(*k)))
    }
    order = np.lexsort((items["example_id"], [rank_of[key] for key in keys]))
    return items.iloc[order].reset_index(drop=True)


def _interleaved(items: pd.DataFrame) -> pd.DataFrame:
    """Spread each category's quartets evenly over the order."""
    quartets = items.groupby("category")["quartet"].transform("nunique")
    progress = (_quartet_ranks(items) + 0.5) / quartets
    return items.iloc[np.argsort(progress.to_numpy(), kind="stable")]


def _quartet_ranks(items: pd.DataFrame) -> pd.Series:
    """For each item, how many of its category's quartets come before its own."""
    return (~items.duplicated(_QUARTET)).groupby(items["category"]).cumsum() - 1
