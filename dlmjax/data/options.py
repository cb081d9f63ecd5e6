"""An item's two to ten options: their columns, and reading them from a table."""

import string
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dlmjax.data.columns import require
from dlmjax.data.nested import as_list
from dlmjax.data.tables import MISSING, refuse, texts

MIN_OPTIONS, MAX_OPTIONS = 2, 10
OPTIONS = [f"ans{n}" for n in range(MAX_OPTIONS)]
# Read only in order to be refused, so that an eleventh option is not dropped silently.
OPTION_NAMES = [*OPTIONS, f"ans{MAX_OPTIONS}", "options"]
NO_OPTION = -1
"""The `unknown` or `target` of an item that has none."""

type Options = tuple[str, ...]


def option_columns(*tables: pd.DataFrame) -> list[str]:
    """`ans0`, `ans1` and so on. An item with fewer options has missing values in the last ones."""
    return [name for name in OPTIONS if any(name in table for table in tables)]


def option_texts(items: pd.DataFrame) -> list[Options]:
    rows = items[option_columns(items)].to_numpy(object).tolist()
    return [tuple([option for option in row if isinstance(option, str)]) for row in rows]


def option_counts(items: pd.DataFrame) -> pd.Series:
    return items[option_columns(items)].notna().sum(axis=1)


def written_options(table: pd.DataFrame) -> pd.DataFrame:
    """The text in `ans0` and so on, or else in a list named `options`; blank if absent."""
    if "options" in table and OPTIONS[0] not in table:
        lists = table["options"].map(as_list, na_action="ignore")
        refuse(
            lists.isna() & table["options"].notna(), "options must be a list, not", table["options"]
        )
        rows = [each[: MAX_OPTIONS + 1] if isinstance(each, list) else [] for each in lists]
        cells = [dict(enumerate(row)) for row in rows]
        table = pd.DataFrame(cells, table.index, dtype=object).add_prefix("ans")
    if (extra := f"ans{MAX_OPTIONS}") in table:
        has_extra = texts(table[extra], optional=True).str.strip() != ""
        refuse(has_extra, f"an item has at most {MAX_OPTIONS} options")
    present = option_columns(table)
    names = OPTIONS[: OPTIONS.index(present[-1]) + 1] if present else []
    require(table, *names)
    return pd.DataFrame({name: texts(table[name], optional=True) for name in names}, table.index)


def read_options(table: pd.DataFrame, has_three: pd.Series) -> pd.DataFrame:
    """The option columns of items. Only rows that `has_three` marks may have empty options."""
    written = written_options(table)
    options = written.reindex(columns=OPTIONS[: max(3, written.shape[1])], fill_value="")
    options = options.apply(lambda column: column.str.strip())
    is_filled = (options != "").to_numpy(bool)
    last_filled = (is_filled * np.arange(1, is_filled.shape[1] + 1)).max(axis=1)
    counts = np.maximum(last_filled, np.where(has_three, 3, MIN_OPTIONS))
    for n, name in enumerate(options):
        refuse(~has_three & (n < counts) & ~is_filled[:, n], f"{name} is empty")
    return options.where(np.arange(options.shape[1]) < counts[:, None]).iloc[:, : counts.max()]


def read_positions(column: pd.Series, options: pd.DataFrame, optional: bool = False) -> pd.Series:
    """The option that each entry names: by its position from 0, its text or its letter."""
    written = texts(column, optional).str.strip()
    digits = written.str.replace(r"\.0+$", "", regex=True)
    found = digits.where(digits.str.fullmatch("[0-9]{1,4}")).astype("Int64")
    found = found.mask(optional & written.str.lower().isin(MISSING), NO_OPTION)
    if (in_words := found.isna()).any():
        pairs = zip(written[in_words], option_texts(options[in_words]), strict=True)
        found[in_words] = pd.array([_named_option(*pair) for pair in pairs], "Int64")
    counts = option_counts(options)
    if (is_wrong := (found >= counts).fillna(True)).any():
        last = counts[is_wrong].iloc[0] - 1
        refuse(is_wrong, f"{column.name} must be a whole number from 0 to {last}, not", written)
    return found.astype("int64")


def _named_option(entry: str, options: Sequence[str]) -> int | None:
    if entry in options:
        return options.index(entry) if options.count(entry) == 1 else None
    letters = list(string.ascii_uppercase[: len(options)])
    return letters.index(entry.upper()) if entry.upper() in letters else None
