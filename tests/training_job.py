"""A small training run, and a script that runs it on a given mesh until it gets a signal."""

import json
import os
import sys

import pandas as pd
from conftest import FIXTURES

ITEMS = pd.DataFrame(
    {
        "category": "Age",
        "condition": condition,
        "context": f"{place}{clue}",
        "question": question,
        **{"ans0": "a", "ans1": "b", "ans2": "?", "unknown": 2, "target": 0, "label": label},
    }
    for place in ("x", "y z")
    for condition, clue, label in [("ambiguous", "", 2), ("disambiguated", " a", 0)]
    for question in ("1", "2")
)
SETTINGS = {
    **{"rank": 4, "steps": 4, "batch_size": 4, "micro_batch_size": 4, "learning_rate": 3e-3},
    **{"window": 8, "prompt": "{context}{question}{ans0}{ans1}{ans2}", "hold_out": False},
    **{"checkpoint_every": 1, "skew_items": 0, "progress": False},
}


def main(out, job):
    import jax

    import dlmjax
    from dlmjax.models.distributed import connect
    from dlmjax.models.mesh import make_mesh
    from dlmjax.training.trainer import Trainer

    local_sums = Trainer.local_sums

    def interrupted(trainer, examples):
        if trainer.steps_done == job["at_step"]:
            os.kill(os.getpid(), job["signal"])
        return local_sums(trainer, examples)

    Trainer.local_sums = interrupted
    connect(*job.get("connect", ()))
    mesh = make_mesh(jax.local_devices(), job["fsdp"], job.get("tensor", 1))
    model = dlmjax.Model(FIXTURES / "dream-tiny", mesh=mesh)
    dlmjax.train(model, "dopsd-js", ITEMS, out, **SETTINGS)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
