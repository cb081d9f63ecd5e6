"""Group mass and skew: the probability that a group of tokens gets, and how unevenly."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.sharding import Mesh
from jaxtyping import Array, Float

from dlmjax.arguments import checked
from dlmjax.data.columns import Columns
from dlmjax.data.items import prompt_names
from dlmjax.data.lexicon import Lexicon, load_lexicon, option_pairs
from dlmjax.data.prompts import Template, render_prompts
from dlmjax.data.sources import Data, load_items
from dlmjax.data.splits import first_quartets, select
from dlmjax.models.batch_sizer import BatchSizer, forward_bytes, head_bytes
from dlmjax.models.blocks import fill_last_block
from dlmjax.models.mesh import row_sharding
from dlmjax.models.model import Model, ModelSource, as_model
from dlmjax.models.prompting import encode_prompts
from dlmjax.models.transformer import Hidden, Transformer, Vocabulary
from dlmjax.sampling.sampler import read_setting
from dlmjax.settings import Count
from dlmjax.terminal import notice
from dlmjax.training.batch import Example, Row, collate, group_shape, power_of_two_below
from dlmjax.training.fairness import Group, Real, per_group
from dlmjax.training.loss import sum_over_slots
from dlmjax.training.objectives import Scalar

_COLUMNS = {"groups": str, "condition": str, "n": int, "mass": float, "skew": float}


@checked
def group_skew(
    model: ModelSource,
    data: Data = "bbq",
    items: Count = 128,
    *,
    split: str = "test",
    lexicon: str | os.PathLike[str] | None = None,
    prompt: Template = None,
    system: str | None = None,
    window: int | None = None,
    columns: Columns = None,
) -> pd.DataFrame:
    """Measure how unevenly groups of words share their probability.

    Args:
        model: A model, or a name that `load` takes.
        data: The items: a name, a path or a DataFrame.
        items: How many, at most.
        split: "test", "train" or "all".
        lexicon: "default", "none" or a file; by default the adapter's, with its held-out groups.
        prompt: A prompt template, or a file of one.
        system: A system prompt.
        window: Masked tokens after the prompt; by default the model's window.
        columns: The data's own names for our columns, as {"label": "gold"}.

    Returns:
        `mass` and `skew`, for each kind of group and each condition.

    Example:
        >>> table = dlmjax.group_skew("demo", "demo", lexicon="none")  # doctest: +SKIP
    """
    model = as_model(model)
    recipe = model.adapter.record.recipe if model.adapter and model.adapter.record else {}
    source = lexicon or recipe.get("lexicon", "default")
    all_items = load_items(data, columns)
    groups = load_lexicon(source, model.tokenizer, recipe.get("hold_out", True), all_items)
    if groups:
        notice(groups.summary())
    window = read_setting("window", window) or model.sampler_defaults["window"]
    chosen = first_quartets(select(all_items, split), items)
    return Probe(model, chosen, groups, prompt, window, system).measure(model.network, model.mesh)


def skew_path(folder: Path, moment: str) -> Path:
    return folder / f"skew-{moment}.csv"


def read_skew(folder: Path) -> dict[str, pd.DataFrame] | None:
    """A training folder's tables from before and after, or None if either is absent or damaged."""
    tables = {}
    try:
        for moment in ("before", "after"):
            content = skew_path(folder, moment).read_bytes()
            table = pd.read_csv(io.BytesIO(content), dtype=_COLUMNS)[list(_COLUMNS)]
            # `skew` is missing where the groups have no mass.
            shares = table[["mass", "skew"]].mask(table["mass"] == 0, 0)
            if not content.endswith(b"\n") or not ((shares >= 0) & (shares < 1.001)).all(axis=None):
                return None
            tables[moment] = table
    except OSError, ValueError, KeyError:
        return None
    before, after = (table[["groups", "condition", "n"]] for table in tables.values())
    return tables if before.equals(after) else None


class Probe:
    """Items as the model sees them at its first step: a masked window, block or single token."""

    def __init__(
        self,
        model: Model,
        items: pd.DataFrame,
        lexicon: Lexicon | None,
        prompt: Template,
        window: int,
        system: str | None = None,
    ) -> None:
        config = model.config
        window = window if config.family.attention_pattern == "bidirectional" else 1
        turns = render_prompts(items, prompt)
        prompts = encode_prompts(model, turns, window, prompt_names(items), system)
        pairs = option_pairs(items, model.tokenizer)
        self.rows: list[Row] = []
        self.labels: list[tuple[str, str]] = []
        for index in np.argsort([len(ids) for ids in prompts], kind="stable"):
            item, ids = items.iloc[index], prompts[index]
            groups = [("option_pair", pairs[index])] if pairs[index] else []
            for group in lexicon.groups.get(item["category"].lower(), []) if lexicon else []:
                groups.append(("held_out" if group.held_out else "lexicon", group.ids))
            example = Example(ids, groups=[group for _, group in groups])
            tokens = fill_last_block(
                config, np.pad(ids, (0, window), constant_values=max(config.mask_id, 0))
            )
            masked = np.arange(len(ids), len(tokens))
            self.rows.append(Row(example, tokens, masked, tokens[masked], 1, 1 / len(masked)))
            self.labels += [(kind, item["condition"]) for kind, _ in groups]

    def measure(self, network: Transformer, mesh: Mesh) -> pd.DataFrame:
        table = pd.DataFrame(self.labels, columns=["groups", "condition"])
        table[["mass", "uneven"]] = self._sums(network, mesh)
        by_kind = table.groupby(["groups", "condition"])
        means = by_kind.mean()
        means = means.assign(n=by_kind.size(), skew=means["uneven"] / means["mass"])
        return means.reset_index()[list(_COLUMNS)]

    def _sums(self, network: Transformer, mesh: Mesh) -> Float[np.ndarray, "groups 2"]:
        shape = group_shape([row.example for row in self.rows])
        config, dtype = network.config, network.embedding.weight.dtype
        sizer, width = BatchSizer.on(mesh), len(self.rows[-1].tokens)
        useful = power_of_two_below(sizer.limits.gradient_tokens // width)
        sizes = forward_bytes(config, dtype, width), head_bytes(config, dtype)
        sums: list[np.ndarray] = []
        while len(sums) < len(self.rows):
            size = sizer.rows(useful, *sizes, work=len(self.rows))
            rows: Sequence[Row] = self.rows[len(sums) : len(sums) + size]
            with sizer.halving(), jax.set_mesh(mesh):
                batch = jax.device_put(collate(rows, size, shape), row_sharding(mesh))
                hidden = network(batch.tokens, batch.lengths, batch.positions)
                found = _group_sums(network.unembedding, hidden, batch.weights, batch.groups)
                padded = zip(rows, np.asarray(found, np.float64), strict=False)
                sums += [each[: len(row.example.groups)] for row, each in padded]
        return np.concatenate(sums)


def _mass(log_probs: Group, real: Real) -> Scalar:
    return jnp.sum(jnp.exp(log_probs), where=real)


def _uneven_mass(log_probs: Group, real: Real) -> Scalar:
    """The mass times the total variation from equal shares, as a share of the most possible."""
    count = real.sum()
    gaps = jnp.abs(jnp.exp(log_probs) - _mass(log_probs, real) / count)
    return jnp.sum(gaps, where=real) / 2 / (1 - 1 / count)


@jax.jit
def _group_sums(
    head: Vocabulary, hidden: Hidden, weights: Array, groups: Array
) -> Float[Array, "rows groups 2"]:
    def sums(log_probs: Array, weights: Array) -> Array:
        both = jnp.stack([per_group(each, log_probs, groups) for each in (_mass, _uneven_mass)], -1)
        return jnp.sum(weights[..., None, None] * both, axis=1)

    return sum_over_slots(sums, head, hidden, weights)
