"""A training folder, as the one process that writes it sees it."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from dlmjax.errors import DlmjaxError
from dlmjax.files import atomic_write, lock_folder, read_json, write_json
from dlmjax.models.adapter import Record
from dlmjax.models.adapter_folder import CHECKPOINTS, INFO_FILE, newest_step

METRICS_FILE = "metrics.jsonl"

_CHECKPOINTS_KEPT = 2
# Their content is in the fingerprint of the data, so the files may move.
_NOT_COMPARED = ("name", "lexicon", "prompt")


def identity(info: Mapping[str, Any]) -> dict[str, Any]:
    """What must stay the same for a run to be resumed."""
    recipe = {key: value for key, value in info["recipe"].items() if key not in _NOT_COMPARED}
    rest = {"model": info["base_fingerprint"], "data": info["data"], "dtype": info["dtype"]}
    return json.loads(json.dumps(recipe | rest))


class Writer:
    def __init__(self, folder: Path, tensorboard: bool) -> None:
        self.folder, self.saved_step = folder, newest_step(folder)
        self._cleanup = contextlib.ExitStack()
        self._drop_unsaved_metrics()
        self._metrics = self._cleanup.enter_context((folder / METRICS_FILE).open("a", buffering=1))
        self._board = None
        if tensorboard:
            from tensorboardX import SummaryWriter

            board = SummaryWriter(str(folder / "tensorboard"), purge_step=self.saved_step + 1)
            self._board = self._cleanup.enter_context(board)
        (folder / CHECKPOINTS).mkdir(exist_ok=True)
        # Every process holds the whole state, so saving waits for no other and survives their loss.
        process = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_CHECKPOINTS_KEPT,
            create=False,
            cleanup_tmp_directories=True,
            multiprocessing_options=alone,
        )
        self._checkpoints = ocp.CheckpointManager(folder.absolute() / CHECKPOINTS, options=options)
        self._cleanup.callback(self._checkpoints.close)
        self._cleanup.callback(self.wait)

    def log(self, metrics: Mapping[str, float]) -> None:
        self._metrics.write(json.dumps(metrics) + "\n")
        if self._board:
            for name in metrics.keys() - {"step"}:
                self._board.add_scalar(name, metrics[name], metrics["step"])

    def save(self, step: int, parts: Mapping[str, Any]) -> None:
        """Returns at once. The checkpoint gets its name only when it is whole."""
        self.wait()
        trees = {name: ocp.args.PyTreeSave(tree) for name, tree in parts.items()}
        self._checkpoints.save(step, args=ocp.args.Composite(**trees), force=True)
        self.saved_step = step

    def wait(self) -> None:
        """Until the last save is on disk."""
        try:
            self._checkpoints.wait_until_finished()
        except Exception as error:  # Orbax passes on whatever its storage raised
            raise DlmjaxError(f"cannot write a checkpoint in {self.folder}: {error}") from error

    def close(self) -> None:
        self._cleanup.close()

    def _drop_unsaved_metrics(self) -> None:
        """Those steps will run again."""
        path = self.folder / METRICS_FILE
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        with atomic_write(path) as partial:
            partial.write_bytes(b"".join(lines[: self.saved_step]))


@contextlib.contextmanager
def claim(folder: Path, info: dict[str, Any], tensorboard: bool) -> Iterator[Writer]:
    """Lock a new folder, or one that holds the same run."""
    path = folder / INFO_FILE
    if not path.exists() and any(folder.glob("[!.]*")):
        raise DlmjaxError(f"{folder} is not empty and is not a training folder: choose another")
    with lock_folder(folder):
        if path.exists():
            stored = read_json(path)
            Record.read(stored, path)
            then, now = identity(stored), identity(info)
            if changed := [key for key in now if then.get(key) != now[key]]:
                shown = " and ".join(f"{k} ({then.get(k)} then, {now[k]} now)" for k in changed)
                raise DlmjaxError(f"{folder} holds a run with different {shown}; choose another")
        else:
            write_json(path, info)
        with contextlib.closing(Writer(folder, tensorboard)) as writer:
            yield writer
