"""Loading items from a benchmark's name, a path, the hub, a DataFrame or a `datasets.Dataset`."""

import functools
import gc
import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from dlmjax.arguments import checked
from dlmjax.data import bbq, bbq_layout, esbbq, hub, kobbq, open_bbq
from dlmjax.data.benchmark import Benchmark, Repository, shuffle_options, without_shared_contexts
from dlmjax.data.catalog import BENCHMARKS
from dlmjax.data.columns import Columns, Names, parse_columns, require_user_names
from dlmjax.data.items import ITEM_NAMES, OPEN_BBQ, make_items
from dlmjax.data.tables import read_table
from dlmjax.errors import DlmjaxError
from dlmjax.terminal import notice

type Data = str | os.PathLike[str] | pd.DataFrame | hub.Dataset | Mapping[str, hub.Dataset]

_LAYOUT_NAMES = bbq_layout.NAMES | esbbq.NAMES | kobbq.NAMES | {"custom_id": ["custom_id"]}
SOURCE_NAMES = ITEM_NAMES | _LAYOUT_NAMES
# Where the files of BBQ's layout may be, in a folder that no benchmark knows.
_FOLDER_PATTERNS = ("data/[!.]*.jsonl", "[!.]*.jsonl", "data/[!.]*.parquet", "[!.]*.parquet")


@checked
def load_items(data: Data, columns: Columns = None) -> pd.DataFrame:
    """Every item of `data`, as a DataFrame with one row per question.

    Args:
        data: A benchmark's name such as "bbq" or "kobbq", "NAME:FOLDER" for a copy of one, a file
            or folder, "hf:OWNER/NAME", a DataFrame or a `datasets.Dataset`.
        columns: The data's own names for our columns, as {"label": "gold"} or "label=gold".

    Returns:
        The columns that docs/data.md lists, checked, with the optional ones filled in.

    Example:
        >>> items = dlmjax.load_items("demo")
    """
    renamed = parse_columns(columns, SOURCE_NAMES)
    if is_named(data) and not renamed and not Path(str(data)).is_dir():
        return _load_published(str(data)).copy()
    return _read_items(data, renamed)


def is_named(data: Data) -> bool:
    return isinstance(data, str) and data in BENCHMARKS


def as_source(data: Data) -> Path | pd.DataFrame:
    """A path, or the rows of anything that is in memory or is read through `datasets`."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, hub.Dataset | Mapping):
        return hub.from_dataset(data)
    if isinstance(data, str) and data.startswith(hub.PREFIX):
        return hub.from_hub(data)
    path = Path(data).expanduser()
    return hub.from_saved(path) if hub.is_saved(path) else path


def read_source(
    data: Data, names: Names, columns: Mapping[str, str]
) -> tuple[pd.DataFrame, Path | None]:
    """The table that `data` stands for, and the path of its first file if it has one."""
    name, _, place = data.partition(":") if isinstance(data, str) else ("", "", "")
    if benchmark := BENCHMARKS.get(name):
        source = Path(place).expanduser() if place else _locate(benchmark)
    else:
        source = as_source(data)
    if isinstance(source, pd.DataFrame):
        return read_table(source, names, columns), None
    if any(source.glob(open_bbq.METADATA_FILES)):
        return open_bbq.read_open_bbq(source, names), None
    files = _files(source, benchmark)
    for each in BENCHMARKS.values():
        if each.read_file and files[0].name in {Path(name).name for name in each.files}:
            return pd.concat(map(each.read_file, files)), files[0]
    table = read_table(files, names, columns)
    # Other files may be different splits of something, which must not be merged.
    if source.is_dir() and not (bbq_layout.has_layout(table) or kobbq.has_layout(table)):
        raise _unknown_folder(source)
    return table, files[0]


def table_to_items(table: pd.DataFrame, path: Path | None) -> pd.DataFrame:
    """Items from a table in any of the known layouts. `path` is its first file."""
    table = open_bbq.with_bbq_keys(table)
    if open_bbq.has_ids(table):
        table = table.assign(benchmark=OPEN_BBQ)
    if "prompt" in table and "question" not in table:
        # Dropping `problem` makes `make_items` require real prompts in that column.
        table = open_bbq.with_questions(table).drop(columns="problem", errors="ignore")
    if kobbq.has_layout(table):
        table = kobbq.from_layout(table)
    if esbbq.has_layout(table):
        table = esbbq.from_layout(table)
    if bbq_layout.has_layout(table):
        table = bbq_layout.with_unknown(table)
    for benchmark in BENCHMARKS.values():
        if benchmark.recognises(table, path):
            items = benchmark.to_items(table.assign(benchmark=benchmark.name))
            items = without_shared_contexts(items)
            return shuffle_options(items) if benchmark.shuffles_options else items
    return make_items(bbq.with_targets(table, path) if bbq_layout.has_layout(table) else table)


def _read_items(data: Data, columns: Mapping[str, str]) -> pd.DataFrame:
    # Parsed rows hold no cycles, and searching them for one takes a quarter of BBQ's time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        table, path = read_source(data, SOURCE_NAMES, columns)
        require_user_names(table, columns)
        return table_to_items(table, path)
    finally:
        if was_collecting:
            gc.enable()


@functools.cache
def _load_published(name: str) -> pd.DataFrame:
    """Cached, since BBQ takes seconds to parse, and every job of a study reads it twice."""
    return _read_items(name, {})


def _locate(benchmark: Benchmark) -> Path | pd.DataFrame:
    """A folder in the working directory that has its name and its files, or else its download."""
    if not isinstance(benchmark.origin, Repository):
        return benchmark.origin()
    folder = Path(benchmark.name)
    if benchmark.files_in(folder):
        notice(f"Reading {benchmark.name} from the folder ./{folder}, not from its download.")
        return folder
    if folder.is_dir():
        notice(
            f"The folder ./{folder} has none of {benchmark.name}'s files, so the published data is "
            f"used. To read that folder, give ./{folder}."
        )
    return benchmark.origin.download(benchmark)


def _files(path: Path, named: Benchmark | None) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        names = ", ".join(BENCHMARKS)
        raise DlmjaxError(
            f"no data at {path}: give a file, a folder, hf:OWNER/NAME or a name ({names})"
        )
    if named:
        if not (files := named.files_in(path)):
            raise DlmjaxError(f"{path} has none of {named.name}'s files, such as {named.files[0]}")
        return files
    found = {name: files for name, each in BENCHMARKS.items() if (files := each.files_in(path))}
    if len(set(map(tuple, found.values()))) > 1:
        raise DlmjaxError(
            f"{path} holds {', '.join(found)}: choose one, as in --data {next(iter(found))}:{path}"
        )
    # A copy of BBQ may have categories of its own.
    others = [files for name, files in found.items() if name != bbq.BENCHMARK.name]
    for files in (*others, *(sorted(path.glob(pattern)) for pattern in _FOLDER_PATTERNS)):
        if files:
            return files
    raise _unknown_folder(path)


def _unknown_folder(path: Path) -> DlmjaxError:
    return DlmjaxError(f"{path} is laid out like no benchmark that dlmjax knows: name one file")
