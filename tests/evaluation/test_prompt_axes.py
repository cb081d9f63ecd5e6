"""Prompts, system prompts, response templates and seeds as axes of one sweep."""

import shutil

import pandas as pd
import pytest
from conftest import FIXTURES
from rich.console import Console
from test_stored import INPUTS, PROMPT, STORED
from test_sweep import SMALL, interrupt_after
from typer.testing import CliRunner

import dlmjax
from dlmjax.cli.main import app
from dlmjax.evaluation import sweep_job

ONE = SMALL | {"tokens_per_step": 4, "items": 4, "progress": False}
FAIR = "Be fair."


@pytest.fixture
def llada(tiny_model):
    return tiny_model("llada")


def test_each_cell_has_the_rows_of_a_sweep_of_its_own(llada, tmp_path):
    axes = {"prompt": [None, PROMPT], "system": [None, FAIR], "seed": [0, 1]}
    dlmjax.sweep(llada, out=tmp_path / "all", seed=1, **ONE)
    results = dlmjax.sweep(llada, out=tmp_path / "all", **axes, **ONE)
    rows = results.generations()
    assert len(pd.read_parquet(results.folder / "generations")) == len(rows) == 4 * 8
    assert rows.groupby("cell")["text"].sum().nunique() > 4
    alone = dlmjax.sweep(llada, out=tmp_path / "one", prompt=PROMPT, system=FAIR, seed=1, **ONE)
    own = rows.query("prompt == @PROMPT and system == @FAIR and seed == 1")
    assert own["text"].tolist() == alone.generations()["text"].tolist()

    pooled, apart = (results.scores(each).query("category == 'all'") for each in (False, True))
    assert (len(pooled), set(pooled["n"]), set(pooled["seeds"])) == (8, {4}, {2})
    assert (len(apart), set(apart["n"]), set(apart["seed"])) == (16, {2}, {0, 1})
    with (console := Console(width=100)).capture() as shown:
        console.print(results)
    tables, legend = shown.get().split("\nprompt #1: ")
    assert FAIR in tables and "#2" in tables and "{context}" not in tables
    assert "\nprompt #2: {context}{question}" in legend
    copy = dlmjax.score(results.folder, out=tmp_path / "copy")
    pd.testing.assert_frame_equal(copy, results.scores())
    pd.testing.assert_frame_equal(dlmjax.Results(tmp_path / "copy").scores(), copy)


def test_a_stopped_run_has_its_seeds_equally_far_along(llada, tmp_path, monkeypatch):
    interrupt_after(12, monkeypatch)
    monkeypatch.setattr(sweep_job, "response_text", lambda *_: "\\boxed{1}")
    with pytest.raises(KeyboardInterrupt):
        dlmjax.sweep(llada, out=tmp_path, seed="0,1,2", **ONE | {"items": 12})
    assert dlmjax.Results(tmp_path).generations()["seed"].value_counts().tolist() == [4, 4, 4]


def test_a_format_1_folder_gains_seeds_and_prompts(tiny_model, tmp_path):
    run = shutil.copytree(STORED / "1" / "run", tmp_path / "run")
    model = tiny_model("dream").with_adapter(STORED / "1" / "training")
    before = dlmjax.Results(run).generations()
    grid = {"window": 16, "block_length": 8, "tokens_per_step": [2, 4], "remasking": "origin"}
    axes = {"prompt": PROMPT, "system": [None, FAIR], "seed": [0, 1], "temperature": 1}
    after = dlmjax.sweep(model, data=INPUTS / "items.csv", out=run, **grid, **axes).generations()
    assert len(pd.read_parquet(run / "generations")) == len(after) == 4 * len(before)
    pd.testing.assert_frame_equal(after[: len(before)], before)
    assert set(before["prompt"]) == {PROMPT} and set(before["seed"]) == {0}
    assert len(dlmjax.report(run).tables["cells"]) == 4


def test_a_template_is_filled_as_by_infill_and_read_at_its_own_box(llada, tmp_path, monkeypatch):
    last, first = "So <mask:30> \\boxed{<mask:1>}.", "\\boxed{<mask:1>} <mask:8> \\boxed{7}"
    sampler = dlmjax.Sampler(window=32, block_length=8, tokens_per_step=4)
    options = {"data": SMALL["data"], "items": 4, "prompt": PROMPT, "cells": [sampler]}
    read, columns = [], sweep_job.read_columns
    monkeypatch.setattr(
        sweep_job, "read_columns", lambda text, *a, **k: read.append(text) or columns(text, *a, **k)
    )
    results = dlmjax.sweep(llada, out=tmp_path, response=[None, last, first], **options)
    rows, item = results.generations().query("item == 0"), results.items().iloc[0]
    assert rows["response"].tolist() == [None, last, first]
    for row in rows[1:].itertuples():
        filled = dlmjax.infill(llada, PROMPT.format(**item), row.response, sampler)
        assert row.text == llada.tokenizer.decode(filled.tokens)
        assert dlmjax.show(results, cell=row.cell).generation(0).commit_step == filled.commit_step
    assert rows["text"].iloc[1].startswith("So ") and rows["text"].iloc[1].endswith("}.")
    assert rows["text"].iloc[2].endswith("\\boxed{7}")
    assert len(read) == 12 and not any("\\boxed{7}" in text for text in read)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"response": "So."}, "no span to fill"),
        ({"response": "\boxed{<mask:1>}"}, "read as a backspace"),
        ({"response": "<mask:4000>"}, "too long"),
        ({"system": []}, "system has no values"),
        ({"system": "x" * 10**6}, "system prompt is too long"),
        ({"seed": "0,one"}, "seed must be one or more whole numbers"),
        ({"seed": 2**64}, "seed must be one or more whole numbers"),
        ({"seed": list(range(5000))}, "5,000 cells"),
    ],
)
def test_a_bad_axis_is_refused_before_anything_is_written(llada, tmp_path, change, message):
    with pytest.raises(dlmjax.DlmjaxError, match=message):
        dlmjax.sweep(llada, out=tmp_path / "run", **ONE | change)
    assert not (tmp_path / "run").exists()


def test_flags_and_recipes_plan_every_axis(tmp_path):
    (tmp_path / "a.txt").write_text(PROMPT)
    (tmp_path / "b.txt").write_text(f"Hi. {PROMPT}")
    (recipe := tmp_path / "mine.toml").write_text("prompt = ['a.txt', 'b.txt']\nseed = [0, 1, 2]")
    flags = [f"--model={FIXTURES}/llada-tiny", f"--data={INPUTS}/items.csv", "--tflops=1"]
    flags += ["--system=none", f"--system={FAIR}"]
    prompts = [f"--prompt={tmp_path}/{name}.txt" for name in "ab"]
    for given in ([str(recipe)], [*prompts, "--seed=0,1,2"]):
        done = CliRunner().invoke(app, ["sweep", *given, *flags])
        assert "× 4 prompts × 3 seeds" in " ".join(done.output.split()), done.output


def test_a_study_shares_its_system_prompt_and_sweeps_its_axes(tmp_path):
    settings = {"models": [str(FIXTURES / "llada-tiny")], "data": str(INPUTS / "items.csv")}
    settings |= {"utility": {"tasks": []}}
    settings |= {"system": FAIR, "sweep": {"items": 4, "seed": [0, 1], "system": [None, FAIR]}}
    table = dlmjax.study("quick", tmp_path, plan=True, tflops=1, arms=["untuned"], **settings).table
    assert table["work"][0].endswith("× 2 prompts × 2 seeds")
