"""One layer of the real shapes, compiled for an H200: with an adapter, and in FP8."""

import re

import pytest

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs the cuda extra")

import h200
import jax
from h200_training import adapted_network, shaped

from dlmjax.models.transformer import PROJECTIONS, Transformer
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B


def compile_layer(network, on):
    def run(network, tokens, lengths):
        layer = jax.jit(lambda layer, x, span: layer(x, span)[0])
        return layer(network.layers[0], *network.embed(tokens, lengths))

    inputs = shaped(on, (38, 432), "i4"), shaped(on, (38,), "i4")
    return h200.compile_stages(on, run, network, *inputs).stages[-1]


@pytest.mark.parametrize("config", [LLADA_8B, DREAM_7B])
def test_an_adapter_adds_under_seven_percent(config):
    on, config = h200.mesh(), config.replace(depth=1)
    plain = compile_layer(h200.abstract_network(config, on), on)
    adapted = compile_layer(adapted_network(config, on), on)
    assert adapted.seconds < 1.07 * plain.seconds


def test_fp8_products_are_summed_in_float32():
    on = h200.mesh()
    network = h200.abstract_network(LLADA_8B.replace(depth=1), on)
    quantized = h200.abstract(jax.eval_shape(Transformer.with_fp8, network), on)
    products = re.findall(
        r"cublas\$lt\$matmul\$f8.*", compile_layer(quantized, on).compiled.as_text()
    )
    assert len(products) == len(PROJECTIONS)
    assert all('"algorithm":"ALG_DOT_ANY_F8_ANY_F8_F32"' in product for product in products)
