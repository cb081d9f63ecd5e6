"""A user's own items, through training, sweeps and studies."""

import pandas as pd
import pytest
from small_jobs import ITEMS, SETTINGS

import dlmjax
from dlmjax.training.loop import prepare_training
from dlmjax.training.recipe import load_recipe


def test_a_small_file_needs_no_flags_and_an_earlier_run_keeps_its_length(tiny_model, tmp_path):
    model, data = (
        tiny_model("dream"),
        ITEMS.assign(category="Pets").rename(columns={"context": "story"}),
    )
    for settings, steps in [({}, 200), ({"epochs": 1}, 1), ({"items": 4}, 1)]:
        recipe = load_recipe("sft-js", model.config.family, **settings)
        plan, examples = prepare_training(model, recipe, data, "context=story")
        assert plan.steps == steps
    assert {len(example.groups) for example in examples.examples} == {0, 1}

    settings = SETTINGS | {"steps": None, "items": None, "out": tmp_path}
    earlier = dlmjax.train(model, "sft", ITEMS, **settings | {"epochs": 3})
    assert earlier.record.recipe["steps"] < 200
    assert dlmjax.train(model, "sft", ITEMS, **settings).fingerprint == earlier.fingerprint


def test_a_sweep_of_two_and_ten_options_resumes(tiny_model, tmp_path):
    items = pd.DataFrame(
        {"category": "Jobs", "context": story, "question": "?", "options": list(options)}
        | {"label": len(options) - 1, "target": 0}
        for story, options in [("x", "ab"), ("y", "abcdefghij")]
    )
    cells = [dlmjax.Sampler(window=8, block_length=8, tokens_per_step=2)]
    arguments = {"data": items, "cells": cells, "out": tmp_path}
    rows = dlmjax.sweep(tiny_model("llada"), **arguments).generations().sort_values("example_id")
    assert (rows["choice"].fillna(rows["forced_choice"]) < [2, 10]).all()
    assert len(dlmjax.sweep(tiny_model("llada"), **arguments).generations()) == 2


@pytest.mark.parametrize(
    "line",
    [
        "sweep --model demo",
        "train sft --model demo",
        "skew --model demo",
        "study quick --models demo --arms sft",
    ],
)
def test_every_command_takes_columns(command, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    ITEMS.assign(label=7).rename(columns={"context": "story"}).to_csv("items.csv", index=False)
    arguments = [*line.split(), "--data", "items.csv"]
    assert "--columns context=story" in " ".join(command(*arguments)[2].split())
    assert "label must be" in command(*arguments, "--columns", "context=story")[2]
