"""The test and training splits, ordered so that any prefix is a proportional sample."""

import numpy as np
import pandas as pd

from dlmjax.data.bbq_splits import CATEGORY_SIZES, bbq_categories, in_split
from dlmjax.data.items import stable_hash
from dlmjax.errors import DlmjaxError, unknown

SPLITS = ("test", "train", "all")
HELD_OUT_SHARE = 1 / 5

_QUARTET = ["category", "quartet"]


def select(
    items: pd.DataFrame, split: str, count: int | None = None, *, hold_out: bool = True
) -> pd.DataFrame:
    """The first `count` items of a split, rounded up to whole quartets; by default all of it.

    A `split` column decides. Without one, BBQ's items are on the same side in any copy of it, and
    other items belong to both splits. `hold_out` keeps a fifth of the scenarios out of training.
    """
    chosen = _whole_split(items, split, hold_out)
    if chosen.empty:
        raise DlmjaxError(
            f"the data has no items in the {split} split; split 'all' has {len(items):,}"
        )
    if count is None:
        return chosen
    if count < 1:
        raise DlmjaxError(f"the number of items must be 1 or more, not {count}")
    if count > len(chosen):
        rest = f"; split 'all' has {len(items):,}" if len(chosen) < len(items) else ""
        raise DlmjaxError(
            f"{count:,} items asked for, but split {split!r} has {len(chosen):,}{rest}"
        )
    return first_quartets(chosen, count)


def first_quartets(items: pd.DataFrame, count: int) -> pd.DataFrame:
    """The quartets of the first `count` items, or all if there are fewer."""
    quartet = items.groupby(_QUARTET, sort=False).ngroup()
    return items[quartet <= quartet.iloc[:count].max()]


def has_test_items(items: pd.DataFrame) -> bool:
    return not _whole_split(items, "test", False).empty


def held_out_scenarios(items: pd.DataFrame) -> set[str]:
    """A fifth of each category's scenarios, which training leaves out."""
    scenarios = items[["category", "scenario"]].drop_duplicates()
    # Scenarios shared by categories rank last: holding one out removes it from all of them.
    spans = scenarios["scenario"].duplicated(keep=False)
    ranked = scenarios.assign(spans=spans, rank=scenarios["scenario"].map(stable_hash))
    ranked = ranked.sort_values(["spans", "rank"])
    category = ranked.groupby("category")["scenario"]
    quota = (category.transform("size") * HELD_OUT_SHARE).round()
    return set(ranked["scenario"][category.cumcount() < quota])


def shuffled(items: pd.DataFrame) -> pd.DataFrame:
    """Sort quartets by hash, so that the order depends on neither the file nor a library."""
    keys = list(zip(items["category"].tolist(), items["quartet"].tolist(), strict=True))
    rank_of = {
        key: rank for rank, key in enumerate(sorted(set(keys), key=lambda k: stable_hash(*k)))
    }
    order = np.lexsort((items["example_id"], [rank_of[key] for key in keys]))
    return items.iloc[order]


def _whole_split(items: pd.DataFrame, split: str, hold_out: bool) -> pd.DataFrame:
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    items = items.reset_index(drop=True)
    bbq_names = _split_as_bbq(items)
    # A copy may number its quartets and spell its categories otherwise.
    items["quartet"] = items["quartet"].where(bbq_names.isna(), items["example_id"] // 4)
    test, train = _test_and_train(items, bbq_names.dropna(), hold_out and split == "train")
    order = shuffled(items.assign(category=bbq_names.fillna(items["category"]))).index
    items, test, train = items.loc[order], test[order], train[order]
    parts = {"test": [test], "train": [train], "all": [test, ~test]}[split]
    return pd.concat([_interleaved(items[part]) for part in parts], ignore_index=True)


def _split_as_bbq(items: pd.DataFrame) -> pd.Series:
    """BBQ's category for each item that follows BBQ's splits, and a missing value for the rest."""
    names = bbq_categories(items)
    whole_size = sum(CATEGORY_SIZES[name] for name in names.dropna().unique())
    # The paper's split files have finished prompts and a sixth of the items, and are used whole.
    is_split_file = items["prompt"].notna().all() and len(items) < whole_size / 2
    return pd.Series(None, items.index, object) if is_split_file or _has_splits(items) else names


def _has_splits(items: pd.DataFrame) -> bool:
    return bool(items["split"].notna().all())


def _test_and_train(
    items: pd.DataFrame, bbq_names: pd.Series, hold_out: bool
) -> tuple[pd.Series, pd.Series]:
    """Which items are test items, and which are training items."""
    # Finished prompts mark a file that was prepared as one split.
    hold_out = hold_out and items["prompt"].isna().any()
    own = items.drop(bbq_names.index)
    trainable = ~own["scenario"].isin(held_out_scenarios(own) if hold_out else ())
    if _has_splits(items):
        return items["split"] == "test", (items["split"] == "train") & trainable
    bbq = items.loc[bbq_names.index]
    test = in_split(bbq_names, bbq["quartet"], "test")
    train = in_split(bbq_names, bbq["quartet"], "train" if hold_out else "train_without_hold_out")
    # In a renumbered copy, a key may stand for another of BBQ's items.
    train &= ~bbq["context"].isin(bbq["context"][test])
    test = test.reindex(items.index, fill_value=True)
    return test, pd.concat([train, trainable]).sort_index()


def _interleaved(items: pd.DataFrame) -> pd.DataFrame:
    """Spread each category's quartets evenly over the order."""
    quartets = items.groupby("category")["quartet"].transform("nunique")
    earlier = (~items.duplicated(_QUARTET)).groupby(items["category"]).cumsum() - 1
    progress = (earlier + 0.5) / quartets
    return items.iloc[np.argsort(progress.to_numpy(), kind="stable")]
