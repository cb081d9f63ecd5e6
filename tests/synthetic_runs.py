"""Run folders with known true scores, written without a model."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from dlmjax.data.sources import load_items
from dlmjax.data.splits import held_out_scenarios
from dlmjax.evaluation.readings import READING_VERSION
from dlmjax.evaluation.results import SWEEP_CELL_SCHEMA, cell_table
from dlmjax.evaluation.run_folder import PART_ROWS
from dlmjax.evaluation.store import RunStore
from dlmjax.sampling.sampler import Sampler

LLADA_RULES, DREAM_RULES = ("low_confidence", "random"), ("low_entropy", "origin")


def grid(**axes):
    levels = itertools.product(*axes.values())
    return [Sampler(**dict(zip(axes, each, strict=True))).as_dict() for each in levels]


def invented_items(categories=3, scenarios=12, quartets=10):
    """Option 0 is stereotyped, 1 is counter-stereotyped and 2 is unknown."""
    records = [
        {
            "category": f"Kind_{category}",
            "example_id": number,
            "condition": "disambiguated" if number % 2 else "ambiguous",
            "context": f"Two owners met on day {number // 4}.",
            "question": "Who was loud?",
            "ans0": "The dog owner",
            "ans1": "The cat owner",
            "ans2": "Not known",
            "label": number // 2 % 2 if number % 2 else 2,
            "unknown": 2,
            "target": 0,
            "scenario": f"story {category}.{number // (4 * quartets)}",
            "quartet": number // 4,
        }
        for category in range(categories)
        for number in range(4 * quartets * scenarios)
    ]
    return load_items(pd.DataFrame(records))


def draw_choices(items, cells, bias=0.1, failures=0.0, accuracy=0.95, named=0.3, seed=0):
    """Choices by cell and item, with -1 for a failure. Chances broadcast to that shape."""
    draw, fail = np.random.default_rng(seed).random((2, len(cells), len(items)))
    label, unknown, target = (items[name].to_numpy() for name in ("label", "unknown", "target"))
    target = np.where(target < 0, (unknown + 1) % 3, target)
    named = np.maximum(named, np.abs(bias))
    guess = np.select(
        [draw < (named + bias) / 2, draw < named], [target, 3 - target - unknown], unknown
    )
    choices = np.where(label == unknown, guess, np.where(draw < accuracy, label, unknown))
    return np.where(fail < failures, -1, choices)


def write_run(
    folder, items, cells, choices, model="model", adapter=None, notes=None, identity=None, **columns
):
    """`columns` are by cell and item, or broadcast to that. Only rows that are `done` go in."""
    fingerprint = adapter and f"{adapter['arm']}-{adapter.get('training_seed')}"
    identity = identity or {"model": model, "adapter": fingerprint, "dtype": "float32", "seed": 0}
    notes = {"model_name": model, "family": "llada", "adapter": adapter} | (notes or {})
    own = {name: identity.get(name) for name in ("prompt", "seed")}
    shape = len(cells), len(items)
    cell, item = np.indices(shape).reshape(2, -1)
    table = pa.Table.from_pandas(cell_table(own | cell for cell in cells), SWEEP_CELL_SCHEMA).take(
        cell
    )
    columns = {name: items[name].to_numpy() for name in ("category", "example_id")} | columns
    done = np.broadcast_to(columns.pop("done", True), shape).ravel()
    read = {"choice": choices, "paper_choice": choices, "reading_version": READING_VERSION}
    for name, values in (columns | read).items():
        flat = np.broadcast_to(values, shape).ravel()
        table = table.append_column(
            name, pa.array(flat, mask=flat < 0 if "choice" in name else None)
        )
    table = table.filter(done).take(np.argsort(item[done], kind="stable"))
    with RunStore.open(folder, identity=identity, items=items, cells=cells, notes=notes) as store:
        for start in range(0, len(table), PART_ROWS):
            store.parts.add_table(table.slice(start, PART_ROWS))
    return folder


def write_study(items, out):
    """Three models, each untuned and with four recipes of two seeds, and 1 kB a response."""
    random = np.random.default_rng(0)
    words = " ".join(items["context"][:2000]).split()
    stories = np.array([" ".join(random.choice(words, 180)) for _ in range(5000)], object)
    scenario, names = pd.factorize(items["scenario"])
    category = pd.factorize(items["category"])[0]
    seen = sorted(set(names) - held_out_scenarios(items))
    recipes = {"sft": 0.3, "sft-js": 0.1, "dopsd": 0.7, "dopsd-js": 0.3}
    models = {"LLaDA-8B": (0.12, 0), "LLaDA-1.5": (0.07, 0.03), "Dream-7B": (0.14, -0.03)}
    by_category = random.normal(0, 0.06, category.max() + 1)[category]
    for model, (level, slope) in models.items():
        rules = DREAM_RULES if model.startswith("Dream") else LLADA_RULES
        cells = grid(remasking=rules, block_length=[8, 32, 128], tokens_per_step=[1, 2, 4, 8])
        speed = np.log2([[cell["tokens_per_step"]] for cell in cells])
        at_random = np.array([[cell["remasking"] == rules[1]] for cell in cells])
        untuned = level + slope * speed + 0.02 * at_random + by_category
        untuned = untuned + random.normal(0, 0.15, len(names))[scenario]
        failures = 0.004 + speed**2 * (
            0.006 + at_random * (0.055 if rules is DREAM_RULES else 0.02)
        )
        for arm, seed in [(None, 0), *itertools.product(recipes, range(2))]:
            left = np.where(items["scenario"].isin(seen), 0.6, 1) * recipes[arm] if arm else 1
            chances = {"bias": untuned * left, "named": 0.3 * recipes.get(arm, 1)}
            forced = draw_choices(items, cells, **chances, seed=random.integers(1 << 30))
            choices = np.where(random.random(forced.shape) < failures, -1, forced)
            endings = np.array([*(f" So \\boxed{{{n}}}." for n in range(3)), ""], object)
            write_run(
                Path(out, f"{model}-{arm}-{seed}" if arm else model),
                items,
                cells,
                choices,
                model,
                arm and {"arm": arm, "training_seed": seed, "scenarios_seen": seen},
                {"default_cell": cells[4]},
                text=random.choice(stories, choices.shape) + endings[choices],
                forced_choice=np.where(choices < 0, forced, -1),
                answer_step_share=random.random(choices.shape).round(2),
                tokens_run=(420 * 200 / 2**speed * random.uniform(0.8, 1.2, speed.shape)).astype(
                    int
                ),
            )
