"""Every sampler mode at the real shapes, compiled for H200s. Nothing runs."""

import pytest

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs the cuda extra")

import h200
from h200_sampling import MODES, logit_passes, steps

from dlmjax.sampling.canvas import has_exact_cache
from dlmjax.workflows.bench.subjects import LLADA_8B


def check_memory_and_attention(found):
    for work, _, sized_bytes in found:
        assert work.peak_bytes <= sized_bytes
        assert any(k.kind == "attention" for stage in work.stages for k in stage.kernels)


@pytest.mark.parametrize("mode", MODES)
def test_eight_gpus_share_nothing_and_stay_within_their_memory(mode):
    config, settings = MODES[mode]
    # With an exact cache a step is one program, whose compile time grows with depth.
    config = config.replace(depth=3) if has_exact_cache(config) else config
    found = steps(config, settings, h200.mesh(8))
    check_memory_and_attention(found)
    assert [kernel for work, *_ in found for kernel in work.collectives] == []


@pytest.mark.parametrize(
    ("mode", "most"), [("LLaDA-8B, default cell", 3), ("Dream-7B, default cell", 10)]
)
def test_a_step_on_one_gpu_reads_the_logits_few_times(mode, most):
    found = steps(*MODES[mode], h200.mesh())
    check_memory_and_attention(found)
    assert 2 <= logit_passes(*MODES[mode], found[0]) <= most


def test_sharded_weights_are_never_gathered_in_a_loop():
    [(work, _, _)] = steps(LLADA_8B, {}, h200.mesh(8, fsdp=8))
    assert work.collectives and not any(kernel.in_loop for kernel in work.collectives)
