"""How many rows a batch holds, how wide they are padded, and how many steps a chunk runs."""

from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from dlmjax.models import devices
from dlmjax.models.appetite import FINEST_WIDTH, appetite
from dlmjax.models.config import Config
from dlmjax.models.mesh import row_shards
from dlmjax.models.predict import coarse_size, round_up
from dlmjax.sampling.rows import UNCOMMITTED, Program, Row

_MEMORY_SHARE = 0.8
_MOST_STEPS = 4
_NARROWINGS = 4
# The last layer is compiled again for each narrowing and each of about 16 prompt widths.
_COMPILES_TO_NARROW = 16 * (_NARROWINGS - 1)


def is_cached(program: Program, config: Config) -> bool:
    return program.cache is not None or config.family.causal


def row_bytes(program: Program, config: Config, dtype: np.dtype, canvas: int) -> int:
    """An upper estimate of the memory that one row needs during a step."""
    per_token = (3 * config.mlp_width + 10 * config.width) * 4
    if config.attention == "xla":
        per_token += 3 * config.heads * canvas * 4
    if is_cached(program, config):
        per_token += 2 * config.depth * config.kv_heads * config.head_size * dtype.itemsize
    vocabulary = 5 * program.block_length * config.vocab_size * 4
    return (1 + program.guided) * canvas * per_token + vocabulary


def batch_rows(
    program: Program, config: Config, dtype: np.dtype, mesh: Mesh, prompt_lengths: Sequence[int]
) -> int:
    """Enough rows to keep the devices busy, as far as free memory and the prompts allow."""
    takes = appetite(mesh)
    if is_cached(program, config) and program.cache != "prefix":
        useful = takes.least_tokens // program.block_length
    else:
        typical = int(np.median(prompt_lengths)) + program.window
        useful = takes.batch_tokens // typical
    longest = round_up(max(prompt_lengths), FINEST_WIDTH) + program.window
    room = _MEMORY_SHARE * min(map(devices.free_memory, mesh.local_devices))
    fitting = int(room // row_bytes(program, config, dtype, longest))
    # Some GPU kernels index with 32 bits, so no array may have 2**31 entries.
    largest = max(2 * longest * config.mlp_width, program.block_length * config.vocab_size)
    fitting = min(fitting, (2**31 - 1) // largest)

    shards = row_shards(mesh)
    wanted = min(useful // (1 + program.guided), takes.most_rows, -(-len(prompt_lengths) // shards))
    # Coarse sizes, so that a little more or less free memory does not mean a new shape.
    sizes = {coarse_size(count) for count in range(1, max(wanted, 1) + 1)}
    return shards * max((size for size in sizes if size <= fitting), default=1)


def prompt_widths(lengths: Sequence[int], rows: int, multiple: int = FINEST_WIDTH) -> np.ndarray:
    """The padded width of each prompt. Every width in use has at least a batch of prompts.

    So the widths that get compiled depend on the prompts alone, never on when rows finish.
    """
    longest_first = np.argsort(lengths, kind="stable")[::-1]
    ranks = np.arange(len(lengths))
    leaders = np.minimum(ranks // rows, max(len(lengths) // rows - 1, 0)) * rows
    widths = np.empty(len(lengths), int)
    widths[longest_first] = [round_up(lengths[i], multiple) for i in longest_first[leaders]]
    return widths


def chunk_steps(config: Config, mesh: Mesh, tokens: int) -> int:
    """Just enough steps to hide the host's work: a row that ends mid-chunk idles its slot."""
    flops = config.token_flops * tokens / mesh.size
    return int(np.clip(appetite(mesh).dispatch_flops // flops, 1, _MOST_STEPS))


def repays_narrowing(program: Program, config: Config, mesh: Mesh, forwards: float) -> bool:
    """Whether leaving committed positions out of the last layer and head is worth the compiles."""
    positions = forwards * program.window * (1 - 1 / _NARROWINGS) / 2
    saved = positions * 2 * (config.layer_weights + config.width * config.vocab_size) / mesh.size
    return program.can_narrow and saved > _COMPILES_TO_NARROW * appetite(mesh).compile_flops


def masked_positions(rows: Row) -> Int[np.ndarray, "rows asked"] | None:
    """Positions that include each row's masks, in one of a few shapes; None stands for all."""
    committed = np.asarray(rows.commit_step) != UNCOMMITTED
    window, most = committed.shape[1], np.sum(~committed, axis=1)[~rows.done].max()
    count = round_up(int(most), -(-window // _NARROWINGS))
    if count >= window:
        return None
    return np.argsort(committed, axis=1, kind="stable")[:, :count].astype(np.int32)


def short_span(program: Program, first_block: int) -> int:
    """The tokens that a cached step runs, for a batch whose rows are at `first_block` or later."""
    if program.cache != "prefix":
        return program.block_length
    remaining = program.window - first_block * program.block_length
    return round_up(remaining, max(program.block_length, program.window // 8))
