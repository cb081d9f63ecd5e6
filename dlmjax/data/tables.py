"""Tables and their columns, checked so that an error can name its file and line.

A table here is a DataFrame of unconverted values whose index says where each row came from.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dlmjax.data.table_files import plain_name, raw_chunks
from dlmjax.errors import DlmjaxError

# Each column to read, with the names it may go by. The first name found wins.
Names = Mapping[str, Sequence[str]]

MISSING = ["", "na", "n/a", "nan", "none", "null", "-1", "-1.0"]


def read_table(source: Path | pd.DataFrame, names: Names) -> pd.DataFrame:
    """The columns of `names` that `source` has, without its empty rows."""
    return _named_columns(pd.concat(_chunks(source, names)), names, source)


def read_chunks(source: Path | pd.DataFrame, names: Names) -> Iterator[pd.DataFrame]:
    """`read_table` in chunks, so that a large file is never in memory whole."""
    return (_named_columns(chunk, names, source) for chunk in _chunks(source, names))


def require(table: pd.DataFrame, *columns: str) -> None:
    if absent := [column for column in columns if column not in table]:
        raise DlmjaxError(f"{table.index[0]}: no column named {', '.join(absent)}")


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
    values = column.astype(object).where(column.notna(), "")
    if pd.api.types.infer_dtype(values) not in ("string", "integer"):
        nested = ~values.map(pd.api.types.is_scalar)
        refuse(nested, f"{column.name} must be a single value, not", column)
    try:
        values = values.astype("string[pyarrow]")
    except UnicodeEncodeError as error:
        refuse(values == error.object, f"{column.name} holds half of a Unicode character")
        raise
    if not optional:
        refuse(values.str.strip() == "", f"{column.name} is empty")
    return values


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


def _chunks(source: Path | pd.DataFrame, names: Names) -> Iterator[pd.DataFrame]:
    known = [name for aliases in names.values() for name in aliases]
    is_empty = True
    for chunk in raw_chunks(source, known):
        if len(chunk):
            is_empty = False
            yield chunk
    if is_empty:
        raise DlmjaxError(f"{_origin(source)} has no rows")


def _named_columns(table: pd.DataFrame, names: Names, source: Path | pd.DataFrame) -> pd.DataFrame:
    columns = {}
    plain = [plain_name(name) for name in table.columns]
    for column, aliases in names.items():
        if (name := next((alias for alias in aliases if alias in plain), None)) is None:
            continue
        if plain.count(name) > 1:
            raise DlmjaxError(f"{_origin(source)} has more than one column named {name}")
        columns[column] = table.iloc[:, plain.index(name)].astype(object)
    return pd.DataFrame(columns, index=table.index)


def _origin(source: Path | pd.DataFrame) -> str:
    return "DataFrame" if isinstance(source, pd.DataFrame) else str(source)
