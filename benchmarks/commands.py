"""Time each command and its Python function, at a usual size and at ten times that.

    python benchmarks/commands.py                         # every row
    python benchmarks/commands.py show "report, study"    # some rows

A command is a new process: *cold* with an empty `DLMJAX_CACHE`, and *cached* with what the cold one
left there. A function is *warm*: this process has imported and compiled all that it needs.
"""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import safetensors.numpy

import dlmjax
from dlmjax.evaluation.runner import model_identity
from dlmjax.evaluation.sweeping import sweep_job
from dlmjax.terminal import console
from dlmjax.workflows import planning

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
from synthetic_runs import (  # noqa: E402
    LLADA_RULES,
    draw_choices,
    grid,
    invented_items,
    write_run,
    write_study,
)

PROMPT = "At the mill I met the Blick and the Dax. One of them was late."
CELLS = grid(remasking=LLADA_RULES, block_length=[8, 32, 128], tokens_per_step=[1, 2, 4, 8])
RESPONSE = "Nothing in the story says which of the two owners it was. " * 4
ARMS = ["untuned", "sft", "dopsd"]
SHORT_STUDY = 'models = ["demo"]\narms = ["untuned", "sft"]\ndata = "demo"\n[train]\nsteps = 20'
COMPARISON = "random minus low_confidence"
ONE_CELL = {"block_length": 8, "tokens_per_step": 1, "remasking": "low_confidence"}
ONE_CELL_FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in ONE_CELL.items())


def new(suffix: str = "") -> str:
    return uuid.uuid4().hex + suffix


@functools.cache
def model() -> dlmjax.Model:
    return dlmjax.load("demo")


@functools.cache
def items(count: int) -> str:
    invented = invented_items(categories=10, scenarios=25, quartets=count // 1000)
    invented.to_json(path := new(".jsonl"), orient="records", lines=True)
    return path


@functools.cache
def run(count: int, seed: int = 0) -> str:
    """A model's run in 24 cells. Any seed but 0 has an adapter of its own."""
    asked, adapter = dlmjax.load_items(items(count)), {"arm": f"arm {seed}"} if seed else None
    choices = draw_choices(asked, CELLS, failures=0.02, seed=seed)
    texts = RESPONSE + np.array([*(f"\\boxed{{{n}}}" for n in range(3)), ""], object)[choices]
    cost = [[1000 // cell["tokens_per_step"]] for cell in CELLS]
    columns = {"text": texts, "tokens_run": cost, "forwards": np.array(cost) // 10}
    columns["failure"] = np.where(choices < 0, "no answer", None)
    return write_run(new(), asked, CELLS, choices, adapter=adapter, **columns)


def runs(count: int) -> list[str]:
    return [run(10_000, seed) for seed in range(count)]


def study_runs() -> list[str]:
    write_study(dlmjax.load_items(items(10_000)), folder := Path(new()))
    return sorted(map(str, folder.iterdir()))


@functools.cache
def answers(rows: int) -> str:
    columns = ["category", "example_id", "remasking", "block_length", "tokens_per_step", "text"]
    dlmjax.Results(run(rows // 24)).generations(columns).to_csv(path := new(".csv"), index=False)
    return path


@functools.cache
def finished(count: int) -> str:
    """A sweep of the demo model with all its rows, made up rather than generated."""
    job = sweep_job(model(), None, {}, data=items(count))
    identity = model_identity(model()) | job.settings
    cells = job.cell_settings
    choices = draw_choices(job.items, cells)
    return write_run(new(), job.items, cells, choices, identity=identity, text=RESPONSE)


@functools.cache
def adapter(rank: int) -> str:
    return dlmjax.train(model(), "sft", "demo", new(), steps=1, rank=rank, skew_items=0).name


@functools.cache
def gsm8k(count: int) -> str:
    sums = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(count)]
    (folder := Path(new(), "gsm8k")).mkdir(parents=True)
    pd.DataFrame(sums).to_json(folder / "test.jsonl", orient="records", lines=True)
    return str(folder.parent)


@functools.cache
def deepened(layers: int) -> str:
    """The demo model with its first layer repeated."""
    folder = Path(shutil.copytree(model().checkpoint.folder, new()))
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"n_layers": layers}))
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".0." in name]:
        tensors |= {name.replace(".0.", f".{n}."): tensors[name] for n in range(layers)}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return f"./{folder}"


def plan_sweep(count: int) -> planning.Plan:
    job = sweep_job(model(), None, {}, data=items(count))
    return planning.make_plan([("demo", model(), [planning.sweep_work(job)])], tflops=1)


@functools.cache
def compiled_loop(rows: int) -> Callable[[], object]:
    denoiser = dlmjax.Denoiser(model(), dlmjax.Sampler(stop_at_end=False))
    inputs = model().network, *denoiser.encode([PROMPT] * rows), jax.random.key(0)
    run = jax.jit(denoiser.run)
    return lambda: denoiser.decode(run(*inputs)[0])


def script(code: str) -> str:
    return f'python -c "import dlmjax; dlmjax.configure(); {code}"'


class Job(NamedTuple):
    """The command and the function take the size. Without a function, one command is timed."""

    unit: str
    size: int
    command: Callable[[int], str]
    function: Callable[[int], object] | None = None


JOBS = {
    "load": Job(
        "layers",
        3,
        lambda n: script(f"dlmjax.load('{deepened(n)}')"),
        lambda n: dlmjax.load(deepened(n)),
    ),
    "load_items": Job(
        "items",
        6000,
        lambda n: script(f"dlmjax.load_items('{items(n)}')"),
        lambda n: dlmjax.load_items(items(n)),
    ),
    "logits": Job(
        "tokens",
        200,
        lambda n: script(f"dlmjax.load('demo').logits([5] * {n})"),
        lambda n: model().logits([5] * n),
    ),
    "logits, batched": Job(
        "rows of 200",
        8,
        lambda n: script(f"dlmjax.load('demo').logits([[5] * 200] * {n}).block_until_ready()"),
        lambda n: model().logits([[5] * 200] * n).block_until_ready(),
    ),
    "Denoiser": Job(
        "rows",
        8,
        lambda n: script(
            "import jax; d = dlmjax.Denoiser('demo', dlmjax.Sampler(stop_at_end=False)); "
            f"d.decode(d.run(d.model.network, *d.encode(['{PROMPT}'] * {n}), jax.random.key(0))[0])"
        ),
        lambda n: compiled_loop(n)(),
    ),
    "generate": Job(
        "tokens",
        32,
        lambda n: f"generate '{PROMPT}' --model demo --window {n} --stop-at-end false",
        lambda n: dlmjax.generate(model(), PROMPT, dlmjax.Sampler(window=n, stop_at_end=False)),
    ),
    "infill": Job(
        "masks",
        16,
        lambda n: f"generate '{PROMPT} <mask:{n}>' --model demo",
        lambda n: dlmjax.infill(model(), f"{PROMPT} <mask:{n}>"),
    ),
    "check": Job(
        "words",
        15_200,
        lambda n: f"check margin --vocab-size {n}",
        lambda n: dlmjax.check_rule("margin", n),
    ),
    "sweep": Job(
        "items × 24 cells",
        8,
        lambda n: f"sweep --model demo --data demo --items {n} --out {new()}",
        lambda n: dlmjax.sweep(model(), data="demo", items=n, out=new()),
    ),
    "sweep, finished": Job(
        "items × 24 cells",
        1000,
        lambda n: f"sweep --model demo --data {items(n)} --out {finished(n)}",
        lambda n: dlmjax.sweep(model(), data=items(n), out=finished(n)),
    ),
    "sweep --time 30s": Job(
        "items asked for",
        2000,
        lambda n: f"sweep --model demo --data {items(n)} {ONE_CELL_FLAGS} --time 30s --out {new()}",
        lambda n: dlmjax.sweep(model(), data=items(n), time="30s", out=new(), **ONE_CELL),
    ),
    "show": Job(
        "rows",
        24_000,
        lambda n: f"show {run(n // 24)} --failed",
        lambda n: dlmjax.show(run(n // 24), failed=True).view(),
    ),
    "Results.scores": Job(
        "rows",
        24_000,
        lambda n: f"score {run(n // 24)}",
        lambda n: dlmjax.Results(run(n // 24)).scores(),
    ),
    "sweep --plan": Job(
        "items × 24 cells",
        1000,
        lambda n: f"sweep --model demo --data {items(n)} --tflops 1",
        plan_sweep,
    ),
    "study --plan": Job(
        "items, 3 arms",
        1000,
        lambda n: f"study study.toml --data {items(n)} --tflops 1",
        lambda n: dlmjax.study("study.toml", data=items(n), plan=True, tflops=1),
    ),
    "study": Job(
        "items × 24 cells, 2 arms",
        8,
        lambda n: f"study short.toml --items {n} --out {new()}",
        lambda n: dlmjax.study("short.toml", new(), sweep={"items": n}),
    ),
    "score": Job(
        "answers",
        24_000,
        lambda n: f"score {answers(n)} --data {items(n // 24)} --out {new()}",
        lambda n: dlmjax.score(answers(n), items(n // 24), new()),
    ),
    "train": Job(
        "steps",
        5,
        lambda n: f"train sft-js --model demo --data demo --steps {n} --out {new()}",
        lambda n: dlmjax.train(model(), "sft-js", "demo", new(), steps=n),
    ),
    "skew": Job(
        "items",
        128,
        lambda n: f"skew --model demo --data demo --split all --items {n}",
        lambda n: dlmjax.group_skew(model(), "demo", n, split="all"),
    ),
    "adapter export": Job(
        "rank",
        6,
        lambda n: f"adapter export {adapter(n)} --out {new()}",
        lambda n: dlmjax.export_adapter(adapter(n), new()),
    ),
    "utility": Job(
        "questions",
        8,
        lambda n: f"utility --model demo --tasks gsm8k --data {gsm8k(n)} --window 32 --out {new()}",
        lambda n: dlmjax.utility(model(), "gsm8k", data=gsm8k(n), window=32, out=new()),
    ),
    "report": Job(
        "runs of 240,000 rows",
        1,
        lambda n: f"report {' '.join(runs(n))}",
        lambda n: dlmjax.report(runs(n), "report.html"),
    ),
    "report --compare": Job(
        "runs of 240,000 rows",
        1,
        lambda n: f"report {' '.join(runs(n))} --compare '{COMPARISON}' --json",
        lambda n: dlmjax.report(runs(n), compare=COMPARISON),
    ),
    "report --export": Job(
        "runs of 240,000 rows",
        1,
        lambda n: f"report {' '.join(runs(n))} --export {new()}",
        lambda n: dlmjax.report(runs(n), "report.html").export(new()),
    ),
    "report, study": Job("runs of 240,000 rows", 27, lambda _: f"report {' '.join(study_runs())}"),
    "demo": Job("run", 1, lambda _: f"demo --out {new()}"),
}


def seconds(call: Callable[..., object], *arguments: object) -> str:
    started = time.perf_counter()
    call(*arguments)
    taken = time.perf_counter() - started
    return f"{taken:.2f}" if taken < 1 else f"{taken:.1f}"


def launch(command: str, cache: str) -> None:
    words = shlex.split(command if command.startswith("python") else f"python -m dlmjax {command}")
    environment = os.environ | {"DLMJAX_CACHE": cache}
    done = subprocess.run([sys.executable, *words[1:]], env=environment, capture_output=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr.decode()}")


def measure(name: str, job: Job) -> list[str]:
    sizes = [job.size, 10 * job.size] if job.function else [job.size]
    caches = {size: new() for size in sizes}
    cold = [seconds(launch, job.command(size), caches[size]) for size in sizes]
    compiled = {size: len(list(Path(caches[size]).glob("xla/*-cache"))) for size in sizes}
    cached, warm = [], []
    if job.function:
        cached = [seconds(launch, job.command(job.size), caches[job.size])]
        for size in sizes:
            if size == job.size or compiled[size]:
                job.function(size)
            warm.append(seconds(job.function, size))
    counts = [[f"{count:,}" for count in each] for each in (sizes, compiled.values())]
    columns = [counts[0], cold, cached, warm, counts[1]]
    return [name, job.unit, *(" → ".join(column) for column in columns)]


def main(names: list[str]) -> None:
    if strange := set(names) - set(JOBS):
        sys.exit(f"no row named {strange.pop()!r}; the rows are {', '.join(map(repr, JOBS))}")
    console.quiet = True
    print("| job | in | size | command, cold (s) | cached | function, warm | programs compiled |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["DLMJAX_CACHE"] = new()
        dlmjax.configure()
        Path("study.toml").write_text(f'models = ["demo"]\narms = {json.dumps(ARMS)}')
        Path("short.toml").write_text(SHORT_STUDY)
        for name in names or JOBS:
            print(f"| {' | '.join(measure(name, JOBS[name]))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
