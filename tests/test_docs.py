"""The manual's examples run as written, but on the demo model and with their sizes cut."""

import ast
import functools
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import typer
from small_jobs import blank_figure, write_utility_data

import dlmjax
from dlmjax import recipes
from dlmjax.cli.main import app
from dlmjax.cli.report import NO_SAFE_CELL
from dlmjax.data import demo, sources
from dlmjax.data.splits import select
from dlmjax.evaluation.utility import tasks
from dlmjax.reporting import page as report_page
from dlmjax.workflows.study_recipe import read_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# These are only parsed, as are other programs' lines: installs, Slurm, MPI and long measurements.
NOT_RUN = {
    r"--coordinator": "needs other hosts; test_many_devices.py has them on loopback",
    r"^dlmjax demo": "takes two minutes; test_demo.py runs it on fewer items",
    r"^dlmjax bench": "a long measurement; test_bench.py runs a short one",
    r"^dlmjax study paper": "needs the paper's files; test_study.py runs it with stand-ins",
    r"HuggingFaceTB/": "needs the hub",
}
# What makes an example, or a bundled recipe, small.
CUTS = {
    r"(--items |items ?= ?)\d+": r"\g<1>12",
    r"--split all": "--split all --items 12",
    r"(block.length(?: = | |=)\[?)32": r"\g<1>8",
    r"\*samplers.values\(\)": "samplers.popitem()[1]",  # test_gallery.py runs the others
    r"(dlmjax show .*--tokens-per-step )8": r"\g<1>4",
    r"--plan": "--tflops 1",
    r"\b(rank|alpha|batch_size) = (16|32)": r"\1 = 4",
    r"steps = 400\b": "steps = 2",
    r"# Without `epochs` .*": "steps = 2\nskew_items = 4",
    r"(dlmjax utility (?!.*--tasks))": r"\1--tasks gsm8k,mmlu ",  # IFEval needs NLTK's data
}
STAND_IN = f"""
folder = '{recipes.bundled_folder("models") / "demo"}'
sampler = {{ window = 32, block_length = 8 }}
grid = {{ block_length = 8, tokens_per_step = [2, 4], remasking = "low_confidence" }}
"""


def examples(page):
    """The language, file name and text of each block. A shell block gives a line at a time."""
    fenced = r"^```(\w+) ?(\S*)\n(.*?)^```"
    for language, name, text in re.findall(fenced, page.read_text(), re.MULTILINE | re.DOTALL):
        if language == "console":
            yield from (("sh", "", line) for line in re.findall(r"^\$ (.*)", text, re.MULTILINE))
        elif language in ("sh", "text") and not name:
            lines = text.replace("\\\n", " ").splitlines()
            yield from (("sh", "", line) for line in lines if line)
        else:
            yield language, name, text


def cut(text):
    return functools.reduce(lambda text, each: re.sub(*each, text), CUTS.items(), text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_parse_and_links_lead_somewhere(page):
    for language, _, text in examples(page):
        if language == "python":
            ast.parse(text)
        elif language == "sh" and (found := re.search(r'(")?\bdlmjax ([a-z].*)(?(1)")$', text)):
            words, command = shlex.split(found[2], comments=True), typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("dlmjax", words)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.fixture
def small_world(tmp_path, monkeypatch):
    """Every preset is the demo model, BBQ is a few of its items, and the user's files exist."""
    bundled, home = tmp_path / "bundled", tmp_path / "home"
    for kind in ("models", "train", "eval"):
        (bundled / kind).mkdir(parents=True)
        for path in recipes.bundled_recipes(kind).values():
            text = STAND_IN if kind == "models" else cut(path.read_text("utf-8"))
            (bundled / kind / path.name).write_text(text, "utf-8")
    monkeypatch.setattr(recipes, "bundled_folder", bundled.joinpath)

    world = dlmjax.load_items(demo.demo_items())
    items = pd.concat([select(world, split, 12) for split in ("test", "train")], ignore_index=True)
    monkeypatch.setattr(sources, "_load_published", lambda benchmark: items)
    questions, load = Path(write_utility_data(tmp_path)), tasks.load_task_group
    monkeypatch.setattr(tasks, "load_task_group", lambda name, data: load(name, questions))
    monkeypatch.setattr(report_page, "_drawn", blank_figure)

    home.mkdir()
    items.drop(columns="prompt").to_csv(home / "items.csv")
    items.assign(text=r"\boxed{0}").to_csv(home / "answers.csv")
    return home


def run_page(page, command):
    variables, item = {"dlmjax": dlmjax, "model": dlmjax.Model("llada-8b")}, ""
    for language, name, text in examples(page):
        if any(re.search(pattern, text) for pattern in NOT_RUN):
            continue
        if name:
            with Path(name).open("a") as file:
                file.write(cut(text))
        elif language == "python":
            exec(compile(cut(text), page.name, "exec"), variables)
        elif language == "toml":
            Path("study.toml").write_text(text)
            read_study("study.toml", {})
        elif assigned := re.fullmatch(r"ITEM=\$'(.*)'", text):
            item = assigned[1].replace(r"\n", "\n")
        elif text.startswith("dlmjax "):
            _, *words = shlex.split(cut(text).replace("$ITEM", item), comments=True)
            status, out, err = command(*words)
            assert status in (0, NO_SAFE_CELL) and out + err, f"{page.name}: {text}\n{err}"


def test_examples_run(small_world, command, monkeypatch):
    """Each page starts with what the README's commands leave, as its reader would."""
    for page in PAGES:
        folder = small_world if page is PAGES[0] else small_world.with_name(page.stem)
        monkeypatch.chdir(folder if folder.exists() else shutil.copytree(small_world, folder))
        run_page(page, command)
    audit = (ROOT / "docs/audit.md").read_text()
    made = ["home/report.html", "debias/sft-js-peft", "study/runs/quick/report.html"]
    made += [f"audit/{path}" for path in re.findall(r"{(paper/.*?)}", audit)]
    assert all((small_world.parent / path).exists() for path in made)
