"""Rows from JSON, JSON Lines, CSV and Parquet, in chunks whose index says where each came from."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dlmjax.errors import DlmjaxError

CHUNK_ROWS = 20_000
CHUNK_BYTES = 1 << 22

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_FIRST_ENTRY = re.compile(r"\s*\[\s*")
_NEXT_ENTRY = re.compile(r"\s*,\s*")
_LIST_END = re.compile(r"\s*\]")
_DECODER = json.JSONDecoder()


class _Row(NamedTuple):
    where: str
    values: Any
    size: int


def raw_chunks(source: Path | pd.DataFrame, known: Sequence[str]) -> Iterator[pd.DataFrame]:
    """Every column of `source`. `known` are the names by which a CSV's header is found."""
    if isinstance(source, pd.DataFrame):
        for start in range(0, len(source), CHUNK_ROWS):
            yield _number_rows(source.iloc[start : start + CHUNK_ROWS], "DataFrame", start)
        return
    if (reader := _READERS.get(source.suffix.lower())) is None:
        raise DlmjaxError(f"cannot read {source}: its name should end in {', '.join(_READERS)}")
    try:
        yield from reader(source, known)
    except UnicodeDecodeError:
        line = _first_undecodable_line(source)
        raise DlmjaxError(f"{source}, line {line}: not UTF-8; save the file as UTF-8") from None
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise DlmjaxError(f"cannot read {source}: {cause}") from error


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _first_undecodable_line(path: Path) -> int:
    with path.open("rb") as file:
        whole = itertools.takewhile(
            lambda line: line.decode(errors="ignore").encode() == line, file
        )
        return 1 + sum(1 for _ in whole)


def _number_rows(table: pd.DataFrame, origin: object, start: int) -> pd.DataFrame:
    table = table.reset_index(drop=not any(table.index.names), allow_duplicates=True)
    places = [f"{origin}, row {start + n + 1}" for n in range(len(table))]
    return table.set_axis(places).dropna(how="all")


def _in_chunks(rows: Iterable[_Row], header: list[str] | None = None) -> Iterator[pd.DataFrame]:
    chunk, size = {}, 0
    for row in rows:
        chunk[row.where], size = row.values, size + row.size
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_BYTES:
            yield pd.DataFrame(list(chunk.values()), list(chunk), header, dtype=object)
            chunk, size = {}, 0
    yield pd.DataFrame(list(chunk.values()), list(chunk), header, dtype=object)


def _read_parquet(path: Path, known: Sequence[str]) -> Iterator[pd.DataFrame]:
    # pandas saves an index that counts up as a range, which no batch of rows holds.
    index, start = pd.read_parquet(path, columns=[]).index, 0
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        size = sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))
        rows = min(CHUNK_ROWS, 1 + CHUNK_BYTES * file.metadata.num_rows // max(size, 1))
        for batch in file.iter_batches(rows, use_threads=False):
            table = batch.to_pandas()
            if any(index.names):
                table.index = index[start : start + len(table)]
            yield _number_rows(table, path, start)
            start += len(table)


def _read_json_lines(path: Path, known: Sequence[str]) -> Iterator[pd.DataFrame]:
    with path.open(encoding="utf-8-sig") as file:
        yield from _in_chunks(_json_lines(file))


def _json_lines(file: TextIO) -> Iterator[_Row]:
    for number, line in enumerate(file, 1):
        if line.isspace():
            continue
        where = f"{file.name}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise DlmjaxError(f"{where}: not one whole JSON object ({cause})") from None
        if not isinstance(record, dict):
            raise DlmjaxError(f"{where}: each line should be a JSON object")
        yield _Row(where, record, len(line))


def _read_json(path: Path, known: Sequence[str]) -> Iterator[pd.DataFrame]:
    """One list of objects, or JSON Lines: both get saved as .json."""
    with path.open(encoding="utf-8-sig") as file:
        is_list = file.read(CHUNK_BYTES).lstrip().startswith("[")
        file.seek(0)
        for chunk in _in_chunks(_json_list(file) if is_list else _json_lines(file)):
            yield chunk.dropna(how="all") if is_list else chunk


def _json_list(file: TextIO) -> Iterator[_Row]:
    """The objects of a list one by one, since `json.load` would hold the whole file."""
    text, at, count = file.read(CHUNK_BYTES), 0, 0
    while not _LIST_END.match(text, at):
        where = f"{file.name}, row {count + 1}"
        try:
            if not (before := (_NEXT_ENTRY if count else _FIRST_ENTRY).match(text, at)):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            if not count and text.startswith("]", before.end()):
                return
            record, end = _DECODER.raw_decode(text, before.end())
        except (ValueError, RecursionError) as error:
            # The entry may go on in the part of the file that is still unread.
            if not (more := file.read(max(CHUNK_BYTES, len(text) - at))):
                cause = getattr(error, "msg", error)
                raise DlmjaxError(f"{where}: not valid JSON ({cause})") from None
            text, at = text[at:] + more, 0
            continue
        if not isinstance(record, dict):
            raise DlmjaxError(f"{file.name} should hold a list of JSON objects")
        yield _Row(where, record, end - at)
        at, count = end, count + 1
    if (text[at:] + file.read(CHUNK_BYTES)).strip() != "]":
        raise DlmjaxError(f"{file.name} is not valid JSON: something follows its list")


def _read_csv(path: Path, known: Sequence[str]) -> Iterator[pd.DataFrame]:
    with path.open(encoding="utf-8-sig") as file:
        first = list(itertools.islice(file, _TITLE_ROWS))
        start, separator = _find_header(path, first, known)
        rows = _csv_rows(path, itertools.chain(first[start:], file), start, separator)
        header = next(rows).values
        yield from _in_chunks((_fit_to_header(row, len(header)) for row in rows), header)


def _fit_to_header(row: _Row, width: int) -> _Row:
    if len(row.values) < width or "".join(row.values[width:]).strip():
        raise DlmjaxError(f"{row.where}: {len(row.values)} fields under a header of {width}")
    del row.values[width:]
    return row


def _find_header(path: Path, lines: list[str], known: Sequence[str]) -> tuple[int, str]:
    """The first line that names two known columns, or else one, and its separator."""
    candidates = list(itertools.product(enumerate(lines), _SEPARATORS))
    for least, ((index, line), separator) in itertools.product([2, 1], candidates):
        if sum(plain_name(name.strip('" \n')) in known for name in line.split(separator)) >= least:
            return index, separator
    raise DlmjaxError(f"{path} has no header line with column names such as {', '.join(known[:2])}")


def _csv_rows(path: Path, lines: Iterable[str], start: int, separator: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    origin = str(path)
    where = f"{origin}, line {start + 1}"
    try:
        for row in reader:
            if content := "".join(row).strip():
                yield _Row(where, row, len(content))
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
