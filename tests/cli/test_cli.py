import json
import re
import subprocess
import sys

import pytest
import typer
from conftest import FIXTURES
from sample_items import item_records, write_records

import dlmjax
from dlmjax.cli.main import app

LLADA = str(FIXTURES / "llada-tiny")


def test_help_imports_nothing_heavy_and_cuts_no_line_short():
    ran = [sys.executable, "-X", "importtime", "-m", "dlmjax", "--help"]
    shown = subprocess.run(ran, capture_output=True, text=True, check=True)
    assert "typer" in shown.stderr and not re.search(r"\| +(jax|numpy|rich)$", shown.stderr, re.M)
    assert "sweep" in shown.stdout and not re.search(r"\w\.\.\.$", shown.stdout, re.M)


def test_long_flag_lists_have_sections(command):
    _, out, _ = command("train", "--help")
    assert re.search(r"^Overrides of the recipe:\n +--steps", out, re.M)
    assert command("--version") == (0, f"dlmjax {dlmjax.__version__}\n", "")


def test_no_help_or_error_breaks_a_word_in_80_columns(command, monkeypatch):
    def words(width, *arguments):
        monkeypatch.setenv("COLUMNS", str(width))
        text = "".join(command(*arguments)[1:])
        assert max(map(len, text.splitlines())) <= width
        return text.split()

    for name in typer.main.get_command(app).commands:
        assert words(80, name, "--help") == words(120, name, "--help")
    for mistake in (["--items", "many"], ["--remasking", "the-best-of-all-the-rules"]):
        arguments = "sweep", "--model", "demo", *mistake
        assert words(80, *arguments) == words(1000, *arguments)


def test_check_tells_a_schedule_from_a_rule(command):
    assert "add --schedule" in command("check", "cosine")[2]
    assert "cosine works" in command("check", "cosine", "--schedule")[1]


def test_generate(command, tiny_model, reference_prompts):
    flags = ["--model", LLADA, "--window", 64, "--block-length", 8, "--end-tokens-last", "false"]
    sampler = dlmjax.Sampler(window=64, block_length=8, end_tokens_last=False)
    [expected] = dlmjax.generate(tiny_model("llada"), reference_prompts[0], sampler)
    assert command("generate", reference_prompts[0], *flags) == (0, expected.text + "\n", "")
    _, out, _ = command("generate", reference_prompts[0], *flags, "--json")
    assert json.loads(out)["commit_step"] == expected.commit_step


def test_sweep_prints_a_table_and_score_agrees(command, tmp_path):
    data, out = write_records(tmp_path / "items.csv", item_records(3)), tmp_path / "run"
    grid = ["--window=8", "--remasking=random", "--tokens-per-step=2,4"]
    status, table, err = command("sweep", "--model", LLADA, "--data", data, "--out", out, *grid)
    assert status == 0 and "bias" in table
    assert "100.0%!" in table and "dlmjax show" in table and "is empty" in err
    assert command("score", out) == (0, table, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "llada-8b", "--window", 64, "--block-length", 24], "24 does not divide"),
        (["--model", "llada-8b", "--block-length", 8, "--tokens-per-step", 3], "3 does not divide"),
        (["--model", "llada-8b", "--remasking", "best"], "unknown remasking rule 'best'"),
        (["--model", "llada-8b", "--processes", 2], "--process-id"),
        (["--model", LLADA, "--dtype", "int4"], "unknown dtype"),
        (["--model", LLADA, "--data", "bad.jsonl"], "bad.jsonl, line 2"),
        (["--model", "\x1b[2J[red]x"], "\\x1b[2J[red]x"),
    ],
)
def test_errors_are_one_line(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", pytest.fail)
    write_records(tmp_path / "bad.jsonl", [item_records()[0], item_records()[1] | {"label": 7}])
    status, out, err = command("sweep", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and message in err
    assert not (tmp_path / "runs").exists()
