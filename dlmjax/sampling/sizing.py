"""How many rows a batch holds, how wide they are padded, and how many steps a chunk runs."""

import math
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from dlmjax.models.batch_limits import FINEST_WIDTH, batch_limits
from dlmjax.models.batch_sizer import BatchSizer, forward_bytes, weight_copy_bytes
from dlmjax.models.config import Config
from dlmjax.models.predict import coarse_size, coarse_size_below, round_up
from dlmjax.sampling.canvas import has_exact_cache
from dlmjax.sampling.program import Program
from dlmjax.sampling.state import UNCOMMITTED, State

_MOST_STEPS = 4
# A batch with an exact cache is refilled a sixteenth at a time, which leaves about 3% of it idle.
_REFILLS = 16
# In long jobs, logits are formed only at masked positions: at 4, 3, 2 or 1 quarters of the window.
_QUARTERS = 4
# The last layer is then compiled for each of those counts and each of about 16 prompt widths.
_COMPILES_TO_SKIP = 16 * (_QUARTERS - 1)


def cache_bytes(config: Config, dtype: np.dtype, canvas: int) -> int:
    """The keys and values of one row, in all layers."""
    return canvas * 2 * config.depth * config.kv_heads * config.head_size * dtype.itemsize


def row_bytes(program: Program, config: Config, dtype: np.dtype, canvas: int) -> int:
    """An upper estimate of the memory that one row needs during a step."""
    layers = forward_bytes(config, dtype, canvas)
    if has_exact_cache(config):
        # Its slot, a layer's copy of that, its block's pass, and its share of a refill.
        cache = cache_bytes(config, dtype, canvas + program.block_length)
        layers = (layers + cache) // _REFILLS + layers * program.block_length // canvas
        layers += cache + cache // config.depth
    elif program.cache:
        layers += cache_bytes(config, dtype, canvas)
    # XLA's GPU compiler keeps one array of logits. Its CPU compiler, or a user's rule, keeps more.
    copies = 2 if config.attention == "cudnn" and "@" not in program.rule.label else 6
    return (1 + program.guided) * layers + copies * program.block_length * config.vocab_size * 4


def fixed_bytes(program: Program, config: Config, dtype: np.dtype, canvas: int) -> int:
    """What a batch takes on a device whatever its size. A refill is at least one whole row."""
    refill = forward_bytes(config, dtype, canvas) + cache_bytes(config, dtype, canvas)
    refills = (1 + program.guided) * has_exact_cache(config)
    return weight_copy_bytes(config, dtype) + refills * refill


def batch_rows(
    program: Program,
    config: Config,
    dtype: np.dtype,
    sizer: BatchSizer,
    prompt_lengths: Sequence[int],
    cells: int = 1,
    requested: int | None = None,
) -> int:
    """Enough rows to keep the devices busy, as far as free memory and the work allow."""
    limits = sizer.limits
    if has_exact_cache(config) or program.cache == "dual":
        # An expert sees only its share of the tokens.
        sparsity = config.experts.total // config.experts.chosen if config.experts else 1
        useful = limits.least_tokens * sparsity // program.block_length
    else:
        useful = limits.batch_tokens // (int(np.median(prompt_lengths)) + program.window)
    useful = coarse_size(min(useful // (1 + program.guided), limits.most_rows))
    longest = round_up(max(prompt_lengths), FINEST_WIDTH) + program.window
    # Some GPU kernels index with 32 bits, so no array may have 2**31 entries.
    in_mlp = 2 * longest * config.working_mlp_width // (_REFILLS if has_exact_cache(config) else 1)
    largest = max(in_mlp, program.block_length * config.vocab_size)
    useful = min(useful, coarse_size_below((2**31 - 1) // largest))
    size, work = row_bytes(program, config, dtype, longest), len(prompt_lengths) * cells
    fixed = fixed_bytes(program, config, dtype, longest)
    return sizer.rows(useful, size, fixed, work=work, requested=requested)


def refill_rows(sizer: BatchSizer, slots: int, width: int) -> int:
    """How many prompts to run at once. Slots stay idle until so many are free."""
    per_device = min(slots // sizer.shards // _REFILLS, sizer.limits.batch_tokens // width)
    return sizer.shards * max(per_device, 1)


def prompt_widths(lengths: Sequence[int], rows: int, multiple: int = FINEST_WIDTH) -> np.ndarray:
    """The padded width of each prompt. Every width in use has at least a batch of prompts.

    So the widths that get compiled depend on the prompts alone, never on when rows finish.
    """
    longest_first = np.argsort(lengths, kind="stable")[::-1]
    ranks = np.arange(len(lengths))
    leaders = np.minimum(ranks // rows, max(len(lengths) // rows - 1, 0)) * rows
    widths = np.empty(len(lengths), int)
    widths[longest_first] = [
        round_up(lengths[i], multiple) for i in longest_first[leaders].tolist()
    ]
    return widths


def chunk_steps(config: Config, mesh: Mesh, tokens: int) -> int:
    """Just enough steps to hide the host's work: a row that ends mid-chunk idles its slot."""
    flops = config.token_flops * tokens / mesh.size
    return min(math.ceil(batch_limits(mesh).dispatch_flops / flops), _MOST_STEPS)


def should_skip_committed(program: Program, config: Config, mesh: Mesh, forwards: float) -> bool:
    """Whether leaving committed positions out of the last layer and head is worth the compiles."""
    positions = forwards * program.window * (1 - 1 / _QUARTERS) / 2
    saved = positions * 2 * (config.layer_weights + config.width * config.vocab_size) / mesh.size
    can_skip = program.block_length == program.window and not program.reads_committed
    return can_skip and saved > _COMPILES_TO_SKIP * batch_limits(mesh).compile_flops


def masked_positions(rows: State) -> Int[np.ndarray, "rows formed"] | None:
    """Positions that include each row's masks, in one of a few shapes; None stands for all."""
    committed = np.asarray(rows.commit_step) != UNCOMMITTED
    window, most = committed.shape[1], np.sum(~committed, axis=1)[~rows.done].max()
    count = round_up(int(most), -(-window // _QUARTERS))
    if count >= window:
        return None
    return np.argsort(committed, axis=1, kind="stable")[:, :count].astype(np.int32)


def short_span(program: Program, first_block: int) -> int:
    """The tokens that a cached step runs, for a batch whose rows are at `first_block` or later."""
    if program.cache != "prefix":
        return program.block_length
    remaining = program.window - first_block * program.block_length
    return round_up(remaining, max(program.block_length, program.window // 8))
