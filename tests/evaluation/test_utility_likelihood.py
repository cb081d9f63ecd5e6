import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

from dlmjax.evaluation.utility.likelihood import Pair, likelihoods, weighted_masks

CONTEXT = np.arange(20, 31, dtype=np.int32)


def pair(*tokens, context=CONTEXT):
    return Pair(context, np.array(tokens, np.int32))


def scored(model, pairs, **options):
    found = dict(likelihoods(model, pairs, batch_size=8, **options))
    return [found[index] for index in range(len(pairs))]


def mean_over_orders(model, continuation):
    """The bound by its other definition: unmask one token at a time, in every order."""
    size, logs = len(continuation), {}
    for masked in itertools.product([False, True], repeat=size):
        shown = np.where(masked, model.config.mask_id, continuation)
        rows = log_softmax(model.logits(np.append(CONTEXT, shown))[-size:], axis=-1)
        logs[masked] = rows[np.arange(size), continuation]
    totals = [
        sum(
            logs[tuple(n in order[step:] for n in range(size))][at] for step, at in enumerate(order)
        )
        for order in itertools.permutations(range(size))
    ]
    return np.mean(totals)


def test_the_bound_is_the_mean_over_all_orders(model):
    pairs = [pair(40), pair(41, 42), pair(43, 44, 45), pair(46, 47, 48, 49)]
    expected = [mean_over_orders(model, each.continuation) for each in pairs]
    found = [each.log_probability for each in scored(model, pairs)]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_sampled_masks_estimate_the_same_bound(model):
    long = pair(46, 47, 48, 49)
    draws = [scored(model, [long], samples=6, seed=seed)[0].log_probability for seed in range(60)]
    error = np.std(draws, ddof=1) / np.sqrt(len(draws))
    assert 0 < error < 0.02 * abs(np.mean(draws))
    assert abs(np.mean(draws) - mean_over_orders(model, long.continuation)) < 3 * error


@pytest.mark.parametrize("length", [1, 3, 7, 8, 300])
def test_each_token_counts_once_on_average(length):
    total = sum(weight * mask.sum() for mask, weight in weighted_masks(length, 128, seed=0))
    assert total == pytest.approx(length)


def test_single_token_choices_share_one_forward(model):
    best = int(model.logits([*CONTEXT, model.config.mask_id])[-1].argmax())
    found = scored(model, [pair(token) for token in (best, best + 1, best + 2, best + 3)])
    assert sum(each.forwards for each in found) == 1
    assert [each.is_greedy for each in found] == [True, False, False, False]


def test_a_likelihood_does_not_depend_on_its_neighbours(model):
    long = pair(46, 47, 48, 49)
    others = [pair(50, 51, context=CONTEXT[:size]) for size in range(1, 9)]
    [alone] = scored(model, [long], samples=6)
    among = scored(model, [*others, long], samples=6)[-1]
    assert among.log_probability == pytest.approx(alone.log_probability, abs=1e-4)


def test_a_causal_likelihood_is_exact(causal_model):
    pairs = [pair(40), pair(41), pair(43, 44, 45)]
    for each, found in zip(pairs, scored(causal_model, pairs), strict=True):
        ids = np.append(*each)
        logs = log_softmax(causal_model.logits(ids), axis=-1)[np.arange(len(ids)), ids]
        assert found.log_probability == pytest.approx(logs[len(CONTEXT) :].sum(), abs=1e-4)
    assert sum(each.forwards for each in scored(causal_model, pairs)) == 2
