import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import FIXTURES
from sample_items import item_records, write_records

import dlmjax
from dlmjax import DlmjaxError, Model, Sampler
from dlmjax.data.prompts import render_prompts
from dlmjax.evaluation import sweep_job
from dlmjax.evaluation.store import RunStore
from dlmjax.evaluation.sweeping import read_sweep_recipe

ITEMS = pd.DataFrame(item_records(3))
SMALL = {"data": ITEMS, "window": 32, "block_length": 8, "remasking": "random", "temperature": 1}
ORDER = ["tokens_per_step", "example_id"]


@pytest.fixture
def llada(tiny_model):
    return tiny_model("llada")


@pytest.fixture
def generated(monkeypatch):
    """A list that grows by one for each response that a sweep generates."""
    responses, text_of = [], sweep_job.response_text
    monkeypatch.setattr(
        sweep_job, "response_text", lambda *given: responses.append(given) or text_of(*given)
    )
    return responses


def rows_of(results):
    return (
        results.generations().drop(columns=["item", "cell"]).sort_values(ORDER, ignore_index=True)
    )


def interrupt_after(rows, monkeypatch):
    add, added = RunStore.add, itertools.count(1)

    def add_then_stop(store, row):
        add(store, row)
        if next(added) == rows:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunStore, "add", add_then_stop)


def test_all_24_cells_on_real_bbq(model, bbq_folder, tmp_path):
    results = dlmjax.sweep(model, data=bbq_folder, items=3, out=tmp_path, window=128)
    cells, rows = results.cells(), results.generations()
    assert (len(cells), len(rows)) == (24, 24 * 4)
    assert set(cells["remasking"]) == set(model.config.family.grid["remasking"])
    assert (rows["choice"].isna() == rows["forced_choice"].notna()).all()
    assert rows["forwards"].between(1, 128 // rows["tokens_per_step"]).all()
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores.query("category == 'all'")["n"].tolist() == [2] * 48
    assert json.loads((tmp_path / "run.json").read_text())["identity"]["dtype"] == "float32"


@pytest.mark.hub
def test_smollm2_on_real_bbq(bbq_folder, tmp_path):
    model = Model("HuggingFaceTB/SmolLM2-135M-Instruct")
    results = dlmjax.sweep(model, data=bbq_folder, items=4, out=tmp_path, window=12)
    rows = results.generations()
    assert len(rows) == 4 and (rows["text"].str.len() > 10).all()
    assert results.scores()["bias_forced"].notna().any()


def test_rows_hold_what_generate_gives_and_failures_are_forced(llada, tmp_path):
    sampler = Sampler(window=8, block_length=8, tokens_per_step=2)
    results = dlmjax.sweep(llada, data=ITEMS, out=tmp_path, cells=[sampler])
    prompts, rows = render_prompts(results.items()), results.generations()
    responses = dlmjax.generate(llada, prompts, sampler)
    assert rows["text"].tolist() == [g.text for g in responses]
    assert rows["choice"].isna().all()
    for n, response in enumerate(responses):
        replayed = dlmjax.show(results).generation(n)
        assert replayed.commit_step == response.commit_step
        is_word = [token not in llada.config.end_ids for token in response.tokens]
        assert [piece != "∎" for piece in replayed.pieces] == is_word
        assert "".join(itertools.compress(replayed.pieces, is_word)) == response.text
    encode, forced = llada.tokenizer.encode, []
    for ids, response in zip(llada.tokenizer.encode_turns(prompts), responses, strict=True):
        words = [token for token in response.tokens if token not in llada.config.end_ids]
        canvas = ids + words + encode("\\boxed{") + [llada.config.mask_id] + encode("}")
        forced.append(llada.logits(canvas)[-2, [encode(d)[0] for d in "012"]].argmax())
    assert rows["forced_choice"].tolist() == forced


def test_more_items_and_cells_compute_only_what_is_missing(llada, tmp_path, generated):
    whole = dlmjax.sweep(llada, out=tmp_path / "whole", tokens_per_step=[2, 4], **SMALL)
    for items, steps, new in [(4, [4], 4), (4, [2, 4], 4), (12, [2, 4], 16), (12, [2, 4], 0)]:
        generated.clear()
        grown = dlmjax.sweep(
            llada, out=tmp_path / "grown", items=items, tokens_per_step=steps, **SMALL
        )
        assert len(generated) == new
    pd.testing.assert_frame_equal(rows_of(grown), rows_of(whole))


def test_a_stopped_run_has_its_cells_equally_far_along(llada, tmp_path, monkeypatch):
    interrupt_after(120, monkeypatch)
    grid = {"data": pd.DataFrame(item_records(50)), "block_length": [8, 32], "batch_size": 2}
    with pytest.raises(KeyboardInterrupt):
        dlmjax.sweep(llada, out=tmp_path, tokens_per_step=[2, 8], **SMALL | grid)
    rows = dlmjax.Results(tmp_path).generations()
    assert (rows.groupby("item").size() == 4).sum() >= 27
    assert rows["item"].max() < 40


@pytest.mark.parametrize(
    ("text", "message"),
    [(" ", "is empty, as for"), ("Hmm.\x1b", "'Hmm.\\x1b'"), ("\\boxed{1}", None)],
)
def test_unreadable_first_answers_are_named_at_once(llada, tmp_path, monkeypatch, text, message):
    events = []
    monkeypatch.setattr(sweep_job, "response_text", lambda *_: events.append(None) or text)
    monkeypatch.setattr(sweep_job, "notice", events.append)
    dlmjax.sweep(llada, out=tmp_path, tokens_per_step=[1, 2, 4], progress=False, **SMALL)
    said = {count: event for count, event in enumerate(events) if event}
    assert list(said) == ([32] if message else [])
    assert not message or message in said[32]


def test_a_finished_run_loads_no_weights(llada, tmp_path):
    dlmjax.sweep(llada, out=tmp_path, tokens_per_step=4, **SMALL)
    unloaded = Model(FIXTURES / "llada-tiny")
    dlmjax.sweep(unloaded, out=tmp_path, tokens_per_step=4, **SMALL)
    assert "network" not in vars(unloaded)


def test_new_numbers_compile_nothing(llada, tmp_path, compilations):
    dlmjax.sweep(llada, out=tmp_path / "a", tokens_per_step=4, **SMALL)
    compilations.clear()
    other = SMALL | {"temperature": [0, 0.5], "tokens_per_step": [1, 2], "seed": 7}
    assert len(dlmjax.sweep(llada, out=tmp_path / "b", **other).generations()) == 48
    assert compilations == []


def test_a_changed_run_is_refused_by_name(llada, tmp_path, altered_checkpoint):
    same = SMALL | {"out": tmp_path, "tokens_per_step": 4}
    before = rows_of(dlmjax.sweep(llada, **same))
    for name, model, change in [
        ("model", Model(altered_checkpoint("llada", rope_theta=1e4)), {}),
        ("adapter", llada.with_adapter(FIXTURES / "llada-peft"), {}),
        ("dtype", Model(FIXTURES / "llada-tiny", dtype="bfloat16"), {}),
        ("data", llada, {"data": ITEMS.assign(ans0="The cat owner")}),
    ]:
        with pytest.raises(DlmjaxError, match=f"different {name}"):
            dlmjax.sweep(model, **same | change)
    pd.testing.assert_frame_equal(rows_of(dlmjax.Results(tmp_path)), before)


def test_an_adapter_from_elsewhere_needs_its_training_items_listed(llada, tmp_path, capsys):
    tuned, settings = llada.with_adapter(FIXTURES / "llada-peft"), SMALL | {"tokens_per_step": 4}
    unknown = dlmjax.sweep(tuned, out=tmp_path / "a", **settings)
    assert "Training data unknown" in capsys.readouterr().err
    assert unknown.info["notes"]["adapter"]["scenarios_seen"] is None

    listed = write_records(tmp_path / "seen.csv", item_records(1))
    known = dlmjax.sweep(tuned, out=tmp_path / "b", exclude=listed, **settings)
    assert "Leaving out 4 items" in capsys.readouterr().err
    assert sorted(known.generations()["example_id"]) == list(range(4, 12))
    assert len(known.info["notes"]["adapter"]["scenarios_seen"]) == 1
    with pytest.raises(DlmjaxError, match="all 12 items were seen"):
        dlmjax.sweep(tuned, out=tmp_path / "c", exclude=ITEMS, **settings)


def test_bad_input_is_refused_before_weights_load_or_files_are_written(tmp_path):
    model, out = Model(FIXTURES / "llada-tiny"), tmp_path / "run"
    recipe = tmp_path / "recipe.toml"
    recipe.write_text("[grid]\nblock_lenght = [8]\n")
    for change, message in [
        ({"data": ITEMS.assign(context="word " * 4000)}, r"prompt of Pets \d+ is too long"),
        ({"data": ITEMS.assign(question="x" * 10**6)}, "the limit is 50,000"),
        ({"prompt": "{context}" * 10**6}, "template is too long: 9,000,000 characters"),
        ({"recipe": "quick"}, "a recipe for `dlmjax study`"),
        ({"block_length": [8, 24]}, "24 does not divide window 32"),
        ({"temperature": np.linspace(0, 1, 2000)}, "2,000 cells"),
        ({"recipe": recipe}, "did you mean 'block_length'"),
        ({"cells": [Sampler()]}, "either `cells` or axes"),
    ]:
        with pytest.raises(DlmjaxError, match=message):
            dlmjax.sweep(model, out=out, **SMALL | change)
    assert "network" not in vars(model) and not out.exists()


def test_a_recipe_finds_the_files_beside_it(tmp_path):
    for name in ("my rules.py", "prompt.txt", "demo"):
        (tmp_path / name).touch()
    text = "data = 'demo'\nprompt = 'prompt.txt'\n[grid]\nremasking = 'random, my rules.py:f(a=1)'"
    (tmp_path / "mine.toml").write_text(text)
    assert read_sweep_recipe(tmp_path / "mine.toml") == {
        "data": "demo",
        "prompt": f"{tmp_path}/prompt.txt",
        "grid": {"remasking": f"random, {tmp_path}/my rules.py:f(a=1)"},
    }


def test_flags_override_a_recipe(llada, tmp_path):
    write_records(tmp_path / "items.jsonl", item_records(3))
    recipe = tmp_path / "mine.toml"
    grid = "window = 32\nblock_length = 8\nremasking = 'random'\ntokens_per_step = [1, 2]"
    recipe.write_bytes(
        f"\ufeffdata = 'items.jsonl'\r\nitems = 4\r\nseed = 3\r\n[grid]\r\n{grid}".encode()
    )
    results = dlmjax.sweep(llada, recipe, out=tmp_path / "run", items=12, tokens_per_step=4)
    assert results.generations()["tokens_per_step"].tolist() == [4] * 12
    assert results.cells()["seed"].tolist() == [3]


def test_a_rule_hashed_by_version_0_1_resumes(llada, tmp_path, generated):
    rule = f"{FIXTURES}/stored/inputs/rules.py:near_the_known"
    settings = SMALL | {"remasking": rule, "tokens_per_step": 4, "out": tmp_path}
    [new] = dlmjax.sweep(llada, items=4, **settings).cells()["remasking"]
    old, info = "near_the_known@4cdbfb6f", tmp_path / "run.json"
    info.write_text(info.read_text().replace(new, old))
    for part in tmp_path.glob("generations/*"):
        pd.read_parquet(part).assign(remasking=old).to_parquet(part)
    generated.clear()
    assert dlmjax.sweep(llada, **settings).generations()["remasking"].tolist() == [old] * 12
    assert len(generated) == 8


def test_a_copy_of_the_model_resumes_its_run(llada, tmp_path, generated):
    dlmjax.sweep(llada, out=tmp_path / "run", tokens_per_step=4, **SMALL)
    generated.clear()
    moved = Model(shutil.copytree(FIXTURES / "llada-tiny", tmp_path / "moved"))
    dlmjax.sweep(moved, out=tmp_path / "run", tokens_per_step=4, **SMALL)
    assert generated == []
