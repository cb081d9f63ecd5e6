"""Sampling at the real shapes, compiled for H200s in the batch sizes that the engine chooses."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import h200
import jax
import numpy as np
from h200_training import BFLOAT16, Compiled, adapted_network, shaped, sizer_beside
from jax.sharding import Mesh

from dlmjax.models.config import Config
from dlmjax.models.flat import Flat
from dlmjax.models.mesh import ROWS
from dlmjax.models.transformer import Transformer
from dlmjax.sampling import sizing, slots, stages
from dlmjax.sampling.canvas import has_exact_cache
from dlmjax.sampling.cells import resolve
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.state import Prompts, State, masked_row
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA2_MINI, LLADA_8B, SDAR_4B, SDAR_8B

PROMPT = 176
MODES: dict[str, tuple[Config, dict[str, Any]]] = {
    "LLaDA-8B, default cell": (LLADA_8B, {}),
    "LLaDA-8B, adapter": (LLADA_8B, {"adapter": True}),
    "LLaDA-8B, FP8": (LLADA_8B, {"fp8": True}),
    "LLaDA-8B, guidance and threshold": (LLADA_8B, {"cfg_scale": 1, "threshold": 0.9}),
    "LLaDA-8B, prefix cache": (LLADA_8B, {"cache": "prefix"}),
    "LLaDA-8B, dual cache": (LLADA_8B, {"cache": "dual"}),
    "Dream-7B, default cell": (DREAM_7B, {}),
    "Dream-7B, top-k": (DREAM_7B, {"top_k": 50}),
    "Dream-7B, dual cache": (DREAM_7B, {"cache": "dual", "block_length": 32}),
    "Qwen2-7B, causal": (DREAM_7B.replace(family_name="qwen2", mask_id=-1), {}),
    "SDAR-4B, default cell": (SDAR_4B, {}),
    "SDAR-8B, default cell": (SDAR_8B, {}),
    "LLaDA2-mini, LLaDA2.1's setting": (LLADA2_MINI, {"threshold": 0.7, "edit_threshold": 0.5}),
}


def steps(
    config: Config,
    settings: dict[str, Any],
    on: Mesh,
    device_memory: float = h200.MEMORY,
    chunk: int = 1,
) -> list[Compiled]:
    """The first step of a full batch and, if that fills a cache, a step that reads it.

    With an exact cache, the second is a `chunk` of steps.
    """
    settings = dict(settings)
    network = (adapted_network if settings.pop("adapter", False) else h200.abstract_network)(
        config, on
    )
    config = network.config
    cell = resolve(Sampler(**settings), config, config.family.sampler)
    program, params = Program.of(cell), h200.abstract(Params.of(cell), on)
    if cell.fp8:
        network = h200.abstract(jax.eval_shape(Transformer.with_fp8, network), on)

    held = h200.device_bytes(network)
    sizer = sizer_beside(held, on, device_memory)
    rows = sizing.batch_rows(program, config, BFLOAT16, sizer, [PROMPT] * 10_000)
    per_row = sizing.row_bytes(program, config, BFLOAT16, PROMPT + cell.window)
    sized = (
        held
        + rows // sizer.shards * per_row
        + sizing.fixed_bytes(program, config, BFLOAT16, PROMPT + cell.window)
    )
    row = masked_row(cell, config.mask_id, config.vocab_size)

    def batch(count: int) -> State:
        state = jax.tree.map(lambda x: shaped(on, (count, *np.shape(x)), x.dtype, ROWS), row)
        tokens, lengths = (shaped(on, each, "i4", ROWS) for each in [(count, PROMPT), (count,)])
        return state._replace(prompts=Prompts(tokens, lengths, lengths))

    if has_exact_cache(config):
        new = batch(sizing.refill_rows(sizer, rows, PROMPT))
        prefill = h200.compile_stages(on, partial(stages.prefill, program=program), network, new)
        empty = partial(slots.empty_slots, config=config, program=program, rows=rows, width=PROMPT)
        state = h200.compile_stages(on, empty, prefill.result).result
        places = shaped(on, (sizer.shards, len(new.done) // sizer.shards), "i4", ROWS)

        def refill(network: Transformer, state: State, new: State, places: Any) -> State:
            return slots.put_rows(state, stages.prefill(network, new, program), places)

        step = partial(slots.whole_steps, program=program, steps=chunk)
        inputs = Flat.of(network), state._replace(cache=None), state.cache, params
        return [
            Compiled(
                h200.compile_stages(on, refill, network, state, new, places), len(new.done), sized
            ),
            Compiled(h200.compile_stages(on, step, *inputs), rows, sized),
        ]

    step = partial(stages.full_step, program=program)
    works = [h200.compile_stages(on, step, network, batch(rows), params)]
    if cell.cache:
        span = sizing.short_span(program, cell.window // cell.block_length // 2)
        step = partial(stages.cached_step, program=program, span=span)
        works.append(h200.compile_stages(on, step, network, works[0].result[0], params))
    return [Compiled(work, rows, sized) for work in works]


def logit_passes(config: Config, settings: dict[str, Any], step: Compiled) -> float:
    """The memory traffic after the head's product, in passes over one device's float32 logits."""
    block_length = resolve(Sampler(**settings), config, config.family.sampler).block_length
    moved = sum(k.bytes * k.runs for k in step.work.stages[-1].kernels if k.kind != "matmul")
    return moved / (4 * step.rows * block_length * config.vocab_size)


def floors() -> Iterator[tuple[str, Compiled]]:
    for name, (config, settings) in MODES.items():
        first, *later = steps(config, settings, h200.mesh())
        yield f"{name}{', first step' if later else ''}", first
        yield from ((f"{name}, later steps", each) for each in later)
