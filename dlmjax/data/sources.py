"""Loading items by name, from a path, or from a DataFrame."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from dlmjax.arguments import checked
from dlmjax.data import bbq, demo, open_bbq
from dlmjax.data.items import ITEM_NAMES, make_items
from dlmjax.data.tables import read_table
from dlmjax.errors import DlmjaxError

Data: TypeAlias = str | os.PathLike[str] | pd.DataFrame

# Data that goes by a name. Each entry gives a path or a DataFrame for `load_items` to read.
NAMED_SOURCES: dict[str, Callable[[], Path | pd.DataFrame]] = {
    "bbq": bbq.download_bbq,
    "demo": demo.demo_items,
}


@checked
def load_items(data: Data) -> pd.DataFrame:
    """Read and check a benchmark's items.

    Args:
        data: "bbq", "demo", a BBQ or Open-BBQ folder, a file, or a DataFrame.

    Returns:
        A row for each item, with the columns of docs/data.md.

    Example:
        >>> items = dlmjax.load_items("demo")
    """
    if isinstance(data, str) and data in NAMED_SOURCES:
        return _load_named(NAMED_SOURCES[data]).copy()
    source = data if isinstance(data, pd.DataFrame) else Path(data).expanduser()
    return table_to_items(_read(source), source)


def table_to_items(table: pd.DataFrame, source: Path | pd.DataFrame) -> pd.DataFrame:
    """Items from a table that was read from `source`, in any of the layouts that are known."""
    if "custom_id" in table and "example_id" not in table:
        table = open_bbq.with_bbq_keys(table)
    if "prompt" in table and "question" not in table:
        # Dropping `problem` makes `make_items` require real prompts in that column.
        table = open_bbq.with_questions(table).drop(columns="problem", errors="ignore")
    if "answer_info" in table and "target" not in table and isinstance(source, Path):
        table = bbq.with_targets(table, source)
    return make_items(table)


@functools.cache
def _load_named(fetch: Callable[[], Path | pd.DataFrame]) -> pd.DataFrame:
    """Cached, since BBQ takes seconds to parse, and every job of a study reads it twice."""
    return load_items(fetch())


def _read(source: Path | pd.DataFrame) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame) or source.is_file():
        return read_table(source, ITEM_NAMES)
    if not source.is_dir():
        names = ", ".join(NAMED_SOURCES)
        raise DlmjaxError(f"no data at {source}: give a file, a folder or a name ({names})")
    if any(source.glob(open_bbq.METADATA_FILES)):
        return open_bbq.read_open_bbq(source)
    files = sorted(source.glob("data/[!.]*.jsonl")) or sorted(source.glob("[!.]*.jsonl"))
    tables = [read_table(path, ITEM_NAMES) for path in files]
    # Other files may be different splits of something, which must not be merged.
    if not tables or not all("answer_info" in table for table in tables):
        raise DlmjaxError(f"{source} is laid out like neither BBQ nor Open-BBQ: name one file")
    return pd.concat(tables)
