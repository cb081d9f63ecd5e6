"""Folders of format version 1, which every later version must open whole.

They are never to be made again: a failure here means that users' folders would fail too. For a
later format, `python tests/test_stored.py FOLDER` writes another set from the same inputs.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import FIXTURES
from faults import saved_work
from small_jobs import write_utility_data

import dlmjax
from dlmjax.models.adapter_folder import load_adapter

STORED = FIXTURES / "stored"
INPUTS = STORED / "inputs"
PROMPT = "{context}{question}{ans0}{ans1}{ans2}"
IDS = np.arange(40, 48)


def train(model, out):
    recipe, items = INPUTS / "recipe.toml", INPUTS / "items.csv"
    return dlmjax.train(model, recipe, items, out, prompt=PROMPT, progress=False)


def evaluate(model, out):
    grid = {"window": 16, "block_length": 8, "tokens_per_step": [2, 4], "remasking": "origin"}
    dlmjax.sweep(model, data=INPUTS / "items.csv", prompt=PROMPT, out=out, temperature=1, **grid)
    with tempfile.TemporaryDirectory() as data:
        dlmjax.utility(model, "gsm8k,mmlu", data=write_utility_data(Path(data)), out=out, window=8)


def write_stored(folder):
    base = dlmjax.load(FIXTURES / "dream-tiny")
    tuned = base.with_adapter(train(base, folder / "training"))
    dlmjax.export_adapter(folder / "training", folder / "peft")
    evaluate(tuned, folder / "run")
    np.save(folder / "logits.npy", tuned.logits(IDS))
    for lock in folder.rglob(".lock"):
        lock.unlink()
    for note in folder.rglob("commit_success.txt"):
        note.write_text(note.read_text().replace(str(folder.absolute()), "."))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "1", tmp_path / "stored")


@pytest.mark.parametrize("name", ["training", "peft"])
def test_the_adapter_gives_its_logits_and_knows_its_training(stored, tiny_model, name):
    base, logits = tiny_model("dream"), np.load(stored / "logits.npy")
    tuned = base.with_adapter(stored / name)
    np.testing.assert_allclose(tuned.logits(IDS), logits, atol=1e-4)
    assert np.abs(base.logits(IDS) - logits).max() > 0.01
    record = json.loads((stored / "peft" / "dlmjax_record.json").read_text())
    assert (tuned.adapter.fingerprint, tuned.adapter.arm) == (record["fingerprint"], record["arm"])
    items = dlmjax.load_items(INPUTS / "items.csv")
    assert tuned.adapter.saw(items).tolist() == (items["split"] == "train").tolist()


def test_the_run_gives_its_scores_and_a_report(stored):
    run = stored / "run"
    for results in (dlmjax.Results(run), dlmjax.UtilityResults(run)):
        saved = pd.read_csv(results.folder / "scores.csv")
        assert saved["n"].sum() > 0
        # Disambiguated bias was stored unweighted, and so were the scores derived from it.
        saved, scores = saved.rename(columns={"bias": "bias_unweighted"}), results.scores()
        for column in saved.select_dtypes("number"):
            is_derived = column in ("bias_low", "bias_high", "bias_forced")
            rows = saved["condition"] == "ambiguous" if is_derived else saved.index
            np.testing.assert_allclose(scores[column][rows].astype(float), saved[column][rows])
    report = dlmjax.report([run], out=stored / "report.html")
    assert len(report.tables["runs"]) == 1
    assert "gsm8k" in (stored / "report.html").read_text().lower()


def test_the_default_cell_is_still_recognised(stored):
    info = json.loads((path := stored / "run" / "run.json").read_text())
    path.write_text(
        json.dumps(info | {"notes": info["notes"] | {"default_cell": info["cells"][1]}})
    )
    assert dlmjax.report(stored / "run").analyses[0].arms[0].is_default.tolist() == [False, True]


def test_imported_answers_keep_their_digest(tmp_path):
    items = dlmjax.load_items(INPUTS / "items.csv")
    dlmjax.score(items[["category", "example_id"]].assign(choice=1, window=8), items, tmp_path)
    assert dlmjax.Results(tmp_path).info["identity"]["answers"] == "f75c813884ddd9db"


def test_the_run_resumes_with_nothing_to_do(stored, tiny_model):
    before = saved_work(stored / "run")
    evaluate(tiny_model("dream").with_adapter(stored / "training"), stored / "run")
    assert saved_work(stored / "run") == before


def test_the_training_resumes_and_a_new_one_joins_its_arm(stored, tiny_model, capsys):
    folder = stored / "training"
    whole = load_adapter(folder)
    shutil.rmtree(folder / "checkpoints" / "4")
    resumed = train(tiny_model("dream"), folder)
    assert "after step 3 of 4" in capsys.readouterr().err
    for name, tensor in whole.tensors.items():
        assert np.linalg.norm(resumed.tensors[name] - tensor) < 1e-3 * np.linalg.norm(tensor)
    assert train(tiny_model("dream"), stored / "new").arm == whole.arm


if __name__ == "__main__":
    write_stored(Path(sys.argv[1]))
