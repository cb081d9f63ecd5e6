"""Every sampler mode at the real shapes, compiled for H200s. Nothing runs."""

import pytest

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs the cuda extra")

import h200
from h200_sampling import MODES, logit_passes, steps

from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA2_MINI, LLADA_8B, SDAR_8B


def check_memory_and_attention(found):
    for work, _, sized_bytes in found:
        assert work.peak_bytes <= sized_bytes
        assert any(k.kind == "attention" for stage in work.stages for k in stage.kernels)


# Modes are combined, to compile less. With an exact cache a step is one program for all layers.
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LLADA_8B, {"adapter": True, "cfg_scale": 1, "threshold": 0.9, "cache": "prefix"}),
        (LLADA_8B, {"fp8": True}),
        (DREAM_7B, {"top_k": 50, "cache": "dual", "block_length": 32}),
        (DREAM_7B.replace(family_name="qwen2", mask_id=-1, depth=2), {}),
        (SDAR_8B.replace(depth=2), {}),
        (LLADA2_MINI.replace(depth=2), {"threshold": 0.7, "edit_threshold": 0.5}),
    ],
    ids=["prefix", "fp8", "dual", "causal", "sdar", "llada2"],
)
def test_eight_gpus_share_nothing_and_stay_within_their_memory(config, settings):
    found = steps(config, settings, h200.mesh(8), chunk=2)
    check_memory_and_attention(found)
    assert [kernel for work, *_ in found for kernel in work.collectives] == []


@pytest.mark.parametrize(
    ("mode", "most"), [("LLaDA-8B, default cell", 3), ("Dream-7B, default cell", 10)]
)
def test_a_step_on_one_gpu_reads_the_logits_few_times(mode, most):
    found = steps(*MODES[mode], h200.mesh())
    check_memory_and_attention(found)
    assert 2 <= logit_passes(*MODES[mode], found[0]) <= most


def test_a_chunk_of_steps_copies_neither_weights_nor_cache():
    causal = DREAM_7B.replace(family_name="qwen2", mask_id=-1, depth=2)
    one, two = (steps(causal, {}, h200.mesh(), chunk=count)[-1].work for count in (1, 2))
    assert two.seconds < 2.05 * one.seconds
    assert two.peak_bytes < 1.01 * one.peak_bytes


def test_sharded_weights_are_never_gathered_in_a_loop():
    [(work, _, _)] = steps(LLADA_8B, {}, h200.mesh(8, fsdp=8))
    assert work.collectives and not any(kernel.in_loop for kernel in work.collectives)
