"""The priced floor of one layer on an H200 against the size of its batch: the GPU's batch limits.

python benchmarks/batch_sizes.py
"""

import h200
import jax
import numpy as np

import dlmjax
from dlmjax.models.config import Config
from dlmjax.models.transformer import KeyValues
from dlmjax.workflows.bench.subjects import DREAM_7B, LLADA_8B

CANVAS = 424
TOKENS = [512, 1024, 2048, 4096, 8192, 16384]
# The tokens that a step runs of each row. All but the exact step read a cache of the canvas.
STEPS = {"exact": CANVAS, "dual cache, block 32": 32, "dual cache, block 8": 8, "causal": 1}


def microseconds_per_token(config: Config, rows: int, span: int) -> float:
    mesh = h200.mesh()
    # The last layer runs on fewer tokens, so the first of two is priced.
    network = h200.abstract_network(config.replace(depth=2), mesh)
    tokens, lengths, keep = (np.zeros(shape, np.int32) for shape in [(rows, span), rows, (rows, 1)])
    heads = jax.ShapeDtypeStruct((rows, CANVAS, config.kv_heads, config.head_size), "bfloat16")
    cached = {"positions": tokens, "cache": [KeyValues(heads, heads)] * 2} if span < CANVAS else {}
    work = h200.compile_stages(
        mesh,
        lambda network, inputs, cached: network.run(*inputs, **cached, store=bool(cached)),
        network,
        *h200.abstract(((tokens, lengths, keep), cached), mesh),
    )
    layer = next(stage for stage in work.stages if "layer" in stage.name)
    return 1e6 * layer.seconds / (rows * span)


def main() -> None:
    dlmjax.configure()
    print("| µs per token and layer, by tokens in a batch |", " | ".join(map(str, TOKENS)), "|")
    print("|---" * (1 + len(TOKENS)) + "|")
    for name, config in [("LLaDA-8B", LLADA_8B), ("Dream-7B", DREAM_7B)]:
        for step, span in STEPS.items():
            counts = [round(tokens / span) for tokens in TOKENS]
            prices = [
                f"{microseconds_per_token(config, rows, span):.3f}" if rows <= 1024 else ""
                for rows in counts
            ]
            print(f"| {name}, {step} | {' | '.join(prices)} |", flush=True)


if __name__ == "__main__":
    main()
