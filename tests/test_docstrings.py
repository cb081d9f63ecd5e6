"""Each public function and class documents its arguments and its result, with an example."""

import dataclasses
import doctest
import inspect
import pkgutil
from pathlib import Path

import jax
import pytest

import dlmjax
from dlmjax.settings import documented_arguments

NAMES = sorted(set(dlmjax.__all__) - {"DlmjaxError"})
DEEPER = ["training.trainer:Trainer", "evaluation.utility.backend:HarnessModel"]


def faults(public):
    text, signature = public.__doc__ or "", inspect.signature(public)
    described = documented_arguments(public)
    found = [f"{name} is not described" for name in signature.parameters.keys() - described.keys()]
    if "Attributes:" not in text:
        found += [f"{name} is no argument" for name in described.keys() - signature.parameters]
    if not inspect.isclass(public) and signature.return_annotation and "Returns:" not in text:
        found.append("no Returns")
    if "Example:" not in text or not doctest.DocTestParser().get_examples(text):
        found.append("no Example")
    return found


@pytest.mark.parametrize("name", NAMES)
def test_it_is_documented(name):
    assert faults(getattr(dlmjax, name)) == []
    assert f"dlmjax.{name}" in (Path(__file__).parents[1] / "docs/python.md").read_text()


def test_the_docstring_that_a_dataclass_writes_does_not_count():
    assert faults(dataclasses.make_dataclass("Bare", ["x"])) == ["x is not described", "no Example"]


@pytest.mark.parametrize("name", NAMES + DEEPER)
def test_its_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"dlmjax": dlmjax, "jax": jax, "jnp": jax.numpy}
    public = pkgutil.resolve_name(f"dlmjax.{name}" if name in DEEPER else f"dlmjax:{name}")
    for test in doctest.DocTestFinder().find(public, name, globs=scope):
        for example in test.examples:
            compile(example.source, name, "single")  # also those that are too slow to run
        assert doctest.DocTestRunner().run(test).failed == 0
