"""`Denoiser.run` as one compiled program, beside the engine on the same rows and shape.

python benchmarks/denoiser.py
"""

import functools

import jax
import numpy as np

import dlmjax
from dlmjax.sampling.engine import Engine
from dlmjax.workflows.bench import measure, subjects

ROWS, PROMPT = 4, 168
SETTINGS = {"window": 64, "block_length": 32, "tokens_per_step": 8, "stop_at_end": False}


def compare(name, **settings):
    subject = subjects.random_subject(name, subjects.SHAPES[name], ROWS)
    network, ids = subject.network, np.stack([np.resize(each, PROMPT) for each in subject.prompts])
    # A `Denoiser` reads only these of a model, and these weights have no checkpoint.
    model = dlmjax.Model.__new__(dlmjax.Model)
    model.config, model.sampler_defaults = subject.config, subject.defaults
    denoiser = dlmjax.Denoiser(model, dlmjax.Sampler(**SETTINGS | settings))
    inputs = network, ids, np.full(ROWS, PROMPT), jax.random.key(0)
    engine = Engine(network, subject.mesh, ROWS)
    runs = {
        "Denoiser.run": functools.partial(jax.jit(denoiser.run), *inputs),
        "engine": lambda: list(engine.run(list(ids), [denoiser.sampler], [""] * ROWS)),
    }
    seconds = {way: measure.typical_seconds(run) for way, run in runs.items()}
    print(name, settings, ", ".join(f"{way} {taken:.2f} s" for way, taken in seconds.items()))


if __name__ == "__main__":
    dlmjax.configure()
    compare("llada-small")
    compare("llada-small", cache="dual")
    compare("dream-small")
