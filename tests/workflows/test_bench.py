"""The benchmark runs and counts correctly. How fast anything is, is not tested."""

import importlib.util

import pytest

from dlmjax import DlmjaxError
from dlmjax.workflows.bench import measure, run, subjects


@pytest.fixture
def minute_shape(monkeypatch):
    sizes = {"width": 32, "depth": 2, "head_size": 8, "mlp_width": 32, "vocab_size": 64}
    config = subjects.SHAPES["small"]["dream-small"].replace(**sizes)
    monkeypatch.setitem(subjects.SHAPES, "minute", {"minute": config})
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
    if importlib.util.find_spec("torch"):
        assert figures["grid", "tokens equal to PyTorch's"] == 100

    run.bench(minute_shape, ["cache"], prompts=2, window=8, trace=tmp_path)
    assert any(tmp_path.rglob("*.xplane.pb"))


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
