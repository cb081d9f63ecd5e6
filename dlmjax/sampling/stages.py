"""A batch's step as a sequence of compiled stages: the canvas, each layer, and the head.

`Denoiser` compiles them as one program. The engine calls them one by one, so that each compiles
only for the shapes that it sees: no layer sees the rule, and the head never sees a prompt's width.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from dlmjax.models.config import Config
from dlmjax.models.mesh import current_mesh, split_by_row
from dlmjax.models.transformer import Hidden, Indices, Transformer, Vocabulary
from dlmjax.sampling import block_causal
from dlmjax.sampling.canvas import prompt_canvas, short_canvas, whole_canvas
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.state import Cache, Info, State
from dlmjax.sampling.step import denoise
from dlmjax.sampling.vocabulary import SpecialTokens

_MANY_LOGITS = 2**22


def prefill(network: Transformer, state: State, program: Program) -> State:
    """For a model with an exact cache: store the prompts' keys and values."""
    config, block_length = network.config, program.block_length
    if config.family.attention_pattern == "block_causal":
        state = block_causal.aligned(state, block_length, config.mask_id)
    canvas = prompt_canvas(state.prompts, program.guided, config)
    _, layers = network.run(*canvas[:3], store=True, block_length=block_length)
    return state._replace(cache=Cache(layers))


def response_room(config: Config, program: Program) -> int:
    """The positions that an exact cache needs after the prompt."""
    return program.window + program.block_length * config.family.is_diffusion


def full_step(
    network: Transformer,
    state: State,
    params: Params,
    program: Program,
    logit_positions: Indices | None = None,
    with_info: bool = False,
) -> tuple[State, Any]:
    """Run the whole canvas, and fill the cache if the program has one.

    The last layer and the head run on the block, or only at its `logit_positions`.
    """
    config, layout = network.config, (program.block_length, program.guided)
    canvas = whole_canvas(
        state.prompts, state.tokens, state.block, logit_positions, *layout, config
    )
    hidden, layers = network.run(*canvas[:3], store=program.cache is not None)
    if layers:
        state = state._replace(cache=Cache(layers, hidden if config.family.shift else None))
    return _step_rows(network, hidden, state, params, program, logit_positions, False, with_info)


def cached_step(
    network: Transformer,
    state: State,
    params: Params,
    program: Program,
    span: int,
    with_info: bool = False,
) -> tuple[State, Any]:
    """Run `span` tokens against the cache, whose buffers are reused.

    An approximate cache is good for one block, so a row that has finished its block waits.
    """
    only_masks = not (program.reads_committed or with_info)
    layout = span, only_masks, program.block_length, program.guided, network.config
    canvas = short_canvas(
        state.prompts, state.tokens, state.block, state.done, state.aligned, *layout
    )
    layers, first = state.cache
    hidden, layers = network.run(*canvas[:3], positions=canvas.positions, cache=layers, store=True)
    hidden = hidden if first is None else _shift(first, hidden)
    state, waits = state._replace(cache=Cache(layers, first)), program.cache is not None
    return _step_rows(network, hidden, state, params, program, None, waits, with_info)


@jax.jit
def _shift(first: Hidden, hidden: Hidden) -> Hidden:
    return jnp.concatenate([first[:, :1], hidden[:, :-1]], axis=1)


def _step_rows(
    network: Transformer,
    hidden: Hidden,
    state: State,
    params: Params,
    program: Program,
    logit_positions: Indices | None,
    waits: bool,
    with_info: bool,
) -> tuple[State, Info | None]:
    special = SpecialTokens(network.config.mask_id, network.config.end_ids)
    reads_prompt = program.reads_prompt
    rows = state._replace(prompts=state.prompts if reads_prompt else None, cache=None)
    rows, info = _head_and_step(
        network.unembedding,
        hidden,
        rows,
        params,
        logit_positions,
        waits,
        program,
        special,
        with_info,
    )
    return rows._replace(prompts=state.prompts, cache=state.cache), info


@functools.partial(jax.jit, static_argnames=("program", "special", "with_info"))
def _head_and_step(
    head: Vocabulary,
    hidden: Hidden,
    rows: State,
    params: Params,
    logit_positions: Indices | None,
    waits: bool,
    program: Program,
    special: SpecialTokens,
    with_info: bool,
) -> tuple[State, Info | None]:
    if program.guided:
        # The head is linear, so mixing its inputs mixes the logits at half the cost.
        pairs = hidden.astype(jnp.float32).reshape(-1, 2, *hidden.shape[1:])
        prompted, unprompted = pairs[:, 0], pairs[:, 1]
        scale = 1 + rows.settings.cfg_scale[:, None, None]
        hidden = unprompted + scale * (prompted - unprompted)
    with jax.named_scope("head"):
        logits = split_by_row(head.logits(hidden))

    def step_if_active(row: State, logits: jax.Array, at: Indices | None) -> tuple[State, Any]:
        def step(row: State) -> tuple[State, Info | None]:
            return denoise(row, logits, params, program, special, at, with_info)

        active = jnp.where(waits, row.step > 0, ~row.done)
        new, info, stepped = (
            block_causal.step_or_store(row, step) if row.aligned else (*step(row), True)
        )
        new = jax.tree.map(functools.partial(jnp.where, active), new, row)
        return new, jax.tree.map(lambda x: jnp.where(active & stepped, x, jnp.zeros_like(x)), info)

    def in_turn(*inputs: Any) -> tuple[State, Any]:
        """A CPU makes several copies of the logits. One row's fit in its cache."""
        return jax.lax.map(lambda each: step_if_active(*each), inputs)

    inputs, together = (rows, logits, logit_positions), jax.vmap(step_if_active)
    if logits.size < _MANY_LOGITS or current_mesh():
        return split_by_row(together(*inputs))
    return jax.lax.platform_dependent(*inputs, cpu=in_turn, default=together)
