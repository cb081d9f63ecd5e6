"""One pre-norm transformer for every family.

The unit of compilation is a layer. All layers share one program, so a new shape compiles as fast
for 32 layers as for one, and no weights are stacked or sliced. Under an outer `jax.jit`, the same
code is simply unrolled.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dlmjax.models.attention import Heads, Rotary, attend
from dlmjax.models.config import Config
from dlmjax.models.flat import Flat
from dlmjax.models.linear import PROJECTED, Linear, project_each, wide_project
from dlmjax.models.mesh import constrain, split_by_row

Hidden = Float[Array, "rows tokens width"]
Indices = Int[Array, "rows tokens"]
PROJECTIONS = ("query", "key", "value", "output", "gate", "up", "down")
Remat = Literal["cheap", "all"] | None
"""What a backward pass computes again: all but the projections, or each whole layer."""
REMAT_POLICIES = {"cheap": jax.checkpoint_policies.save_only_these_names(PROJECTED), "all": None}


class KeyValues(NamedTuple):
    key: Heads
    value: Heads


class Span(NamedTuple):
    """Where the tokens being run sit in their rows."""

    positions: Indices
    lengths: Int[Array, " rows"]
    rotary: Rotary


def take(x: Array, indices: Indices) -> Array:
    """The given tokens of each row."""
    return jax.vmap(lambda row, wanted: row.at[wanted].get(mode="clip"))(x, indices)


def _put(x: Array, indices: Indices, values: Array) -> Array:
    return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(x, indices, values)


class RMSNorm(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.eps = config.norm_eps
        self.weight = nnx.Param(jnp.ones(config.width))

    def __call__(self, x: Hidden) -> Hidden:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.weight[...]).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, config: Config) -> None:
        width, bias = config.width, config.family.qkv_bias
        self.config = config
        self.attention_norm = RMSNorm(config)
        self.query = Linear(width, config.heads * config.head_size, bias)
        self.key = Linear(width, config.kv_heads * config.head_size, bias)
        self.value = Linear(width, config.kv_heads * config.head_size, bias)
        self.output = Linear(config.heads * config.head_size, width)
        self.mlp_norm = RMSNorm(config)
        self.gate = Linear(width, config.mlp_width)
        self.up = Linear(width, config.mlp_width)
        self.down = Linear(config.mlp_width, width)

    def __call__(
        self, x: Hidden, span: Span, keep: Indices | None = None, cache: KeyValues | None = None
    ) -> tuple[Hidden, KeyValues]:
        """Every token gives keys and values, but only those in `keep` are carried further."""
        config, rotary = self.config, span.rotary

        def heads(projected: Hidden) -> Heads:
            return projected.reshape(*projected.shape[:2], -1, config.head_size)

        with jax.named_scope("attention"):
            normed = self.attention_norm(x)
            if keep is None:
                query, key, value = project_each(normed, self.query, self.key, self.value)
            else:
                key, value = project_each(normed, self.key, self.value)
                x, normed, rotary = jax.tree.map(lambda y: take(y, keep), (x, normed, rotary))
                query = self.query(normed)
            seen = KeyValues(span.rotary(heads(key)), heads(value))
            if cache is not None:
                seen = jax.tree.map(lambda old, new: _put(old, span.positions, new), cache, seen)
            # A cached causal pass is one token, and its length already hides what follows.
            causal = config.family.causal and cache is None
            mixed = attend(rotary(heads(query)), *seen, span.lengths, config, causal)
            x = self.output(mixed.reshape(*x.shape[:2], -1), residual=x)
        with jax.named_scope("mlp"):
            gate, up = project_each(self.mlp_norm(x), self.gate, self.up)
            x = self.down(jax.nn.silu(gate) * up, residual=x)
        return x, seen


class Vocabulary(nnx.Module):
    """A vector for each token: the embedding, or the output head."""

    def __init__(self, config: Config) -> None:
        self.weight = nnx.Param(jnp.zeros((config.vocab_size, config.width)))

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        weight = self.weight[...]
        return wide_project(hidden.astype(weight.dtype), weight)

    def split_over(self, *axes: str) -> "Vocabulary":
        """Inside `jit`, the same vectors with the tokens split over `axes`, or else gathered.

        Call it before a loop: a GPU would otherwise gather the weight on every trip.
        """
        return constrain(self, axes or None, "tensor")


class Transformer(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.embedding = Vocabulary(config)
        self.layers = nnx.List(Layer(config) for _ in range(config.depth))
        self.final_norm = RMSNorm(config)
        self.head = None if config.tied else Vocabulary(config)

    @property
    def unembedding(self) -> Vocabulary:
        return self.embedding if self.head is None else self.head

    def __call__(
        self, tokens: Indices, lengths: Int[Array, " rows"], targets: Indices, remat: Remat = None
    ) -> Hidden:
        """The states that predict the positions in `targets`; `unembedding` makes them logits."""
        return self.run(tokens, lengths, self.predictors(targets), remat=remat)[0]

    def predictors(self, targets: Indices) -> Indices:
        """The positions whose states predict the tokens at `targets`."""
        return jnp.maximum(targets - self.config.family.shift, 0)

    def embed(
        self, tokens: Indices, lengths: Int[Array, " rows"], positions: Indices | None = None
    ) -> tuple[Hidden, Span]:
        """The first layer's input."""
        return _embed(self.embedding, tokens, lengths, positions, self.config)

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
        remat: Remat = None,
    ) -> tuple[Hidden, list[KeyValues]]:
        """The final states of the tokens in `keep` and, with `store`, each layer's keys and values.

        Given such a `cache`, which is used up, `tokens` are only those at `positions`.
        """
        x, span = self.embed(tokens, lengths, positions)
        run_layer = _RUN_LAYER_FOR_GRADIENT[remat] if remat else _run_layer
        *in_layers, at_end = narrowing(self.config, keep)
        stored = []
        for index, (layer, narrow) in enumerate(zip(self.layers, in_layers, strict=True)):
            cached = cache[index] if cache else None
            x, seen = run_layer(Flat.of(layer), x, span, narrow, cached, store)
            stored += seen
        return self.finish(x, at_end), stored

    def flattened(self) -> "Transformer":
        """A copy for many passes: its layers cost less to call, and can no longer be edited."""

        def is_layer(node: object) -> bool:
            return isinstance(node, Layer)

        return jax.tree.map(lambda x: Flat.of(x) if is_layer(x) else x, self, is_leaf=is_layer)

    def with_fp8(self) -> "Transformer":
        """A copy whose layers multiply in FP8. Everything else is shared."""
        quantized = jax.tree.map(lambda leaf: leaf, self)
        for layer in quantized.layers:
            for name in PROJECTIONS:
                getattr(layer, name).to_fp8()
        return quantized


def narrowing(config: Config, keep: Indices) -> list[Indices | None]:
    """The `keep` to give each layer, and then `finish`: one of them drops the other tokens."""
    # Causal attention needs its queries in place, so those are narrowed after the last layer.
    last_two = [None, keep] if config.family.causal else [keep, None]
    return [None] * (config.depth - 1) + last_two


@functools.partial(jax.jit, static_argnums=4)
def _embed(
    embedding: Vocabulary,
    tokens: Indices,
    lengths: Int[Array, " rows"],
    positions: Indices | None,
    config: Config,
) -> tuple[Hidden, Span]:
    if positions is None:
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    x = jnp.take(embedding.weight[...], tokens, axis=0, mode="clip")
    return split_by_row((x, Span(positions, lengths, Rotary.at(positions, config))))


@functools.partial(jax.jit, static_argnums=5, donate_argnums=4)
def _run_layer(
    layer: Flat[Layer],
    x: Hidden,
    span: Span,
    keep: Indices | None,
    cache: KeyValues | None,
    store: bool,
) -> tuple[Hidden, list[KeyValues]]:
    x, seen = layer.module()(x, span, keep, cache)
    return split_by_row((x, [seen] if store else []))


# The `jit` is outermost, so that a gradient also runs as one shared program per layer.
_RUN_LAYER_FOR_GRADIENT = {
    remat: jax.jit(jax.checkpoint(_run_layer, static_argnums=5, policy=kept), static_argnums=5)
    for remat, kept in REMAT_POLICIES.items()
}


@jax.jit
def _finish(norm: RMSNorm, x: Hidden, keep: Indices | None) -> Hidden:
    return norm(x if keep is None else take(x, keep))
