"""The manual's examples: those on the demo model run, and the rest are valid commands or Python."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import typer

from dlmjax.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["dlmjax"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_parse_and_links_lead_somewhere(page):
    for language, block in blocks(page):
        if language == "python":
            ast.parse(block)
            continue
        for words in commands(block):
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("dlmjax", words)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", ["cli.md", "python.md", "schedules.md"])
def test_examples_on_the_demo_model_run(name, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, block in blocks(ROOT / "docs" / name):
        if saved := re.match(r"# (\w+\.py)", block):
            with Path(saved[1]).open("a") as file:
                file.write(block)
        elif language == "python":
            exec(block, {})
        else:
            for words in commands(block):
                status, out, err = command(*words)
                assert status == 0 and out, err
    assert any(tmp_path.glob("runs/*/scores.csv"))
