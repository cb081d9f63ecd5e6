"""An 8B model on one card that is sold as 24 GB, by the memory of its compiled programs."""

import pytest

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs the cuda extra")

import h200
import h200_sampling
import h200_training

from dlmjax.runtime import GPU_MEMORY_FRACTION
from dlmjax.workflows.bench.subjects import LLADA_8B

CARD = 23028 * 2**20  # an A10 or an L4, which have less than an RTX 4090


def test_lora_sft_fits_without_running_layers_twice():
    config, memory = LLADA_8B.replace(attention="cudnn"), GPU_MEMORY_FRACTION * CARD
    shape = h200_training.SHAPES["sft"]._replace(width=256)
    work, rows, sized_bytes = h200_training.step(config, h200.mesh(), shape, memory)
    assert work.peak_bytes <= sized_bytes <= memory
    flops = sum(s.calls * k.runs * k.flops for s in work.stages for k in s.kernels)
    assert flops < 2.2 * rows * shape.width * config.token_flops


def test_a_sweep_fits_even_with_a_cache():
    memory = GPU_MEMORY_FRACTION * CARD
    steps = h200_sampling.steps(LLADA_8B, {"cache": "dual"}, h200.mesh(), memory)
    for work, rows, sized_bytes in steps:
        assert work.peak_bytes <= sized_bytes <= memory and rows >= 8
