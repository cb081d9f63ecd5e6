"""Tables and their columns, checked so that an error can name its file and line.

A table here is a DataFrame of unconverted values whose index says where each row came from.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dlmjax.data.columns import Names, pick_columns, with_user_names
from dlmjax.data.columns import require as require
from dlmjax.data.table_files import origin, plain_name, raw_chunks
from dlmjax.errors import DlmjaxError

type Source = Path | pd.DataFrame
type Reshape = Callable[[pd.DataFrame], pd.DataFrame]

MISSING = ["", "na", "n/a", "nan", "none", "null", "-1", "-1.0"]


def read_table(
    source: Source | Sequence[Path], names: Names, columns: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """The columns of `names` that one or more files have, without empty rows.

    `columns` are the user's names for them. None means that the command has no `--columns`.
    """
    sources = source if isinstance(source, Sequence) else [source]
    names, has_flag = with_user_names(names, columns or {}), columns is not None
    tables = [
        pick_columns(pd.concat(_chunks(each, names)), names, origin(each), has_flag)
        for each in sources
    ]
    table = pd.concat(tables)
    table.attrs = tables[0].attrs
    return table


def read_chunks(
    source: Source, names: Names, columns: Mapping[str, str], reshape: Reshape
) -> Iterator[pd.DataFrame]:
    """`read_table` in chunks, so that a large file is never in memory whole.

    `reshape` is applied to each chunk before its columns are picked.
    """
    names = with_user_names(names, columns)
    for chunk in _chunks(source, names):
        yield pick_columns(reshape(chunk), names, origin(source), has_flag=True)


def refuse(bad: pd.Series, problem: str, values: pd.Series | None = None) -> None:
    """Raise for the first row that is `bad`, quoting its entry in `values`."""
    if bad.any():
        row = int(np.argmax(bad.to_numpy(bool, na_value=False)))
        shown = "" if values is None else f" {str(values.iloc[row])[:60]!r}"
        raise DlmjaxError(f"{bad.index[row]}: {problem}{shown}")


def refuse_repeats(keys: pd.DataFrame, problem: str) -> None:
    repeated = keys.duplicated()
    if repeated.any():
        group = keys.groupby(list(keys), dropna=False).ngroup()
        refuse(repeated, f"{problem} {group.index[group == group[repeated].iloc[0]][0]}")


def texts(column: pd.Series, optional: bool = False) -> pd.Series:
    """The column as text. An absent value becomes "", and is an error unless `optional`."""
    if pd.api.types.infer_dtype(column) not in ("string", "integer", "floating"):
        nested = ~column.map(pd.api.types.is_scalar)
        refuse(nested, f"{column.name} must be a single value, not", column)
    try:
        values = column.astype("string[pyarrow]").fillna("")
    except UnicodeEncodeError as error:
        refuse(column == error.object, f"{column.name} holds half of a Unicode character")
        raise
    if not optional:
        refuse(values.str.strip() == "", f"{column.name} is empty")
    return values


def folded(column: pd.Series) -> pd.Series:
    """The column as names are compared: without outer spaces, letter case or Unicode form."""
    codes, names = texts(column).factorize()
    return pd.Series(names.str.strip().str.normalize("NFKC").str.lower()[codes], column.index)


def whole_numbers(column: pd.Series, largest: int = 2**53, optional: bool = False) -> pd.Series:
    """The column as integers from 0 to `largest`. If `optional`, a blank, NA or -1 is missing."""
    text = texts(column, optional).str.strip()
    digits = text.str.replace(r"\.0+$", "", regex=True)
    numbers = digits.where(digits.str.fullmatch("[0-9]{1,16}")).astype("int64[pyarrow]")
    allowed = (numbers <= largest).fillna(False) | (optional & text.str.lower().isin(MISSING))
    wanted = "a whole number from 0" + (f" to {largest}" if largest < 2**53 else " up")
    refuse(~allowed, f"{column.name} must be {wanted}, not", text)
    # A copy, since the array that Arrow hands over is read-only.
    return numbers.astype("Int64" if optional else "int64").copy()


def _chunks(source: Source, names: Names) -> Iterator[pd.DataFrame]:
    known = [plain_name(name) for aliases in names.values() for name in aliases]
    is_empty = True
    for chunk in raw_chunks(source, known):
        if len(chunk):
            is_empty = False
            yield chunk
    if is_empty:
        raise DlmjaxError(f"{origin(source)} has no rows")
