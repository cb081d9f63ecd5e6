"""dOPSD (Dat, Li and Wang, 2026): the student learns what the teacher says later in a rollout.

State t is the canvas after step t, so a position is masked there if its `commit_step` exceeds t.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dlmjax.models.batch_limits import width_multiple
from dlmjax.models.batch_sizer import BatchSizer, forward_bytes, head_bytes
from dlmjax.models.mesh import constrain, row_sharding, row_shards, split_by_row
from dlmjax.models.predict import pad_rows, round_up
from dlmjax.models.transformer import Hidden, Transformer, Vocabulary
from dlmjax.sampling import sizing
from dlmjax.sampling.engine import Engine
from dlmjax.sampling.program import Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.training.batch import Batch, Example, Ids, Row, padded_width, power_of_two_below
from dlmjax.training.objectives import Context, LogProbs, Objective, Scalar, hide

Targets = Float[Array, "rows slots vocab"]


class TeacherStates(NamedTuple):
    """A row's target is the sum over `states` of the teacher's probabilities times `shares`."""

    response: Ids
    commit_step: Ids
    state: int
    """The one whose masks the student sees."""
    states: Int[np.ndarray, " states"]
    shares: Float[np.ndarray, "states scored"]


def rollout_rows(examples: Sequence[Example], context: Context) -> list[Row]:
    assert context.sampler is not None
    prompts, names = zip(*((each.prompt, str(each.number)) for each in examples), strict=True)
    rows = _rollout_batch(prompts, context.sampler, context)
    engine = Engine(context.student, context.mesh, rows, context.run_length * context.window)
    rollouts = engine.run(prompts, [context.sampler], names, context.seed)
    return [
        student_row(examples[rollout.prompt], rollout.tokens, rollout.commit_step, context)
        for rollout in sorted(rollouts, key=lambda rollout: rollout.prompt)
    ]


def _rollout_batch(prompts: Sequence[Ids], cell: Sampler, context: Context) -> int:
    """Two batches or more: short prompts are not padded to long, and the device is never idle."""
    student, mesh, lengths = context.student, context.mesh, [len(ids) for ids in prompts]
    dtype, shards = student.embedding.weight.dtype, row_shards(mesh)
    most = sizing.batch_rows(Program.of(cell), student.config, dtype, BatchSizer.on(mesh), lengths)
    return shards * power_of_two_below(min(most, len(prompts) // 2) // shards)


def student_row(example: Example, response: Ids, commit_step: Ids, context: Context) -> Row:
    random = context.random(example)
    last_token = np.flatnonzero(response != context.filler_id).max(initial=-1)
    eligible = commit_step[: last_token + 2]
    masked_after = (eligible > np.arange(commit_step.max() + 1)[:, None]).sum(axis=1)
    # No token is masked again, so the states that are over half masked come first.
    state = int(random.integers(max(np.sum(2 * masked_after > len(eligible)), 1)))
    # Last committed first: what a later state still masks is then a prefix of these.
    scored = np.argsort(-eligible, kind="stable")[: masked_after[state]]
    states, shares = later_states(commit_step, scored, state)
    if context.teacher_states and len(states) > context.teacher_states:
        states, shares = sample_states(states, shares, context.teacher_states, random)
    row = hide(example, response, scored, context)
    return row._replace(extra=TeacherStates(response, commit_step, state, states, shares))


def later_states(commit_step: Ids, scored: Ids, state: int) -> tuple[Ids, np.ndarray]:
    """The distinct states that some scored position needs, and each one's share of its target."""
    later = np.arange(state + 1, commit_step.max() + 1)
    counts = (commit_step[scored] > later[:, None]).astype(np.float32)
    # A position that no later state masks is taught by the last, the finished rollout.
    counts[-1:, ~counts.any(axis=0)] = 1
    # A step that commits nothing repeats the state before it.
    first = np.flatnonzero(np.isin(later, commit_step) | (later == state + 1))
    merged = np.add.reduceat(counts, first) if len(later) else counts
    needed = merged.any(axis=1)
    return later[first][needed], merged[needed] / counts.sum(axis=0)


def sample_states(
    states: Ids, shares: np.ndarray, count: int, random: np.random.Generator
) -> tuple[Ids, np.ndarray]:
    """At most `count` of the states, with shares that are right on average.

    Evenly spaced draws, in proportion to each state's total share, cover early and late states.
    """
    totals = shares.sum(axis=1, dtype=np.float64)
    expected = count * totals / totals.sum()
    picks = np.searchsorted(np.cumsum(expected)[:-1], random.random() + np.arange(count), "right")
    chosen, times = np.unique(picks, return_counts=True)
    return states[chosen], (shares[chosen] * (times / expected[chosen])[:, None]).astype(np.float32)


class _TeacherQuery(NamedTuple):
    """A state for the teacher to run, and the range of its row's slots whose targets it adds to."""

    row: int
    state: int
    shares: Float[np.ndarray, " scored"]
    start: int
    stop: int


def teacher_targets(rows: Sequence[Row], batch: Batch, context: Context) -> Targets:
    """Runs the teacher on the states of all rows together, so that its batches are full."""
    teacher, mesh = context.teacher, context.mesh
    assert teacher is not None
    sizer = context.sizer or BatchSizer.on(mesh)
    queries = [
        _TeacherQuery(index, state, shares, *(np.flatnonzero(shares)[[0, -1]] + [0, 1]))
        for index, row in enumerate(rows)
        for state, shares in zip(row.extra.states, row.extra.shares, strict=True)
    ]
    # A batch then holds canvases of like length, scored at a like number of positions.
    queries.sort(key=lambda each: (-batch.lengths[each.row], each.start - each.stop))
    states = context.run_length * (context.teacher_states or context.window)
    multiple, slots = width_multiple(teacher.config, mesh, states), batch.positions.shape[1]

    targets = _no_targets((*batch.positions.shape, teacher.config.vocab_size))
    while queries:
        width = padded_width(int(batch.lengths[queries[0].row]), multiple)
        size = teacher_batch_rows(teacher, sizer, width, targets.shape)
        chosen, queries = queries[:size], queries[size:]
        widest = int(max(each.stop - each.start for each in chosen))
        span = min(round_up(widest, max(slots // 4, 32)), slots)
        canvases = [_canvas(rows[each.row], each.state, teacher.config.mask_id) for each in chosen]
        origins, shares = np.zeros((size, 2), np.int32), np.zeros((size, span), np.float32)
        for index, query in enumerate(chosen):
            start = min(query.start, slots - span)
            origins[index] = query.row, start
            shares[index, : query.stop - start] = query.shares[start : query.stop]
        positions = batch.positions[origins[:, :1], origins[:, 1:] + np.arange(span)]
        inputs = (pad_rows(canvases, size, width), batch.lengths[origins[:, 0]], positions)
        hidden = teacher(*jax.device_put(inputs, row_sharding(mesh)))
        # Waiting for the batch before this one bounds the work, and memory, that is queued.
        targets = _add_to_targets(
            targets.block_until_ready(), teacher.unembedding, hidden, origins, shares
        )
    return jax.jit(split_by_row, donate_argnums=0)(targets) if mesh.size > 1 else targets


def teacher_batch_rows(
    teacher: Transformer, sizer: BatchSizer, width: int, targets_shape: tuple[int, ...]
) -> int:
    useful = power_of_two_below(sizer.limits.batch_tokens // width)
    return sizer.rows(useful, *teacher_bytes(teacher, sizer.shards, width, targets_shape))


def teacher_bytes(
    teacher: Transformer, shards: int, width: int, targets_shape: tuple[int, ...]
) -> tuple[int, int]:
    """Upper estimates for one device: for each of its rows, and for the batch as a whole."""
    config, dtype = teacher.config, teacher.embedding.weight.dtype
    # Each device gathers the final states of all rows.
    gathered = shards * targets_shape[1] * config.width * dtype.itemsize
    fixed = 4 * math.prod(targets_shape) // shards + head_bytes(config, dtype)
    return max(forward_bytes(config, dtype, width), 2 * gathered), fixed


def _canvas(row: Row, state: int, mask_id: int) -> Ids:
    response = np.where(row.extra.commit_step > state, mask_id, row.extra.response)
    return np.concatenate([row.example.prompt, response])


def _split_by_token(probs: Array) -> Array:
    """Each device keeps a part of the vocabulary, so any state can add to any row in place."""
    return constrain(probs, None, None, "target_vocab")


@functools.partial(jax.jit, static_argnums=0)
def _no_targets(shape: tuple[int, ...]) -> Targets:
    return _split_by_token(jnp.zeros(shape))


@functools.partial(jax.jit, donate_argnums=0)
def _add_to_targets(
    targets: Targets,
    head: Vocabulary,
    hidden: Hidden,
    origins: Int[Array, "states 2"],
    shares: Float[Array, "states span"],
) -> Targets:
    """A state at a time: the logits of a whole batch would take gigabytes."""
    # Every device needs every state. A GPU would otherwise gather them all on each trip.
    head, hidden = head.split_over("target_vocab"), constrain(hidden)

    def add(targets: Targets, state: tuple[Array, Array, Array]) -> tuple[Targets, None]:
        hidden, (row, start), shares = state
        probs = shares[:, None] * jax.nn.softmax(_split_by_token(head.logits(hidden[None])))
        probs += jax.lax.dynamic_slice(targets, (row, start, 0), probs.shape)
        return _split_by_token(jax.lax.dynamic_update_slice(targets, probs, (row, start, 0))), None

    return jax.lax.scan(add, targets, (hidden, origins, shares))[0]


def kl_from_teacher(log_probs: LogProbs, target: Float[Array, " vocab"]) -> Scalar:
    """KL(target ‖ student). A sampled target need not sum to 1, and is weighted by its sum."""
    mass, xlogy = target.sum(), jax.scipy.special.xlogy
    return jnp.sum(xlogy(target, target) - target * log_probs) - xlogy(mass, mass)


DOPSD = Objective(rollout_rows, teacher_targets, kl_from_teacher, rolls_out=True, fills_window=True)
