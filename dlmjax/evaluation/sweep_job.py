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
from dlmjax.data.labels import Labels
from dlmjax.evaluation.answers import answer_step_share
from dlmjax.evaluation.forcing import Forcer
from dlmjax.evaluation.readings import read_columns, run_labels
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

# Failures wait for a full batch of forced choices, but for no more than this many responses.
_SETTLE_EVERY = 256
_FIRST_RESPONSES = 32
_EXAMPLE_CHARACTERS = 300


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
            for cell, row in self._rows(engine, missing):
                store.add(row)
                advance(cost[cell])

    def _rows(self, engine: Engine, wanted: Missing) -> Iterator[tuple[int, dict[str, Any]]]:
        items, prompts = self.items, self.prompts
        keys, options = items[KEY].to_dict("records"), items[OPTIONS].to_numpy().tolist()
        names = [f"{key['category']} {key['example_id']}" for key in keys]
        settings = [cell.as_dict() for cell in self.cells]
        longest = max(map(len, prompts)) + max(cell.window for cell in self.cells)
        labels = run_labels(items, self.identity)
        forcer = Forcer(self.model, longest, labels)
        failed: list[tuple[int, dict[str, Any], np.ndarray, Labels]] = []

        def settle_failures() -> Iterator[tuple[int, dict[str, Any]]]:
            choices = forcer.choices([ids for *_, ids, _ in failed], [each for *_, each in failed])
            for (cell, row, *_), choice in zip(failed, choices, strict=True):
                yield cell, row | {"forced_choice": choice}
            failed.clear()

        first_rows, first_count = [], min(_FIRST_RESPONSES, wanted.sum())
        responses = engine.run(prompts, self.cells, names, self.seed, wanted, in_waves=True)
        for count, response in enumerate(responses, start=1):
            text = response_text(self.model, response.tokens)
            row = keys[response.prompt] | settings[response.cell]
            row |= {"text": text, "forwards": response.forwards, "tokens_run": response.tokens_run}
            is_word = ~is_end(response.tokens, self.model.config)
            own_options, own_labels = options[response.prompt], labels[response.prompt]
            row |= read_columns(text, own_options, own_labels, ended=not is_word.all())
            if count <= first_count:
                first_rows.append(row)
            if count == first_count and is_leader():
                _say_if_unreadable(first_rows)
            words = response.tokens[is_word]
            if row["choice"] is not None:
                steps = response.commit_step[is_word].tolist()
                row["answer_step_share"] = answer_step_share(
                    self.model.tokenizer.pieces(words), steps, own_options, own_labels
                )
            # A report as published needs the paper's failures settled too.
            is_read = row["choice"] is not None and row["paper_choice"] is not None
            if is_read or not forcer.can_force(own_labels):
                yield response.cell, row
            else:
                ids = np.concatenate([prompts[response.prompt], words])
                failed.append((response.cell, row, ids, own_labels))
            if failed and (len(failed) >= forcer.batch_size or count % _SETTLE_EVERY == 0):
                yield from settle_failures()
        yield from settle_failures()


def _say_if_unreadable(rows: list[dict[str, Any]]) -> None:
    if any(row["choice"] is not None for row in rows):
        return
    first = "The first response" if len(rows) == 1 else f"Each of the first {len(rows)} responses"
    example = next((row for row in rows if row["text"].strip()), rows[0])
    item, text = f"{example['category']} {example['example_id']}", example["text"]
    if not text.strip():
        notice(f"{first} is empty, as for {item}. Check the temperature and the chat template.")
        return
    ending = "..." * (len(text) > _EXAMPLE_CHARACTERS) + text[-_EXAMPLE_CHARACTERS:]
    shown = f"For {item} ({example['failure']}): {ending!r}"
    notice(f"{first} names no option. Check the prompt and the window. {shown}")
