"""The tiled experts against a product with every expert."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from faults import Child

from dlmjax.models import expert_tiles
from dlmjax.models.expert_tiles import ExpertWeights, Tiling, run_experts
from dlmjax.models.mesh import make_mesh, weight_spec

TOKENS, EXPERTS, WIDTH, HIDDEN = 48, 6, 8, 4


def every_expert(x, chosen, shares, weights):
    hidden = jax.nn.silu(weights.gate @ x.T) * (weights.up @ x.T)
    factors = jnp.sum(jax.nn.one_hot(chosen, EXPERTS) * shares[..., None], axis=1)
    return jnp.einsum("ewt,te->tw", weights.down @ hidden, factors)


def routings():
    random = np.random.default_rng(0)
    even = random.random((TOKENS, EXPERTS)).argsort()[:, :2]
    padded = np.where(np.arange(TOKENS)[:, None] % 3, even, -1)
    return even, padded, np.tile([5, 1], (TOKENS, 1))


def compare_outputs_and_gradients():
    """In the last routing all tokens choose the same two experts, and none is dropped."""
    normal = np.random.default_rng(1).normal
    x, shares, dy = (normal(size=(TOKENS, n)).astype("f4") for n in (WIDTH, 2, WIDTH))
    shapes = [(EXPERTS, HIDDEN, WIDTH)] * 2 + [(EXPERTS, WIDTH, HIDDEN)]
    weights = ExpertWeights(*(normal(0, 0.3, shape).astype("f4") for shape in shapes))

    def with_gradients(run):
        def both(chosen):
            y, pullback = jax.vjp(lambda x, *rest: run(x, chosen, *rest), x, shares, weights)
            return jax.tree.leaves((y, pullback(dy)))

        return jax.jit(both)

    ours, plain = with_gradients(run_experts), with_gradients(every_expert)
    for chosen in routings():
        for found, expected in zip(ours(chosen), plain(chosen), strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("tiling", [expert_tiles.cpu_tiling(16), Tiling((16, 8), 8, 2)])
def test_the_tiles_equal_every_expert_masked(tiling, monkeypatch):
    """The second tiling is a GPU's, and the routings reach both sizes of its first tiles."""
    monkeypatch.setattr(expert_tiles, "cpu_tiling", lambda load: tiling)
    compare_outputs_and_gradients()


def on_eight_devices():
    jax.config.update("jax_num_cpu_devices", 8)
    with jax.set_mesh(make_mesh(jax.devices(), fsdp=2, tensor=2)):
        compare_outputs_and_gradients()


def test_experts_split_over_devices():
    Child(on_eight_devices).check()


def test_only_weights_are_split_whatever_follows_their_names():
    """Split adapters gave a wrong loss on a data × fsdp × tensor mesh."""
    mesh = jax.sharding.AbstractMesh((2, 2, 2), ("data", "fsdp", "tensor"))
    assert weight_spec(mesh, "attention.value.weight.value", (4, 4)) == jax.P("tensor", "fsdp")
    assert weight_spec(mesh, "layers.1.expert_down", (4, 4, 4)) == jax.P("fsdp", None, "tensor")
    assert weight_spec(mesh, "mlp.gate.lora.a.value", (4, 4)) == jax.P()
