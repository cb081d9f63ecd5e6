"""One pre-norm layer: attention, then an MLP or experts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int

from dlmjax.models.attention import Heads, Rotary, attend, block_causal_mask
from dlmjax.models.config import Config
from dlmjax.models.linear import Linear, project_each
from dlmjax.models.mlp import Experts, Hidden, Mlp

Indices = Int[Array, "rows tokens"]


class KeyValues(NamedTuple):
    key: Heads
    value: Heads


class Placement(NamedTuple):
    """Where the tokens being run sit in their rows."""

    positions: Indices
    lengths: Int[Array, " rows"]
    rotary: Rotary
    blocks: Indices | None = None
    """For block-causal attention: see `block_causal_mask`."""

    def is_real(self, keep: Indices | None) -> Bool[Array, "rows tokens"]:
        """False for padding, and where `keep` points past the last token."""
        is_real = self.positions < self.lengths[:, None]
        return is_real if keep is None else take(is_real, keep) & (keep < is_real.shape[1])


def take(x: Array, indices: Indices) -> Array:
    """The given tokens of each row."""
    return jax.vmap(lambda row, wanted: row.at[wanted].get(mode="clip"))(x, indices)


def _put(x: Array, indices: Indices, values: Array) -> Array:
    return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(x, indices, values)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float) -> None:
        self.eps = eps
        self.weight = nnx.Param(jnp.ones(size))

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.weight[...]).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config, family, width = config, config.family, config.width
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        if family.fuses_qkv:
            # Kept whole, since an adapter on it has one matrix `a` for all three.
            self.query_key_value = Linear(width, queries + 2 * keys, family.qkv_bias)
        else:
            self.query = Linear(width, queries, family.qkv_bias)
            self.key = Linear(width, keys, family.qkv_bias)
            self.value = Linear(width, keys, family.qkv_bias)
        if family.qk_norm:
            self.query_norm = RMSNorm(config.head_size, config.norm_eps)
            self.key_norm = RMSNorm(config.head_size, config.norm_eps)
        self.output = Linear(queries, width)

    def __call__(
        self, x: Hidden, skip: Hidden, at: Placement, keep: Indices | None, cache: KeyValues | None
    ) -> tuple[Hidden, KeyValues]:
        config, rotary, blocks = self.config, at.rotary, at.blocks
        projected = self._project(x, keep)
        query, key, value = (y.reshape(*y.shape[:2], -1, config.head_size) for y in projected)
        if config.family.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        if keep is not None:
            skip, rotary, blocks = jax.tree.map(lambda y: take(y, keep), (skip, rotary, blocks))
        seen = KeyValues(at.rotary(key), value)
        if cache is not None:
            seen = jax.tree.map(lambda old, new: _put(old, at.positions, new), cache, seen)
        # A cached pass is one token or one block, and its length already hides what follows.
        causal = config.family.attention_pattern == "causal" and cache is None
        mask = None if blocks is None or at.blocks is None else block_causal_mask(blocks, at.blocks)
        mixed = attend(rotary(query), *seen, at.lengths, config, causal, mask)
        return self.output(mixed.reshape(*skip.shape[:2], -1), residual=skip), seen

    def _project(self, x: Hidden, keep: Indices | None) -> list[Array]:
        """The queries of the tokens in `keep`, and the keys and values of all."""
        if self.config.family.fuses_qkv:
            keys = self.config.kv_heads * self.config.head_size
            fused = self.query_key_value(x)
            query, key, value = jnp.split(fused, [fused.shape[-1] - n * keys for n in (2, 1)], -1)
            return [query if keep is None else take(query, keep), key, value]
        if keep is None:
            return project_each(x, self.query, self.key, self.value)
        key, value = project_each(x, self.key, self.value)
        return [self.query(take(x, keep)), key, value]


class Layer(nnx.Module):
    """Each half adds the skip connection itself, inside its last matrix product."""

    def __init__(self, config: Config, has_experts: bool) -> None:
        self.attention_norm = RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config)
        self.mlp_norm = RMSNorm(config.width, config.norm_eps)
        self.mlp = Experts(config) if has_experts else Mlp(config.width, config.mlp_width)

    def __call__(
        self, x: Hidden, at: Placement, keep: Indices | None = None, cache: KeyValues | None = None
    ) -> tuple[Hidden, KeyValues]:
        """Every token gives keys and values, but only those in `keep` are carried further."""
        with jax.named_scope("attention"):
            x, seen = self.attention(self.attention_norm(x), x, at, keep, cache)
        with jax.named_scope("mlp"):
            if isinstance(self.mlp, Experts):
                return self.mlp(self.mlp_norm(x), x, at.is_real(keep)), seen
            return self.mlp(self.mlp_norm(x), x), seen
