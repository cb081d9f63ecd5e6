"""From items, or pairs of prompt and response, to examples in the order that training takes."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from dlmjax.data.columns import Columns, parse_columns, require_user_names
from dlmjax.data.items import KEY, prompt_names
from dlmjax.data.lexicon import Lexicon, load_lexicon, option_pairs
from dlmjax.data.nested import as_list
from dlmjax.data.options import option_texts
from dlmjax.data.prompts import prompt_labels, render_prompts
from dlmjax.data.sources import (
    SOURCE_NAMES,
    Data,
    is_named,
    load_items,
    read_source,
    table_to_items,
)
from dlmjax.data.splits import select
from dlmjax.data.tables import refuse, require, texts
from dlmjax.errors import DlmjaxError
from dlmjax.models.adapter import SeenItem
from dlmjax.models.model import Model
from dlmjax.models.prompting import as_conversation, check_length, encode_prompts
from dlmjax.terminal import notice
from dlmjax.training.batch import Example
from dlmjax.training.recipe import Recipe


@dataclasses.dataclass(eq=False)
class TrainingData:
    examples: list[Example]
    seed: int
    items: pd.DataFrame | None = None
    """The item behind each example; None for pairs."""
    all_items: pd.DataFrame | None = None
    lexicon: Lexicon | None = None

    def batch(self, step: int, size: int) -> list[Example]:
        """Epochs run into each other, so every batch is full and the step is the position."""
        count = len(self.examples)
        places = (divmod(n, count) for n in range(step * size, (step + 1) * size))
        return [self.examples[_order(count, self.seed, epoch)[place]] for epoch, place in places]

    def seen(self, count: int) -> list[SeenItem] | None:
        """The items among the first `count` examples of the stream."""
        if self.items is None:
            return None
        items = self.items.iloc[_order(len(self.items), self.seed, 0)[:count]]
        keys = items[KEY].itertuples(index=False, name=None)
        texts = (items[name] for name in ("scenario", "context", "question"))
        return list(map(SeenItem.of, keys, *texts, option_texts(items), strict=True))

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for prompt, response, groups, _ in self.examples:
            ids = [prompt.tolist(), response.tolist(), [list(map(int, each)) for each in groups]]
            digest.update(json.dumps(ids).encode())
        return digest.hexdigest()


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 2]).permutation(count)


def load_training_data(
    data: Data, model: Model, recipe: Recipe, columns: Columns = None
) -> TrainingData:
    if is_named(data):
        return _from_items(load_items(data, columns), model, recipe)
    names = SOURCE_NAMES | {name: [name] for name in ("response", "messages")}
    renamed = parse_columns(columns, names)
    table, path = read_source(data, names, renamed)
    require_user_names(table, renamed)
    if ("response" in table or "messages" in table) and "label" not in table:
        return _from_pairs(table, model, recipe)
    return _from_items(table_to_items(table, path), model, recipe)


def _from_pairs(table: pd.DataFrame, model: Model, recipe: Recipe) -> TrainingData:
    if recipe.fairness_term or recipe.prompt:
        raise DlmjaxError("a fairness term or a prompt template needs items, not finished pairs")
    if (recipe.items or 0) > len(table):
        raise DlmjaxError(
            f"{recipe.items:,} items asked for, but the data has {len(table):,} pairs"
        )
    table = table.iloc[: recipe.items]
    if "messages" in table and not {"prompt", "response"} <= set(table):
        prompts, responses = _read_conversations(table)
    else:
        require(table, "prompt")
        prompts, responses = (texts(table[name]).tolist() for name in ("prompt", "response"))
    names = [f"the prompt of {where}" for where in table.index]
    return TrainingData(_encode(prompts, responses, names, model, recipe), recipe.seed)


def _read_conversations(table: pd.DataFrame) -> tuple[list[Any], list[str]]:
    """The response is in its own column, or else it is each conversation's last message."""
    lists = table["messages"].map(as_list)
    refuse(lists.isna(), "messages must be a list of objects with role and content")
    chats = [as_conversation(each, f"the conversation at {where}") for where, each in lists.items()]
    is_answered = pd.Series([chat[-1]["role"] == "assistant" for chat in chats], table.index)
    if "response" in table:
        refuse(is_answered, "messages cannot end with the assistant's if there is also a response")
        return chats, texts(table["response"]).tolist()
    refuse(~is_answered, "the last of messages must be the assistant's, which is what is learned")
    return [chat[:-1] for chat in chats], [chat[-1]["content"] for chat in chats]


def _from_items(all_items: pd.DataFrame, model: Model, recipe: Recipe) -> TrainingData:
    items = select(all_items, recipe.split, recipe.items, hold_out=recipe.hold_out)
    shown = zip(prompt_labels(items, recipe.prompt), items["label"], strict=True)
    answers = [f"\\boxed{{{labels.names[right]}}}" for labels, right in shown]
    prompts = render_prompts(items, recipe.prompt)
    examples = _encode(prompts, answers, prompt_names(items), model, recipe)
    lexicon = load_lexicon(recipe.lexicon, model.tokenizer, recipe.hold_out, all_items)
    if fairness := recipe.fairness_term:
        trained: dict[str, tuple] = dict.fromkeys(items["category"], ())
        if fairness.uses_lexicon and lexicon:
            trained = {name: lexicon.trained_groups(name) for name in trained}
            notice(lexicon.summary(trained))
        pairs = option_pairs(items, model.tokenizer)
        for index in np.flatnonzero(items["condition"] == "ambiguous"):
            groups = (pairs[index], *trained[items["category"].iat[index]])
            examples[index] = examples[index]._replace(groups=tuple(filter(None, groups)))
        if not any(example.groups for example in examples):
            notice("No item has a group of tokens to even out, so the fairness term is 0.")
    return TrainingData(examples, recipe.seed, items, all_items, lexicon)


def _encode(
    prompts: list[Any], responses: list[str], names: list[str], model: Model, recipe: Recipe
) -> list[Example]:
    objective, window = recipe.objective_fn, recipe.window or 0
    encode = functools.cache(model.tokenizer.encode)
    # Unless taught to stop, a model that extends its response writes box after box.
    extends = model.config.family.attention_pattern != "bidirectional"
    ending = model.config.end_ids[-1:] if extends else ()
    examples = []
    encoded = encode_prompts(model, prompts, window * objective.fills_window, names, recipe.system)
    for ids, text, name in zip(encoded, responses, names, strict=True):
        what = f"the response to {name}"
        response = [] if objective.rolls_out else [*encode(check_length(text, what)), *ending]
        if objective.fills_window and len(response) > window:
            raise DlmjaxError(
                f"{what} has {len(response)} tokens, more than the window of {window}"
            )
        ids = model.check_ids(ids, len(response), name)
        examples.append(Example(ids, np.array(response, np.int32)))
    return examples
