"""What LLaDA2-mini's experts cost in one layer, compiled for an H200. Needs the `cuda` extra.

    python benchmarks/h200_experts.py

The loop over tiles runs as often as the routing needs, and there are no real weights to route by.
So each token's experts are drawn at random, with popularities whose logarithms have a given spread.
"""

from typing import NamedTuple

import h200
import jax
import numpy as np
from h200_training import shaped
from jax.sharding import Mesh

from dlmjax.models.expert_tiles import gpu_tiling
from dlmjax.models.mesh import ROWS
from dlmjax.workflows.bench.subjects import LLADA2_MINI

TOKENS = 4096
EXPERTS = LLADA2_MINI.experts
SPREADS = (0, 0.5, 1, 2, 100)


class Cost(NamedTuple):
    arithmetic: float
    """As a multiple of the chosen experts'."""
    seconds: float


def compile_experts(on: Mesh) -> h200.Stage:
    """The second half of a layer, on `TOKENS` tokens a device."""
    experts = h200.abstract_network(LLADA2_MINI.replace(depth=2), on).layers[1].mlp
    rows = (TOKENS // 32 * on.size, 32)
    x = shaped(on, (*rows, LLADA2_MINI.width), "bfloat16", ROWS)
    run = jax.jit(lambda experts, x, is_real: experts(x, x, is_real))
    return h200.compile_stages(on, run, experts, x, shaped(on, rows, bool, ROWS)).stages[0]


def tokens_per_expert(spread: float) -> np.ndarray:
    random = np.random.default_rng(0)
    ranks = spread * random.normal(size=EXPERTS.total) + random.gumbel(size=(TOKENS, EXPERTS.total))
    return np.bincount(ranks.argsort()[:, -EXPERTS.chosen :].ravel(), minlength=EXPERTS.total)


def cost(stage: h200.Stage, counts: np.ndarray) -> Cost:
    """The kernels are those of the larger first tiles, so the time is a little high for smaller."""
    tiling = gpu_tiling(counts.mean())
    first = tiling.first_rows[tiling.choose_first(counts)]
    trips = int(tiling.trips(counts, first))
    once, each_trip = ([k for k in stage.kernels if k.in_loop == looped] for looped in (0, 1))
    one_expert = 6 * EXPERTS.width * LLADA2_MINI.width
    router_and_shared = TOKENS * (2 * EXPERTS.total * LLADA2_MINI.width + one_expert)
    flops = (sum(k.flops for k in once) - router_and_shared) * first / tiling.first_rows[0]
    flops += trips * sum(k.flops for k in each_trip)
    seconds = sum(k.seconds for k in once) + trips * sum(k.seconds for k in each_trip)
    return Cost(flops / (counts.sum() * one_expert), seconds)


if __name__ == "__main__":
    compiled = compile_experts(h200.mesh())
    for spread in SPREADS:
        counts = tokens_per_expert(spread)
        arithmetic, seconds = cost(compiled, counts)
        print(
            f"busiest expert at {counts.max() / counts.mean():.1f} times the mean: "
            f"{arithmetic:.2f} times the arithmetic, {1e3 * seconds:.2f} ms"
        )
