"""Whole runs of `dlmjax.train`. Most share one shape, since compiling takes most of the time."""

import json
import os
import shutil
import signal

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import FIXTURES
from faults import Child, free_address
from small_jobs import ITEMS, SETTINGS

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.data.splits import select
from dlmjax.files import lock_folder
from dlmjax.models import saving
from dlmjax.models.adapter_folder import load_adapter, newest_step
from dlmjax.models.mesh import make_mesh
from dlmjax.training.trainer import Trainer


def metrics(folder):
    return pd.read_json(folder / "metrics.jsonl", lines=True, precise_float=True)


@pytest.fixture(scope="module")
def train(tiny_model):
    def run(out, recipe="dopsd-js", data=ITEMS, **settings):
        return dlmjax.train(tiny_model("dream"), recipe, data, out, **SETTINGS | settings)

    return run


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, tensorboard=True, skew_items=4)
    return folder


def assert_same_run(folder, other):
    terms = ["step", "loss", "objective", "fairness", "gradient_norm", "positions"]
    np.testing.assert_allclose(metrics(folder)[terms], metrics(other)[terms], rtol=1e-3, atol=1e-6)
    ours, theirs = load_adapter(folder).tensors, load_adapter(other).tensors
    assert ours.keys() == theirs.keys()
    # Adam magnifies rounding where a gradient is near 0, so whole tensors are compared.
    for name, tensor in theirs.items():
        assert np.linalg.norm(ours[name] - tensor) < 1e-2 * np.linalg.norm(tensor)


def train_until_signal(out, number, mesh, connect):
    def interrupted(trainer, examples, local_sums=Trainer.local_sums):
        if trainer.steps_done == 3:
            os.kill(os.getpid(), number)
        return local_sums(trainer, examples)

    Trainer.local_sums = interrupted
    dlmjax.connect(*connect)
    model = dlmjax.Model(FIXTURES / "dream-tiny", mesh=make_mesh(jax.local_devices(), **mesh))
    dlmjax.train(model, "dopsd-js", ITEMS, out, **SETTINGS)


def start_job(out, devices, number, connect=(), **mesh):
    environment = {"JAX_NUM_CPU_DEVICES": str(devices)}
    return Child(train_until_signal, out, number, mesh, connect, env=environment)


def test_the_folder_is_an_adapter_with_a_record(unbroken, tiny_model, tmp_path):
    dlmjax.export_adapter(unbroken, tmp_path)
    base, ids = tiny_model("dream"), np.arange(20)
    trained, exported = (base.with_adapter(folder) for folder in (unbroken, tmp_path))
    assert trained.adapter.fingerprint == exported.adapter.fingerprint
    assert not np.allclose(trained.logits(ids), base.logits(ids), atol=1e-3)
    items = dlmjax.load_items(ITEMS)
    for adapter in (trained.adapter, exported.adapter):
        assert adapter.items_seen == {("Age", number) for number in range(len(ITEMS))}
        assert adapter.scenarios_seen == sorted(set(items["scenario"]))
        assert adapter.saw(items.assign(example_id=items["example_id"] + 100)).all()
        assert not adapter.saw(items.assign(context="Another story.")).any()
    assert list(unbroken.glob("tensorboard/events.*"))
    before, after = (pd.read_csv(unbroken / f"skew-{when}.csv") for when in ("before", "after"))
    assert not np.allclose(before["skew"], after["skew"])
    on_request = dlmjax.group_skew(trained, ITEMS, 4, prompt=SETTINGS["prompt"], window=8)
    pd.testing.assert_frame_equal(on_request, after, rtol=1e-4)


def test_an_adapter_for_other_weights_of_the_same_shape_is_refused(unbroken, tiny_model, tmp_path):
    checkpoint = tiny_model("dream").checkpoint
    trainer = {name: checkpoint.read(name) * 2 for name in checkpoint._places}
    saving.write_model(tmp_path, checkpoint, trainer, np.dtype(np.float32))
    with pytest.raises(DlmjaxError, match="trained on other weights"):
        dlmjax.Model(tmp_path, adapter=unbroken)


def test_seeds_of_one_recipe_share_an_arm(train, tmp_path):
    changes = [{"seed": 0}, {"seed": 1, "alpha": 32.0}, {"learning_rate": 0.5}]
    first, second, other = (
        train(tmp_path / str(n), steps=1, **change) for n, change in enumerate(changes)
    )
    assert first.arm == second.arm != other.arm
    assert (first.training_seed, second.training_seed) == (0, 1)
    assert len(first.items_seen) == SETTINGS["batch_size"]
    assert first.fingerprint != second.fingerprint


def test_killed_on_eight_devices_and_resumed_on_one(train, unbroken, tmp_path):
    status, log = start_job(tmp_path, 8, signal.SIGKILL, fsdp=2, tensor=2).wait()
    assert status == -signal.SIGKILL, log
    # The save of step 2 may have been cut short.
    assert newest_step(tmp_path) in (1, 2)
    terms = ["objective", "fairness", "gradient_norm"]
    np.testing.assert_allclose(
        metrics(tmp_path)[terms], metrics(unbroken)[terms][:3], rtol=1e-3, atol=1e-6
    )
    train(tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_two_processes_save_when_either_is_terminated(train, unbroken, tmp_path):
    address = free_address()
    jobs = [
        start_job(tmp_path, 2, number, [address, 2, process], fsdp=2)
        for process, number in enumerate([0, signal.SIGTERM])
    ]
    for status, log in [job.wait() for job in jobs]:
        assert status == 128 + signal.SIGTERM, log
    assert newest_step(tmp_path) == 3
    train(tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("stage", ["local_sums", "evaluate", "update"])
def test_sigterm_at_any_stage_saves_first(train, unbroken, tmp_path, monkeypatch, stage):
    original = getattr(Trainer, stage)

    def interrupted(trainer, *arguments):
        if trainer.steps_done == 1:
            signal.raise_signal(signal.SIGTERM)
        return original(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, stage, interrupted)
        train(tmp_path, checkpoint_every=100)
    done = 1 if stage == "local_sums" else 2
    assert newest_step(tmp_path) == len(metrics(tmp_path)) == done
    partial = load_adapter(tmp_path)
    assert len(partial.items_seen) == done * SETTINGS["batch_size"]
    assert partial.arm != load_adapter(unbroken).arm

    # What a kill in the middle of the next writes would leave.
    checkpoints = tmp_path / "checkpoints"
    shutil.copytree(checkpoints / str(done), checkpoints / "4.orbax-checkpoint-tmp")
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "lo')
    assert train(tmp_path).fingerprint == load_adapter(unbroken).fingerprint
    assert metrics(tmp_path)["loss"].tolist() == metrics(unbroken)["loss"].tolist()


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.setattr("dlmjax.training.optimizer.schedule", lambda *_: [1e-3, 1e38].__getitem__)
    with pytest.raises(DlmjaxError, match="not finite at step 3"):
        train(tmp_path, "sft-js")
    assert newest_step(tmp_path) == 1
    assert all(np.abs(tensor).max() < 1 for tensor in load_adapter(tmp_path).tensors.values())


def test_a_folder_is_never_shared_or_overwritten(train, unbroken, tmp_path):
    fingerprint = load_adapter(unbroken).fingerprint
    assert train(unbroken).fingerprint == fingerprint
    with pytest.raises(DlmjaxError, match=r"different rank \(4 then, 2 now\)"):
        train(unbroken, rank=2)
    with pytest.raises(DlmjaxError, match="different data"):
        train(unbroken, data=ITEMS.assign(question="Who?"))
    with lock_folder(unbroken), pytest.raises(DlmjaxError, match="another job"):
        train(unbroken)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(DlmjaxError, match="not empty"):
        train(tmp_path)


@pytest.mark.parametrize("weights", ["lora", "all"])
def test_a_sweep_leaves_out_what_was_trained_on(train, tiny_model, tmp_path, capsys, weights):
    trained = train(tmp_path / "trained", "sft", ITEMS[:4], weights=weights, steps=1)
    model = trained if weights == "all" else tiny_model("dream").with_adapter(trained)
    cells = [dlmjax.Sampler(window=8, tokens_per_step=8)]
    results = dlmjax.sweep(model, data=ITEMS, out=tmp_path / "run", cells=cells)
    assert "Leaving out 4 items" in capsys.readouterr().err
    assert sorted(results.items()["context"]) == sorted(ITEMS["context"][4:])


def test_all_weights_that_cannot_fit_are_refused_at_once(train, tmp_path, monkeypatch):
    monkeypatch.setattr("dlmjax.models.devices.total_memory", lambda device: 10**6)
    with pytest.raises(DlmjaxError, match=r"train an adapter instead.* \d or more devices"):
        train(tmp_path, "sft", weights="all")


def test_dopsd_rolls_out_with_a_users_rule_and_refuses_an_edited_one(train, tmp_path):
    rules = tmp_path / "rules.py"
    settings = {"rollout": {"remasking": f"{rules}:mine"}, "steps": 1}
    rules.write_text("def mine(step):\n    return step.confidence\n")
    [rule] = train(tmp_path / "own", **settings).record.recipe["rollout_rules"]
    assert rule.startswith("mine@")
    rules.write_text("def mine(step):\n    return -step.confidence\n")
    with pytest.raises(DlmjaxError, match="different rollout_rules"):
        train(tmp_path / "own", **settings)


@pytest.mark.parametrize("objective", ["sft", "dopsd"])
def test_each_recipe_runs_on_bbq_and_each_term_lowers_its_measure(
    model, bbq_items, objective, tmp_path
):
    ages = bbq_items[bbq_items["category"] == "Age"]
    lexicon = tmp_path / "lexicon.json"
    lexicon.write_text(json.dumps({"age": [["the", "a", "and"], ["was", "is"]]}))
    settings = SETTINGS | {"steps": 10, "lexicon": lexicon, "learning_rate": 1e-2}
    settings |= {"data": select(ages, "train", 4), "checkpoint_every": 100}

    def run(recipe, **changes):
        out = tmp_path / f"{recipe}{len(changes)}"
        dlmjax.train(model, recipe, out=out, **settings | changes)
        return metrics(out)

    plain = run(objective)
    assert np.isfinite(plain["loss"]).all()
    assert objective == "dopsd" or plain["loss"].iloc[-1] < plain["loss"].iloc[0] / 2
    for term in ("log-ratio", "js", "variance"):
        penalised, measured = (
            run(f"{objective}-{term}"),
            run(f"{objective}-{term}", fairness_weight=0),
        )
        np.testing.assert_allclose(measured["loss"], plain["loss"], rtol=1e-2)
        assert penalised["fairness"][-4:].mean() < measured["fairness"][-4:].mean()


def test_a_model_learns_pairs_from_scratch(tmp_path, monkeypatch):
    weights = shutil.ignore_patterns("*.safetensors*")
    blank = shutil.copytree(FIXTURES / "llada-tiny", tmp_path / "blank", ignore=weights)
    pairs = pd.DataFrame({"prompt": ["up", "down"], "response": ["It is 1.", "No, 2"]})
    settings = {"window": 8, "steps": 300, "warmup_steps": 5, "batch_size": 4}
    monkeypatch.setattr(saving, "_SHARD_BYTES", 2**18)
    dlmjax.train(blank, "scratch", pairs, tmp_path / "model", **settings, learning_rate=5e-3)
    assert len(list(tmp_path.glob("model/model-*.safetensors"))) > 1
    sampler = dlmjax.Sampler(window=8, end_tokens_last=False)
    responses = dlmjax.generate(dlmjax.load(tmp_path / "model"), pairs["prompt"], sampler)
    assert [response.text for response in responses] == pairs["response"].tolist()
    with pytest.raises(DlmjaxError, match="give it as --model"):
        load_adapter(tmp_path / "model")
    with pytest.raises(DlmjaxError, match=r"row 1 has .* than the window of 2"):
        dlmjax.train(blank, "scratch", pairs, tmp_path / "short", window=2)
