"""The tokens that a forward pass runs: whole canvases, or the part of them after a cache."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from dlmjax.models.config import Config
from dlmjax.models.mesh import split_by_row
from dlmjax.models.transformer import Indices, take
from dlmjax.sampling.state import Prompts

PerRow = Int[Array, " rows"]


class Canvas(NamedTuple):
    tokens: Indices
    lengths: PerRow
    keep: Indices
    """The tokens whose final states predict the block."""
    positions: Indices | None = None


@functools.partial(jax.jit, static_argnames=("block_length", "guided", "config"))
def whole_canvas(
    prompts: Prompts,
    responses: Indices,
    block: PerRow,
    logit_positions: Indices | None,
    block_length: int,
    guided: bool,
    config: Config,
) -> Canvas:
    """Each prompt followed by its response, padded on the right."""
    starts, window = prompts.lengths[:, None], responses.shape[1]
    in_block = jnp.arange(block_length) if logit_positions is None else logit_positions
    keep = starts + block[:, None] * block_length + in_block - config.family.shift
    offsets = jnp.arange(prompts.tokens.shape[1] + window) - starts
    response = take(responses, offsets.clip(0))
    tokens = jnp.where(offsets < 0, jnp.pad(prompts.tokens, ((0, 0), (0, window))), response)
    canvas = Canvas(tokens, prompts.ends, keep)
    if guided:
        unprompted = jnp.where(offsets < 0, config.mask_id, response)
        canvas = _interleave(canvas, canvas._replace(tokens=unprompted))
    return split_by_row(canvas)


@functools.partial(jax.jit, static_argnames=("span", "block_length", "guided", "config"))
def short_canvas(
    prompts: Prompts,
    responses: Indices,
    block: PerRow,
    span: int,
    block_length: int,
    guided: bool,
    config: Config,
) -> Canvas:
    """`span` tokens from the start of each row's block."""
    starts = prompts.lengths[:, None]
    offsets, lengths = block[:, None] * block_length + jnp.arange(span), prompts.ends
    if config.family.causal:
        # The token before the block, which sees itself and what precedes it.
        offsets, lengths = offsets - 1, prompts.lengths + block
    last_of_prompt = take(prompts.tokens, starts - 1)
    tokens = jnp.where(offsets < 0, last_of_prompt, take(responses, offsets.clip(0)))
    keep = jnp.tile(jnp.arange(block_length), (len(starts), 1))
    canvas = Canvas(tokens, lengths, keep, starts + offsets)
    return split_by_row(_interleave(canvas, canvas) if guided else canvas)


def _interleave(prompted: Canvas, unprompted: Canvas) -> Canvas:
    """Guidance doubles each row. The two stay side by side, and so on one device."""
    pairs = jax.tree.map(lambda *both: jnp.stack(both, axis=1), prompted, unprompted)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), pairs)
