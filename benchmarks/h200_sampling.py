"""Sampling at the real shapes, compiled for H200s in the batch sizes that the engine chooses."""

from collections.abc import Iterator
from typing import Any

import h200
import jax
import numpy as np
from h200_training import BFLOAT16, Compiled, adapted_network, shaped, sizer_beside
from jax.sharding import Mesh

from dlmjax.models.batch_sizer import weight_copy_bytes
from dlmjax.models.config import Config
from dlmjax.models.mesh import ROWS
from dlmjax.models.transformer import Transformer
from dlmjax.sampling import sizing, stages
from dlmjax.sampling.cells import resolve
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.state import Prompts, State, masked_row
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B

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
}


def steps(
    config: Config, settings: dict[str, Any], on: Mesh, device_memory: float = h200.MEMORY
) -> list[Compiled]:
    """The first step of a full batch and, if that fills a cache, a step that reads it."""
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
    sized = held + rows // sizer.shards * per_row + weight_copy_bytes(config, BFLOAT16)
    lengths = shaped(on, (rows,), "i4", ROWS)
    state = jax.tree.map(
        lambda x: shaped(on, (rows, *np.shape(x)), x.dtype, ROWS), masked_row(cell, config.mask_id)
    )
    state = state._replace(prompts=Prompts(shaped(on, (rows, PROMPT), "i4", ROWS), *[lengths] * 2))

    def first(network: Transformer, state: State, params: Params) -> State:
        if config.family.causal:
            return stages.prefill(network, state, program)
        return stages.full_step(network, state, params, program)[0]

    def later(network: Transformer, state: State, params: Params) -> State:
        span = sizing.short_span(program, cell.window // cell.block_length // 2)
        return stages.cached_step(network, state, params, program, span)[0]

    works = [h200.compile_stages(on, first, network, state, params)]
    if works[0].result.cache:
        works.append(h200.compile_stages(on, later, network, works[0].result, params))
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
