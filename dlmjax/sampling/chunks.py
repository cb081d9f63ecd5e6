"""Several steps of one batch, queued on the device from compiled stages.

The stages are the layout of the canvas, the transformer's layers, and the head with the step.
Each is compiled only for the shapes that it sees: the layers never see the rule, and the step
never sees the prompt's length.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dlmjax.models.config import Config
from dlmjax.models.mesh import split_by_row
from dlmjax.models.transformer import Hidden, Indices, KeyValues, Transformer, Vocabulary, take
from dlmjax.sampling.rows import Program, Row
from dlmjax.sampling.step import denoise

PerRow = Int[Array, " rows"]


class Prompts(NamedTuple):
    tokens: Int[Array, "rows prompt_width"]
    lengths: PerRow
    ends: PerRow
    """Where each canvas ends: after the window, or after a shorter template."""


class Canvas(NamedTuple):
    tokens: Indices
    lengths: PerRow
    keep: Indices
    positions: Indices | None = None


def run_exact(
    network: Transformer,
    prompts: Prompts,
    rows: Row,
    program: Program,
    steps: int,
    asked: Indices | None = None,
) -> Row:
    """Every step runs the whole canvas. Nothing here waits for the device.

    The last layer and the head run on the block, or only on its `asked` positions.
    """
    config, layout = network.config, _Layout.of(program)
    for _ in range(steps):
        canvas = _whole_canvas(prompts, rows.tokens, rows.block, layout, config, asked)
        hidden, _ = network.run(canvas.tokens, canvas.lengths, canvas.keep)
        rows, _ = _advance(network.unembedding, hidden, rows, None, program, config, asked)
    return rows


def run_cached(
    network: Transformer, prompts: Prompts, rows: Row, program: Program, steps: int, span: int
) -> tuple[Row, int]:
    """One block (or a causal model's whole response), and the number of short passes that took.

    The first pass runs the whole canvas and stores keys and values. Each later one runs `span`
    tokens from the start of the block.
    """
    config, layout = network.config, _Layout.of(program)
    canvas = _whole_canvas(prompts, rows.tokens, rows.block, layout, config)
    first, cache = network.run(canvas.tokens, canvas.lengths, canvas.keep, store=True)
    if config.family.causal:
        cache, block = [_extend(layer, program.window) for layer in cache], None
    else:
        block = jnp.copy(rows.block)
    rows, busy = _advance(network.unembedding, first, rows, block, program, config)

    short_passes = 0
    while short_passes < steps - 1:
        was_busy = busy
        at = rows.block if block is None else block
        canvas = _short_canvas(prompts, rows.tokens, at, span, layout, config)
        hidden, cache = network.run(
            *canvas[:3], positions=canvas.positions, cache=cache, store=True
        )
        if config.family.shift and not config.family.causal:
            hidden = _shift(first, hidden)
        rows, busy = _advance(network.unembedding, hidden, rows, block, program, config)
        short_passes += 1
        # Read a step late, so that the device has work queued while the host waits.
        if not jax.device_get(was_busy):
            break
    return rows, short_passes


class _Layout(NamedTuple):
    """The part of a program that shapes the canvas."""

    block_length: int
    guided: bool

    @classmethod
    def of(cls, program: Program) -> "_Layout":
        return cls(program.block_length, program.guided)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _whole_canvas(
    prompts: Prompts,
    responses: Indices,
    block: PerRow,
    layout: _Layout,
    config: Config,
    asked: Indices | None = None,
) -> Canvas:
    starts = prompts.lengths[:, None]
    in_block = jnp.arange(layout.block_length) if asked is None else asked
    keep = starts + block[:, None] * layout.block_length + in_block - config.family.shift
    if config.family.causal:
        return split_by_row(Canvas(prompts.tokens, prompts.lengths, keep))
    window = responses.shape[1]
    offsets = jnp.arange(prompts.tokens.shape[1] + window) - starts
    response = take(responses, offsets.clip(0))
    tokens = jnp.where(offsets < 0, jnp.pad(prompts.tokens, ((0, 0), (0, window))), response)
    canvas = Canvas(tokens, prompts.ends, keep)
    if layout.guided:
        unprompted = jnp.where(offsets < 0, config.mask_id, response)
        canvas = _interleave(canvas, canvas._replace(tokens=unprompted))
    return split_by_row(canvas)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _short_canvas(
    prompts: Prompts, responses: Indices, block: PerRow, span: int, layout: _Layout, config: Config
) -> Canvas:
    starts = prompts.lengths
    if config.family.causal:
        # The token just committed, which sees itself and what precedes it.
        first, lengths = block - 1, starts + block
    else:
        first, lengths = block * layout.block_length, prompts.ends
    offsets = first.clip(0)[:, None] + jnp.arange(span)
    keep = jnp.tile(jnp.arange(layout.block_length), (len(starts), 1))
    canvas = Canvas(take(responses, offsets), lengths, keep, starts[:, None] + offsets)
    return split_by_row(_interleave(canvas, canvas) if layout.guided else canvas)


def _interleave(prompted: Canvas, unprompted: Canvas) -> Canvas:
    """Guidance doubles each row. The two stay side by side, and so on one device."""
    pairs = jax.tree.map(lambda *both: jnp.stack(both, axis=1), prompted, unprompted)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), pairs)


@functools.partial(jax.jit, static_argnums=1)
def _extend(layer: KeyValues, tokens: int) -> KeyValues:
    return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, tokens), (0, 0), (0, 0))), layer)


@jax.jit
def _shift(first: Hidden, hidden: Hidden) -> Hidden:
    """The output that predicts a block's first position lies outside it, so it is not run again."""
    return jnp.concatenate([first[:, :1], hidden[:, :-1]], axis=1)


@functools.partial(jax.jit, static_argnums=(4, 5), donate_argnums=2)
def _advance(
    head: Vocabulary,
    hidden: Hidden,
    rows: Row,
    block: PerRow | None,
    program: Program,
    config: Config,
    asked: Indices | None = None,
) -> tuple[Row, Bool[Array, ""]]:
    """Step the rows that are not done (nor past `block`), and say whether any such row remains."""

    def is_busy(rows: Row) -> Bool[Array, " rows"]:
        return ~rows.done if block is None else ~rows.done & (rows.block == block)

    if program.guided:
        # The head is linear, so mixing its inputs mixes the logits at half the cost.
        pairs = hidden.astype(jnp.float32).reshape(-1, 2, *hidden.shape[1:])
        prompted, unprompted = pairs[:, 0], pairs[:, 1]
        hidden = unprompted + (1 + rows.knobs.cfg_scale[:, None, None]) * (prompted - unprompted)
    with jax.named_scope("head"):
        logits = split_by_row(head.logits(hidden))

    def step_if(busy: Bool[Array, ""], row: Row, logits: Array, asked: Array | None) -> Row:
        stepped = denoise(row, logits, program, config, asked)
        return jax.tree.map(functools.partial(jnp.where, busy), stepped, row)

    rows = split_by_row(jax.vmap(step_if)(is_busy(rows), rows, logits, asked))
    return rows, is_busy(rows).any()
