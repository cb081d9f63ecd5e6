"""`--plan`: the work of a sweep or a study, with its time and memory, from no weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd
from rich.console import Group
from rich.text import Text

from dlmjax.evaluation.sweep_job import SweepJob
from dlmjax.models.model import Model
from dlmjax.sampling.sampler import Sampler
from dlmjax.settings import Positive, validate
from dlmjax.terminal import TextTable, printable
from dlmjax.training.batch import Example
from dlmjax.training.recipe import Recipe
from dlmjax.workflows import plan_costs
from dlmjax.workflows.plan_machine import Machine, machine_for
lazy from dlmjax.evaluation.utility.job import UtilityJob

EFFICIENCY = 0.8
"""The share of a machine's full rates that a run is taken to reach."""


class Work(NamedTuple):
    stage: str
    amount: str
    cost: Callable[[Machine], plan_costs.Cost]


@dataclasses.dataclass(frozen=True)
class Plan:
    """`table` has a row per job and stage, with its `seconds` and its `gib` on one device."""

    table: pd.DataFrame
    notes: list[str]

    @property
    def seconds(self) -> float:
        return float(self.table["seconds"].sum())

    def __rich__(self) -> Group:
        figures = {
            "time": self.table["seconds"].map(_duration).tolist(),
            "GiB": self.table["gib"].map("{:.1f}".format).tolist(),
        }
        table = TextTable(self.table[["job", "stage", "work"]].to_dict("list"), figures)
        return Group(table, "", *(Text(printable(note)) for note in self.notes))


def make_plan(jobs: Sequence[tuple[str, Model, list[Work]]], tflops: float | None = None) -> Plan:
    """`tflops` is the matmul rate of all devices together; by default it is measured here."""
    validate("tflops", tflops, Positive | None)
    # The jobs of a study share their machine, and most of their work.
    machine_of = functools.cache(functools.partial(machine_for, tflops=tflops))
    cost_of = functools.cache(lambda work, machine: work.cost(machine))
    rows, machines, too_small = [], {}, []
    for name, model, works in jobs:
        machine = machines[model] = machine_of(model)
        for work in works:
            cost = cost_of(work, machine)
            held = machine.weight_bytes + cost.memory
            too_small += [machine.memory] * (held > machine.memory)
            figures = cost.flops, cost.seconds / EFFICIENCY, held / 2**30
            rows.append((name, work.stage, work.amount, *figures))
    table = pd.DataFrame(rows, columns=["job", "stage", "work", "flops", "seconds", "gib"])

    total = f"About {_duration(table['seconds'].sum())}"
    if len(jobs) > 1:
        longest = table.groupby("job")["seconds"].sum().max()
        total += f" for {len(jobs)} jobs, the longest {_duration(longest)}"
    devices = " and ".join(dict.fromkeys(machine.description for machine in machines.values()))
    notes = [
        f"{total}, on {devices}.",
        "That is from the start, with every response filling its window. Loading and compiling "
        "come on top.",
    ]
    if too_small:
        notes.append(f"This needs more than the {min(too_small) / 2**30:.1f} GiB of a device.")
    return Plan(table, notes)


def sweep_work(job: SweepJob, batch_size: int | None = None) -> Work:
    def cost(machine: Machine) -> plan_costs.Cost:
        parts = []
        for each in job.promptings:
            lengths = [len(prompt) for prompt in each.prompts]
            parts.append(plan_costs.generating(machine, lengths, each.fit(job.cells), batch_size))
        return plan_costs.total(parts).times(len(job.seeds))

    amount = f"{len(job.items):,} items × {_cells(job.cells)}"
    for name, count in {"prompts": len(job.promptings), "seeds": len(job.seeds)}.items():
        amount += f" × {count} {name}" * (count > 1)
    return Work("sweep", amount, cost)


def utility_work(job: UtilityJob) -> list[Work]:
    works = []
    for task in job.tasks:
        encoded = [each for question in task.encoded for each in question]
        name, amount = task.name, f"{len(task.questions):,} questions"
        if task.cells:
            amount += f" × {_cells(task.cells)}"
            lengths = [len(prompt) for prompt in encoded]
            works.append(_work(name, amount, plan_costs.generating, lengths, task.cells))
        else:
            pairs = [pair for request in encoded for pair in request]
            works.append(_work(name, amount, plan_costs.scoring, pairs, task.options["samples"]))
    return works


def training_work(recipe: Recipe, examples: Sequence[Example]) -> Work:
    prompts = [len(example.prompt) for example in examples]
    longest = max(len(example.response) for example in examples)
    answer = recipe.window if recipe.objective_fn.fills_window else longest
    amount = f"{recipe.steps:,} steps of {recipe.batch_size}"
    return _work("train", amount, plan_costs.training, recipe, prompts, answer)


def _work(stage: str, amount: str, cost: Callable[..., plan_costs.Cost], *what: object) -> Work:
    return Work(stage, amount, lambda machine: cost(machine, *what))


def _cells(cells: Sequence[Sampler]) -> str:
    return f"{len(cells)} cell" + "s" * (len(cells) > 1)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
