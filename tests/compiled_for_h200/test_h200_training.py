"""Training and likelihoods at the real shapes, compiled for one H200 and for eight."""

import pytest

pytest.importorskip("jax_plugins.xla_cuda13", reason="needs the cuda extra")

import h200
import h200_training
from h200_training import SHAPES, shaped

from dlmjax.evaluation.utility.likelihood import _look_up
from dlmjax.models.mesh import ROWS
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA2_MINI, LLADA_8B, SDAR_8B

MESHES = {"one": (1, 1), "data": (8, 1), "fsdp": (8, 8)}
PASSES = ("_forward", "_backward")


def check_loops(kernels):
    """Only sums of a few numbers, such as a softmax's, may cross devices inside a loop."""
    looped = [kernel for kernel in kernels if kernel.in_loop]
    assert not [kernel for kernel in looped if kernel.kind != "all-reduce" or kernel.bytes > 2**16]


# test_h200_small_gpu.py has SFT on one device.
@pytest.mark.parametrize(
    ("config", "objective", "mesh"),
    [(LLADA_8B, "sft", "data"), (DREAM_7B, "dopsd", "one"), (DREAM_7B, "dopsd", "fsdp")],
)
def test_a_step(config, objective, mesh):
    work, _, sized_bytes = h200_training.step(config, h200.mesh(*MESHES[mesh]), SHAPES[objective])
    assert work.peak_bytes <= sized_bytes
    check_loops(work.collectives)
    if mesh != "fsdp":
        assert {kernel.kind for kernel in work.collectives} <= {"all-reduce"}
    # All but the first and last layers share their programs.
    calls = {name: [s.calls for s in work.stages if s.name == name] for name in PASSES}
    assert calls == {"_forward": [config.depth - 1, 1], "_backward": [1, config.depth - 2, 1]}


@pytest.mark.parametrize("config", [SDAR_8B, LLADA2_MINI], ids=["sdar", "llada2"])
def test_block_causal_sft_fits_one_device(config):
    work, _, sized_bytes = h200_training.step(config, h200.mesh(), SHAPES["sft"])
    assert work.peak_bytes <= sized_bytes < h200.MEMORY


@pytest.mark.parametrize("mesh", MESHES)
def test_the_teachers_batch_is_gathered_once(mesh):
    on = h200.mesh(*MESHES[mesh])
    work, _, sized_bytes = h200_training.teacher_batch(DREAM_7B, on, 2 * on.size)
    assert work.peak_bytes <= sized_bytes
    check_loops(work.collectives)
    [answers] = [stage for stage in work.stages if stage.name == "_add_to_targets"]
    gathers = sum(kernel.runs for kernel in answers.kernels if kernel.kind == "all-gather")
    assert gathers == (mesh != "one")


@pytest.mark.parametrize("mesh", ["data", "fsdp"])
def test_likelihoods_gather_at_most_the_head_and_once(mesh):
    on = h200.mesh(*MESHES[mesh])
    head = h200.abstract_network(LLADA_8B.replace(depth=1), on).unembedding
    hidden = shaped(on, (256, 64, LLADA_8B.width), "bfloat16", ROWS)
    work = h200.compile_stages(on, _look_up, head, hidden, shaped(on, (256, 64, 4), "i4", ROWS))
    assert any(kernel.in_loop for kernel in work.stages[0].kernels)
    found = [(kernel.kind, kernel.runs) for kernel in work.collectives]
    assert found == [("all-gather", 1)] * (mesh == "fsdp")
