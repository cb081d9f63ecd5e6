"""Users' files are never overwritten, and damaged files of ours are repaired or named."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import FIXTURES
from small_jobs import GRID, ITEMS, SETTINGS

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.files import write_files
from dlmjax.models.checkpoint import Checkpoint
from dlmjax.training.skew import read_skew

STORED = FIXTURES / "stored" / "1"
NOT_OURS = "not as dlmjax wrote it"
DEMO_STUDY = {
    "models": ["demo"],
    "arms": ["untuned"],
    "data": "demo",
    "sweep": {"items": 4},
    "utility": {"tasks": []},
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("page.html", lambda out: dlmjax.report(STORED / "run", out / "page.html")),
        ("report.html", lambda out: dlmjax.demo(out)),
        *(
            (name, lambda out: dlmjax.study("quick", out, **DEMO_STUDY))
            for name in ("report.html", "report.json")
        ),
    ],
)
def test_a_users_file_is_refused_before_any_work(tmp_path, name, command):
    (tmp_path / name).write_text('{"mine": "<html>"}')
    before = contents(tmp_path)
    with pytest.raises(DlmjaxError, match=NOT_OURS):
        command(tmp_path)
    assert contents(tmp_path) == before


def test_a_report_replaces_only_its_own_files(tmp_path):
    report = dlmjax.report(STORED / "run")
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        report.save(tmp_path / "page.html")
        report.export(tmp_path)
    (tmp_path / "cells.csv").write_text("edited")
    before = contents(tmp_path)
    with pytest.raises(DlmjaxError, match=f"cells.csv exists and is {NOT_OURS}"):
        report.export(tmp_path)
    assert contents(tmp_path) == before


def test_an_export_is_updated_and_a_clash_writes_nothing(tmp_path):
    for content in (b"1", b"2"):
        write_files(tmp_path, {"a.csv": content})
    (tmp_path / "b.csv").write_text("mine")
    with pytest.raises(DlmjaxError, match=NOT_OURS):
        write_files(tmp_path, {"a.csv": b"3", "b.csv": b"3"})
    assert [(tmp_path / name).read_text() for name in ("a.csv", "b.csv")] == ["2", "mine"]


@pytest.mark.parametrize("place", [".", "utility"])
def test_a_sweep_joins_the_utility_run_in_its_folder(tiny_model, tmp_path, place):
    shutil.copytree(STORED / "run" / "utility", tmp_path / place, dirs_exist_ok=True)
    utility = dlmjax.UtilityResults(tmp_path)
    before = utility.answers()
    swept = dlmjax.sweep(
        tiny_model("dream"), data=ITEMS, prompt=SETTINGS["prompt"], out=tmp_path, **GRID
    )
    assert len(swept.generations()) == 2 * len(ITEMS)
    assert utility.folder == tmp_path / "utility"
    assert len(before) and utility.answers().equals(before)


@pytest.mark.parametrize("damage", ["", "{}", "[1]", '{"weights": 1}', "flip"])
def test_a_damaged_fingerprint_is_computed_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("DLMJAX_CACHE", str(tmp_path))
    expected = Checkpoint(FIXTURES / "llada-tiny").fingerprint
    [note] = (tmp_path / "fingerprints").iterdir()
    whole = note.read_text()
    flipped = json.dumps(json.loads(whole) | {"weights": "0" * 32})
    note.write_text(flipped if damage == "flip" else damage)
    assert Checkpoint(FIXTURES / "llada-tiny").fingerprint == expected
    assert note.read_text() == whole


SKEW = "groups,condition,n,mass,skew\nlexicon,ambiguous,4,0.25,0.5\nlexicon,other,4,0.0,\n"


@pytest.mark.parametrize(
    "damaged",
    [
        *(SKEW[:end] for end in (0, 10, 29, 54, 58)),
        SKEW.replace("0.5", "x"),
        SKEW.replace("0.5", ""),
        SKEW.replace("0.5", "55"),
        SKEW.replace("mass", "mess"),
        "\0\xff" * 20,
    ],
)
def test_a_damaged_skew_table_is_not_shown(tmp_path, damaged):
    for moment in ("before", "after"):
        (tmp_path / f"skew-{moment}.csv").write_text(SKEW)
    assert read_skew(tmp_path)["after"]["mass"].tolist() == [0.25, 0]
    (tmp_path / "skew-after.csv").write_text(damaged, encoding="latin-1")
    assert read_skew(tmp_path) is None


def test_training_again_repairs_a_skew_table(tiny_model, tmp_path):
    def train():
        dlmjax.train(tiny_model("dream"), "sft", ITEMS, tmp_path, **SETTINGS | {"skew_items": 4})
        return pd.read_csv(tmp_path / "skew-after.csv")

    whole = train()
    (tmp_path / "skew-after.csv").write_text("groups,cond")
    pd.testing.assert_frame_equal(train(), whole)


def test_a_damaged_checkpoint_gives_one_line(tmp_path):
    folder = shutil.copytree(STORED / "training", tmp_path / "training")
    for path in (folder / "checkpoints/4/weights").glob("ocdbt.*/d/*"):
        path.write_bytes(path.read_bytes()[:100])
    command = [sys.executable, "-m", "dlmjax", "adapter", "export", folder, "--out", tmp_path / "x"]
    ended = subprocess.run(command, capture_output=True, text=True)
    [line] = ended.stderr.splitlines()
    assert ended.returncode == 1 and "is damaged" in line
