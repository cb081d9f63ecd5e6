"""A rule's parameters in a folder: an Orbax checkpoint, and their hash."""

import os
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from dlmjax.errors import DlmjaxError, explaining
from dlmjax.files import FORMAT_VERSION, check_format, lock_folder, read_json, write_json, writing
from dlmjax.models.orbax_store import read_arrays
from dlmjax.sampling.protocol import params_hash

INFO_FILE = "rule.json"


def save_params(params: Any, folder: str | os.PathLike[str]) -> None:
    """Earlier parameters stay readable until the new ones are whole."""
    folder, arrays = Path(folder).expanduser().absolute(), _by_name(params)
    if not arrays:
        raise DlmjaxError("the rule has no params to save")
    info = {"format_version": FORMAT_VERSION, "hash": params_hash(arrays)}
    path = folder / f"params-{info['hash']}"
    with lock_folder(folder, INFO_FILE), writing(folder):
        if not (folder / INFO_FILE).exists():
            write_json(folder / INFO_FILE, info)
        try:
            _read(path)
        except DlmjaxError:  # not saved yet, or damaged
            with ocp.PyTreeCheckpointer() as checkpointer:
                checkpointer.save(path, arrays, force=True)
        write_json(folder / INFO_FILE, info)
        for earlier in folder.glob("params-????????"):
            if earlier != path:
                shutil.rmtree(earlier)


def load_params(like: Any, folder: str | os.PathLike[str]) -> Any:
    folder = Path(folder).expanduser().absolute()
    check_format(info := read_json(folder / INFO_FILE), folder / INFO_FILE)
    arrays = _read(folder / f"params-{info.get('hash')}")
    wanted = _by_name(like)
    for name in sorted({*arrays, *wanted}):
        saved, own = (each[name].shape if name in each else "absent" for each in (arrays, wanted))
        if saved != own:
            raise DlmjaxError(f"{name} is {saved} in {folder}, and {own} in the rule")
    # Python's numbers come back as they were, so that the rule's label does too.
    pairs = zip((arrays[name] for name in wanted), jax.tree.leaves(like), strict=True)
    leaves = [
        x.item() if isinstance(own, int | float) and x.itemsize == 8 else x for x, own in pairs
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _read(path: Path) -> dict[str, np.ndarray]:
    with explaining(f"the parameters in {path} are damaged", ValueError):
        arrays = read_arrays(path)
        if path.name != f"params-{params_hash(arrays)}":
            raise ValueError("they fail their checksum")
    return arrays


def _by_name(params: Any) -> dict[str, np.ndarray]:
    return {
        "params." + jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(params)
    }
