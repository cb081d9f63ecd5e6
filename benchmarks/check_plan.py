"""Set `--plan`'s times beside real runs of a LLaDA of width 512 with random weights.

python benchmarks/check_plan.py BBQ_FOLDER UTILITY_FOLDER [STAGE...]
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dlmjax
from dlmjax.evaluation.sweeping import sweep_job
from dlmjax.evaluation.utility.measuring import prepare_utility
from dlmjax.models.checkpoint import Checkpoint
from dlmjax.models.saving import write_model
from dlmjax.models.weights import parameter_shapes
from dlmjax.training.loop import prepare_training
from dlmjax.training.recipe import Recipe
from dlmjax.workflows import planning

SHAPE = {"d_model": 512, "n_layers": 8, "n_heads": 4, "n_kv_heads": 4, "mlp_hidden_size": 1536}


def random_model(folder):
    like = shutil.copytree(
        Path(__file__).parents[1] / "tests" / "fixtures" / "llada-tiny", folder / "like"
    )
    config = json.loads((like / "config.json").read_text()) | SHAPE
    (like / "config.json").unlink()
    (like / "config.json").write_text(json.dumps(config))
    checkpoint, random = Checkpoint(like), np.random.default_rng(0)
    weights = {
        name: random.normal(0, 0.03, shape) + (len(shape) == 1)
        for name, shape in parameter_shapes(checkpoint.config).items()
    }
    write_model(folder / "model", checkpoint, weights, np.dtype("float32"))
    return dlmjax.load(folder / "model")


def stages(model, items, utility):
    """Each stage gives its planned work, and a function that runs it into a folder."""

    def sweep(count, **axes):
        job = sweep_job(model, None, axes | {"stop_at_end": False}, data=items, items=count)
        return planning.sweep_work(job), lambda out: job.run(out, progress=False)

    def mmlu():
        job = prepare_utility(model, "mmlu", utility, 30)
        return planning.utility_work(job)[0], lambda out: job.run(out, progress=False)

    def train(**settings):
        recipe = Recipe(items=200, skew_items=0, lexicon="none", **settings)
        recipe, data = prepare_training(model, recipe, items)
        work = planning.training_work(recipe, data.examples)
        return work, lambda out: dlmjax.train(model, recipe, items, out, progress=False)

    return {
        "sweep": lambda: sweep(12, window=32, block_length=[32], tokens_per_step=[8]),
        "mmlu": mmlu,
        "sft": lambda: train(window=32, steps=3, batch_size=16),
        "dopsd": lambda: train(objective="dopsd", window=16, steps=1, batch_size=4),
    }


def main(bbq, utility, *names):
    with tempfile.TemporaryDirectory() as scratch:
        model = random_model(Path(scratch))
        known = stages(model, dlmjax.load_items(bbq), utility)
        for name in names or known:
            work, run = known[name]()
            plan, times = planning.make_plan([(name, model, [work])]), []
            for attempt in ("cold", "warm"):
                start = time.perf_counter()
                run(Path(scratch, name, attempt))
                times.append(f"{attempt} {time.perf_counter() - start:.1f} s")
            print(f"{name}, {work.amount}: planned {plan.seconds:.1f} s,", ", ".join(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
