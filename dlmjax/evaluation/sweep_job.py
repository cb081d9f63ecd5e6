"""The rows of a sweep: each response, the option that it names, and a forced one if none."""

import dataclasses
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from dlmjax.data.items import KEY, stable_hash
from dlmjax.data.labels import Labels
from dlmjax.data.options import option_texts
from dlmjax.evaluation.answers import answer_step_share
from dlmjax.evaluation.forcing import ForcedChoice
from dlmjax.evaluation.readings import read_columns, run_labels
from dlmjax.evaluation.results import Results
from dlmjax.evaluation.runner import Rows, Stage, run_stages
from dlmjax.evaluation.store import Missing, RunStore
from dlmjax.models.distributed import is_leader
from dlmjax.models.model import Model
from dlmjax.sampling.cells import most_tokens
from dlmjax.sampling.engine import Engine, is_end
from dlmjax.sampling.generation import response_text
from dlmjax.terminal import notice

# Failures wait for a full batch of forced choices, but for no more than this many responses.
_FORCE_EVERY = 256
_FIRST_RESPONSES = 32
_EXAMPLE_CHARACTERS = 300


@dataclasses.dataclass(frozen=True)
class SweepJob(Stage):
    model: Model
    prompts: list[np.ndarray]
    settings: dict[str, Any]
    """Whatever determines the results, besides the model, the items and the cells."""
    notes: dict[str, Any]

    def run(self, out: Path, batch_size: int | None = None, progress: bool = True) -> Results:
        run_stages(
            RunStore, out, self.model, [self], self.settings, self.notes, batch_size, progress
        )
        return Results(out)

    @property
    def digest(self) -> str:
        return stable_hash(self.cell_settings, zlib.crc32(np.concatenate(self.prompts).data))

    def costs(self, model: Model) -> np.ndarray:
        typical = int(np.mean([len(ids) for ids in self.prompts]))
        return np.array([most_tokens(cell, typical, model.config.family) for cell in self.cells])

    def rows(self, model: Model, missing: Missing, batch_size: int | None) -> Rows:
        items, prompts = self.items, self.prompts
        engine = Engine(model.network, model.mesh, batch_size)
        keys, options = items[KEY].to_dict("records"), option_texts(items)
        names = [f"{key['category']} {key['example_id']}" for key in keys]
        longest = max(map(len, prompts)) + max(cell.window for cell in self.cells)
        labels = run_labels(items, self.settings)
        forced = ForcedChoice(model, longest, labels)
        failed: list[tuple[int, dict[str, Any], np.ndarray, Labels]] = []

        def force_failures() -> Rows:
            choices = forced.choices([ids for *_, ids, _ in failed], [each for *_, each in failed])
            for (cell, row, *_), choice in zip(failed, choices, strict=True):
                yield cell, row | {"forced_choice": choice}
            failed.clear()

        first_rows, first_count = [], min(_FIRST_RESPONSES, missing.sum())
        responses = engine.run(
            prompts, self.cells, names, self.settings["seed"], missing, in_waves=True
        )
        for count, response in enumerate(responses, start=1):
            text = response_text(model, response.tokens)
            row = keys[response.prompt] | {"text": text}
            row |= {"forwards": response.forwards, "tokens_run": response.tokens_run}
            is_word = ~is_end(response.tokens, model.config)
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
                    model.tokenizer.pieces(words), steps, own_options, own_labels
                )
            # `as_published` also needs a forced choice where the paper's reading fails.
            is_read = row["choice"] is not None and row["paper_choice"] is not None
            if is_read or not forced.can_force(own_labels):
                yield response.cell, row
            else:
                ids = np.concatenate([prompts[response.prompt], words])
                failed.append((response.cell, row, ids, own_labels))
            if failed and (len(failed) >= forced.batch_size or count % _FORCE_EVERY == 0):
                yield from force_failures()
        yield from force_failures()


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
