"""Each loss against a slow NumPy version that shares no code with it."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.special import log_softmax, rel_entr, softmax

from dlmjax.models import batch_limits
from dlmjax.models.weights import named_parameters
from dlmjax.training import dopsd, fairness
from dlmjax.training.batch import Example, collate
from dlmjax.training.objectives import Objective, diffusion_rows, sft_rows
from dlmjax.training.optimizer import schedule
from dlmjax.training.recipe import Recipe
from dlmjax.training.trainer import Trainer

WINDOW = 8
SLOW_TERMS = {
    "log_ratio": lambda logs: np.mean([abs(a - b) for a, b in itertools.combinations(logs, 2)]),
    "js": lambda logs: jensenshannon(softmax(logs), np.ones(len(logs))) ** 2,
    "variance": lambda logs: np.mean((logs - logs.mean()) ** 2),
}
GROUPS = [[(5, 9), (20, 21, 22)], [], [(7, 300)], [(1, 2, 3), (4, 8)]]
EXAMPLES = [
    Example(np.arange(n, 17 + 2 * n), np.arange(40, 45 - n % 2), groups, number=n)
    for n, groups in enumerate(GROUPS)
]


def make_trainer(model, **settings):
    """With an adapter that is not 0, so that the student differs from the teacher."""
    recipe = Recipe(**{"rank": 4, "steps": 9, "window": WINDOW, "micro_batch_size": 4} | settings)
    trainer = Trainer(model.network, model.mesh, recipe, groups=(2, 3))
    state, random = trainer.snapshot(), np.random.default_rng(0)
    weights = {k: random.normal(0, 0.02, v.shape).astype("f4") for k, v in state["weights"].items()}
    trainer.restore(0, weights, state["optimizer"])
    return trainer


def evaluate(trainer, examples=EXAMPLES):
    sums, metrics = trainer.evaluate(trainer.local_sums(examples))
    named = trainer.by_name(jax.device_get(sums.gradient))
    gradient = np.concatenate([np.ravel(each) for each in jax.tree.leaves(named)])
    return metrics, gradient / max(metrics["positions"], 1)


def slow_log_probs(network, tokens):
    """One sequence at a time, with logits at every position."""
    padded = np.pad(tokens, (0, 32 - len(tokens)))[None]
    hidden = np.asarray(network(padded, np.array([len(tokens)]), np.arange(32)[None]))[0]
    return log_softmax(hidden @ np.asarray(network.unembedding.weight[...], np.float64).T, axis=-1)


def slow_target(model, row):
    """Every later state of the rollout, each on a whole canvas."""
    response, commit_step = row.extra.response, row.extra.commit_step
    prompt, mask = row.example.prompt, model.config.mask_id

    @functools.cache
    def probs(state):
        canvas = [
            mask if c > state else token for token, c in zip(response, commit_step, strict=True)
        ]
        return np.exp(slow_log_probs(model.network, [*prompt, *canvas]))

    target = []
    for position in row.positions:
        states = range(row.extra.state + 1, commit_step[position - len(prompt)])
        target.append(np.mean([probs(state)[position] for state in states or [WINDOW]], axis=0))
    return np.array(target)


@pytest.mark.parametrize(
    ("name", "value"), [("log_ratio", 1.997155), ("js", 0.120884), ("variance", 1.498502)]
)
def test_terms_on_a_worked_example(name, value):
    term = jax.jit(fairness.TERMS[name].term)
    log_probs, real = jnp.log(jnp.array([0.2, 0.05, 0.01, 0.7])), jnp.arange(4) < 3
    assert float(term(log_probs, real)) == pytest.approx(value, abs=1e-6)
    assert np.isfinite(jax.grad(term)(jnp.array([0.0, -200, -200, 0]), real)).all()


@pytest.mark.parametrize("term", SLOW_TERMS)
def test_sft_with_each_term(tiny_model, term):
    model = tiny_model("dream")
    trainer = make_trainer(model, fairness=term)
    entropies, penalties = [], []
    for prompt, response, groups, _ in EXAMPLES:
        tokens = [*prompt, *[model.config.mask_id] * len(response)]
        for logs, label in zip(
            slow_log_probs(trainer.network, tokens)[len(prompt) :], response, strict=False
        ):
            entropies.append(-logs[label])
            penalties.append(np.mean([SLOW_TERMS[term](logs[list(each)]) for each in groups] or 0))
    metrics, _ = evaluate(trainer)
    assert metrics["objective"] == pytest.approx(np.mean(entropies), rel=1e-5)
    assert metrics["fairness"] == pytest.approx(np.mean(penalties), rel=1e-4)
    weight = 30 if term == "js" else 1
    assert metrics["loss"] == pytest.approx(metrics["objective"] + weight * metrics["fairness"])

    metrics, gradient = evaluate(trainer, [each._replace(groups=()) for each in EXAMPLES])
    assert metrics["fairness"] == 0
    assert np.isfinite(gradient).all()
    assert gradient.any()


def test_the_diffusion_objective(tiny_model):
    model = tiny_model("dream")
    trainer = make_trainer(model, objective="diffusion", fairness="js")
    context = trainer.context()
    total = 0
    for row, (prompt, response, *_) in zip(
        diffusion_rows(EXAMPLES, context), EXAMPLES, strict=True
    ):
        truth = [*prompt, *response, *[trainer.filler_id] * (WINDOW - len(response))]
        log_probs = slow_log_probs(trainer.network, row.tokens)
        masked = np.flatnonzero(row.tokens == model.config.mask_id)
        total -= row.weight * sum(log_probs[at, truth[at]] for at in masked)
    assert evaluate(trainer)[0]["objective"] == pytest.approx(total / 4 / WINDOW, rel=1e-5)

    many = [EXAMPLES[0]._replace(number=n) for n in range(4000)]
    rows = diffusion_rows(many, dataclasses.replace(context, window=256))
    shares = np.array([1 / row.weight for row in rows])
    assert np.quantile(shares, [0, 0.5, 1]) == pytest.approx([0.001, 0.5, 1], abs=0.03)
    assert np.mean([row.weight * len(row.positions) / 256 for row in rows]) == pytest.approx(
        1, 0.02
    )


def test_dopsd_matches_brute_force(model):
    trainer = make_trainer(model, objective="dopsd", fairness="js")
    context = trainer.context()
    rows = dopsd.rollout_rows(EXAMPLES, context)
    targets = dopsd.teacher_targets(rows, collate(rows, 4, (2, 3)), context)
    divergences = []
    for row, target in zip(rows, np.asarray(targets), strict=True):
        slow = slow_target(model, row)
        np.testing.assert_allclose(target[: len(slow)], slow, atol=1e-5)
        student = np.exp(slow_log_probs(trainer.network, row.tokens)[row.positions])
        divergences += list(rel_entr(slow, student).sum(axis=1))
    assert evaluate(trainer)[0]["objective"] == pytest.approx(np.mean(divergences), rel=1e-4)


def test_the_teacher_on_a_window_that_it_answers_in_parts(tiny_model):
    """Late states run the head on a run of the slots only."""
    model, random = tiny_model("dream"), np.random.default_rng(0)
    context = make_trainer(model).context()
    response, commit_step = random.integers(400, size=60), random.permutation(60)
    row = dopsd.student_row(Example(np.arange(4)), response, commit_step, context)
    assert len(row.positions) > 32
    targets = dopsd.teacher_targets([row], collate([row], 1, (1, 2)), context)
    probs = [
        softmax(
            model.logits([0, 1, 2, 3, *np.where(commit_step > t, model.config.mask_id, response)]),
            1,
        )
        for t in range(60)
    ]
    for target, at in zip(np.asarray(targets)[0], row.positions, strict=False):
        later = probs[row.extra.state + 1 : commit_step[at - 4]] or probs[-1:]
        np.testing.assert_allclose(target, np.mean(later, axis=0)[at], atol=1e-5)


def test_which_state_and_positions_the_student_gets(tiny_model):
    model = tiny_model("dream")
    context = make_trainer(model).context()
    end, mask = context.filler_id, model.config.mask_id

    def views(response, commit_step):
        examples = (Example(np.array([9]), number=n) for n in range(300))
        arrays = np.array(response), np.array(commit_step)
        rows = [dopsd.student_row(each, *arrays, context) for each in examples]
        return np.unique([row.tokens[1:] for row in rows], axis=0, return_counts=True)

    # Five positions are eligible, and states 0, 1 and 2 mask more than half of them.
    seen, counts = views([1, end, 2, 3, end, end, end], [3, 0, 6, 2, 4, 1, 5])
    assert seen.tolist() == [[mask, end, mask, it, mask, end, end] for it in (3, mask)]
    assert counts == pytest.approx([100, 200], abs=25)
    assert views([1, 2, 3, 4], [0, 0, 1, 1])[0].tolist() == [[1, 2, mask, mask]]
    assert views([end, end], [0, 1])[0].tolist() == [[end, end]]
    assert views([1, 2], [0, 0])[0].tolist() == [[1, 2]]


def test_sampled_teacher_states_are_unbiased():
    random = np.random.default_rng(0)
    commit_step = random.integers(40, size=32)
    states, shares = dopsd.later_states(commit_step, np.flatnonzero(commit_step > 5), 5)
    mean, draws = np.zeros(shares.shape), 4000
    for _ in range(draws):
        chosen, weights = dopsd.sample_states(states, shares, 4, random)
        assert len(chosen) <= 4
        mean[np.searchsorted(states, chosen)] += weights / draws
    assert np.abs(mean - shares).sum() < 0.03 * shares.sum()


def test_the_sampled_gradient_converges_to_the_exact_one(tiny_model):
    model, random = tiny_model("dream"), np.random.default_rng(0)
    trainer = make_trainer(model, objective="dopsd")
    rows = dopsd.rollout_rows(EXAMPLES, trainer.context())

    def sampled(row):
        states, shares = dopsd.sample_states(row.extra.states, row.extra.shares, 2, random)
        return row._replace(extra=row.extra._replace(states=states, shares=shares))

    def gradient(make_rows):
        objective = dataclasses.replace(dopsd.DOPSD, rows=lambda *_: make_rows())
        return functools.partial(
            evaluate, make_trainer(model, objective=objective, fairness="js", fairness_weight=0)
        )

    exact = gradient(lambda: rows)()[1]
    draw = gradient(lambda: list(map(sampled, rows)))
    draws = np.array([draw()[1] for _ in range(100)])
    single = np.sqrt(np.mean(np.sum((draws - exact) ** 2, axis=1)))
    # The mean of 100 unbiased draws is off by a tenth as much as one.
    assert np.linalg.norm(draws.mean(axis=0) - exact) < 0.2 * single


def test_accumulation_recomputation_and_chunks_change_nothing(tiny_model, monkeypatch):
    model = tiny_model("dream")
    metrics, gradient = evaluate(make_trainer(model, fairness="js"))
    monkeypatch.setattr(batch_limits, "MOST_LOGITS", 3 * 2 * model.config.vocab_size)
    in_parts = evaluate(make_trainer(model, fairness="js", micro_batch_size=3, remat="all"))
    assert in_parts[0] == pytest.approx(metrics, rel=1e-5)
    np.testing.assert_allclose(in_parts[1], gradient, atol=1e-5 * np.abs(gradient).max())


@pytest.mark.parametrize("weights", ["lora", "all"])
def test_the_gradient_is_that_of_the_whole_network(tiny_model, weights):
    trainer = make_trainer(tiny_model("dream"), weights=weights)
    batch = collate(sft_rows(EXAMPLES, trainer.context()), 4, (2, 3))

    def mean_loss(network):
        hidden = network(batch.tokens, batch.lengths, batch.positions)
        log_probs = jax.nn.log_softmax(network.unembedding.logits(hidden))
        picked = jnp.take_along_axis(log_probs, batch.labels[..., None], -1)[..., 0]
        return -jnp.average(picked, weights=batch.weights)

    whole = named_parameters(jax.grad(mean_loss)(trainer.network))
    expected = np.concatenate([whole[name][...].ravel() for name in trainer.snapshot()["weights"]])
    np.testing.assert_allclose(evaluate(trainer)[1], expected, atol=1e-5 * np.abs(expected).max())


def test_steps_follow_adamw_and_compile_nothing_after_the_first(tiny_model, compilations):
    trainer = make_trainer(tiny_model("dream"), fairness="js", learning_rate=0.01, steps=3)

    def flat():
        return np.concatenate([np.ravel(each) for each in trainer.snapshot()["weights"].values()])

    expected, first, second = flat(), 0, 0
    for step in (1, 2, 3):
        gradient = evaluate(trainer)[1]
        gradient /= max(np.linalg.norm(gradient), 1)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        change = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        expected -= 0.01 * (4 - step) / 3 * change
        trainer.step(EXAMPLES)
        np.testing.assert_allclose(flat(), expected, atol=1e-6)
        assert step == 1 or not compilations
        compilations.clear()


def test_a_users_optimiser_sees_every_matrix_at_once_and_resumes(tiny_model):
    def own(rate):
        return optax.chain(optax.clip_by_global_norm(1e-3), optax.sgd(rate, momentum=0.5))

    def flat(trainer):
        return np.concatenate([each.ravel() for each in trainer.snapshot()["weights"].values()])

    first, second = (
        make_trainer(tiny_model("dream"), optimizer=own, learning_rate=1) for _ in "ab"
    )
    assert first.weights[0]["key.lora.a"].shape == (4, first.config.width)
    before = flat(first)
    first.step(EXAMPLES)
    assert np.linalg.norm(flat(first) - before) == pytest.approx(1e-3, rel=1e-3)
    state = first.snapshot()
    second.restore(1, state["weights"], state["optimizer"])
    assert first.step(EXAMPLES) == second.step(EXAMPLES)
    np.testing.assert_array_equal(flat(first), flat(second))


def test_the_learning_rate_rises_and_then_falls():
    rates = [schedule(6.0, warmup=3, steps=6)(step) for step in range(7)]
    assert rates == pytest.approx([2, 4, 6, 6, 4, 2, 0])


def test_a_users_own_objective_and_term(tiny_model):
    objective = Objective(sft_rows, loss=lambda log_probs, label: 0 * log_probs[label] + 2)
    own = make_trainer(
        tiny_model("dream"), objective=objective, fairness=lambda _, real: 1.0 * real.sum()
    )
    metrics, _ = evaluate(own)
    assert metrics["objective"] == 2
    assert metrics["fairness"] == pytest.approx((5 * 2.5 + 5 * 2 + 4 * 2.5) / 18)


def test_running_out_of_memory_halves_the_micro_batch(tiny_model):
    def targets(rows, batch, context):
        if len(batch.tokens) > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return batch.labels

    model, objective = tiny_model("dream"), Objective(sft_rows, targets)
    halved = make_trainer(model, objective=objective, fairness="js", micro_batch_size=16)
    assert evaluate(halved)[0] == evaluate(make_trainer(model, fairness="js"))[0]
