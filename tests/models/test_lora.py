"""The shortcuts around an adapter give what the plain product gives."""

import jax
import numpy as np
import pytest
from conftest import FIXTURES

import dlmjax
from dlmjax.models.linear import project, thin_project
from dlmjax.models.lora import merged_if_small
from dlmjax.models.predict import predict


@pytest.mark.parametrize(("inputs", "outputs"), [(12, 3), (3, 12)])
def test_the_thin_product_has_the_plain_gradient(inputs, outputs):
    random = np.random.default_rng(0)
    shapes = [(2, 5, inputs), (outputs, inputs), (2, 5, outputs)]
    x, weight, dy = (random.normal(size=shape).astype(np.float32) for shape in shapes)
    thin, plain = (jax.vjp(product, x, weight)[1](dy) for product in (thin_project, project))
    for ours, theirs in zip(thin, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_merging_keeps_the_logits_and_leaves_the_base_alone(model, family):
    tuned, ids = model.with_adapter(FIXTURES / f"{family}-peft"), np.arange(5, 37)
    before, expected = model.logits(ids), tuned.logits(ids)
    merged = merged_if_small(tuned.network)
    assert merged.layers[0].mlp.gate.lora is None
    found = predict(merged, model.mesh, [ids], [np.arange(32)])[0]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.abs(expected - before).max() > 0.1
    assert (model.logits(ids) == before).all() and (tuned.logits(ids) == expected).all()


def test_bfloat16_is_never_merged():
    model = dlmjax.load(FIXTURES / "llada-tiny", FIXTURES / "llada-peft", "bfloat16")
    assert merged_if_small(model.network).layers[0].mlp.gate.lora is not None
