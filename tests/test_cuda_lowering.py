"""The real shapes lower for CUDA. That needs no GPU, and catches what cuDNN would refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dlmjax.models.weights import abstract_transformer
from dlmjax.sampling import chunks
from dlmjax.sampling.cells import resolve
from dlmjax.sampling.rows import Program, fresh_row
from dlmjax.sampling.sampler import Sampler
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B

ROWS = 32


def lower_for_cuda(config, settings):
    """Two steps of the engine, as StableHLO text."""
    # All layers but the last share one program.
    config = config.replace(attention="cudnn", depth=2)
    cell = resolve(Sampler(**settings), config, config.family.sampler)
    program = Program.of(cell)
    row = fresh_row(cell, config.mask_id)
    rows = jax.tree.map(lambda field: np.stack([field] * ROWS), row)
    lengths = np.full(ROWS, 170, np.int32)
    prompts = chunks.Prompts(np.zeros((ROWS, 176), np.int32), lengths, lengths + 256)
    network = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.bfloat16), abstract_transformer(config)
    )

    def two_steps(network, prompts, rows):
        network = network.with_fp8() if cell.fp8 else network
        if cell.cache or config.family.causal:
            return chunks.run_cached(network, prompts, rows, program, 2, cell.block_length)[0]
        asked = np.tile(np.arange(64), (ROWS, 1)) if program.can_narrow else None
        return chunks.run_exact(network, prompts, rows, program, 2, asked)

    traced = jax.jit(two_steps).trace(network, prompts, rows)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LLADA_8B, {}),
        (LLADA_8B, {"cache": "dual", "threshold": 0.9, "cfg_scale": 1}),
        (LLADA_8B, {"fp8": True}),
        (DREAM_7B, {"block_length": 128}),
        (DREAM_7B, {"top_k": 50}),
        (DREAM_7B, {"block_length": 8, "remasking": "origin", "cache": "prefix"}),
        (DREAM_7B.replace(family_name="qwen2"), {}),
    ],
)
def test_the_engine_lowers_with_fused_attention(config, settings, pretend_cudnn, monkeypatch):
    # Whether a cached row is still busy cannot be read while tracing.
    monkeypatch.setattr(jax, "device_get", lambda value: value is not None or None)
    text = lower_for_cuda(config, settings)
    assert "__cudnn$fmhaSoftmax" in text
    assert "stablehlo.sort" not in text
    assert f"x432x{config.vocab_size}x" not in text, "logits of the whole canvas"
    assert f"{ROWS * 432}x{config.vocab_size}x" not in text, "logits of the whole canvas"
    products = [line for line in text.splitlines() if "dot_general" in line]
    in_fp8 = [line for line in products if line.count("xf8E4M3FN>") == 2]
    assert bool(in_fp8) == ("fp8" in settings)
