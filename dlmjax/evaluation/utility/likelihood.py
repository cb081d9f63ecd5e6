"""The log-likelihood of a continuation: exact for a causal model, and else the diffusion bound.

The bound on n tokens masks l of them, for l uniform in 1 to n, and takes n / l times the sum of
their log-probabilities. It equals the mean log-likelihood over all orders of unmasking.
A block-causal model sees the earlier blocks clean, which gives the sum of its blocks' bounds.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jaxtyping import Array, Bool, Float, Int

from dlmjax.errors import DlmjaxError
from dlmjax.models.batch_limits import slots_at_once
from dlmjax.models.batch_sizer import BatchSizer, forward_bytes, head_bytes
from dlmjax.models.blocks import MaskedRow, masked_row
from dlmjax.models.config import Config
from dlmjax.models.mesh import row_sharding, split_by_row
from dlmjax.models.model import Model
from dlmjax.models.predict import pad_positions, pad_rows
from dlmjax.models.transformer import Hidden, Vocabulary
from dlmjax.sampling.sizing import prompt_widths

MASK_SAMPLES = 128

# Compiling a shape takes as long as several batches, so rarer widths are padded to the next.
_BATCHES_PER_SHAPE = 4

TokenIds = Int[np.ndarray, " length"]


class Pair(NamedTuple):
    context: TokenIds
    continuation: TokenIds


@dataclasses.dataclass
class Likelihood:
    log_probability: float = 0.0
    is_greedy: bool = True
    """Whether each token is the likeliest; for a diffusion model, with all of them masked."""
    forwards: int = 0
    tokens_run: int = 0
    """A forward that serves several pairs counts for the first."""


class _Lookup(NamedTuple):
    """The tokens whose log-probabilities one pair needs at an input's targets."""

    pair: int
    tokens: TokenIds
    weight: float
    decides_greedy: bool


class MaskedInput(NamedTuple):
    tokens: TokenIds
    targets: TokenIds
    positions: TokenIds | None
    lookups: list[_Lookup]


def weighted_masks(
    length: int, samples: int, seed: int
) -> Iterator[tuple[Bool[np.ndarray, " length"], float]]:
    """The masks behind the bound, with their weights: every mask, if `samples` allows that."""
    if length <= math.log2(samples + 1):
        for bits in itertools.product([True, False], repeat=length):
            if count := sum(bits):
                yield np.array(bits), 1 / (count * math.comb(length, count))
        return
    yield np.ones(length, bool), 0.0
    random = np.random.default_rng(seed)
    # Evenly spaced counts from a random start: unbiased, with less noise than independent ones.
    counts = ((np.arange(samples) + random.random()) * length / samples).astype(int) + 1
    for count in counts:
        yield random.permutation(length) < count, length / (count * samples)


def canvases(
    pairs: Sequence[Pair], config: Config, samples: int = MASK_SAMPLES, seed: int = 0
) -> Iterator[list[MaskedInput]]:
    """The distinct forwards that each context needs, the longest first.

    Choices that differ only where they are masked, or only in a causal model's last token, share
    a forward.
    """
    for _, members in _by_context(pairs, config):
        noise = xxhash.xxh3_64_intdigest(pairs[members[0]].context.tobytes(), seed)
        distinct: dict[tuple[bytes, bytes], MaskedInput] = {}
        for index in members:
            prefix, wanted = pairs[index]
            for is_target, weight in _masks(len(wanted), config, samples, noise):
                row = MaskedInput(*_input(pairs[index], is_target, config), [])
                key = row.tokens[len(prefix) :].tobytes(), row.targets.tobytes()
                lookup = _Lookup(index, wanted[is_target], weight, bool(is_target.all()))
                distinct.setdefault(key, row).lookups.append(lookup)
        yield list(distinct.values())


def _by_context(pairs: Sequence[Pair], config: Config) -> list[tuple[int, list[int]]]:
    """For each context, the length of its longest input and its pairs' indices; longest first."""

    def length(pair: Pair) -> int:
        return len(_input(pair, np.ones(len(pair.continuation), bool), config).tokens)

    groups = collections.defaultdict(list)
    for index, pair in enumerate(pairs):
        groups[pair.context.tobytes()].append(index)
    sized = [(max(length(pairs[n]) for n in group), group) for group in groups.values()]
    return sorted(sized, reverse=True)


def _masks(
    length: int, config: Config, samples: int, seed: int
) -> Iterable[tuple[np.ndarray, float]]:
    """The tokens to predict in each forward, and their weight."""
    if config.family.is_diffusion:
        return weighted_masks(length, samples, seed)
    return [(np.ones(length, bool), 1.0)]


def _input(pair: Pair, is_target: np.ndarray, config: Config) -> MaskedRow:
    row = masked_row(config, np.concatenate(pair), len(pair.context) + np.flatnonzero(is_target))
    return row if config.family.is_diffusion else row._replace(tokens=row.tokens[:-1])


def likelihoods(
    model: Model,
    pairs: Sequence[Pair],
    samples: int = MASK_SAMPLES,
    seed: int = 0,
    batch_size: int | None = None,
) -> Iterator[tuple[int, Likelihood]]:
    """Yield each pair's index and likelihood, as it finishes. No pair affects another's masks."""
    _ = model.network  # loaded before free memory is read
    sizer, left = BatchSizer.on(model.mesh), dict(enumerate(pairs))
    sizer.advice = "try fewer shots or shorter texts"
    while left:
        places = list(left)
        with sizer.halving():
            for at, found in _score(model, list(left.values()), samples, seed, sizer, batch_size):
                del left[places[at]]
                yield places[at], found


def _score(
    model: Model,
    pairs: Sequence[Pair],
    samples: int,
    seed: int,
    sizer: BatchSizer,
    batch_size: int | None,
) -> Iterator[tuple[int, Likelihood]]:
    config, found = model.config, [Likelihood() for _ in pairs]
    unread: collections.Counter[int] = collections.Counter()

    def counted() -> Iterator[MaskedInput]:
        for group in canvases(pairs, config, samples, seed):
            unread.update(lookup.pair for row in group for lookup in row.lookups)
            yield from group

    def rows_at(width: int) -> int:
        # Two batches are in flight, but only one is inside the layers.
        sizes = forward_bytes(config, model.dtype, width), head_bytes(config, model.dtype)
        useful = sizer.limits.batch_tokens // width
        return sizer.rows(useful, *sizes, work=work, requested=batch_size)

    lengths = [length for length, _ in _by_context(pairs, config)]
    work = len(pairs) * (samples + 1 if config.family.is_diffusion else 1)
    batches = _batches(counted(), lengths, rows_at)
    launched = ((batch, _launch(model, batch, shape)) for batch, shape in batches)
    # Each batch is read while the next one runs.
    for (batch, outputs), _ in itertools.pairwise(itertools.chain(launched, [((), ())])):
        for row, logs, best in zip(batch, *jax.device_get(outputs), strict=False):
            size, first = len(row.targets), found[row.lookups[0].pair]
            first.forwards += 1
            first.tokens_run += len(row.tokens)
            for column, lookup in enumerate(row.lookups):
                total = found[lookup.pair]
                total.log_probability += lookup.weight * float(logs[:size, column].sum())
                if lookup.decides_greedy:
                    total.is_greedy = bool((best[:size] == lookup.tokens).all())
                if not math.isfinite(total.log_probability):
                    raise DlmjaxError(
                        "a likelihood is not finite: check the weights and the adapter"
                    )
                unread[lookup.pair] -= 1
                if not unread[lookup.pair]:
                    yield lookup.pair, total


def _batches(
    queue: Iterator[MaskedInput], lengths: list[int], rows_at: Callable[[int], int]
) -> Iterator[tuple[list[MaskedInput], tuple[int, int]]]:
    """Full batches with their shapes. Shorter inputs fill up the last batch of each width."""
    per_shape = _BATCHES_PER_SHAPE * rows_at(int(np.median(lengths)))
    widths = np.unique(prompt_widths(lengths, per_shape))

    def width_of(batch: list[MaskedInput]) -> int:
        return int(widths[np.searchsorted(widths, max(len(row.tokens) for row in batch))])

    waiting: list[MaskedInput] = []
    while waiting := waiting or list(itertools.islice(queue, 1)):
        waiting += itertools.islice(queue, max(0, rows_at(width_of(waiting)) - len(waiting)))
        # The choices of one question differ in length, so the newcomers may be wider.
        rows = rows_at(width := width_of(waiting))
        yield waiting[:rows], (rows, width)
        waiting = waiting[rows:]


def _launch(model: Model, batch: list[MaskedInput], shape: tuple[int, int]) -> tuple[Array, Array]:
    rows, width = shape
    targets = min(width, _power_of_four(max(len(row.targets) for row in batch)))
    lookups = _power_of_four(max(4, *(len(row.lookups) for row in batch)))
    lengths = np.ones(rows, np.int32)
    wanted = np.zeros((rows, targets, lookups), np.int32)
    for index, row in enumerate(batch):
        lengths[index] = len(row.tokens)
        tokens = [lookup.tokens for lookup in row.lookups]
        wanted[index] = pad_rows(tokens, lookups, targets).T
    inputs = (
        pad_rows([row.tokens for row in batch], rows, width),
        lengths,
        pad_rows([row.targets for row in batch], rows, targets),
        pad_positions([row.positions for row in batch], rows, width),
    )
    with jax.set_mesh(model.mesh):
        inputs, wanted = jax.device_put((inputs, wanted), row_sharding(model.mesh))
        return _look_up(model.network.unembedding, model.network(*inputs), wanted)


def _power_of_four(count: int) -> int:
    return 4 ** (((count - 1).bit_length() + 1) // 2)


@jax.jit
def _look_up(
    head: Vocabulary, hidden: Hidden, wanted: Int[Array, "rows targets lookups"]
) -> tuple[Float[Array, "rows targets lookups"], Int[Array, "rows targets"]]:
    """The wanted log-probabilities and the likeliest tokens, a few targets' logits at a time."""

    def at_target(column: tuple[Array, Array]) -> tuple[Array, Array]:
        logits = split_by_row(whole.logits(column[0]))
        return jnp.take_along_axis(jax.nn.log_softmax(logits), column[1], -1), logits.argmax(-1)

    columns = hidden.swapaxes(0, 1), wanted.swapaxes(0, 1)
    whole, at_once = head.split_over(), slots_at_once(len(hidden), head.weight.shape[0])
    logs, best = jax.lax.map(at_target, columns, batch_size=at_once)
    return logs.swapaxes(0, 1), best.T
