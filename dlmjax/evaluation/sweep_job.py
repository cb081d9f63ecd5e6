"""Running a checked sweep into its folder, computing only the rows that are missing."""

import base64
import contextlib
import dataclasses
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool

from dlmjax.data.items import KEY, OPTIONS, stable_hash
from dlmjax.evaluation.answers import answer_step_share, parse_choice
from dlmjax.evaluation.forcing import Forcer
from dlmjax.evaluation.results import Results
from dlmjax.evaluation.store import RunStore
from dlmjax.models.devices import describe_hardware
from dlmjax.models.distributed import exchange, is_leader, require_same, together, wait_for_all
from dlmjax.models.model import Model
from dlmjax.sampling.cells import most_tokens
from dlmjax.sampling.engine import Engine, is_end
from dlmjax.sampling.generation import response_text
from dlmjax.sampling.sampler import Sampler
from dlmjax.terminal import notice, progress_bar

Missing = Bool[np.ndarray, "items cells"]

# All cells finish one wave of items before the next, so a stopped run still compares cells on a
# fair sample. Waves grow, because each ends with batches that are not full.
_FIRST_WAVE, _LARGEST_WAVE = 256, 2048


@dataclasses.dataclass(frozen=True)
class SweepJob:
    model: Model
    items: pd.DataFrame
    prompts: list[np.ndarray]
    cells: list[Sampler]
    seed: int
    identity: dict[str, Any]
    """Whatever determines the results, besides the model's weights, the items and the cells."""
    notes: dict[str, Any]

    def run(self, out: Path, batch_size: int | None = None, progress: bool = True) -> Results:
        with together(), contextlib.ExitStack() as stack:
            identity = {"model": self.model.checkpoint.fingerprint} | self.identity
            prompts = zlib.crc32(np.concatenate(self.prompts).data)
            require_same(stable_hash(identity, prompts, *self.cells))
            # The leader checks and locks the folder before the other processes touch it.
            if not is_leader():
                wait_for_all()
            store = stack.enter_context(self._open(out, identity))
            if is_leader():
                wait_for_all()
            missing = self._share_of_work(store, progress)
            if missing.any():
                self._compute(store, missing, batch_size, progress and is_leader())
            store.flush()
            wait_for_all()
            gathers = is_leader() and jax.process_count() > 1
            if gathers and store.missing(self.items, self.cells).any():
                raise store.not_shared()
            return store.finish()

    def _open(
        self, out: Path, identity: dict[str, Any]
    ) -> contextlib.AbstractContextManager[RunStore]:
        return RunStore.open(
            out,
            identity=identity,
            items=self.items,
            cells=self.cells,
            notes=self.notes,
            hardware=describe_hardware(),
            leader=is_leader(),
        )

    def _share_of_work(self, store: RunStore, progress: bool) -> Missing:
        """Deal out the items that the leader finds unfinished, whoever began them."""
        packed = b""
        if is_leader():
            missing = store.missing(self.items, self.cells)
            packed = zlib.compress(missing.tobytes())
            if progress:
                notice(
                    f"{store.folder}: {missing.sum():,} of {missing.size:,} responses to generate "
                    f"(items × cells = {len(self.items):,} × {len(self.cells)})"
                )
        agreed = zlib.decompress(base64.b64decode(exchange(base64.b64encode(packed).decode())[0]))
        missing = np.frombuffer(agreed, bool).reshape(len(self.items), len(self.cells))
        turn = missing.any(axis=1).cumsum() % jax.process_count()
        return missing & (turn == jax.process_index())[:, None]

    def _compute(
        self, store: RunStore, missing: Missing, batch_size: int | None, progress: bool
    ) -> None:
        engine = Engine(self.model.network, self.model.mesh, batch_size)
        typical = int(np.mean([len(ids) for ids in self.prompts]))
        cost = np.array(
            [most_tokens(cell, typical, self.model.config.family) for cell in self.cells]
        )
        with progress_bar("Sweeping", float(missing.sum(axis=0) @ cost), progress) as advance:
            for wave in _waves(np.flatnonzero(missing.any(axis=1)), self.model.mesh.size):
                for cell, row in self._rows(engine, wave, missing[wave]):
                    store.add(row)
                    advance(cost[cell])

    def _rows(
        self, engine: Engine, wave: np.ndarray, wanted: Missing
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        items = self.items.iloc[wave]
        keys, options = items[KEY].to_dict("records"), items[OPTIONS].to_numpy().tolist()
        names = [f"{key['category']} {key['example_id']}" for key in keys]
        prompts = [self.prompts[index] for index in wave]
        settings = [cell.as_dict() for cell in self.cells]
        longest = max(map(len, prompts)) + max(cell.window for cell in self.cells)
        forcer = Forcer(self.model, longest)
        failed: list[tuple[int, dict[str, Any], np.ndarray]] = []

        def settle_failures() -> Iterator[tuple[int, dict[str, Any]]]:
            choices = forcer.choices([ids for *_, ids in failed]) if failed else []
            for (cell, row, _), choice in zip(failed, choices, strict=True):
                yield cell, row | {"forced_choice": choice}
            failed.clear()

        for response in engine.run(prompts, self.cells, names, self.seed, wanted):
            text = response_text(self.model, response.tokens)
            row = keys[response.prompt] | settings[response.cell]
            row |= {
                "text": text,
                "choice": parse_choice(text, options[response.prompt]),
                "forwards": response.forwards,
                "tokens_run": response.tokens_run,
            }
            is_word = ~is_end(response.tokens, self.model.config)
            words = response.tokens[is_word]
            if row["choice"] is not None:
                steps = response.commit_step[is_word].tolist()
                row["answer_step_share"] = answer_step_share(
                    self.model.tokenizer.pieces(words), steps
                )
            if row["choice"] is not None or not forcer.is_possible:
                yield response.cell, row
                continue
            failed.append((response.cell, row, np.concatenate([prompts[response.prompt], words])))
            if len(failed) >= forcer.batch_size:
                yield from settle_failures()
        yield from settle_failures()


def _waves(items: np.ndarray, devices: int) -> Iterator[np.ndarray]:
    size = _FIRST_WAVE * devices
    while len(items):
        # A remainder smaller than this wave joins it.
        count = len(items) if len(items) < 2 * size else size
        yield items[:count]
        items, size = items[count:], min(2 * size, _LARGEST_WAVE * devices)
