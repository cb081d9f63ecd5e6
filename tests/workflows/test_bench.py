"""The benchmark runs and counts correctly. How fast anything is, is not tested."""

import numpy as np
import pytest

from dlmjax import DlmjaxError
from dlmjax.training.batch import Example
from dlmjax.training.recipe import Recipe
from dlmjax.training.trainer import Trainer
from dlmjax.workflows.bench import block_decoding, compare, measure, run, subjects
from dlmjax.workflows.bench.baseline import Baseline
from dlmjax.workflows.bench.baseline_blocks import BlockBaseline
from dlmjax.workflows.bench.baseline_training import BaselineTrainer

SIZES = {"width": 32, "depth": 2, "head_size": 8, "mlp_width": 32, "vocab_size": 64}


@pytest.fixture
def minute_shape(monkeypatch):
    config = subjects.SHAPES["dream-small"].replace(**SIZES)
    monkeypatch.setitem(subjects.SHAPES, "minute", config)
    monkeypatch.setattr(subjects, "_PROMPT_LENGTHS", (9, 16))
    monkeypatch.setattr(measure, "typical_seconds", lambda work, **_: measure.seconds(work))
    return "minute"


def test_every_part_gives_its_figures(minute_shape, tmp_path):
    result = run.bench(minute_shape, prompts=2, window=8)
    figures = {(each["part"], each["name"]): each["value"] for each in result["figures"]}
    assert {part for part, _ in figures} == set(run.PARTS)
    assert all(value >= 0 for value in figures.values())
    assert 60 < figures["grid", "steps that need a forward"] < 95
    assert 0 < figures["fp8", "logit error of FP8"] < 0.2
    assert figures["grid", "tokens equal to PyTorch's"] == 100

    run.bench(minute_shape, ["cache"], prompts=2, window=8, trace=tmp_path)
    assert any(tmp_path.rglob("*.xplane.pb"))


@pytest.fixture(params=["llada-small", "dream-small"])
def subject(request, minute_shape):
    config = subjects.SHAPES[request.param].replace(**SIZES)
    return subjects.random_subject(request.param, config, prompts=2)


def test_the_baselines_sample_as_dlmjax_does(subject):
    baselines = [Baseline(subject.network), Baseline(subject.network, tuned=True)]
    error, same = compare.check_agreement(subject, baselines)
    assert error.value < 1e-4 and same.value == 100


def test_a_baseline_on_other_weights_is_refused(minute_shape):
    config = subjects.SHAPES[minute_shape]
    ours, other = (subjects.random_subject("", config, 2, seed) for seed in (0, 1))
    with pytest.raises(DlmjaxError, match="disagree"):
        list(compare.check_agreement(ours, [Baseline(other.network)]))


@pytest.mark.parametrize(
    ("subject", "objective"),
    [("llada-small", "sft"), ("dream-small", "dopsd")],
    indirect=["subject"],
)
def test_the_baselines_train_as_dlmjax_does(subject, objective):
    greedy = {"temperature": 0, "top_p": 1, "order_temperature": 0} if objective == "dopsd" else {}
    recipe = Recipe(objective=objective, rollout=greedy, window=8, steps=9, rank=4)
    [rollout] = recipe.rollout_cells(subject.config, 8) if greedy else [None]
    examples = [Example(ids) if greedy else Example(ids, ids[:5]) for ids in subject.prompts]
    ours = Trainer(subject.network, subject.mesh, recipe).step(examples)["loss"]
    for tuned in (False, True):
        theirs = BaselineTrainer(Baseline(subject.network, tuned=tuned), recipe)
        assert theirs.step(examples, rollout) == pytest.approx(ours, rel=1e-3)


@pytest.mark.parametrize("name", ["sdar", "llada2"])
def test_the_block_causal_baselines_decode_as_dlmjax_does(tiny_model, name):
    model = tiny_model(name)
    prompts = [np.arange(10, 80), np.arange(100, 170)]
    subject = subjects.Subject(
        name, model.network, model.mesh, prompts, model.sampler_defaults, False
    )
    ways = [{"cached": False}, {"cached": True}, {"cached": True, "tuned": True, "batch_size": 2}]
    baselines = [BlockBaseline(model.network, **way) for way in ways]
    error, same = block_decoding.check_agreement(subject, baselines)
    assert error.value < 1e-4 and same.value == 100


def test_a_block_causal_shape_is_timed_beside_both_baselines(minute_shape):
    subjects.SHAPES[minute_shape] = subjects.SHAPES["sdar-small"].replace(**SIZES)
    result = run.bench(minute_shape, prompts=2, window=8)
    figures = {each["name"]: each["value"] for each in result["figures"]}
    assert figures["speed-up over the makers' way"] > 0 and figures["speed-up over best"] > 0
    with pytest.raises(DlmjaxError, match="no part dopsd: choose from decoding"):
        run.bench(minute_shape, ["dopsd"])


def test_the_arithmetic_of_a_step():
    # Per layer: 436 MFLOP in its matrices, 67 of them for keys and values, and 7 in attention.
    whole_layers = 426 * 31 * (436_207_616 + 6_979_584)
    last_layer = 426 * 67_108_864 + 32 * (436_207_616 - 67_108_864 + 6_979_584)
    head = 32 * 2 * 4096 * 126_464
    assert measure.forward_flops(subjects.LLADA_8B, 426, 32) == whole_layers + last_layer + head


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shape": "smal"}, "'small'"), ({"parts": ["gird"]}, "'grid'"), ({"model": "x"}, "prompts")],
)
def test_bad_options(options, message):
    with pytest.raises(DlmjaxError, match=message):
        run.bench(**options)
