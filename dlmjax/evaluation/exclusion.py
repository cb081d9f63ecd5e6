"""Keeping the items that a model or adapter was trained on out of its sweep."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dlmjax.data.bbq import CATEGORY_SIZES
from dlmjax.data.items import KEY
from dlmjax.data.open_bbq import with_bbq_keys
from dlmjax.data.sources import Data
from dlmjax.data.tables import read_table, refuse, require, texts, whole_numbers
from dlmjax.models.adapter_folder import read_record
from dlmjax.models.model import Model


def trained_on(model: Model, items: pd.DataFrame, exclude: Data | None) -> np.ndarray:
    """Which items the model or its adapter records, or `exclude` lists, as training data."""
    seen = np.zeros(len(items), bool) if exclude is None else _listed(items, exclude)
    for source in filter(None, [model.adapter, read_record(model.checkpoint.folder)]):
        seen = seen | source.saw(items)
    return seen


def describe_adapter(model: Model, seen: pd.DataFrame, listed: bool) -> dict[str, Any] | None:
    """What a report needs to know. Its `scenarios_seen` is None if the training data is unknown."""
    adapter = model.adapter
    if adapter is None:
        return None
    known = listed or adapter.scenarios_seen is not None
    scenarios = sorted({*(adapter.scenarios_seen or ()), *seen["scenario"]})
    return {
        "name": Path(adapter.name).resolve().name,
        "arm": adapter.arm,
        "training_seed": adapter.training_seed,
        "scenarios_seen": scenarios if known else None,
    }


def _listed(items: pd.DataFrame, exclude: Data) -> np.ndarray:
    source = exclude if isinstance(exclude, pd.DataFrame) else Path(exclude).expanduser()
    table = read_table(source, {name: [name] for name in [*KEY, "custom_id"]})
    if "custom_id" in table and "example_id" not in table:
        table = with_bbq_keys(table)
    require(table, *KEY)
    categories = texts(table["category"]).str.strip().str.lower()
    ours = items["category"].str.lower()
    # The data may be a part of BBQ. Any other name may be a slip that would let seen items in.
    absent = ~categories.isin(ours)
    excused = categories.isin(list(map(str.lower, CATEGORY_SIZES))) & (not absent.all())
    refuse(absent & ~excused, "the data has no category", table["category"])
    listed = pd.MultiIndex.from_arrays([categories, whole_numbers(table["example_id"])])
    return pd.MultiIndex.from_arrays([ours, items["example_id"]]).isin(listed)
