"""`info.log_prob` against enumeration on a block of four, and its gradient."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_step import ROWS, confident, start, step_all

import dlmjax
from dlmjax import Rule, Schedule

TOPS = np.array([0.9, 0.4, 0.7, 0.6])


def first_step(probs, **settings):
    return jax.device_get(step_all(*start(probs, **settings)))


def probability_of_order(order, weights):
    return np.prod(
        [weights[at] / np.delete(weights, order[:n]).sum() for n, at in enumerate(order)]
    )


@pytest.mark.parametrize("count", [1, 2])
def test_draws_and_positions_match_enumeration(count):
    probs = np.array([[top, 1 - top, 0, 0, 0, 0] for top in TOPS])
    _, info = first_step(probs, temperature=1, order_temperature=0.3, tokens_per_step=count)
    outcomes = np.concatenate([info.drawn, info.commit], axis=1)
    _, first, counts = np.unique(outcomes, axis=0, return_index=True, return_counts=True)
    for row in first:
        drawn = probs[np.arange(4), info.drawn[row]]
        orders = itertools.permutations(np.flatnonzero(info.commit[row]).tolist())
        chosen = sum(probability_of_order(list(order), np.exp(drawn / 0.3)) for order in orders)
        assert info.log_prob[row] == pytest.approx(np.log(drawn.prod() * chosen), abs=1e-5)
    np.testing.assert_allclose(counts / ROWS, np.exp(info.log_prob[first]), atol=0.015)


@pytest.mark.parametrize("rule", ["random", "origin"])
def test_a_rules_own_choices_count_and_unused_draws_do_not(rule):
    rows, info = first_step([0.7, 0.3, 0, 0, 0, 0], temperature=1, remasking=rule)
    outcomes = np.concatenate([rows.tokens, rows.commit_step], axis=1)
    _, first, counts = np.unique(outcomes, axis=0, return_index=True, return_counts=True)
    np.testing.assert_allclose(counts / ROWS, np.exp(info.log_prob[first]), atol=0.015)
    assert 0.98 < np.exp(info.log_prob[first]).sum() < 1.0001


def test_a_rule_that_reads_the_rank_gets_the_whole_order():
    until_first = Schedule(lambda step: step.rank[0] + 1, needs_model=True)
    _, info = first_step(confident(*TOPS), order_temperature=1, schedule=until_first)
    orders = map(list, itertools.permutations(range(4)))
    expected = np.log([probability_of_order(order, np.exp(TOPS)) for order in orders])
    assert np.abs(info.log_prob[:, None] - expected).min(axis=1).max() < 1e-5
    assert len(np.unique(info.log_prob.round(4))) > 20


def test_a_step_without_chance_has_log_prob_zero():
    assert not first_step(confident(*TOPS))[1].log_prob.any()


def test_the_gradient_in_params_and_network_matches_finite_differences(
    tiny_model, reference_prompts
):
    model, rng = tiny_model("llada"), np.random.default_rng(0)
    rule = Rule(
        lambda step: step.params["place"][step.positions] + step.confidence - step.entropy,
        adjust=lambda step: step.logits + step.params["bias"],
        params={"place": rng.normal(size=8), "bias": rng.normal(size=512)},
    )
    settings = {"temperature": 1.5, "order_temperature": 1, "top_k": 3, "tokens_per_step": 2}
    denoiser = dlmjax.Denoiser(model, dlmjax.Sampler(window=8, remasking=rule, **settings))
    prompts = denoiser.encode(reference_prompts[:2])

    def log_prob(scales):
        params = {name: rule.params[name] * scales[n] for n, name in enumerate(rule.params)}
        network = jax.tree.map(lambda weight: weight * scales[2], model.network)
        state, infos = denoiser.run(network, *prompts, jax.random.key(0), params)
        return infos.log_prob.sum(), (state.commit_step, infos.drawn)

    total = jax.jit(jax.value_and_grad(log_prob, has_aux=True))
    (_, choices), gradient = total(jnp.ones(3))
    for axis, step in enumerate([1e-2, 2e-3, 2e-4]):
        (above, same), (below, again) = (total(1 + np.eye(3)[axis] * h)[0] for h in (step, -step))
        assert jax.tree.all(jax.tree.map(np.array_equal, (choices, choices), (same, again)))
        slope = float(above - below) / (2 * step)
        assert abs(slope) > 0.1 and float(gradient[axis]) == pytest.approx(slope, rel=0.02)
