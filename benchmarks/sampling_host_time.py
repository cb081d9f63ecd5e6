"""What a sampling step on eight devices costs the host, in each mode and at a GPU's batch size.

    python benchmarks/sampling_host_time.py [WORD]    # only the modes with WORD in their name

The whole engine runs, at the real depth and canvas. The model is so narrow that eight virtual
devices have little to do, and only the calling thread's time counts. Both that and the priced
time of an H200 are means over a whole cycle, with its refills or its first step.
"""

import contextlib
import gc
import os
import sys
import time
from unittest import mock

import h200
import jax
import numpy as np
from h200_sampling import MODES, PROMPT, steps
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
_WARM_CALLS = 4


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
    if has_exact_cache(config):
        chunk = sizing.chunk_steps(real, mesh, rows * cell.block_length)
        owner, name, cycle = slots.SlotPool, "_advance", cell.window // chunk + _WARM_CALLS
        cycle += config.family.is_diffusion * cell.window // cell.block_length // chunk
    else:
        chunk, owner, name, cycle = 1, stages, "_step_rows", cell.block_length if cell.cache else 8
    warm = _WARM_CALLS + cycle * (not has_exact_cache(config))
    step, clock = getattr(owner, name), []

    def timed(*arguments):
        if len(clock) == warm:
            gc.collect()  # what compiling left behind
        clock.append(time.thread_time())
        if len(clock) > warm + cycle:
            raise EnoughStepsError
        return step(*arguments)

    prompts = [np.zeros(PROMPT, np.int32)] * 4 * rows
    with (
        mock.patch.object(owner, name, timed),
        mock.patch.object(sizing, "chunk_steps", lambda *_: chunk),
        contextlib.suppress(EnoughStepsError),
    ):
        list(engine.Engine(network, mesh, rows).run(prompts, [cell], [""] * len(prompts)))
    return 1e3 * (clock[-1] - clock[warm]) / (cycle * chunk), cycle * chunk


def priced_ms(compiled, cycle):
    first, later = compiled[0], compiled[-1]
    filling = first.work.seconds * later.rows / first.rows
    return 1e3 * (filling + (cycle - 1) * later.work.seconds) / cycle


if __name__ == "__main__":
    os.environ["PJRT_NPROC"] = "32"  # a deep queue needs spare threads
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_platforms", "cpu")
    modes = {name: mode for name, mode in MODES.items() if "".join(sys.argv[1:]) in name}
    compiled = {name: steps(*mode, h200.mesh()) for name, mode in modes.items()}
    batch_limits.CPU_LIMITS, engine.merged_if_small = batch_limits.GPU_LIMITS, lambda same: same
    attention._attend_xla = lambda query, *_, **__: query
    mlp.Experts.__call__ = lambda _, x, *__: x
    print(f"{'ms a step':36}{'host':>6}{'priced':>8}")
    for name, mode in modes.items():
        ms, cycle = host_ms(*mode)
        priced = priced_ms(compiled[name], cycle)
        print(f"{name:36}{ms:6.1f}{priced:8.1f}{ms / priced:6.0%}", flush=True)
