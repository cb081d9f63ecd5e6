import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from dlmjax.sampling import truncation
from dlmjax.sampling.draw import draw
from dlmjax.sampling.vocabulary import SpecialTokens, first_past

VOCAB, MASK, END = 3000, 2999, 5


def draw_with(logits, uniform=0.5, temperature=1.0, top_p=None, top_k=None, ends_last=False):
    return draw(
        logits,
        uniform,
        jnp.int32(-1),
        SpecialTokens(logits.size - 1, (END,)),
        temperature=jnp.float32(temperature),
        top_p=top_p,
        top_k=top_k,
        top_k_bound=8,
        tempered_confidence=jnp.array(True),
        end_tokens_last=jnp.array(ends_last),
    )


@pytest.fixture(scope="module", params=["bisect", "search_by_histograms"])
def truncated(request):
    """A draw that uses a CPU's search for the cutoff, or a GPU's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(truncation, "bisect", getattr(truncation, request.param))
        yield jax.jit(functools.partial(draw_with))


def random_logits(seed, sharpness, digits):
    return np.float32(np.random.default_rng(seed).normal(size=VOCAB).round(digits) * sharpness)


# With one digit, many tokens tie.
LOGITS = st.builds(random_logits, st.integers(0, 10**6), st.floats(0.1, 8), st.sampled_from([1, 4]))


@given(logits=LOGITS, temperature=st.sampled_from([0.1, 1, 3]), top_p=st.floats(0.01, 0.999))
def test_top_p_keeps_the_smallest_set_that_exceeds_it(truncated, logits, temperature, top_p):
    kept = np.asarray(truncated(logits, 0.5, float(temperature), top_p).probs) > 0
    order = np.argsort(-logits, kind="stable")
    assert set(np.flatnonzero(kept)) == set(order[: kept.sum()])
    mass = np.cumsum(special.softmax(logits.astype(float) / temperature)[order])
    assert mass[kept.sum() - 1] > top_p - 1e-6
    assert kept.sum() == 1 or mass[kept.sum() - 2] <= top_p + 1e-6


@pytest.mark.parametrize(
    ("probs", "top_p", "kept"),
    [
        ([0.25, 0.25, 0.25, 0.25], 0.5, [0, 1, 2]),
        ([0.125, 0.5, 0.25, 0.125], 0.6, [1, 2]),
        ([0, 1, 0, 0], 0.999, [1]),
        ([0.7, 0.3, 1e-30, 0], 1.0, [0, 1, 2]),
    ],
)
def test_top_p_at_its_edges(truncated, probs, top_p, kept):
    logits = jnp.log(np.pad(np.float32(probs), (0, VOCAB - 4)))
    assert np.flatnonzero(truncated(logits, 0.5, 1.0, top_p).probs).tolist() == kept


@given(logits=LOGITS, top_p=st.sampled_from([0.01, 0.1, 0.95, 1.0]), top_k=st.integers(1, 8))
def test_top_k_cuts_the_nucleus_and_keeps_ties(truncated, logits, top_p, top_k):
    likeliest = logits >= np.sort(logits)[-top_k]
    expected = likeliest & (truncated(logits, 0.5, 1.0, top_p).probs > 0)
    assert (truncated(logits, 0.5, 1.0, top_p, top_k).probs > 0).tolist() == expected.tolist()


@pytest.mark.parametrize("ends_last", [False, True])
def test_confidence_and_entropy_are_those_of_the_distribution(ends_last):
    logits = random_logits(0, 2, 4)
    logits[END] = 7
    drawn = jax.jit(draw_with)(logits, 0.9, 0.7, ends_last=ends_last)
    tempered = logits.astype(float) / 0.7
    ranked = special.softmax(np.where(ends_last & (np.arange(VOCAB) == END), -np.inf, tempered))
    np.testing.assert_allclose(drawn.probs, ranked, rtol=1e-4)
    assert drawn.confidence == pytest.approx(ranked[drawn.token], rel=1e-5)
    assert drawn.entropy == pytest.approx(stats.entropy(ranked), rel=1e-5)
    assert drawn.token_prob == pytest.approx(special.softmax(tempered)[drawn.token], rel=1e-5)
    assert drawn.log_prob == pytest.approx(special.log_softmax(tempered[:-1])[drawn.token], 1e-5)


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_draws_follow_the_tempered_softmax_over_a_real_vocabulary(temperature):
    possible = np.array([0, 127, 128, 70_000, 152_062])
    logits = np.full(152_064, -np.inf, np.float32)
    logits[possible] = [0.0, 1.0, -0.5, 0.3, 0.8]
    uniform = jax.random.uniform(jax.random.key(0), (4000,))
    drawn = jax.jit(jax.vmap(lambda at: draw_with(logits, at, temperature).token))(uniform)
    counts = (np.asarray(drawn)[:, None] == possible).sum(0)
    expected = np.exp(logits[possible].astype(float) / temperature)
    assert counts.sum() == 4000
    assert stats.chisquare(counts, 4000 * expected / expected.sum()).pvalue > 0.001


def test_temperature_zero_takes_the_first_of_the_likeliest():
    logits = np.zeros(VOCAB, np.float32)
    logits[[200, 201, 900, MASK]] = 3, 3, 3, 5
    assert jax.jit(draw_with)(logits, 0.99, 0.0).token == 200


@pytest.mark.parametrize(("target", "index"), [(0.0, 1), (0.5, 3), (1.0, 3), (1.1, 3)])
def test_a_token_without_weight_is_never_drawn(target, index):
    assert first_past(jnp.array([0, 0.5, 0, 0.5, 0]), target)[0] == index
