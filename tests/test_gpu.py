"""`pytest -m gpu`: the paths that only a GPU takes, against float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import FIXTURES
from jax.flatten_util import ravel_pytree

import dlmjax
from dlmjax.models import devices
from dlmjax.models.attention import attend
from dlmjax.models.predict import predict
from dlmjax.sampling.engine import Engine
from dlmjax.training.batch import Example
from dlmjax.training.recipe import Recipe
from dlmjax.training.trainer import Trainer
from dlmjax.workflows.bench.compare import relative_error
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B, random_subject

pytestmark = pytest.mark.gpu

KEYS = 448
LENGTHS = np.array([KEYS, 377, 257, 9], np.int32)
IS_REAL = np.arange(KEYS) < LENGTHS[:, None]

both_shapes = pytest.mark.parametrize("config", [LLADA_8B, DREAM_7B], ids=["llada", "dream"])


@pytest.fixture(scope="module", autouse=True)
def capability():
    found = devices.compute_capability(jax.local_devices()[0])
    if found < 8:
        pytest.skip("needs `pytest -m gpu` and an NVIDIA GPU, Ampere or later")
    return found


@functools.cache
def half_and_full(folder):
    half = dlmjax.load(folder)
    assert (half.dtype, half.config.attention) == (jnp.bfloat16, "cudnn")
    return half, dlmjax.load(folder, dtype="float32")


def attention_inputs(config, queries):
    """A query, and keys and values whose padding would show if it were read."""
    random = np.random.default_rng(0)
    query = random.normal(size=(len(LENGTHS), queries, config.heads, config.head_size))
    key, value = random.normal(size=(2, *IS_REAL.shape, config.kv_heads, config.head_size))
    value[~IS_REAL] = 1000
    return query, key, value


def with_and_without_cudnn(function, config, inputs):
    """`function(config, *inputs)` in bfloat16 and in float32, from the same rounded inputs."""
    rounded = [jnp.asarray(x, jnp.bfloat16) for x in inputs]
    fused = jax.jit(function, static_argnums=0)(config.replace(attention="cudnn"), *rounded)
    exact = jax.jit(function, static_argnums=0)(config, *(x.astype(jnp.float32) for x in rounded))
    return jax.tree.map(lambda x: np.asarray(x, np.float32), (fused, exact))


@both_shapes
@pytest.mark.parametrize(
    ("queries", "causal"), [(KEYS, False), (KEYS, True), (5, False), (1, False)]
)
def test_cudnn_attention_ignores_padding(config, queries, causal):
    def mixed(config, *inputs):
        return attend(*inputs, LENGTHS, config, causal)

    fused, exact = with_and_without_cudnn(mixed, config, attention_inputs(config, queries))
    np.testing.assert_allclose(fused, exact, atol=0.03)


@both_shapes
@pytest.mark.parametrize(("queries", "causal"), [(KEYS, False), (KEYS, True), (8, False)])
def test_cudnn_gradients_leave_padding_alone(config, queries, causal):
    def gradients(config, weights, *inputs):
        return jax.vjp(lambda *x: attend(*x, LENGTHS, config, causal), *inputs)[1](weights)

    query, key, value = attention_inputs(config, queries)
    weights = np.random.default_rng(1).normal(size=query.shape)
    fused, exact = with_and_without_cudnn(gradients, config, [weights, query, key, value])
    assert max(map(relative_error, fused, exact, strict=True)) < 0.03
    assert not any(gradient[~IS_REAL].any() for gradient in fused[1:])

    # With all of a query's scores far below 0, cuDNN gives NaN unless it masks its last tile.
    query[..., 0], key[..., 0] = 40, -40
    fused, _ = with_and_without_cudnn(gradients, config, [weights, query, key, value])
    assert all(np.isfinite(gradient).all() for gradient in fused)


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 0.03), (True, 0.15)])
def test_bfloat16_logits_of_padded_rows(family, reference_prompts, capability, fp8, tolerance):
    if fp8 and capability < 8.9:
        pytest.skip("this GPU has no FP8")
    half, full = half_and_full(FIXTURES / f"{family}-tiny")
    masks = [half.config.mask_id] * 32
    canvases = [ids + masks for ids in half.tokenizer.encode_turns(reference_prompts[:8])]
    targets = [np.arange(len(ids))[-32:] for ids in canvases]
    network = half.network.with_fp8() if fp8 else half.network
    logits = np.asarray(predict(network, half.mesh, canvases, targets))
    for row, ids in zip(logits, canvases, strict=False):
        assert relative_error(row, full.logits(ids)[-32:]) < tolerance


def share_of_equal_tokens(folder, prompts, **settings):
    sampler = dlmjax.Sampler(window=64, temperature=0, stop_at_end=False, **settings)
    half, full = (
        [response.tokens for response in dlmjax.generate(model, prompts, sampler)]
        for model in half_and_full(folder)
    )
    return np.mean(np.equal(half, full))


@pytest.mark.parametrize("settings", [{}, {"cache": "dual"}, {"cache": "prefix"}, {"cfg_scale": 1}])
def test_bfloat16_responses_mostly_equal_float32s(family, reference_prompts, settings):
    folder = FIXTURES / f"{family}-tiny"
    # A near-tie that rounds the other way changes the rest of a response.
    assert share_of_equal_tokens(folder, reference_prompts, block_length=8, **settings) > 0.8


def test_the_causal_control_mostly_equals_float32(altered_checkpoint, reference_prompts):
    folder = altered_checkpoint("dream", model_type="qwen2")
    assert share_of_equal_tokens(folder, reference_prompts) > 0.8


@pytest.mark.parametrize("remat", ["cheap", "all"])
def test_a_training_step_has_float32s_gradient(family, reference_prompts, remat):
    def gradient(model):
        prompts = map(model.check_ids, model.tokenizer.encode_turns(reference_prompts[:5]))
        trainer = Trainer(model.network, model.mesh, Recipe(steps=1, rank=4, remat=remat))
        sums = trainer.local_sums([Example(ids, ids[5:10]) for ids in prompts])
        return ravel_pytree(jax.device_get(sums.gradient))[0]

    assert relative_error(*map(gradient, half_and_full(FIXTURES / f"{family}-tiny"))) < 0.1


def test_every_row_of_a_batch_over_the_real_vocabulary_is_read_right():
    """Dream's default cell comes close to 2**31 logits."""
    narrow = DREAM_7B.replace(width=128, depth=1, heads=1, kv_heads=1, mlp_width=128)
    subject = random_subject("narrow", narrow, prompts=1)
    cell = subject.cell(temperature=0, tokens_per_step=128, stop_at_end=False)
    prompts = [subject.prompts[0][:8]] * 48
    responses = Engine(subject.network, subject.mesh).run(prompts, [cell], ["same"] * len(prompts))
    first, *rest = (response.tokens for response in responses)
    assert min(np.mean(tokens == first) for tokens in rest) > 0.9
