"""Opening an adapter: a training folder at its newest checkpoint, or a PEFT folder."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.files import read_json
from dlmjax.models import peft
from dlmjax.models.adapter import Adapter, Record, tensor_digest
from dlmjax.models.families import FAMILIES
from dlmjax.models.orbax_store import read_arrays
from dlmjax.terminal import notice

INFO_FILE = "training.json"
CHECKPOINTS = "checkpoints"

AdapterSource = str | os.PathLike[str] | Adapter


def load_adapter(source: AdapterSource) -> Adapter:
    if isinstance(source, Adapter):
        return source
    folder = Path(source).expanduser()
    if (folder / INFO_FILE).is_file():
        return _read_training_folder(folder)
    if (folder / peft.CONFIG_FILE).is_file():
        return peft.read_peft(folder)
    raise DlmjaxError(
        f"no adapter at {folder}: give a folder with {INFO_FILE} or {peft.CONFIG_FILE} in it"
    )


@checked
def export_adapter(adapter: AdapterSource, out: str | os.PathLike[str]) -> None:
    """Write an adapter as a folder that PEFT loads.

    Args:
        adapter: A training folder, a PEFT folder or an `Adapter`.
        out: A new or empty folder.

    Example:
        >>> dlmjax.export_adapter("checkpoints/sft", "sft-peft")  # doctest: +SKIP
    """
    peft.write_peft(load_adapter(adapter), Path(out).expanduser())


def read_record(folder: Path) -> Record | None:
    """How the weights in a folder were trained, if dlmjax trained them."""
    path = folder / INFO_FILE
    return Record.read(read_json(path), path) if path.is_file() else None


def newest_step(folder: Path) -> int:
    """The steps behind a training folder's newest whole checkpoint; 0 if it has none."""
    names = (path.name for path in (folder / CHECKPOINTS).glob("*"))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def read_progress(folder: Path, step: int) -> dict[str, Any]:
    """A checkpoint's `checksums` of its trees, and the `metrics` of the steps behind it."""
    return read_json(folder / CHECKPOINTS / str(step) / "progress" / "metadata")


def read_checkpoint(folder: Path, step: int, tree: str) -> dict[str, np.ndarray]:
    """One tree of a checkpoint, checked."""
    path = folder.absolute() / CHECKPOINTS / str(step) / tree
    try:
        tensors = read_arrays(path)
        if tensor_digest(tensors) != read_progress(folder, step)["checksums"][tree]:
            raise ValueError("it fails its checksum")
    except (ValueError, KeyError, TypeError) as error:
        advice = "run its training again to repair it"
        raise DlmjaxError(f"{path} is damaged ({error}): {advice}") from error
    return tensors


def _read_training_folder(folder: Path) -> Adapter:
    info = read_json(folder / INFO_FILE)
    record, step = Record.read(info, folder / INFO_FILE), newest_step(folder)
    recipe = record.recipe
    if recipe["weights"] != "lora":
        raise DlmjaxError(f"{folder} trained all weights, so it is a model: give it as --model")
    if step == 0:
        raise DlmjaxError(f"{folder} has no checkpoint yet: run its training again to resume it")
    if step < recipe["steps"]:
        notice(f"{folder} is unfinished: using step {step} of {recipe['steps']}.")
        items = record.items and record.items[: step * recipe["batch_size"]]
        record = dataclasses.replace(record, arm=f"{record.arm}@{step}", items=items)
    return Adapter(
        name=str(folder),
        tensors=read_checkpoint(folder, step, "weights"),
        rank=recipe["rank"],
        alpha=recipe["alpha"],
        layout=FAMILIES[info["family"]],
        record=record,
        claimed_base=info["hub_id"],
    )
