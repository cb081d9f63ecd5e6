"""One pre-norm transformer for every family.

The unit of compilation is a layer. All layers share one program, so a new shape compiles as fast
for 32 layers as for one, and no weights are stacked or sliced. Under an outer `jax.jit`, the same
code is simply unrolled.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from dlmjax.errors import DlmjaxError
from dlmjax.models.attention import Rotary
from dlmjax.models.config import Config
from dlmjax.models.flat import Flat
from dlmjax.models.layers import Hidden, Indices, KeyValues, Layer, Placement, RMSNorm, take
from dlmjax.models.linear import Linear, wide_project
from dlmjax.models.mesh import constrain, split_by_row

PROJECTIONS = ("query", "key", "value", "output", "gate", "up", "down")


class Vocabulary(nnx.Module):
    """A vector for each token: the embedding, or the output head."""

    def __init__(self, config: Config) -> None:
        self.weight = nnx.Param(jnp.zeros((config.vocab_size, config.width)))

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        weight = self.weight[...]
        return wide_project(hidden.astype(weight.dtype), weight)

    def split_over(self, axis: str | None = None) -> Vocabulary:
        """Inside `jit`, the same vectors with the tokens split as `axis`, or else gathered.

        Call it before a loop: a GPU would otherwise gather the weight on every trip.
        """
        return constrain(self, axis, "vocab_width")


class Transformer(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.embedding = Vocabulary(config)
        dense = config.depth - config.expert_layers
        self.layers = nnx.List(Layer(config, number >= dense) for number in range(config.depth))
        self.final_norm = RMSNorm(config.width, config.norm_eps)
        self.head = None if config.tied else Vocabulary(config)

    @property
    def unembedding(self) -> Vocabulary:
        return self.embedding if self.head is None else self.head

    def __call__(
        self,
        tokens: Indices,
        lengths: Int[Array, " rows"],
        targets: Indices,
        positions: Indices | None = None,
    ) -> Hidden:
        """The states that predict the tokens at `targets`; `unembedding` makes them logits."""
        return self.run(tokens, lengths, self.predictors(targets), positions=positions)[0]

    def logits(
        self, ids: Int[ArrayLike, "*rows tokens"], lengths: Int[ArrayLike, "*rows"] | None = None
    ) -> Float[Array, "*rows tokens vocab"]:
        """`Model.logits` as a pure function of this pytree of weights. It checks no values."""
        shape = jnp.asarray(ids).shape
        tokens = jnp.asarray(ids).reshape(-1, shape[-1])
        rows, width = tokens.shape
        lengths = jnp.full(rows, width) if lengths is None else jnp.asarray(lengths).reshape(rows)
        hidden = self(tokens, lengths, jnp.tile(jnp.arange(width), (rows, 1)))
        return self.unembedding.logits(hidden).reshape(*shape, -1)

    def predictors(self, targets: Indices) -> Indices:
        """The positions whose states predict the tokens at `targets`."""
        return jnp.maximum(targets - self.config.family.shift, 0)

    def embed(
        self,
        tokens: Indices,
        lengths: Int[Array, " rows"],
        positions: Indices | None = None,
        block_length: int | None = None,
    ) -> tuple[Hidden, Placement]:
        """The first layer's input. A `block_length` of 0 turns the block-causal mask off."""
        if block_length is None or not self.config.block_length:
            block_length = self.config.block_length
        return _embed(self.embedding, tokens, lengths, positions, self.config, block_length)

    def finish(self, x: Hidden, keep: Indices | None) -> Hidden:
        """The final states, from the last layer's output."""
        return _finish(self.final_norm, x, keep)

    def run(
        self,
        tokens: Indices,
        lengths: Int[Array, " rows"],
        keep: Indices,
        *,
        positions: Indices | None = None,
        cache: list[KeyValues] | None = None,
        store: bool = False,
        block_length: int | None = None,
    ) -> tuple[Hidden, list[KeyValues]]:
        """The final states of the tokens in `keep` and, with `store`, each layer's keys and values.

        Given such a `cache`, whose buffers are donated, `tokens` are only those at `positions`, and
        they attend to the first `lengths` keys. Without one, a block-causal model masks by blocks
        of `block_length`, and `positions` are those that `masked_row` gives.
        """
        x, placement = self.embed(tokens, lengths, positions, 0 if cache else block_length)
        *in_layers, at_end = narrowing(self.config, keep)
        stored = []
        for index, (layer, narrow) in enumerate(zip(self.layers, in_layers, strict=True)):
            cached = cache[index] if cache else None
            x, seen = _run_layer(Flat.of(layer), x, placement, narrow, cached, store)
            stored += seen
        return self.finish(x, at_end), stored

    def flattened(self) -> Transformer:
        """A copy for many passes: its layers cost less to call, and can no longer be edited."""

        def is_layer(node: object) -> bool:
            return isinstance(node, Layer)

        return jax.tree.map(lambda x: Flat.of(x) if is_layer(x) else x, self, is_leaf=is_layer)

    def with_fp8(self) -> Transformer:
        """A copy whose layers multiply in FP8. Everything else is shared."""
        if self.config.experts:
            raise DlmjaxError("fp8 is not implemented for models with experts")
        quantized = nnx.clone(self)
        for linear in linears(quantized).values():
            linear.to_fp8()
        return quantized


def stored_name(path: Iterable[object]) -> str:
    """As in `layers.3.gate.weight`: checkpoints do not name the two halves of a layer."""
    return ".".join(str(part) for part in path if part not in ("attention", "mlp"))


def linears(module: nnx.Module) -> dict[str, Linear]:
    """The projections by name, such as `layers.3.gate`."""
    return {stored_name(at): m for at, m in nnx.iter_modules(module) if isinstance(m, Linear)}


def narrowing(config: Config, keep: Indices) -> list[Indices | None]:
    """The `keep` to give each layer, and then `finish`: one of them drops the other tokens."""
    # Causal attention needs its queries in place, so those are narrowed after the last layer.
    last_two = [None, keep] if config.family.attention_pattern == "causal" else [keep, None]
    return [None] * (config.depth - 1) + last_two


@functools.partial(jax.jit, static_argnums=(4, 5))
def _embed(
    embedding: Vocabulary,
    tokens: Indices,
    lengths: Int[Array, " rows"],
    positions: Indices | None,
    config: Config,
    block_length: int,
) -> tuple[Hidden, Placement]:
    indices = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    positions, blocks = indices if positions is None else positions, None
    if block_length:
        # Padding then sees the first block. A query that sees no key would give NaN in cuDNN.
        positions = jnp.where(indices < lengths[:, None], positions, indices)
        blocks = 2 * (positions // block_length) + (positions != indices)
    x = jnp.take(embedding.weight[...], tokens, axis=0, mode="clip")
    return split_by_row((x, Placement(positions, lengths, Rotary.at(positions, config), blocks)))


@functools.partial(jax.jit, static_argnums=5, donate_argnums=4)
def _run_layer(
    layer: Flat[Layer],
    x: Hidden,
    placement: Placement,
    keep: Indices | None,
    cache: KeyValues | None,
    store: bool,
) -> tuple[Hidden, list[KeyValues]]:
    x, seen = layer.module()(x, placement, keep, cache)
    return split_by_row((x, [seen] if store else []))


@jax.jit
def _finish(norm: RMSNorm, x: Hidden, keep: Indices | None) -> Hidden:
    return norm(x if keep is None else take(x, keep))
