"""Running sweeps and utility tasks into a folder, on one host or several."""

import abc
import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from dlmjax.data.items import stable_hash
from dlmjax.evaluation.results import NO_CELL
from dlmjax.evaluation.run_folder import INFO_FILE, read_info
from dlmjax.evaluation.store import Missing, RunStore, not_shared
from dlmjax.evaluation.time_limit import TimeLimit
from dlmjax.models.devices import describe_hardware
from dlmjax.models.distributed import exchange, is_leader, require_same, together, wait_for_all
from dlmjax.models.model import Model
from dlmjax.sampling.format1 import with_stored_labels
from dlmjax.sampling.sampler import Sampler
from dlmjax.terminal import notice, progress_bar

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Finished rows without their settings, each with the position of its cell."""


@dataclasses.dataclass(frozen=True)
class Stage(abc.ABC):
    """Items that are all answered in the same cells: a whole sweep, or one utility task."""

    name: str
    items: pd.DataFrame
    cells: list[Sampler]
    """Empty if the items are scored by likelihood."""
    time_limit: TimeLimit | None = dataclasses.field(default=None, kw_only=True)
    """If there is one, `rows` may end before all are done."""

    @property
    def cell_settings(self) -> list[dict[str, Any]]:
        return [sampler.as_dict() for sampler in self.cells] or [NO_CELL]

    @property
    def digest(self) -> str:
        """Processes that share a job must agree on this."""
        return stable_hash(self.cell_settings, *self.items.to_numpy().ravel())

    def costs(self, model: Model) -> np.ndarray:
        """The relative cost of a row in each cell, for the progress bar."""
        return np.ones(len(self.cell_settings))

    @abc.abstractmethod
    def rows(self, model: Model, missing: Missing, batch_size: int | None) -> Rows: ...

    def finish(self, store: RunStore) -> None:
        """Called in the leading process once every row is saved."""
        store.finish()

    def with_labels_of(self, folder: Path, vocab_size: int) -> Self:
        """The stage with its rules labelled as in `folder`, which may be from version 0.1."""
        stored = json.dumps(read_info(folder).get("cells")) if (folder / INFO_FILE).exists() else ""
        cells = [with_stored_labels(each, stored, vocab_size) for each in self.cells]
        return dataclasses.replace(self, cells=cells)


def run_stages(
    store_type: type[RunStore],
    folder: Path,
    model: Model,
    stages: Sequence[Stage],
    settings: Mapping[str, Any],
    notes: Mapping[str, Any],
    batch_size: int | None,
    progress: bool,
) -> None:
    """Compute the rows that `folder` lacks. `settings` join the model in the run's identity."""
    with together(), contextlib.ExitStack() as stack:
        identity = model_identity(model) | dict(settings)
        require_same(stable_hash(identity, *(stage.digest for stage in stages)))
        # The leader checks and locks the folder before the other processes touch it.
        if not is_leader():
            wait_for_all()
        stages = [stage.with_labels_of(folder, model.config.vocab_size) for stage in stages]
        opened = store_type.open(
            folder,
            identity=identity,
            items=pd.concat([stage.items for stage in stages], ignore_index=True),
            cells=[cell for stage in stages for cell in stage.cell_settings],
            notes={"model_name": model.label, **notes},
            hardware=describe_hardware(),
            leader=is_leader(),
            even=any(stage.time_limit for stage in stages),
        )
        store = stack.enter_context(opened)
        if is_leader():
            wait_for_all()
        for stage in stages:
            _run_stage(store, model, stage, batch_size, progress and is_leader())


def model_identity(model: Model) -> dict[str, Any]:
    return {
        "model": model.checkpoint.fingerprint,
        **model.tokenizer.identity,
        "end_tokens": model.config.end_ids,
        "adapter": model.adapter.fingerprint if model.adapter else None,
        "dtype": model.dtype.name,
    }


def _run_stage(
    store: RunStore, model: Model, stage: Stage, batch_size: int | None, progress: bool
) -> None:
    cells, missing = stage.cell_settings, _agreed_missing(store, stage, progress)
    own, added = _own_share(missing), 0
    if own.any():
        limit, cost = stage.time_limit, stage.costs(model)
        share_of_row, done, shown = cost / (own.sum(axis=0) @ cost.astype(float)), 0.0, 0.0
        with progress_bar(stage.name, 1, progress) as advance:
            for cell, row in stage.rows(model, own, batch_size):
                store.add(row | cells[cell])
                added, done = added + 1, done + share_of_row[cell]
                # The job ends with its work or with its time, whichever is used up first.
                share = max(done, limit.share_used if limit else 0)
                advance(share - shown)
                shown = share
            advance(1)
    store.flush()
    left = missing.sum() - sum(map(int, exchange(str(added))))
    if is_leader():
        if jax.process_count() > 1 and store.missing(stage.items, cells).sum() > left:
            raise not_shared(store.folder)
        stage.finish(store)


def _agreed_missing(store: RunStore, stage: Stage, progress: bool) -> Missing:
    """The rows that the leader finds missing."""
    packed, (items, cells) = b"", (len(stage.items), len(stage.cell_settings))
    if is_leader():
        missing = store.missing(stage.items, stage.cell_settings)
        packed = zlib.compress(missing.tobytes())
        if progress:
            notice(
                f"{store.folder}: {missing.sum():,} of {missing.size:,} responses to generate "
                f"(items × cells = {items:,} × {cells})"
            )
    agreed = zlib.decompress(bytes.fromhex(exchange(packed.hex())[0]))
    return np.frombuffer(agreed, bool).reshape(items, cells)


def _own_share(missing: Missing) -> Missing:
    """This process's rows, dealt out by item."""
    turn = missing.any(axis=1).cumsum() % jax.process_count()
    return missing & (turn == jax.process_index())[:, None]
