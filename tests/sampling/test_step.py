"""The step on logits that the test chooses, and so on known distributions."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

from dlmjax.sampling.cells import resolve
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.state import masked_row
from dlmjax.sampling.step import denoise
from dlmjax.sampling.vocabulary import SpecialTokens
from dlmjax.workflows.bench.subjects import LLADA_8B

VOCAB, MASK, END = 6, 4, 5
CONFIG = LLADA_8B.replace(vocab_size=VOCAB, mask_id=MASK, end_ids=(END,))
ROWS = 4000


@functools.partial(jax.jit, static_argnums=3)
def step_all(rows, logits, params, program):
    special = SpecialTokens(MASK, (END,))
    return jax.vmap(lambda row: denoise(row, logits, params, program, special, None, True))(rows)


def start(probs, **settings):
    """The arguments of `step_all`: many rows, and `probs` as the logits of a block of four."""
    logits = np.log(np.broadcast_to(np.float32(probs), (4, VOCAB)) + 1e-30)
    sampler = Sampler(**{"window": 4, "end_tokens_last": False, "stop_at_end": False} | settings)
    cell = resolve(sampler, CONFIG, CONFIG.family.sampler)
    row = masked_row(cell, MASK, VOCAB)
    rows = jax.tree.map(lambda field: np.repeat(field[None], ROWS, axis=0), row)
    rows = rows._replace(key=np.random.default_rng(0).integers(2**32, size=(ROWS, 2), dtype="u4"))
    return rows, logits, Params.of(cell), Program.of(cell)


def run(probs, steps=1, **settings):
    """The rows after `steps` forwards, each of which gives `probs`."""
    rows, *rest = start(probs, **settings)
    for _ in range(steps):
        stepped, _ = step_all(rows, *rest)
        keep = np.asarray(rows.done)
        rows = jax.tree.map(lambda a, b, keep=keep: np.where(keep, a.T, b.T).T, rows, stepped)
    return rows


def assert_distributed(values, weights):
    weights = np.array(weights, float)
    counts = np.bincount(np.ravel(values), minlength=len(weights))
    assert not counts[weights == 0].any()
    expected = counts.sum() * weights[weights > 0] / weights.sum()
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 0.001


def confident(*tops):
    """A distribution for each position, in which token 0 has the given probability."""
    return [[top, *[(1 - top) / 3] * 3, 0, 0] for top in tops]


def test_sampling_never_draws_the_mask():
    probs = np.array([0.1, 0.2, 0.05, 0.15, 0.4, 0.1])
    rows = run(probs, tokens_per_step=4, temperature=0.5)
    assert_distributed(rows.tokens, probs**2 * (np.arange(6) != MASK))


def test_top_p_follows_temperature_and_counts_the_mask():
    # Squared and normalised: .04 .16 .01 .09 .65 .04. The mask and tokens 1 and 3 pass 0.85.
    rows = run([0.1, 0.2, 0.05, 0.15, 0.4, 0.1], tokens_per_step=4, temperature=0.5, top_p=0.85)
    assert_distributed(rows.tokens, [0, 0.2**2, 0, 0.15**2, 0, 0])


def test_top_k_counts_the_mask_and_needs_no_top_p():
    rows = run([0.1, 0.2, 0.05, 0.15, 0.4, 0.1], tokens_per_step=4, temperature=1, top_k=3)
    assert_distributed(rows.tokens, [0, 0.2, 0, 0.15, 0, 0])


def test_a_nucleus_of_the_mask_alone_gives_the_next_likeliest_token():
    rows = run([0.01, 0.05, 0.04, 0, 0.9, 0], tokens_per_step=4, temperature=1, top_p=0.5)
    assert (rows.tokens == 1).all() and not rows.fault.any()


def test_origin_commits_each_position_on_its_own():
    rows = run(confident(0.9, 0.8, 0.7, 0.6), steps=4, remasking="origin")
    share = [0.999 / 4] * 3 + [1 - 3 * 0.999 / 4]
    assert_distributed(rows.commit_step @ 4 ** np.arange(4), functools.reduce(np.kron, [share] * 4))
    assert rows.forwards.tolist() == [len(set(steps)) for steps in rows.commit_step.tolist()]


def test_random_order_ignores_confidence():
    rows = run(confident(0.9, 0.8, 0.7, 0.6), remasking="random")
    assert ((rows.commit_step == 0).sum(1) == 1).all()
    assert_distributed(rows.commit_step.argmax(1), [1, 1, 1, 1])


def test_order_temperature_draws_positions_from_the_softmax_of_scores():
    tops = np.array([0.9, 0.4, 0.7, 0.6])
    rows = run(confident(*tops), order_temperature=0.25)
    assert_distributed(rows.commit_step.argmax(1), np.exp(tops / 0.25))


@pytest.mark.parametrize(
    ("dtype", "order"), [("float32", [2, 3, 0, 1]), ("bfloat16", [0, 3, 1, 2])]
)
def test_near_certain_positions_tie_in_bfloat16_and_go_to_the_leftmost(dtype, order):
    rows = run(confident(0.9991, 0.6, 0.9999, 0.9995), steps=4, confidence_dtype=dtype)
    assert rows.commit_step[0].tolist() == order


def test_end_tokens_go_last_and_leave_the_others_softmax():
    probs = [
        [0, 0, 0, 0.01, 0, 0.99],
        [0.6, 0.4, 0, 0, 0, 0],
        [0.5, 0.1, 0, 0, 0, 0.4],
        [0.3] * 3 + [0.1, 0, 0],
    ]
    assert run(probs, steps=4).commit_step[0].tolist() == [0, 1, 2, 3]
    assert run(probs, steps=4, end_tokens_last=True).commit_step[0].tolist() == [3, 1, 0, 2]


def test_tempered_confidence_ranks_after_temperature():
    probs = [[0.6, 0.4, 0, 0, 0, 0], *confident(0.55, 0.26, 0.26)]
    first = [run(probs, temperature=0.02, tempered_confidence=on) for on in (False, True)]
    assert np.mean(first[0].commit_step[:, 0] == 0) > 0.99
    assert (
        np.mean(run(probs, temperature=0.2, tempered_confidence=True).commit_step[:, 1] == 0) > 0.99
    )
    assert not first[1].fault.any()


def test_threshold_commits_all_that_pass_or_else_the_best():
    rows = run(confident(0.95, 0.6, 0.7, 0.91), steps=3, threshold=0.9)
    assert rows.commit_step[0].tolist() == [0, 2, 1, 0]
