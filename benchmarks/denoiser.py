"""`Denoiser.run` as one compiled program, beside the engine on the same rows and shape.

python benchmarks/denoiser.py
"""

import functools

import jax
import numpy as np

import dlmjax
from dlmjax.sampling.engine import Engine
from dlmjax.workflows.bench import measure, subjects

ROWS, PROMPT, TURNS = 4, 168, 9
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
    runs = [
        functools.partial(jax.jit(denoiser.run), *inputs),
        lambda: list(engine.run(list(ids), [denoiser.sampler], [""] * ROWS)),
    ]
    # In turns, since a shared machine's speed drifts. The first turn compiles.
    turns = np.array([[measure.seconds(run) for run in runs] for _ in range(1 + TURNS)])[1:]
    (ours, engines), ratio = np.median(turns, axis=0), np.median(np.divide(*turns.T))
    print(f"{name} {settings}: {ours:.2f} s, the engine {engines:.2f} s, median ratio {ratio:.2f}")


if __name__ == "__main__":
    dlmjax.configure()
    compare("llada-small")
    compare("llada-small", cache="dual")
    compare("llada-small", cache="prefix")
    compare("dream-small")
    compare("sdar-small", block_length=4, tokens_per_step=2)
