"""What training costs the host: CPU time to queue a step, and compile time by depth.

    python benchmarks/host_time.py

The model is so narrow that the devices have nothing to do. Only the calling thread's time counts,
since the other threads stand in for GPUs.
"""

import os
import statistics
import time

import jax
import numpy as np

from dlmjax.models.mesh import make_mesh
from dlmjax.models.weights import build_transformer
from dlmjax.training.batch import Example
from dlmjax.training.recipe import Recipe
from dlmjax.training.trainer import Trainer
from dlmjax.workflows.bench.subjects import LLADA_8B

NARROW = LLADA_8B.replace(
    width=8, heads=1, kv_heads=1, head_size=8, mlp_width=8, vocab_size=16, mask_id=1, end_ids=(0,)
)
ROWS = 8
EXAMPLE = Example(np.arange(2, 8), np.arange(8, 10))


def make_trainer(depth: int, devices: int) -> Trainer:
    mesh, config = make_mesh(jax.devices()[:devices]), NARROW.replace(depth=depth)
    network = build_transformer(config, np.dtype("float32"), mesh, lambda _, shape: np.ones(shape))
    return Trainer(network, mesh, Recipe(steps=100, rank=2, micro_batch_size=ROWS))


def step_ms(trainer: Trainer, micro_batches: int) -> float:
    times = []
    for _ in range(12):
        started = time.thread_time()
        trainer.step([EXAMPLE] * ROWS * micro_batches)
        jax.block_until_ready(trainer.weights)
        times.append(time.thread_time() - started)
    return 1e3 * statistics.median(times)


def first_step_seconds(depth: int) -> float:
    """CPU time over all threads, which is nearly all tracing and compiling."""
    trainer = make_trainer(depth, 1)
    jax.clear_caches()
    started = time.process_time()
    trainer.step([EXAMPLE] * ROWS)
    return time.process_time() - started


def main() -> None:
    # With a deep queue, XLA's CPU collectives deadlock unless there are spare threads.
    os.environ["PJRT_NPROC"] = "32"
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    for depth in (4, 32):
        print(f"first step at {depth} layers: {first_step_seconds(depth):.1f} s")
    for devices in (1, 8):
        trainer = make_trainer(32, devices)
        one, five = step_ms(trainer, 1), step_ms(trainer, 5)
        print(
            f"32 layers on {devices} device(s): {(five - one) / 4:.1f} ms a micro-batch, "
            f"{one:.1f} ms a whole step of one"
        )


if __name__ == "__main__":
    main()
