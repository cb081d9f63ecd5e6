"""What a sampling step on eight devices costs the host, in each mode and at a GPU's batch size.

    python benchmarks/sampling_host_time.py

The whole engine runs, at the real depth and canvas. The model is so narrow that eight virtual
devices have little to do, and only the calling thread's time counts.
"""

import contextlib
import os
import time
from unittest import mock

import jax
import numpy as np
from h200_sampling import MODES, PROMPT
from h200_training import BFLOAT16

from dlmjax.models import attention, batch_limits, batch_sizer, lora, mlp
from dlmjax.models.mesh import make_mesh
from dlmjax.models.transformer import PROJECTIONS
from dlmjax.models.weights import build_transformer
from dlmjax.sampling import engine, sizing, slots, stages
from dlmjax.sampling.canvas import has_exact_cache
from dlmjax.sampling.cells import resolve
from dlmjax.sampling.program import Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.workflows.plan_machine import H200_MEMORY

NARROW = dict.fromkeys(["width", "head_size", "mlp_width"], 2) | {"heads": 1, "kv_heads": 1}
TOKENS = {"vocab_size": 16, "mask_id": 15, "end_ids": (14,)}


class EnoughStepsError(Exception):
    pass


def host_ms(config, settings):
    settings, mesh = dict(settings), make_mesh(jax.devices())
    has_adapter = settings.pop("adapter", False)
    cell = resolve(Sampler(stop_at_end=False, **settings), config, config.family.sampler)
    sizer = batch_sizer.BatchSizer(batch_limits.GPU_LIMITS, 8, 0.7 * H200_MEMORY)
    real = config.replace(attention="cudnn")
    rows = sizing.batch_rows(Program.of(cell), real, BFLOAT16, sizer, [PROMPT] * 10_000)
    narrow = config.replace(**NARROW, **TOKENS)
    network = build_transformer(narrow, np.dtype("float32"), mesh, lambda _, shape: np.ones(shape))
    if has_adapter:
        tensors = lora.initial_lora(lora.lora_shapes(narrow, 1, PROJECTIONS), 0)
        network = lora.with_lora(network, tensors, 1, mesh)

    # A whole cycle, so that gathering and refilling rows is counted: a response, a block or a step.
    is_resident = has_exact_cache(config)
    cycle = cell.window * (1 + config.family.is_diffusion) if is_resident else cell.block_length
    cycle = cycle if is_resident or cell.cache else 8
    owner, name = (slots.SlotPool, "_step") if is_resident else (stages, "_step_rows")
    step, clock = getattr(owner, name), []

    def timed(*arguments):
        clock.append(time.thread_time())
        if len(clock) > 2 * cycle + 4:
            raise EnoughStepsError
        return step(*arguments)

    prompts = [np.zeros(PROMPT, np.int32)] * 4 * rows
    with (
        mock.patch.object(owner, name, timed),
        mock.patch.object(sizing, "chunk_steps", lambda *_: 1),
        contextlib.suppress(EnoughStepsError),
    ):
        list(engine.Engine(network, mesh, rows).run(prompts, [cell], [""] * len(prompts)))
    return rows, 1e3 * (clock[-1] - clock[-1 - cycle]) / cycle


if __name__ == "__main__":
    os.environ["PJRT_NPROC"] = "32"  # a deep queue needs spare threads
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_platforms", "cpu")
    batch_limits.CPU_LIMITS, engine.merged_if_small = batch_limits.GPU_LIMITS, lambda same: same
    attention._attend_xla = lambda query, *_, **__: query
    mlp.Experts.__call__ = lambda _, x, *__: x
    for mode, (config, settings) in MODES.items():
        rows, ms = host_ms(config, settings)
        print(f"{mode:36}{rows // 8:5} rows a device{ms:8.1f} ms a step", flush=True)
