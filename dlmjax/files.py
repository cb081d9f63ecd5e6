"""Where dlmjax keeps files, and how it writes them so that a crash leaves no half of one."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from dlmjax.errors import DlmjaxError


def cache_folder(name: str) -> Path:
    """A folder for things that can be made again, under `DLMJAX_CACHE` if that is set."""
    return Path(os.environ.get("DLMJAX_CACHE") or platformdirs.user_cache_dir("dlmjax")) / name


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It becomes `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise DlmjaxError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other jobs out of it."""
    lock = filelock.FileLock(folder / ".lock", blocking=False, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise DlmjaxError(f"another job is writing to {folder}") from None
    except OSError as error:
        raise DlmjaxError(f"cannot write to {folder}: {error.strerror or error}") from error
    try:
        yield
    finally:
        lock.release()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DlmjaxError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise DlmjaxError(f"cannot read {path}: it should hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
