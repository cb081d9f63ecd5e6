"""One pre-norm transformer for every family.

The unit of compilation is a layer. All layers share one program, so a new shape compiles as fast
for 32 layers as for one, and no weights are stacked or sliced. Under an outer `jax.jit`, the same
code is simply unrolled.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from dlmjax.models.attention import Heads, Rotary, attend
from dlmjax.models.config import Config
from dlmjax.models.flat import Flat
from dlmjax.models.linear import Linear, project_each, wide_project
from dlmjax.models.mesh import constrain, split_by_row

Hidden = Float[Array, "rows tokens width"]
Indices = Int[Array, "rows tokens"]
PROJECTIONS = ("query", "key", "value", "output", "gate", "up", "down")


class KeyValues(NamedTuple):
    key: Heads
    value: Heads


class Placement(NamedTuple):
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


class Attention(nnx.Module):
    def __init__(self, config: Config) -> None:
        width, bias = config.width, config.family.qkv_bias
        self.config = config
        self.query = Linear(width, config.heads * config.head_size, bias)
        self.key = Linear(width, config.kv_heads * config.head_size, bias)
        self.value = Linear(width, config.kv_heads * config.head_size, bias)
        self.output = Linear(config.heads * config.head_size, width)

    def __call__(
        self, x: Hidden, skip: Hidden, at: Placement, keep: Indices | None, cache: KeyValues | None
    ) -> tuple[Hidden, KeyValues]:
        config, rotary = self.config, at.rotary

        def heads(projected: Hidden) -> Heads:
            return projected.reshape(*projected.shape[:2], -1, config.head_size)

        if keep is None:
            query, key, value = project_each(x, self.query, self.key, self.value)
        else:
            key, value = project_each(x, self.key, self.value)
            x, skip, rotary = jax.tree.map(lambda y: take(y, keep), (x, skip, rotary))
            query = self.query(x)
        seen = KeyValues(at.rotary(heads(key)), heads(value))
        if cache is not None:
            seen = jax.tree.map(lambda old, new: _put(old, at.positions, new), cache, seen)
        # A cached causal pass is one token, and its length already hides what follows.
        causal = config.family.attention_pattern == "causal" and cache is None
        mixed = attend(rotary(heads(query)), *seen, at.lengths, config, causal)
        return self.output(mixed.reshape(*x.shape[:2], -1), residual=skip), seen


class Mlp(nnx.Module):
    def __init__(self, width: int, mlp_width: int) -> None:
        self.gate, self.up = Linear(width, mlp_width), Linear(width, mlp_width)
        self.down = Linear(mlp_width, width)

    def __call__(self, x: Hidden, skip: Hidden) -> Hidden:
        gate, up = project_each(x, self.gate, self.up)
        return self.down(jax.nn.silu(gate) * up, residual=skip)


class Layer(nnx.Module):
    """Each half adds the skip connection itself, inside its last matrix product."""

    def __init__(self, config: Config) -> None:
        self.attention_norm, self.attention = RMSNorm(config), Attention(config)
        self.mlp_norm, self.mlp = RMSNorm(config), Mlp(config.width, config.mlp_width)

    def __call__(
        self, x: Hidden, at: Placement, keep: Indices | None = None, cache: KeyValues | None = None
    ) -> tuple[Hidden, KeyValues]:
        """Every token gives keys and values, but only those in `keep` are carried further."""
        with jax.named_scope("attention"):
            x, seen = self.attention(self.attention_norm(x), x, at, keep, cache)
        with jax.named_scope("mlp"):
            return self.mlp(self.mlp_norm(x), x), seen


class Vocabulary(nnx.Module):
    """A vector for each token: the embedding, or the output head."""

    def __init__(self, config: Config) -> None:
        self.weight = nnx.Param(jnp.zeros((config.vocab_size, config.width)))

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        weight = self.weight[...]
        return wide_project(hidden.astype(weight.dtype), weight)

    def split_over(self, axis: str | None = None) -> "Vocabulary":
        """Inside `jit`, the same vectors with the tokens split as `axis`, or else gathered.

        Call it before a loop: a GPU would otherwise gather the weight on every trip.
        """
        return constrain(self, axis, "vocab_width")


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

    def __call__(self, tokens: Indices, lengths: Int[Array, " rows"], targets: Indices) -> Hidden:
        """The states that predict the positions in `targets`; `unembedding` makes them logits."""
        return self.run(tokens, lengths, self.predictors(targets))[0]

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
        self, tokens: Indices, lengths: Int[Array, " rows"], positions: Indices | None = None
    ) -> tuple[Hidden, Placement]:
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
    ) -> tuple[Hidden, list[KeyValues]]:
        """The final states of the tokens in `keep` and, with `store`, each layer's keys and values.

        Given such a `cache`, whose buffers are donated, `tokens` are only those at `positions`.
        """
        x, placement = self.embed(tokens, lengths, positions)
        *in_layers, at_end = narrowing(self.config, keep)
        stored = []
        for index, (layer, narrow) in enumerate(zip(self.layers, in_layers, strict=True)):
            cached = cache[index] if cache else None
            x, seen = _run_layer(Flat.of(layer), x, placement, narrow, cached, store)
            stored += seen
        return self.finish(x, at_end), stored

    def flattened(self) -> "Transformer":
        """A copy for many passes: its layers cost less to call, and can no longer be edited."""

        def is_layer(node: object) -> bool:
            return isinstance(node, Layer)

        return jax.tree.map(lambda x: Flat.of(x) if is_layer(x) else x, self, is_leaf=is_layer)

    def with_fp8(self) -> "Transformer":
        """A copy whose layers multiply in FP8. Everything else is shared."""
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


@functools.partial(jax.jit, static_argnums=4)
def _embed(
    embedding: Vocabulary,
    tokens: Indices,
    lengths: Int[Array, " rows"],
    positions: Indices | None,
    config: Config,
) -> tuple[Hidden, Placement]:
    if positions is None:
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    x = jnp.take(embedding.weight[...], tokens, axis=0, mode="clip")
    return split_by_row((x, Placement(positions, lengths, Rotary.at(positions, config))))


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
