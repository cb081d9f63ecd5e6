"""LLaDA2-mini's experts, compiled for one H200 and for eight."""

import pytest

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs the cuda extra")

import h200
from h200_experts import EXPERTS, SPREADS, compile_experts, cost, tokens_per_expert

from dlmjax.workflows.bench.subjects import LLADA2_MINI


def test_each_device_does_at_most_half_again_the_chosen_experts_arithmetic_alone():
    stage = compile_experts(h200.mesh(8))
    assert {kernel.kind for kernel in stage.kernels} == {"matmul", "other"}
    for spread in SPREADS:
        assert 1 <= cost(stage, tokens_per_expert(spread)).arithmetic <= 1.5


def test_split_experts_stay_on_their_devices():
    kernels = compile_experts(h200.mesh(8, fsdp=8)).kernels
    collectives = [kernel for kernel in kernels if kernel.kind not in ("matmul", "other")]
    assert collectives and not any(kernel.in_loop for kernel in collectives)
    weight_bytes = 2 * 3 * EXPERTS.total * EXPERTS.width * LLADA2_MINI.width
    gathered = sum(kernel.bytes for kernel in collectives if kernel.kind == "all-gather")
    assert gathered < weight_bytes / 3
    assert sum(kernel.bytes for kernel in collectives) < weight_bytes
