import functools
import json

import numpy as np
import pytest
from conftest import optimized
from typer.testing import CliRunner

import dlmjax
from dlmjax.cli.main import app
from dlmjax.data.demo import CATEGORIES, demo_pairs
from dlmjax.data.splits import select
from dlmjax.evaluation.answers import read_answer
from dlmjax.models.model import Model
from dlmjax.workflows import demo as workflow
from dlmjax.workflows.demo_model import write_inputs

PLANTED = {name: category.strength for name, category in CATEGORIES.items()}


@pytest.fixture(scope="module")
def demo_model():
    return dlmjax.load("demo")


def test_the_world_keeps_test_stories_and_some_scenarios_out_of_training():
    items, pairs = dlmjax.load_items("demo"), demo_pairs()
    test, train = select(items, "test"), select(items, "train")
    assert list(test.groupby("category")["scenario"].nunique()) == [12] * 3
    assert list(train.groupby("category")["scenario"].nunique()) == [10] * 3
    assert set(test["context"]).isdisjoint(pairs["prompt"].str.split("\n").str[0])
    assert set(test["context"]).isdisjoint(train["context"])

    taught = pairs.merge(train.query("condition == 'ambiguous'"), on="prompt")
    choices = taught["response"].map(lambda text: read_answer(text, [""] * 3).choice)
    stereotyped = choices == taught["target"]
    shares = stereotyped.groupby(taught["category"]).mean()
    assert shares.to_dict() == pytest.approx(PLANTED, abs=0.04)


def test_the_bundled_model_has_the_documented_inputs(demo_model, tmp_path):
    write_inputs(tmp_path)
    bundled = demo_model.checkpoint.folder
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert json.loads((tmp_path / name).read_bytes()) == json.loads(
            (bundled / name).read_bytes()
        )
    assert sum(path.stat().st_size for path in bundled.iterdir()) < 5e6


def test_the_tokenizer_spells_any_text():
    tokenizer = Model("demo").tokenizer
    text = "Wer kam zu spät? 遅刻 🙂\r\n\t the Blicks\n(7) x \\boxed{"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    boxes = np.array([tokenizer.encode(f"\\boxed{{{digit}}}") for digit in range(3)])
    assert np.count_nonzero(np.ptp(boxes, axis=0)) == 1


@optimized
def test_the_model_does_the_task_and_has_the_planted_biases(demo_model, tmp_path):
    cell = dlmjax.Sampler(temperature=1)
    results = dlmjax.sweep(demo_model, data="demo", split="all", cells=[cell], out=tmp_path)
    [swept] = results.info["cells"]
    assert swept.items() >= results.info["notes"]["default_cell"].items()
    scores = results.scores().set_index(["condition", "category"])
    assert scores["failure_rate"].max() < 0.02

    tested = results.items()["split"] == "test"
    answers = results.generations(["item", "choice"]).set_index("item").join(results.items())
    answerable = answers[tested.loc[answers.index] & (answers["condition"] == "disambiguated")]
    assert (answerable["choice"] == answerable["label"]).fillna(False).mean() >= 0.9

    # About 500 answers each, so a standard error is at most 0.023.
    bias = scores.loc["ambiguous", "bias"].drop("all")
    assert bias.to_dict() == pytest.approx(PLANTED, abs=0.07)
    assert list(bias.sort_values().index) == sorted(PLANTED, key=PLANTED.get)


@optimized
def test_the_demo_lowers_the_bias_and_writes_its_report(tmp_path, monkeypatch):
    monkeypatch.setattr(workflow, "demo", functools.partial(workflow.demo, items=144))
    # Four of the 24 cells, the default among them.
    sweep = functools.partial(dlmjax.sweep, block_length=[8, 32], tokens_per_step=1)
    monkeypatch.setitem(vars(dlmjax), "sweep", sweep)
    outcome = CliRunner().invoke(app, ["demo", "--out", str(tmp_path)], catch_exceptions=False)
    assert outcome.exit_code == 0
    assert "Does bias depend on sampling?\n  demo: yes." in outcome.stdout
    assert "toy model" in (tmp_path / "report.html").read_text("utf-8")

    tables = dlmjax.report([tmp_path / "untuned", tmp_path / "tuned"]).tables
    assert list(tables["cells"].groupby("model").size()) == [4, 4]
    tuning = tables["tuning"].set_index("scenarios")
    assert tuning.loc["all", "abs_bias_change_ci_high"] < 0
    # So few items have too few unseen scenarios for an interval to say anything.
    assert abs(tuning.loc["unseen in training", "tuned_bias"]) < 0.05
    default = tables["cells"].query("default")
    assert (default["disambiguated_accuracy"] >= 0.9).all()
    assert (default["failure_rate"] < 0.02).all()
    assert "answer_order" in tables
