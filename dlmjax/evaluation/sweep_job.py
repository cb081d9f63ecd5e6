"""The rows of a sweep: each response, the option that it names, and a forced one if none."""

import dataclasses
import functools
import heapq
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dlmjax.data.items import KEY, positions, stable_hash
from dlmjax.data.labels import Labels
from dlmjax.data.options import option_texts
from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.answers import answer_step_share
from dlmjax.evaluation.even_sample import even_items, quartet_ranks
from dlmjax.evaluation.forcing import ForcedChoice
from dlmjax.evaluation.readings import read_columns, run_labels
from dlmjax.evaluation.response_templates import ResponseTemplate
from dlmjax.evaluation.results import END_TOKEN, Results
from dlmjax.evaluation.runner import Rows, Stage, run_stages
from dlmjax.evaluation.store import Missing, RunStore
from dlmjax.evaluation.time_limit import TimeLimit
from dlmjax.models.distributed import is_leader
from dlmjax.models.model import Model
from dlmjax.sampling.cells import most_tokens
from dlmjax.sampling.engine import Engine, Response, is_end
from dlmjax.sampling.generation import response_text
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.state import GIVEN
from dlmjax.terminal import notice

# Failures wait for a full batch of forced choices, but for no more than this many responses.
_FORCE_EVERY = 256
_FIRST_RESPONSES = 32
_EXAMPLE_CHARACTERS = 300
# Kept back from a time limit, to save, score, print and exit.
_FINISH_SECONDS, _FINISH_SECONDS_PER_ROW = 3.0, 2e-5


class Prompting(NamedTuple):
    """The items as they are put to the model under one prompt, system prompt and template."""

    texts: dict[str, str | None]
    """The values of those three axes."""
    prompts: list[np.ndarray]
    template: ResponseTemplate | None

    def fit(self, cells: list[Sampler]) -> list[Sampler]:
        return list(map(self.template.fit, cells)) if self.template else cells


@dataclasses.dataclass(frozen=True)
class SweepJob(Stage):
    """Its stored cells are each of `cells`, under each of `seeds`, under each of `promptings`."""

    model: Model
    promptings: list[Prompting]
    seeds: list[int]
    settings: dict[str, Any]
    """Whatever determines the results, besides the model, the items and the cells."""
    notes: dict[str, Any]

    def run(
        self,
        out: Path,
        batch_size: int | None = None,
        progress: bool = True,
        time_limit: TimeLimit | None = None,
    ) -> Results:
        job = dataclasses.replace(self, time_limit=time_limit)
        run_stages(RunStore, out, job.model, [job], job.settings, job.notes, batch_size, progress)
        results = Results(out)
        if time_limit and is_leader():
            _say_what_fitted(results, self.items)
        return results

    @property
    def cell_settings(self) -> list[dict[str, Any]]:
        axes = itertools.product(self.promptings, self.seeds, super().cell_settings)
        return [cell | prompting.texts | {"seed": seed} for prompting, seed, cell in axes]

    @property
    def digest(self) -> str:
        prompts = [zlib.crc32(np.concatenate(each.prompts).data) for each in self.promptings]
        return stable_hash(self.cell_settings, prompts)

    def costs(self, model: Model) -> np.ndarray:
        costs = []
        for each in self.promptings:
            typical, family = int(np.mean(list(map(len, each.prompts)))), model.config.family
            one_seed = [most_tokens(cell, typical, family) for cell in each.fit(self.cells)]
            costs += one_seed * len(self.seeds)
        return np.array(costs)

    def rows(self, model: Model, missing: Missing, batch_size: int | None) -> Rows:
        keys = self.items[KEY].to_dict("records")
        options = option_texts(self.items)
        labels = [run_labels(self.items, each.texts) for each in self.promptings]
        longest = max(
            max(map(len, each.prompts)) + max(cell.window for cell in each.fit(self.cells))
            for each in self.promptings
        )
        forced = ForcedChoice(model, longest, itertools.chain(*labels))
        failed: list[tuple[int, dict[str, Any], np.ndarray, Labels]] = []

        def force_failures() -> Rows:
            choices = forced.choices([ids for *_, ids, _ in failed], [each for *_, each in failed])
            for (cell, row, *_), choice in zip(failed, choices, strict=True):
                yield cell, row | {"forced_choice": choice}
            failed.clear()

        first_rows, first_count = [], min(_FIRST_RESPONSES, missing.sum())
        responses = self._in_rounds(model, missing, batch_size)
        for count, response in enumerate(responses, start=1):
            item, which = response.prompt, response.cell // (len(self.seeds) * len(self.cells))
            prompting, own_labels = self.promptings[which], labels[which][item]
            row = keys[item] | _read(model, response, prompting.template, options[item], own_labels)
            if count <= first_count:
                first_rows.append(row)
            if count == first_count and is_leader():
                _say_if_unreadable(first_rows)
            # `as_published` also needs a forced choice where the paper's reading fails.
            is_read = row["choice"] is not None and row["paper_choice"] is not None
            if is_read or not forced.can_force(own_labels):
                yield response.cell, row
            else:
                words = response.tokens[~is_end(response.tokens, model.config)]
                ids = np.concatenate([prompting.prompts[item], words])
                failed.append((response.cell, row, ids, own_labels))
            if failed and (len(failed) >= forced.batch_size or count % _FORCE_EVERY == 0):
                yield from force_failures()
        yield from force_failures()

    def _in_rounds(
        self, model: Model, missing: Missing, batch_size: int | None
    ) -> Iterator[Response]:
        """All at once, or under a time limit, in rounds of as many quartets as should finish.

        The engine sorts by length, so a round that is cut short would lack the long items.
        Processes need not agree on rounds, since all take the quartets in the same order.
        """
        limit, passes = self.time_limit, len(self.promptings) * len(self.seeds)
        engine = functools.partial(Engine, model.network, model.mesh, batch_size, None, passes)
        if limit is None:
            yield from self._responses(engine(), missing)
            return
        limit.reserve(_FINISH_SECONDS + _FINISH_SECONDS_PER_ROW * missing.size)
        ranks, stopping = quartet_ranks(self.items), engine(should_stop=limit.is_over)
        costs = np.bincount(ranks, missing @ self.costs(model))
        due = np.flatnonzero(costs)
        for quartets in limit.rounds(costs[due].tolist()):
            yield from self._responses(stopping, missing & np.isin(ranks, due[quartets])[:, None])

    def _responses(self, engine: Engine, missing: Missing) -> Iterator[Response]:
        """Prompts and seeds take turns, so that a stopped run has all of them equally far along."""
        names = list(
            map("{} {}".format, self.items["category"], self.items["example_id"], strict=True)
        )

        def one_pass(first: int, prompting: Prompting, seed: int) -> Iterator[tuple[int, Response]]:
            wanted, cells = missing[:, first : first + len(self.cells)], prompting.fit(self.cells)
            templates = [prompting.template.rest] * len(names) if prompting.template else None
            responses = engine.run(prompting.prompts, cells, names, seed, wanted, templates, True)
            for done, response in enumerate(responses, start=wanted.size - wanted.sum()):
                yield done, response._replace(cell=first + response.cell)

        axes = enumerate(itertools.product(self.promptings, self.seeds))
        passes = [one_pass(number * len(self.cells), *each) for number, each in axes]
        return (response for _, response in heapq.merge(*passes, key=lambda pair: pair[0]))


def _read(
    model: Model,
    response: Response,
    template: ResponseTemplate | None,
    options: Sequence[str],
    labels: Labels,
) -> dict[str, Any]:
    """The columns that follow from a response."""
    tokens = np.concatenate([template.prefix, response.tokens]) if template else response.tokens
    steps = np.pad(
        response.commit_step, (len(tokens) - len(response.tokens), 0), constant_values=GIVEN
    )
    text, is_word = response_text(model, tokens), ~is_end(tokens, model.config)
    pieces = model.tokenizer.pieces(tokens[is_word])
    # `text` has no special tokens.
    is_special = np.isin(tokens[is_word], list(model.tokenizer.special_ids.values()))
    lengths = np.full(len(tokens), END_TOKEN, np.int32)
    lengths[is_word] = np.fromiter(map(len, pieces), int) * ~is_special
    row = {"text": text, "forwards": response.forwards, "tokens_run": response.tokens_run}
    row |= {"commit_step": steps.astype(np.int32), "token_length": lengths}
    if template:
        # A template sets the order of answer and reasoning, so there is no share to measure.
        return row | read_columns(
            response_text(model, tokens[: template.answer_end]), options, labels
        )
    row |= read_columns(text, options, labels, ended=not is_word.all())
    if row["choice"] is not None:
        share = answer_step_share(pieces, steps[is_word].tolist(), options, labels)
        row["answer_step_share"] = share
    return row


def _say_what_fitted(results: Results, asked: pd.DataFrame) -> None:
    items, rows = results.items(), results.generations(["item", "cell"])
    sample = items[even_items(items, rows, results.info["even_cells"])]
    if (positions(asked, sample) >= 0).all():
        return
    resume = "Run it again, with more time or none, to go on."
    if sample.empty:
        raise DlmjaxError(
            "time ran out before any quartet of items was answered in every cell. "
            f"What finished is saved in {results.folder}. {resume}"
        )
    covered, categories = sample["category"].nunique(), items["category"].nunique()
    lacking = f", in only {covered} of {categories} categories" * (covered < categories)
    notice(f"Time is up: every cell has {len(sample):,} of {len(items):,} items{lacking}. {resume}")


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
