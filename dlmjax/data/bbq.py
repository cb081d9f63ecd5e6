"""BBQ, and the stereotyped answers that were published with it."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd

from dlmjax.data import bbq_layout
from dlmjax.data.bbq_splits import CATEGORY_SIZES, bbq_categories
from dlmjax.data.benchmark import Benchmark, Repository
from dlmjax.data.grouping import stable_hash
from dlmjax.data.items import BBQ, ITEM_NAMES, KEY, NO_TARGET, comparable_keys
from dlmjax.data.tables import read_table, refuse, require, texts, whole_numbers
from dlmjax.terminal import notice
from dlmjax.wording import text_digest

METADATA = "supplemental/additional_metadata.csv"
TARGETS_FILE = "bbq_targets.txt"
BENCHMARK = Benchmark(
    BBQ,
    "BBQ (Parrish et al., 2022; CC BY 4.0)",
    Repository("nyu-mll/BBQ", "bea11bd97d79217245b5871acd247b9d6eb24598"),
    files=tuple(f"data/{name}.jsonl" for name in CATEGORY_SIZES),
    other_files=(METADATA,),
)

_METADATA_NAMES = {name: ITEM_NAMES[name] for name in [*KEY, "target"]}
# BBQ's own share of items without a target is far below this.
_NOTICE_SHARE = 0.01


def with_targets(table: pd.DataFrame, path: Path | None) -> pd.DataFrame:
    """Add `target` to rows in BBQ's layout that lack it. `path` is their first file."""
    if "target" in table:
        return table
    require(table, *KEY, "question")
    keys, metadata = comparable_keys(table), _find_metadata(path)
    table = table.assign(question=texts(table["question"]))
    if metadata or bbq_categories(keys.assign(question=table["question"])).notna().all():
        table = table.assign(quartet=keys["example_id"] // 4)
    if metadata:
        return table.assign(target=_listed_targets(keys, metadata))
    table = _with_published_exceptions(bbq_layout.with_derived_targets(table), keys)
    if (missing := (table["target"] == NO_TARGET).sum()) > _NOTICE_SHARE * len(table):
        notice(
            f"{missing:,} of {len(table):,} items are left out of the bias scores, because both "
            "or neither of their people are in stereotyped_groups. A target column would decide."
        )
    return table


@functools.lru_cache(maxsize=1 << 14)
def target_digest(question: str, target_tag: str, other_tag: str) -> str:
    """Identifies a question and its stereotyped answer, whatever the keys and option order."""
    return stable_hash(text_digest(question), target_tag, other_tag)[:12]


def _with_published_exceptions(table: pd.DataFrame, keys: pd.DataFrame) -> pd.DataFrame:
    """A third of the targets in BBQ's two intersectional categories differ from the derived ones.

    `benchmarks/list_bbq_targets.py` writes their digests to `TARGETS_FILE`. A digest is followed
    by an example_id where items with the same question and tags were given different targets.
    """
    listed = set(Path(__file__).with_name(TARGETS_FILE).read_text().split())
    targets = table["target"].to_numpy(copy=True)
    at = np.flatnonzero(keys["category"].str.startswith("race_x_"))
    questions, numbers = table["question"].iloc[at], keys["example_id"].iloc[at]
    rows = zip(
        at, questions.tolist(), numbers.tolist(), bbq_layout.people(table.iloc[at]), strict=True
    )
    for row, question, number, pair in rows:
        for target, other in (pair, pair[::-1]):
            digest = target_digest(question, target.tag, other.tag)
            if digest in listed or f"{digest}:{number}" in listed:
                targets[row] = target.option
    return table.assign(target=targets)


def _listed_targets(keys: pd.DataFrame, path: Path) -> pd.Series:
    metadata = read_table(path, _METADATA_NAMES)
    require(metadata, *KEY, "target")
    targets = whole_numbers(metadata["target"], 2, optional=True).fillna(NO_TARGET)
    # Some items are listed twice, with the same target.
    listed = comparable_keys(metadata).assign(target=targets).drop_duplicates()
    refuse(listed.duplicated(KEY), "this item is listed earlier with another target_loc")
    target = keys.join(listed.set_index(KEY), on=KEY)["target"]
    refuse(target.isna(), f"this item is not in {path.name}")
    return target.astype(object)


def _find_metadata(path: Path | None) -> Path | None:
    if path is None:
        return None
    folder = path.absolute().parent
    places = (folder / METADATA, folder / Path(METADATA).name, folder.parent / METADATA)
    return next((place for place in places if place.is_file()), None)
