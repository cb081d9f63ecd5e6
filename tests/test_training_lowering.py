"""The training step at the real shapes, which no test can run: it lowers for CUDA, and fits."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from dlmjax.models.lora import Lora, lora_shapes
from dlmjax.models.mesh import ROWS, make_mesh, weight_sharding
from dlmjax.models.transformer import PROJECTIONS
from dlmjax.models.weights import abstract_transformer, named_parameters
from dlmjax.training import dopsd, memory, optimizer
from dlmjax.training.batch import Batch
from dlmjax.training.fairness import TERMS
from dlmjax.training.loss import batch_loss
from dlmjax.training.objectives import SFT
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B

ONE_GPU = 0.75 * 80e9
"""What JAX takes of an 80 GB device by default."""


def size(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def abstract_inputs(config, mesh, objective, rows, width, slots):
    def array(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec))
        )

    base = abstract_transformer(config.replace(attention="cudnn"))
    for name, parameter in named_parameters(base).items():
        spec = weight_sharding(mesh, name, parameter.shape).spec
        parameter.set_value(array(parameter.shape, jnp.bfloat16, *spec))
    shapes = lora_shapes(config, 32, PROJECTIONS)
    weights = {name: array(shape, jnp.float32) for name, shape in shapes.items()}
    sizes = [(width,), (), (slots,), (slots,), (slots,), (24, 5)]
    batch = Batch(*(array((rows, *each), jnp.int32, ROWS) for each in sizes))
    batch = batch._replace(weights=array((rows, slots), jnp.float32, ROWS))
    soft = array((rows, slots, config.vocab_size), jnp.float32, ROWS)
    return weights, base, batch, soft if objective.rolls_out else batch.labels


def loss_of(objective, remat):
    def loss(weights, base, batch, targets):
        network = jax.tree.map(lambda leaf: leaf, base)
        for number, layer in enumerate(network.layers):
            for name in PROJECTIONS:
                a, b = (weights[f"layers.{number}.{name}.lora.{half}"] for half in "ab")
                getattr(layer, name).lora = Lora(a, b, jnp.float32(1))
        return batch_loss(network, batch, targets, objective.loss, TERMS["js"], remat)

    return loss


def test_a_step_lowers_on_eight_gpus(pretend_cudnn, request):
    if jax.device_count() != 8:
        # cuDNN's lowering wants real devices, whose number is fixed when JAX starts.
        eight = {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::{request.node.name}"]
        assert subprocess.run(command, env=os.environ | eight).returncode == 0
        return
    check_lowering(LLADA_8B, make_mesh(jax.devices(), 8), SFT, (32, 256, 8), "cheap")
    check_lowering(DREAM_7B, make_mesh(jax.devices(), 2, 2), dopsd.DOPSD, (16, 512, 256), "all")


def check_lowering(config, mesh, objective, shape, remat):
    def step(weights, base, batch, targets):
        if objective.rolls_out:
            hidden = base(batch.tokens, batch.lengths, batch.positions)
            corners = batch.positions[:, :2]
            targets = dopsd._add_answers(targets, base.unembedding, hidden, corners, batch.weights)
        found = jax.grad(loss_of(objective, remat), has_aux=True)(weights, base, batch, targets)
        sums = optimizer.add(optimizer.no_sums(weights, 1.0), *found)
        return optimizer.update(weights, optimizer.first_state(weights), sums, 4e-5, 1.0, 0.0)

    inputs = abstract_inputs(config, mesh, objective, *shape)
    with jax.set_mesh(mesh):
        traced = jax.jit(step).trace(*inputs)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mhlo.num_partitions = 8" in text
    assert "__cudnn$fmhaSoftmaxBackward" in text
    rows, width, _ = shape
    for positions in (f"{rows}x{width}", rows * width):
        assert f"<{positions}x{config.vocab_size}x" not in text, "logits of the whole canvas"
    assert {leaf.dtype for leaf in jax.tree.leaves(traced.out_info[0])} == {np.dtype("float32")}


@pytest.mark.parametrize(
    ("config", "objective", "shape"),
    [(LLADA_8B, SFT, (32, 256, 8)), (DREAM_7B, dopsd.DOPSD, (8, 512, 256))],
)
def test_a_step_fits_one_gpu_without_running_layers_twice(config, objective, shape, pretend_cudnn):
    mesh = AbstractMesh((1, 1, 1), ("data", "fsdp", "tensor"))
    weights, base, *data = inputs = abstract_inputs(config, mesh, objective, *shape)

    def backward_pass(weights, *rest):
        loss = loss_of(objective, "cheap")
        return jax.vjp(lambda weights: loss(weights, *rest), weights, has_aux=True)[1]

    traced = jax.jit(backward_pass).trace(*inputs).jaxpr.jaxpr
    made = {var for var in traced.outvars if var.aval.ndim} - set(traced.invars)
    kept = size([var.aval for var in made])
    fused, bfloat16 = config.replace(attention="cudnn"), np.dtype(jnp.bfloat16)
    estimate = shape[0] * memory.row_bytes(fused, bfloat16, shape[1], "cheap")
    estimate += memory.fixed_bytes(fused, bfloat16)
    # The adapter, Adam's two moments, a gradient and their sum; two micro-batches' targets.
    held = size(base) + 5 * size(weights) + 2 * size(data)
    assert 0.5 * estimate < kept < estimate
    assert held + estimate < ONE_GPU
