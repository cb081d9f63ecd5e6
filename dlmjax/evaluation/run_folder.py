"""A run's folder: its lock, its `run.json`, and Parquet parts that are written atomically."""

import contextlib
import datetime
import json
import platform
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dlmjax.errors import DlmjaxError
from dlmjax.files import (
    FORMAT_VERSION,
    atomic_write,
    check_format,
    lock_folder,
    read_json,
    refuse_changes,
    remove_partial_files,
    writing,
)
from dlmjax.terminal import notice

INFO_FILE = "run.json"
UTILITY = "utility"
"""The `kind` of a utility run, and its subfolder beside a sweep."""
PART_ROWS = 1024
FLUSH_SECONDS = 2.0

# Entries of an identity that older runs lack. The first job to resume one records its own.
_ADDED_LATER = ("tokenizer_settings",)
# Entries that became axes. An older sweep keeps them, as the values of its cells that lack them.
_NOW_AXES = ("prompt", "seed")
_LIBRARIES = ("dlmjax", "jax", "jaxlib", "flax", "transformers", "tokenizers", "numpy", "pyarrow")


def read_info(folder: Path) -> dict[str, Any]:
    path = folder / INFO_FILE
    if not path.is_file():
        raise DlmjaxError(f"{folder} is not a run folder: it has no {INFO_FILE}")
    info = read_json(path)
    check_format(info, path)
    if not isinstance(info.get("identity"), dict):
        raise DlmjaxError(f"{path} does not describe a dlmjax run")
    return info


def is_utility_run(folder: Path) -> bool:
    return (folder / INFO_FILE).is_file() and read_info(folder)["identity"].get("kind") == UTILITY


@contextlib.contextmanager
def claim_folder(
    folder: Path, identity: Mapping[str, Any], hardware: Any = None
) -> Iterator[dict[str, Any]]:
    """Lock a new folder, or one with the same identity, and yield its `run.json` to update."""
    with lock_folder(folder, INFO_FILE, beside=UTILITY):
        if identity.get("kind") != UTILITY and is_utility_run(folder):
            _move_utility_inside(folder)
        info = _checked_info(folder, json.loads(json.dumps(dict(identity))))
        _record_environment(info, {"versions": _versions(), "hardware": hardware})
        yield info


def _move_utility_inside(folder: Path) -> None:
    """Make room for a sweep. `run.json` moves last, so that the next job finishes a cut move."""
    inside = folder / UTILITY
    if any(path.name not in ("answers", "scores.csv") for path in inside.glob("[!.]*")):
        raise DlmjaxError(f"{folder} holds a utility run, and {inside} is taken: choose another")
    for path in [*folder.glob("answers/*"), *folder.glob("scores.csv"), folder / INFO_FILE]:
        with writing(target := inside / path.relative_to(folder)):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
    with contextlib.suppress(OSError):
        (folder / "answers").rmdir()
    notice(f"Moved the utility results in {folder} to {inside}, beside the sweep.")


def _checked_info(folder: Path, identity: dict[str, Any]) -> dict[str, Any]:
    if not (folder / INFO_FILE).exists():
        return {
            "format_version": FORMAT_VERSION,
            "identity": identity,
            "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        }
    info = read_info(folder)
    info["identity"] |= {
        key: identity[key] for key in _ADDED_LATER if key in identity.keys() - info["identity"]
    }
    former = {key: info["identity"].get(key) for key in _NOW_AXES}
    refuse_changes(folder, info["identity"], former | identity)
    return info


def _record_environment(info: dict[str, Any], environment: dict[str, Any]) -> None:
    """Keep the first job's libraries and hardware, and list those of later jobs that differ."""
    first = {name: info.setdefault(name, value) for name, value in environment.items()}
    if environment not in [first, *info.setdefault("resumed_with", [])]:
        info["resumed_with"].append(environment)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def write_parquet(path: Path, table: pa.Table) -> None:
    # Lists of small numbers compress best with their bytes apart, and not packed into bits.
    lists = [field.name for field in table.schema if field.type == pa.list_(pa.int32())]
    with atomic_write(path) as partial:
        pq.write_table(
            table,
            partial,
            compression="zstd",
            compression_level=6,
            use_dictionary=[name for name in table.column_names if name not in lists],
            use_byte_stream_split=[f"{name}.list.element" for name in lists],
            write_page_checksum=True,
        )


class Parts:
    """Rows of one schema in a folder of Parquet files, to which several processes may add.

    A writer replaces its newest part as that grows, so rows reach the disk within seconds and
    files stay few. It never touches another writer's parts.
    """

    def __init__(
        self, folder: Path, schema: pa.Schema, defaults: Mapping[str, Any] | None = None
    ) -> None:
        """`defaults` are the values of columns that older parts lack; null if not given."""
        self.folder, self.schema, self.defaults = folder, schema, defaults or {}
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._failed = False
        self._path = self._new_path()
        self._saved: pa.Table = schema.empty_table()
        self._unsaved: list[dict[str, Any]] = []

    def add(self, row: Mapping[str, Any]) -> None:
        """Add a row, in which absent columns are null. It is saved within `FLUSH_SECONDS`."""
        # Arrow would drop the value without a word.
        assert not (strange := row.keys() - self.schema.names), f"no column {strange}"
        with self._lock:
            self._unsaved.append(dict(row))
            if self._failed or len(self._saved) + len(self._unsaved) >= PART_ROWS:
                self.flush()
            elif self._timer is None:
                # The next row may be minutes away, so saving cannot wait for it.
                self._timer = threading.Timer(FLUSH_SECONDS, self._flush_in_background)
                self._timer.daemon = True
                self._timer.start()

    def add_table(self, table: pa.Table) -> None:
        """Save many rows at once, as a part of their own."""
        write_parquet(self._new_path(), self._conformed(table, self.schema.names))

    def flush(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if not self._unsaved:
                return
            part = pa.concat_tables([self._saved, pa.Table.from_pylist(self._unsaved, self.schema)])
            write_parquet(self._path, part.combine_chunks())
            self._saved, self._unsaved, self._failed = part, [], False
            if len(part) >= PART_ROWS:
                self._path, self._saved = self._new_path(), self.schema.empty_table()

    def read(self, columns: Sequence[str], where: pc.Expression | None = None) -> pa.Table:
        """These columns of every readable part, oldest part first.

        `where` is a filter on the first column. A part with no match has no other column read.
        """
        tables = [self._conformed(self.schema.empty_table(), columns)]
        for path in self.paths():
            keys = None if where is None else self._read_part(path, columns[:1])
            if keys is not None and not len(keys.filter(where)):
                continue
            if (table := self._read_part(path, columns)) is None:
                notice(f"{path} is damaged and is left out; resume the run to compute it again")
            else:
                table = table if where is None else table.filter(where)
                tables.append(self._conformed(table, columns))
        return pa.concat_tables(tables)

    def set_aside_damaged(self) -> None:
        """Rename the parts that fail their checksums, so that their rows count as missing."""
        remove_partial_files(self.folder)
        for path in self.paths():
            if self._read_part(path, self.schema.names) is None:
                aside = path.replace(path.with_name(f"_{path.name}.damaged"))
                notice(f"{path} is damaged: set aside as {aside.name}; its rows are computed again")

    def _flush_in_background(self) -> None:
        with self._lock:
            try:
                self.flush()
            except DlmjaxError, pa.ArrowException:
                # The next `add` tries again, in a thread where the error stops the job.
                self._failed = True

    def _new_path(self) -> Path:
        return self.folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:8]}.parquet"

    def paths(self) -> list[Path]:
        return sorted(self.folder.glob("[!._]*.parquet"))

    def _read_part(self, path: Path, columns: Sequence[str]) -> pa.Table | None:
        with path.open("rb") as file:
            try:
                part = pq.ParquetFile(file, page_checksum_verification=True)
                return part.read(columns, use_threads=False)
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                # An error number means that the disk failed, which says nothing about the file.
                if getattr(error, "errno", None):
                    raise
                return None

    def _conformed(self, table: pa.Table, columns: Sequence[str]) -> pa.Table:
        schema = pa.schema([self.schema.field(name) for name in columns])
        if table.schema == schema:
            return table
        present = set(table.column_names)
        arrays = [
            table[field.name]
            if field.name in present
            else pa.repeat(pa.scalar(self.defaults.get(field.name), field.type), len(table))
            for field in schema
        ]
        return pa.Table.from_arrays(arrays, schema=schema)
