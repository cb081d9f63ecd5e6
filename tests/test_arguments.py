import inspect
from typing import Any

import numpy as np
import pandas as pd
import pytest
from sample_items import item_records

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.arguments import checked

ITEMS = pd.DataFrame(item_records())


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *((name, "seed", [0, 1]) for name in ("generate", "utility", "train")),
        ("sweep", "seed", [0, "1"]),
        ("sweep", "seed", True),
        ("sweep", "items", 4.5),
        ("sweep", "prompt", ["a.txt", 2]),
        ("sweep", "cells", [{"window": 8}]),
        ("generate", "sampler", {"window": 8}),
        ("generate", "batch_size", "2"),
        ("utility", "grid", "no"),
        ("train", "steps", [1, 2]),
        ("train", "prompt", ["a.txt", "b.txt"]),
        ("train", "hold_out", "no"),
        ("train", "data", [ITEMS]),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused(tiny_model, tmp_path, function, name, value):
    usual = {"prompts": "Hi"} if function == "generate" else {"out": tmp_path / "out"}
    usual |= {"data": ITEMS} if function in ("sweep", "train") else {}
    with pytest.raises(DlmjaxError, match=f"{name}.* must be"):
        getattr(dlmjax, function)(tiny_model("llada"), **usual | {name: value})
    assert not (tmp_path / "out").exists()


# Arguments of the right type for each parameter that has no default.
REQUIRED = {
    **dict.fromkeys(["model", "source", "data", "adapter", "recipe", "answers"], "demo"),
    **dict.fromkeys(["prompt", "prompts", "folder", "run", "runs", "out", "rule"], "x"),
    **dict.fromkeys(["score", "count"], len),
}
MADE_BY_DLMJAX = ["DlmjaxError", "Adapter", "Generation", "Step"]


@pytest.mark.parametrize("name", sorted(set(dlmjax.__all__) - {*MADE_BY_DLMJAX}))
def test_every_public_function_checks_every_argument(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = getattr(dlmjax, name)
    named = [p for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]
    usual = {each.name: REQUIRED[each.name] for each in named if each.default is each.empty}
    usual |= {"recipe": "quick"} if name == "study" else {}
    for each in (each for each in named if each.annotation is not Any):
        with pytest.raises(DlmjaxError, match=each.name):
            function(**usual | {each.name: object()})
    with pytest.raises(DlmjaxError, match=r"unknown .*'surplus'"):
        function(**usual, surplus=1)
    if usual:
        with pytest.raises(DlmjaxError, match="missing"):
            function()
    assert not any(tmp_path.iterdir())


def test_numpy_scalars_arrive_as_pythons():
    @checked
    def types(seed: int | None, on: bool = False):
        return type(seed), type(on)

    assert types(np.int64(3), on=np.True_) == (int, bool)
