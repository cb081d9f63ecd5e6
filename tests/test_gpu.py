"""`pytest -m gpu`: the paths that only a GPU takes, against float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import FIXTURES

import dlmjax
from dlmjax.models.attention import attend
from dlmjax.models.predict import predict
from dlmjax.workflows.bench.contest import relative_error
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.mark.parametrize("config", [LLADA_8B, DREAM_7B], ids=["llada", "dream"])
@pytest.mark.parametrize(("queries", "causal"), [(424, False), (424, True), (8, False), (1, False)])
def test_cudnn_attention_ignores_padding(config, queries, causal):
    lengths = jnp.array([424, 377, 257, 9])
    keys = jax.random.split(jax.random.key(0), 3)
    query = jax.random.normal(keys[0], (4, queries, config.heads, 128), jnp.bfloat16)
    key, value = (
        jax.random.normal(k, (4, 424, config.kv_heads, 128), jnp.bfloat16) for k in keys[1:]
    )
    value = jnp.where(jnp.arange(424)[:, None, None] < lengths[:, None, None, None], value, 1000)
    fused = attend(query, key, value, lengths, config.replace(attention="cudnn"), causal)
    wide = [x.astype(jnp.float32) for x in (query, key, value)]
    np.testing.assert_allclose(
        fused.astype(jnp.float32), attend(*wide, lengths, config, causal), atol=0.03
    )


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 0.03), (True, 0.15)])
def test_bfloat16_logits_of_padded_rows(family, reference_prompts, fp8, tolerance):
    half = dlmjax.load(FIXTURES / f"{family}-tiny")
    full = dlmjax.load(FIXTURES / f"{family}-tiny", dtype="float32")
    assert (half.dtype, half.config.attention) == (jnp.bfloat16, "cudnn")
    masks = [half.config.mask_id] * 32
    canvases = [ids + masks for ids in half.tokenizer.encode_turns(reference_prompts[:8])]
    targets = [np.arange(len(ids))[-32:] for ids in canvases]
    network = half.network.with_fp8() if fp8 else half.network
    logits = np.asarray(predict(network, half.mesh, canvases, targets))
    for row, ids in zip(logits, canvases, strict=False):
        assert relative_error(row, full.logits(ids)[-32:]) < tolerance


@pytest.mark.parametrize("settings", [{}, {"cache": "dual"}, {"cache": "prefix"}, {"cfg_scale": 1}])
def test_bfloat16_responses_mostly_equal_float32s(family, reference_prompts, settings):
    sampler = dlmjax.Sampler(
        window=64, block_length=8, temperature=0, stop_at_end=False, **settings
    )
    half, full = (
        [g.tokens for g in dlmjax.generate(model, reference_prompts, sampler)]
        for model in (dlmjax.load(FIXTURES / f"{family}-tiny", dtype=d) for d in (None, "float32"))
    )
    # A near-tie that rounds the other way changes the rest of a response.
    assert np.mean(np.equal(half, full)) > 0.8
