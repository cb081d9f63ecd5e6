"""The tokens that a forward pass runs: whole canvases, or the part of them after a cache."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dlmjax.models.config import Config
from dlmjax.models.mesh import split_by_row
from dlmjax.models.transformer import Indices, take
from dlmjax.sampling.state import UNCOMMITTED, Aligned, Prompts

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
    return _with_guidance(Canvas(tokens, prompts.ends, keep), offsets < 0, guided, config)


@functools.partial(
    jax.jit, static_argnames=("span", "only_masks", "block_length", "guided", "config")
)
def short_canvas(
    prompts: Prompts,
    responses: Indices,
    block: PerRow,
    done: Bool[Array, " rows"],
    aligned: Aligned | None,
    span: int,
    only_masks: bool,
    block_length: int,
    guided: bool,
    config: Config,
) -> Canvas:
    """`span` tokens from the start of each row's block, to run against a cache.

    With `only_masks`, a block-causal model's last experts skip the committed tokens.
    """
    starts, first = prompts.lengths[:, None], block * block_length
    if aligned:
        first = aligned.stored_blocks * block_length - aligned.offset
    elif has_exact_cache(config):
        first -= 1  # a causal model predicts its block of one from the token before it
    offsets = first[:, None] + jnp.arange(span)
    if aligned:
        tokens = take(aligned.tokens, offsets + aligned.offset[:, None])
    else:
        in_prompt = take(prompts.tokens, starts + offsets)
        tokens = jnp.where(offsets < 0, in_prompt, take(responses, offsets.clip(0)))
    lengths = prompts.lengths + first + span if has_exact_cache(config) else prompts.ends
    lengths = jnp.where(done, 1, lengths)  # attention and experts skip what lies past a length
    keep = jnp.tile(jnp.arange(block_length), (len(starts), 1))
    if aligned and only_masks:
        steps = take(aligned.commit_step, offsets + aligned.offset[:, None])
        keep = jnp.where(steps == UNCOMMITTED, keep, span)
    canvas = Canvas(tokens, lengths, keep, starts + offsets)
    return _with_guidance(canvas, offsets < 0, guided, config)


@functools.partial(jax.jit, static_argnames=("guided", "config"))
def prompt_canvas(prompts: Prompts, guided: bool, config: Config) -> Canvas:
    canvas = Canvas(prompts.tokens, prompts.lengths, jnp.zeros_like(prompts.tokens[:, :1]))
    return _with_guidance(canvas, jnp.ones_like(prompts.tokens, bool), guided, config)


def has_exact_cache(config: Config) -> bool:
    """Whether no token sees a later block, so that cached keys and values never change."""
    return config.family.attention_pattern != "bidirectional"


def _with_guidance(
    canvas: Canvas, is_prompt: Bool[Array, "rows tokens"], guided: bool, config: Config
) -> Canvas:
    """Guidance adds a copy of each row with its prompt masked: beside it, and so on its device."""
    if guided:
        unprompted = canvas._replace(tokens=jnp.where(is_prompt, config.mask_id, canvas.tokens))
        pairs = jax.tree.map(lambda *both: jnp.stack(both, axis=1), canvas, unprompted)
        canvas = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), pairs)
    return split_by_row(canvas)
