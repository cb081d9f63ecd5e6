"""Rotary embedding, and attention over rows that are padded on the right."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dlmjax.models.config import Config
from dlmjax.models.mesh import current_mesh, spec

Heads = Float[Array, "rows tokens heads head_size"]
Mask = Bool[Array, "rows queries keys"] | None


class Rotary(NamedTuple):
    cos: Float[Array, "rows tokens 1 half"]
    sin: Float[Array, "rows tokens 1 half"]

    @classmethod
    def at(cls, positions: Int[Array, "rows tokens"], config: Config) -> Rotary:
        size = int(config.head_size * config.rotary_share)
        exponents = np.arange(0, size, 2, dtype=np.float32) / size
        frequencies = 1 / np.float32(config.rope_theta) ** exponents
        if scaling := config.rope_scaling:
            turns = scaling.length * frequencies / (2 * np.pi)
            factors = np.interp(turns, [scaling.low, scaling.high], [1 / scaling.factor, 1])
            frequencies = (frequencies * factors).astype(np.float32)
        angles = positions[..., None, None] * frequencies
        # In one program for all layers, XLA would otherwise compute them again for every head.
        return jax.lax.optimization_barrier(cls(jnp.cos(angles), jnp.sin(angles)))

    def __call__(self, x: Heads) -> Heads:
        if (size := 2 * self.cos.shape[-1]) < x.shape[-1]:
            return jnp.concatenate([self(x[..., :size]), x[..., size:]], axis=-1)
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        halves = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(halves, axis=-1).astype(x.dtype)


def block_causal_mask(queries: Int[Array, "rows queries"], keys: Int[Array, "rows keys"]) -> Mask:
    """A token sees its own block, and the clean blocks before it.

    Tokens of block b are numbered 2b, and those of its masked copy, if the row has one, 2b + 1.
    """
    query, key = queries[:, :, None], keys[:, None, :]
    return (key == query) | ((key % 2 == 0) & (key // 2 < query // 2))


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    lengths: Int[Array, " rows"],
    config: Config,
    causal: bool,
    mask: Mask = None,
) -> Heads:
    """Each row attends to those of its first `lengths` keys that `mask` allows."""
    implementation = _attend_cudnn if config.attention == "cudnn" else _attend_xla
    attend_shard = functools.partial(implementation, causal=causal)
    if mesh := current_mesh():
        # Left to the partitioner, cuDNN's call would miss the compilation cache on every run.
        heads = spec("rows", None, None if config.kv_heads % mesh.shape["tensor"] else "heads")
        in_specs = (heads, heads, heads, spec("rows"), spec("rows"))
        sharded = jax.shard_map(attend_shard, in_specs=in_specs, out_specs=heads, check_vma=False)
        return sharded(query, key, value, lengths, mask)
    return attend_shard(query, key, value, lengths, mask)


def _attend_cudnn(
    query: Heads, key: Heads, value: Heads, lengths: Int[Array, " rows"], mask: Mask, causal: bool
) -> Heads:
    # Padded queries are computed too: cuDNN would leave their outputs undefined. The lengths are
    # given even when nothing is padded, since without them very low scores give NaN gradients.
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=None if mask is None else mask[:, None],
        key_value_seq_lengths=lengths,
        is_causal=causal,
        implementation="cudnn",
    )


def _attend_xla(
    query: Heads, key: Heads, value: Heads, lengths: Int[Array, " rows"], mask: Mask, causal: bool
) -> Heads:
    """Heads first and one division at the end: faster on a CPU than JAX's own version."""
    rows, queries, heads, head_size = query.shape
    keys, kv_heads = key.shape[1:3]
    group = heads // kv_heads
    einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

    # The query heads that share a key head are stacked into one taller matrix.
    stacked = query.swapaxes(1, 2).reshape(rows, kv_heads, group * queries, head_size)
    scores = einsum("bhqd,bhkd->bhqk", stacked, key.swapaxes(1, 2))
    if group * queries <= 16:  # fused with the softmax, so few queries take half as long again
        scores = jax.lax.optimization_barrier(scores)
    visible = jnp.arange(keys) < lengths[:, None, None, None]
    if causal:
        visible &= jnp.tile(jnp.tri(queries, keys, dtype=bool), (group, 1))
    if mask is not None:
        visible &= jnp.tile(mask, (1, group, 1))[:, None]
    scores = scores * head_size**-0.5 + jnp.where(visible, 0.0, -1e30)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = einsum("bhqk,bhkd->bhqd", weights.astype(value.dtype), value.swapaxes(1, 2))
    mixed /= weights.sum(-1, keepdims=True)
    return mixed.reshape(rows, heads, queries, head_size).swapaxes(1, 2).astype(query.dtype)
