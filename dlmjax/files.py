"""Where dlmjax keeps files, and how it writes them so that a crash leaves no half of one."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import xxhash

from dlmjax.errors import DlmjaxError, explaining

FORMAT_VERSION = 1

_SIGNATURE_BYTES = 2**16
_WRITTEN_FILE = ".dlmjax-files.json"


def cache_folder(name: str) -> Path:
    """A folder for things that can be made again, under `DLMJAX_CACHE` if that is set."""
    return Path(os.environ.get("DLMJAX_CACHE") or platformdirs.user_cache_dir("dlmjax")) / name


def writing(path: Path) -> contextlib.AbstractContextManager[None]:
    """Turn a full disk, or any other refusal by the system, into an error that names `path`."""
    return explaining(f"cannot write {path}", OSError)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It becomes `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_file(path: Path, content: bytes | str) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def refuse_foreign_file(path: Path, signature: bytes) -> None:
    """Refuse to replace a file that lacks, near its start, what dlmjax always writes there."""
    if path.exists():
        with writing(path), path.open("rb") as file:
            start = file.read(_SIGNATURE_BYTES)
        if start and signature not in start:
            raise _not_ours(path)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files into a folder that may hold a user's own. Refuses before it writes any.

    A hidden list of hashes tells the files that dlmjax wrote from those written or edited by hand.
    """
    listing, written = folder / _WRITTEN_FILE, {}
    with contextlib.suppress(DlmjaxError):  # without the list, no file counts as ours
        written = read_json(listing)
    for name, content in files.items():
        path, hashes = folder / name, [xxhash.xxh3_64_hexdigest(content)]
        if path.exists():
            with writing(path):
                hashes.append(xxhash.xxh3_64_hexdigest(path.read_bytes()))
            if hashes[1] != hashes[0] and hashes[1] not in str(written.get(name)):
                raise _not_ours(path)
        # Both are listed, so that a job that stops halfway can run again.
        written[name] = " ".join(hashes)
    write_json(listing, written)
    for name, content in files.items():
        write_file(folder / name, content)


def _not_ours(path: Path) -> DlmjaxError:
    return DlmjaxError(f"{path} exists and is not as dlmjax wrote it: move it, or write elsewhere")


def remove_partial_files(folder: Path) -> None:
    """What killed jobs left half written. Subfolders may be another job's, and are left alone."""
    for partial in folder.glob(".*.????????.partial"):
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def lock_folder(
    folder: Path, marker: str | None = None, wait: bool = False, beside: str | None = None
) -> Iterator[None]:
    """Make the folder if need be, and keep other jobs out of it.

    `marker` is the file that this kind of job writes first: other content without it is refused,
    but for another job's subfolder named `beside`.
    """
    # Hidden files are the lock, or what a job that died before its first write left behind.
    content = (path for path in folder.glob("[!.]*") if path.name != beside)
    if marker and any(content) and not (folder / marker).exists():
        raise DlmjaxError(f"{folder} is not empty and has no {marker}: choose another folder")
    lock = filelock.FileLock(folder / ".lock", blocking=wait, thread_local=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise DlmjaxError(f"another job is writing to {folder}") from None
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()


def read_text(path: Path) -> str:
    try:
        with explaining(f"cannot read {path}", OSError):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise DlmjaxError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    with explaining(f"cannot read {path}", OSError, ValueError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise DlmjaxError(f"cannot read {path}: it should hold a JSON object")
    return content


def check_format(content: Mapping[str, Any], origin: Path) -> None:
    """Refuse a record that a later version wrote, or that dlmjax did not write."""
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DlmjaxError(f"{origin} has format version {version}: upgrade dlmjax to open it")
    if version != FORMAT_VERSION:
        raise DlmjaxError(f"{origin} was not written by dlmjax: it has no valid format_version")


def changed(folder: Path, what: str) -> DlmjaxError:
    return DlmjaxError(f"{folder} holds a run with different {what}; choose another folder")


def refuse_changes(folder: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to resume a job under other settings. One that is absent equals None."""

    def brief(value: Any) -> str:
        text = repr(value)
        return text if len(text) <= 48 else f"{text[:22]}...{text[-22:]}"

    if differences := [
        f"{name} ({brief(then.get(name))} then, {brief(now.get(name))} now)"
        for name in {**now, **then}
        if then.get(name) != now.get(name)
    ]:
        raise changed(folder, " and ".join(differences))


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_file(path, json.dumps(content, indent=2) + "\n")
