"""A block-causal model's blocks count from the start of the prompt, and not of the response.

So the prompt's tail shares the first block, and the last block reaches past the window. A finished
block runs once more, to store the keys and values of its final tokens.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from dlmjax.models.mesh import split_by_row
from dlmjax.sampling.state import GIVEN, UNCOMMITTED, Aligned, State


@functools.partial(jax.jit, static_argnames=("block_length", "mask_id"))
def aligned(state: State, block_length: int, mask_id: int) -> State:
    """A new batch, with its responses laid out on the model's blocks."""

    def align(row: State) -> State:
        prompt, length, end = row.prompts
        offset = length % block_length
        in_response = jnp.arange(row.tokens.size + block_length) - offset
        last_block_end = end + -end % block_length
        parts = [in_response < 0, in_response < end - length, in_response < last_block_end - length]
        tokens = [prompt[length + in_response], row.tokens[in_response], mask_id]
        steps = jnp.select(parts, [GIVEN, row.commit_step[in_response], UNCOMMITTED], GIVEN)
        layout = Aligned(
            jnp.select(parts, tokens), steps, offset, offset + end - length, 0 * offset
        )
        return row._replace(aligned=layout, block=jnp.argmax(steps == UNCOMMITTED) // block_length)

    return split_by_row(jax.vmap(align)(state))


def step_or_store(row: State, denoise: Any) -> tuple[State, Any, Bool[Array, ""]]:
    """The row after a pass over its first block that is not stored, and whether that was a step."""
    layout = row.aligned
    is_stepping = layout.stored_blocks == row.block
    stepped, info = denoise(row._replace(tokens=layout.tokens, commit_step=layout.commit_step))
    window = functools.partial(
        jax.lax.dynamic_slice_in_dim, start_index=layout.offset, slice_size=row.tokens.size
    )
    stepped = stepped._replace(
        tokens=window(stepped.tokens),
        commit_step=window(stepped.commit_step),
        aligned=layout._replace(tokens=stepped.tokens, commit_step=stepped.commit_step),
    )
    stored = row._replace(
        forwards=row.forwards + 1, aligned=layout._replace(stored_blocks=layout.stored_blocks + 1)
    )
    return (
        jax.tree.map(functools.partial(jnp.where, is_stepping), stepped, stored),
        info,
        is_stepping,
    )
