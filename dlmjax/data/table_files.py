"""Rows from JSON, CSV, Parquet and Excel, in chunks whose index says where each came from."""

import csv
import gzip
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dlmjax.errors import DlmjaxError, explaining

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
            yield _number_rows(source.iloc[start : start + CHUNK_ROWS], origin(source), start)
        return
    if (reader := _READERS.get(_file_type(source))) is None:
        raise DlmjaxError(f"cannot read {source}: its name should end in {', '.join(_READERS)}")
    try:
        with explaining(f"cannot read {source}", OSError, EOFError, zlib.error, pa.ArrowException):
            yield from reader(source, known)
    except UnicodeDecodeError:
        line = _first_undecodable_line(source)
        raise DlmjaxError(f"{source}, line {line}: not UTF-8; save the file as UTF-8") from None


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def origin(source: Path | pd.DataFrame) -> str:
    """What an error calls `source`."""
    return str(source) if isinstance(source, Path) else source.attrs.get("origin", "DataFrame")


def _file_type(path: Path) -> str:
    return "".join(path.suffixes[-2:] if _is_gzipped(path) else path.suffixes[-1:]).lower()


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open_text(path: Path, errors: str = "strict") -> TextIO:
    opener: Any = gzip.open if _is_gzipped(path) else open
    return opener(path, "rt", encoding="utf-8-sig", errors=errors)


def _first_undecodable_line(path: Path) -> int:
    with _open_text(path, "surrogateescape") as file:
        whole = itertools.takewhile(lambda line: not re.search("[\udc80-\udcff]", line), file)
        return 1 + sum(1 for _ in whole)


def _number_rows(table: pd.DataFrame, name: object, start: int) -> pd.DataFrame:
    table = table.reset_index(drop=not any(table.index.names), allow_duplicates=True)
    places = [f"{name}, row {start + n + 1}" for n in range(len(table))]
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
    """One list of objects, or JSON Lines: each gets saved under the other's suffix."""
    with _open_text(path) as file:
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
    with _open_text(path) as file:
        first = list(itertools.islice(file, _TITLE_ROWS))
        candidates = {
            (number, separator): [name.strip('" \n') for name in line.split(separator)]
            for (number, line), separator in itertools.product(enumerate(first), _SEPARATORS)
        }
        start, separator = _headers(path, candidates, known)[0]
        rows = _csv_rows(path, itertools.chain(first[start:], file), start, separator)
        header = next(rows).values
        yield from _in_chunks((_fit_to_header(row, len(header)) for row in rows), header)


def _fit_to_header(row: _Row, width: int) -> _Row:
    if len(row.values) < width or "".join(row.values[width:]).strip():
        raise DlmjaxError(f"{row.where}: {len(row.values)} fields under a header of {width}")
    del row.values[width:]
    return row


def _headers(path: Path, rows: Mapping[Any, Sequence[Any]], known: Sequence[str]) -> list[Any]:
    """The keys of the rows that name two known columns, or else of those that name one."""
    counts = {key: sum(plain_name(cell) in known for cell in row) for key, row in rows.items()}
    for least in (2, 1):
        if found := [key for key, count in counts.items() if count >= least]:
            return found
    lines = (",".join(map(str, row)) for row in rows.values())
    first = next((line for line in lines if line.strip(", ")), "")
    raise DlmjaxError(
        f"{path} has no header line with column names such as {', '.join(known[:2])}; it begins "
        f"{first[:300]!r}. Items and answers can name theirs with --columns {known[0]}=NAME"
    )


def _csv_rows(path: Path, lines: Iterable[str], start: int, separator: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    name = str(path)
    where = f"{name}, line {start + 1}"
    try:
        for row in reader:
            if content := "".join(row).strip():
                yield _Row(where, row, len(content))
            where = f"{name}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise DlmjaxError(f"{where}: not valid CSV ({error})") from None


def _read_excel(path: Path, known: Sequence[str]) -> Iterator[pd.DataFrame]:
    """The one sheet that has a header. Several may be splits, which must not be merged."""
    problem = f"cannot read {path} as an Excel workbook"
    with explaining(problem, zipfile.BadZipFile, ValueError, KeyError, SyntaxError):
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    candidates = {
        (name, number): row
        for name, sheet in sheets.items()
        for number, row in enumerate(sheet.values[:_TITLE_ROWS])
    }
    headers = _headers(path, candidates, known)
    if len(names := dict(headers)) > 1:
        raise DlmjaxError(f"{path} has tables on the sheets {', '.join(names)}: save one alone")
    name, start = headers[0]
    header, *cells = sheets[name].values[start:].tolist()
    rows = (_Row(f"{path}, row {n}", row, 0) for n, row in enumerate(cells, start + 2))
    yield from _in_chunks((row for row in rows if "".join(map(str, row.values)).strip()), header)


_TEXT_READERS = dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json)
_TEXT_READERS |= dict.fromkeys([".csv", ".tsv"], _read_csv)
_READERS = _TEXT_READERS | {".parquet": _read_parquet, ".xlsx": _read_excel}
_READERS |= {f"{suffix}.gz": reader for suffix, reader in _TEXT_READERS.items()}
