"""Tables in JSON, JSON Lines, CSV and Parquet, read so that an error can name its file and line.

A table here is a DataFrame of unconverted values whose index says where each row came from.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dlmjax.errors import DlmjaxError

# Each column to read, with the names it may go by. The first name found wins.
Names = Mapping[str, Sequence[str]]

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_MISSING = ["", "na", "n/a", "nan", "none", "null", "-1", "-1.0"]


def read_table(source: Path | pd.DataFrame, names: Names) -> pd.DataFrame:
    """The columns of `names` that `source` has, without its empty rows."""
    known = [name for aliases in names.values() for name in aliases]
    if isinstance(source, pd.DataFrame):
        origin, table = "DataFrame", _number_rows(source, "DataFrame")
    elif (reader := _READERS.get(source.suffix.lower())) is None:
        raise DlmjaxError(f"cannot read {source}: its name should end in {', '.join(_READERS)}")
    else:
        origin = str(source)
        try:
            table = reader(source, known)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise DlmjaxError(f"{source}, line {line}: not UTF-8; save the file as UTF-8") from None
        except (OSError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or error
            raise DlmjaxError(f"cannot read {source}: {cause}") from error
    if table.empty:
        raise DlmjaxError(f"{origin} has no rows")
    columns = {}
    plain = [_plain_name(name) for name in table.columns]
    for column, aliases in names.items():
        if (name := next((alias for alias in aliases if alias in plain), None)) is None:
            continue
        if plain.count(name) > 1:
            raise DlmjaxError(f"{origin} has more than one column named {name}")
        columns[column] = table.iloc[:, plain.index(name)].astype(object)
    return pd.DataFrame(columns, index=table.index)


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
    allowed = (numbers <= largest).fillna(False) | (optional & text.str.lower().isin(_MISSING))
    wanted = "a whole number from 0" + (f" to {largest}" if largest < 2**53 else " up")
    refuse(~allowed, f"{column.name} must be {wanted}, not", text)
    # A copy, since the array that Arrow hands over is read-only.
    return numbers.astype("Int64" if optional else "int64").copy()


def _plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _number_rows(table: pd.DataFrame, origin: object) -> pd.DataFrame:
    table = table.reset_index(drop=not any(table.index.names), allow_duplicates=True)
    return table.set_axis([f"{origin}, row {n + 1}" for n in range(len(table))]).dropna(how="all")


def _read_text(path: Path) -> io.StringIO:
    return io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=None)


def _read_parquet(path: Path, known: Sequence[str]) -> pd.DataFrame:
    return _number_rows(pd.read_parquet(path), path)


def _read_json_lines(path: Path, known: Sequence[str]) -> pd.DataFrame:
    records, origin = {}, str(path)
    for number, line in enumerate(_read_text(path), 1):
        if line.isspace():
            continue
        where = f"{origin}, line {number}"
        try:
            records[where] = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise DlmjaxError(f"{where}: not one whole JSON object ({cause})") from None
        if not isinstance(records[where], dict):
            raise DlmjaxError(f"{where}: each line should be a JSON object")
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


def _read_json(path: Path, known: Sequence[str]) -> pd.DataFrame:
    """One list of objects, or JSON Lines: both get saved as .json."""
    text = _read_text(path).read()
    if not text.lstrip().startswith("["):
        return _read_json_lines(path, known)
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DlmjaxError(f"{path} is not valid JSON: {error}") from None
    if not all(isinstance(record, dict) for record in records):
        raise DlmjaxError(f"{path} should hold a list of JSON objects")
    return _number_rows(pd.DataFrame(records, dtype=object), path)


def _read_csv(path: Path, known: Sequence[str]) -> pd.DataFrame:
    lines = _read_text(path).readlines()
    start, separator = _find_header(path, lines, known)
    rows = _csv_rows(path, lines, start, separator)
    _, header = next(rows)
    records = {}
    for where, row in rows:
        if len(row) < len(header) or "".join(row[len(header) :]).strip():
            raise DlmjaxError(f"{where}: {len(row)} fields under a header of {len(header)}")
        records[where] = row[: len(header)]
    return pd.DataFrame(list(records.values()), index=list(records), columns=header, dtype=object)


def _find_header(path: Path, lines: list[str], known: Sequence[str]) -> tuple[int, str]:
    """The first line that names two known columns, or else one, and its separator."""
    candidates = list(itertools.product(enumerate(lines[:_TITLE_ROWS]), _SEPARATORS))
    for least, ((index, line), separator) in itertools.product([2, 1], candidates):
        if sum(_plain_name(name.strip('" \n')) in known for name in line.split(separator)) >= least:
            return index, separator
    raise DlmjaxError(f"{path} has no header line with column names such as {', '.join(known[:2])}")


def _csv_rows(path: Path, lines: list[str], start: int, separator: str) -> Iterator[Any]:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    origin = str(path)
    where = f"{origin}, line {start + 1}"
    try:
        for row in reader:
            if "".join(row).strip():
                yield where, row
            where = f"{origin}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise DlmjaxError(f"{where}: not valid CSV ({error})") from None


_READERS = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
