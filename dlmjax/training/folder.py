"""A training folder, as the one process that writes it sees it."""

import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
lazy from tensorboardX import SummaryWriter

from dlmjax.errors import DlmjaxError
from dlmjax.files import lock_folder, read_json, refuse_changes, write_file, write_json, writing
from dlmjax.models.adapter import Record, tensor_digest
from dlmjax.models.adapter_folder import (
    CHECKPOINTS,
    INFO_FILE,
    newest_step,
    read_checkpoint,
    read_progress,
)
from dlmjax.terminal import notice

METRICS_FILE = "metrics.jsonl"
TREES = ("weights", "optimizer")

_CHECKPOINTS_KEPT = 2
# Their content is in the fingerprint of the data, so the files may move.
_NOT_COMPARED = ("name", "lexicon", "prompt")


def identity(info: Mapping[str, Any]) -> dict[str, Any]:
    """What must stay the same for a run to be resumed.

    Unset settings are left out, so that a later version can add one and still match older runs.
    """
    recipe = {key: value for key, value in info["recipe"].items() if key not in _NOT_COMPARED}
    rest = {"model": info["base_fingerprint"], "data": info["data"], "dtype": info["dtype"]}
    settings = json.loads(json.dumps(recipe | rest))
    return {key: value for key, value in settings.items() if value is not None}


class Writer:
    """Opening it takes the folder back to its newest sound checkpoint."""

    def __init__(self, folder: Path, tensorboard: bool) -> None:
        self.folder, self.saved_step = folder, _newest_sound_step(folder)
        self._metrics = read_progress(folder, self.saved_step)["metrics"] if self.saved_step else []
        # Every process holds the whole state, so saving waits for no other and survives their loss.
        process = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_CHECKPOINTS_KEPT,
            create=False,
            cleanup_tmp_directories=True,
            multiprocessing_options=alone,
        )
        with self._saving():
            (folder / CHECKPOINTS).mkdir(exist_ok=True)
            self._checkpoints = ocp.CheckpointManager(
                folder.absolute() / CHECKPOINTS, options=options
            )
        write_file(
            folder / METRICS_FILE, "".join(json.dumps(step) + "\n" for step in self._metrics)
        )
        self._board = None
        if tensorboard:
            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=self.saved_step + 1)

    def log(self, metrics: Mapping[str, float]) -> None:
        self._metrics.append(metrics)
        path = self.folder / METRICS_FILE
        with writing(path), path.open("a") as log:
            log.write(json.dumps(metrics) + "\n")
        if self._board:
            for name in metrics.keys() - {"step"}:
                self._board.add_scalar(name, metrics[name], metrics["step"])

    def save(self, step: int, trees: Mapping[str, Any]) -> None:
        """Returns at once. The checkpoint gets its name only when it is whole."""
        self.wait()
        # Orbax would find out too, with a traceback for each array.
        size, disk = sum(x.nbytes for x in jax.tree.leaves(trees)), shutil.disk_usage(self.folder)
        if disk.total and disk.free < size:
            raise DlmjaxError(
                f"No space left in {self.folder} for a checkpoint of {size / 1e6:,.1f} MB"
            )
        checksums = {name: tensor_digest(tree) for name, tree in trees.items()}
        items: dict[str, Any] = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        items["progress"] = ocp.args.JsonSave({"checksums": checksums, "metrics": self._metrics[:]})
        with self._saving():
            self._checkpoints.save(step, args=ocp.args.Composite(**items), force=True)
        self.saved_step = step

    def wait(self) -> None:
        """Until the last save is on disk."""
        with self._saving():
            self._checkpoints.wait_until_finished()

    def close(self) -> None:
        if self._board:
            self._board.close()
        with self._saving():
            self._checkpoints.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on whatever its storage raised
            # TensorStore ends its messages with pages of detail in brackets.
            reason = re.sub(r" \[\w+='.*", "", str(error), flags=re.DOTALL)
            raise DlmjaxError(f"cannot write a checkpoint in {self.folder}: {reason}") from error


@contextlib.contextmanager
def claim(folder: Path, info: dict[str, Any], tensorboard: bool) -> Iterator[Writer]:
    """Lock a new folder, or one that holds the same run."""
    path = folder / INFO_FILE
    with lock_folder(folder, INFO_FILE):
        if path.exists():
            stored = read_json(path)
            Record.read(stored, path)
            refuse_changes(folder, identity(stored), identity(info))
        else:
            write_json(path, info)
        with contextlib.closing(Writer(folder, tensorboard)) as writer:
            yield writer


def _newest_sound_step(folder: Path) -> int:
    while step := newest_step(folder):
        try:
            for tree in TREES:
                read_checkpoint(folder, step, tree)
            break
        except DlmjaxError:
            path = folder / CHECKPOINTS / str(step)
            aside = path.rename(path.with_name(f"_{step}-{uuid.uuid4().hex[:8]}.damaged"))
            notice(f"{path} is damaged: set aside as {aside.name}; its steps are run again")
    return step
