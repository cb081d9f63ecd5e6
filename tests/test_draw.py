import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dlmjax.sampling.draw import draw_token, first_past, nucleus

VOCAB = 300
jit_nucleus = jax.jit(nucleus)


@given(seed=st.integers(0, 10**6), sharpness=st.floats(0.1, 30), top_p=st.floats(0.01, 0.999))
def test_top_p_keeps_the_smallest_set_that_exceeds_it(seed, sharpness, top_p):
    # Rounded, so that many tokens tie.
    logits = np.random.default_rng(seed).normal(size=VOCAB).round(1) * sharpness
    probs = np.asarray(jax.nn.softmax(logits.astype(np.float32)))
    kept = np.asarray(jit_nucleus(probs, np.float32(top_p)))
    order = np.argsort(-probs, kind="stable")
    assert set(np.flatnonzero(kept)) == set(order[: kept.sum()])
    mass = np.cumsum(probs[order], dtype=float)
    assert mass[kept.sum() - 1] > top_p - 1e-6
    assert kept.sum() == 1 or mass[kept.sum() - 2] <= top_p + 1e-6


@pytest.mark.parametrize(
    ("probs", "top_p", "kept"),
    [
        ([0.25, 0.25, 0.25, 0.25], 0.5, [1, 1, 1, 0]),
        ([0.125, 0.5, 0.25, 0.125], 0.5, [0, 1, 1, 0]),
        ([0, 1, 0, 0], 0.999, [0, 1, 0, 0]),
        ([0.7, 0.3, 1e-30, 0], 1, [1, 1, 1, 1]),
    ],
)
def test_top_p_at_its_edges(probs, top_p, kept):
    assert jit_nucleus(np.float32(probs), np.float32(top_p)).tolist() == list(map(bool, kept))


@given(
    seed=st.integers(0, 10**6),
    sharpness=st.floats(0.1, 8),
    top_p=st.sampled_from([0.1, 0.5, 0.95, 1]),
    top_k=st.integers(1, VOCAB + 1),
)
def test_top_k_cuts_the_nucleus_and_keeps_ties(seed, sharpness, top_p, top_k):
    logits = np.random.default_rng(seed).normal(size=VOCAB).round(1) * sharpness
    probs = np.asarray(jax.nn.softmax(logits.astype(np.float32)))
    likeliest = probs >= np.sort(probs)[::-1][:top_k][-1]
    expected = likeliest & jit_nucleus(probs, np.float32(top_p))
    assert jit_nucleus(probs, np.float32(top_p), np.int32(top_k)).tolist() == expected.tolist()


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_draws_follow_the_tempered_softmax_over_a_real_vocabulary(temperature):
    possible = np.array([0, 127, 128, 70_000, 152_063])
    logits = np.full(152_064, -np.inf, np.float32)
    logits[possible] = [0.0, 1.0, -0.5, 0.3, 0.8]
    uniform = jax.random.uniform(jax.random.key(0), (4000,))
    drawn = jax.jit(jax.vmap(draw_token, (None, None, 0)))(logits, temperature, uniform)
    counts = (np.asarray(drawn)[:, None] == possible).sum(0)
    expected = np.exp(logits[possible].astype(float) / temperature)
    assert counts.sum() == 4000
    assert stats.chisquare(counts, 4000 * expected / expected.sum()).pvalue > 0.001


def test_temperature_zero_takes_the_first_of_the_likeliest():
    assert draw_token(jnp.array([0.0, 3.0, 3.0, 1.0]), jnp.float32(0), jnp.float32(0.99)) == 1


@pytest.mark.parametrize(("target", "index"), [(0.0, 1), (0.5, 3), (1.0, 3), (1.1, 3)])
def test_a_token_without_weight_is_never_drawn(target, index):
    assert first_past(jnp.array([0, 0.5, 0, 0.5, 0]), target) == index
