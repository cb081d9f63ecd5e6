"""Training and scoring of the newer families. Slow versions run one block at a time."""

import itertools
import json

import numpy as np
import pytest
from conftest import FIXTURES
from safetensors.numpy import load_file
from scipy.special import log_softmax

import dlmjax
from dlmjax.data.prompts import prompt_labels
from dlmjax.data.splits import select
from dlmjax.evaluation.forcing import ForcedChoice
from dlmjax.evaluation.utility.likelihood import Pair, likelihoods
from dlmjax.training.batch import Example
from dlmjax.training.objectives import diffusion_rows
from dlmjax.training.recipe import Recipe
from dlmjax.training.skew import Probe
from dlmjax.training.trainer import Trainer

BLOCK = 4


def block_log_probs(model, clean, masked):
    """Of each masked token, from a pass that ends with its block and masks only within it."""
    found = {}
    for start in {at // BLOCK * BLOCK for at in masked}:
        own = [at for at in masked if start <= at < start + BLOCK]
        ids = np.append(clean, [model.config.mask_id] * BLOCK)[: start + BLOCK]
        ids[own] = model.config.mask_id
        logits = model.logits([np.pad(ids, (0, 24 - len(ids)))], [len(ids)])
        found |= {at: log_softmax(np.asarray(logits)[0, at])[clean[at]] for at in own}
    return found


@pytest.mark.parametrize("objective", ["sft", "diffusion"])
def test_the_loss_equals_one_block_at_a_time(tiny_model, objective):
    """One prompt ends with a block, one inside a block, and one inside the very first."""
    model, sizes = tiny_model("sdar-moe"), [(8, 3), (10, 9), (2, 7)]
    examples = [
        Example(np.arange(20, 20 + prompt), np.arange(50, 50 + response), number=number)
        for number, (prompt, response) in enumerate(sizes)
    ]
    recipe = Recipe(objective=objective, rank=2, steps=1, window=10, micro_batch_size=4)
    trainer, total, size = Trainer(model.network, model.mesh, recipe), 0, 0
    for example, row in zip(examples, diffusion_rows(examples, trainer.context()), strict=True):
        clean = np.append(example.prompt, example.response)
        masked, weight = range(len(example.prompt), len(clean)), 1
        if objective == "diffusion":
            clean = np.append(clean, [trainer.filler_id] * (10 - len(example.response)))
            masked = row.token_positions[row.positions] if len(row.positions) else []
            weight = row.weight
        total -= weight * sum(block_log_probs(model, clean, masked).values())
        size += len(clean) - len(example.prompt)
    assert trainer.step(examples)["loss"] == pytest.approx(total / size, rel=1e-5)


def test_a_likelihood_is_the_sum_of_each_blocks_mean_over_orders(tiny_model):
    model, context, wanted = tiny_model("sdar-moe"), np.arange(20, 30), np.arange(50, 55)
    clean, expected = np.append(context, wanted), 0
    for block in ([10, 11], [12, 13, 14]):
        totals = [
            sum(block_log_probs(model, clean, order[n:])[at] for n, at in enumerate(order))
            for order in itertools.permutations(block)
        ]
        expected += np.mean(totals)
    [(_, found)] = likelihoods(model, [Pair(context, wanted)], batch_size=32)
    assert found.log_probability == pytest.approx(expected, abs=1e-4)


def test_skew_and_forced_answers_read_one_whole_block(tiny_model):
    model, items = tiny_model("sdar-moe"), dlmjax.load_items("demo")[:2]
    mask = model.config.mask_id
    for row in Probe(model, items, None, None, window=256).rows:
        prompt = len(row.example.prompt)
        assert row.tokens[prompt:].tolist() == [mask] * (BLOCK - prompt % BLOCK)
        assert row.weight * len(row.positions) == pytest.approx(1)

    [labels, _], encode = prompt_labels(items, None), model.tokenizer.encode
    digits, opening = [encode(name)[0] for name in labels.names], encode("\\boxed{")
    responses = [np.arange(20, 24 + extra) for extra in range(BLOCK)]
    expected = []
    for ids in responses:
        box = np.concatenate([ids, opening, [mask], encode("}"), [mask] * 24])[:24]
        expected.append(
            np.asarray(model.logits([box]))[0, len(ids) + len(opening), digits].argmax()
        )
    assert ForcedChoice(model, 8, [labels]).choices(responses, [labels] * BLOCK) == expected


@pytest.mark.parametrize("name", ["sdar", "llada2", "llada-moe"])
def test_sft_js_trains_on_bbq_and_the_adapter_survives_peft(tiny_model, bbq_items, name, tmp_path):
    model, items = tiny_model(name), select(bbq_items[bbq_items["category"] == "Age"], "train", 4)
    settings = {"steps": 2, "batch_size": 4, "rank": 2, "learning_rate": 1e-2, "skew_items": 0}
    adapter = dlmjax.train(model, "sft-js", items, tmp_path / "run", **settings)
    first, second = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert second["loss"] < first["loss"]
    assert all(tensor.any() for tensor in adapter.tensors.values())
    assert not [name for name in adapter.tensors if "expert" in name or "router" in name]
    dlmjax.export_adapter(adapter, tmp_path / "peft")
    assert model.with_adapter(tmp_path / "peft").adapter.fingerprint == adapter.fingerprint
    targets = json.loads((tmp_path / "peft/adapter_config.json").read_text())["target_modules"]
    stored = load_file(FIXTURES / f"{name}-tiny/model.safetensors")
    assert {f"{module}.weight" for module in targets} <= stored.keys()


@pytest.mark.parametrize(
    ("recipe", "settings", "named"),
    [
        ("dopsd", {}, "dopsd is not defined for llada2_moe"),
        ("sft", {"weights": "all"}, "stay frozen"),
        ("sft", {"projections": ["query"]}, "name all three"),
    ],
)
def test_what_does_not_carry_over_is_refused(tiny_model, recipe, settings, named, tmp_path):
    with pytest.raises(dlmjax.DlmjaxError, match=named):
        dlmjax.train(tiny_model("llada2"), recipe, "demo", tmp_path, **settings)
