"""The public forward pass, in batches and under JAX's transformations."""

import jax
import numpy as np
import optax
import pytest
from conftest import FIXTURES

import dlmjax

IDS, LENGTHS = np.arange(32).reshape(2, 16), np.array([16, 9])


def test_a_batch_and_a_traced_call_give_each_rows_own_logits(tiny_model):
    model = tiny_model("dream")
    alone = [model.logits(row[:length]) for row, length in zip(IDS, LENGTHS, strict=True)]
    assert isinstance(alone[0], np.ndarray)
    for batch in (model.logits(IDS, LENGTHS), jax.jit(jax.vmap(model.logits))(IDS, LENGTHS)):
        np.testing.assert_allclose(batch[0], alone[0], atol=1e-4)
        np.testing.assert_allclose(batch[1, :9], alone[1], atol=1e-4)


def test_weights_first_used_inside_jit_load_as_plain_arrays(tiny_model):
    model = dlmjax.Model(FIXTURES / "dream-tiny", adapter=FIXTURES / "dream-peft")
    traced = jax.jit(lambda: model.logits(IDS[0]))()
    np.testing.assert_allclose(traced, model.logits(IDS[0]), atol=1e-4)


def test_the_gradient_by_the_weights_predicts_a_small_change(tiny_model):
    @jax.jit
    @jax.value_and_grad
    def log_prob(network):
        return jax.nn.log_softmax(network.logits(IDS, LENGTHS))[1, 3, 7]

    network = tiny_model("dream").network
    before, gradient = log_prob(network)
    step = 0.01 / optax.tree.norm(gradient, squared=True)
    after, _ = log_prob(optax.tree.add_scale(network, step, gradient))
    assert after - before == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(
    ("ids", "lengths", "message"),
    [
        ([[1, 2], [3]], None, "pad the rows"),
        (IDS, [16], "a length for each"),
        (IDS, [16, 17], "from 1 to 16"),
        ([[1, 9999]], None, "outside"),
        ([], None, "non-empty"),
        ("text", None, "token ids"),
    ],
)
def test_a_bad_batch_is_refused(tiny_model, ids, lengths, message):
    with pytest.raises(dlmjax.DlmjaxError, match=message):
        tiny_model("dream").logits(ids, lengths)


def test_another_familys_name_for_a_projection_suggests_this_ones(tiny_model):
    with pytest.raises(dlmjax.DlmjaxError, match="did you mean 'attn_out'"):
        dlmjax.train(tiny_model("llada"), data="demo", projections=["o_proj"])
