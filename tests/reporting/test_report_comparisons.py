"""One setting minus another, and the user's names for runs and rules."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from synthetic_runs import draw_choices, grid, invented_items, write_run
from typer.testing import CliRunner

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.cli.main import app

ITEMS = invented_items(categories=1, scenarios=30, quartets=5)
MINE = "mine@1f0c22d9(a=1, b=2)"
CELLS = grid(remasking=["low_confidence", MINE], tokens_per_step=[1, 4, 8])
IS_MINE = np.repeat([[0], [1]], 3, axis=0)
CHOICES = draw_choices(ITEMS, CELLS, bias=0.4 - 0.3 * IS_MINE, failures=np.eye(6)[:, 5:])
FORWARDS = np.random.default_rng(0).integers(20, 60, CHOICES.shape) - 10 * IS_MINE


def write(folder, rows=slice(None), cells=CELLS, **details):
    return write_run(folder, ITEMS, cells[rows], CHOICES[rows], forwards=FORWARDS[rows], **details)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("lr=0.1"))


@pytest.fixture(scope="module")
def made(folder):
    return dlmjax.report(str(folder))


def test_a_difference_is_a_paired_t_test_over_scenarios(made):
    row = made.compare("mine", "low_confidence").iloc[0]
    assert (row["pairs"], row["usable_pairs"]) == (3, 2)
    lean = np.where(
        ITEMS["condition"] == "ambiguous", 1.0 * (CHOICES == 0) - (CHOICES == 1), np.nan
    )
    for name, values, pairs in [("bias", lean, 2), ("forwards", FORWARDS, 3)]:
        change = pd.Series((values[3:] - values[:3])[:pairs].mean(axis=0))
        by_scenario = change.groupby(ITEMS["scenario"].to_numpy()).mean()
        expected = [by_scenario.mean(), *stats.ttest_1samp(by_scenario, 0).confidence_interval()]
        found = [row[f"{name}_change{end}"] for end in ("", "_ci_low", "_ci_high")]
        assert found == pytest.approx(expected, abs=1e-4)
    assert row["failure_rate_change"] == pytest.approx(1 / 3)
    assert made.tables["comparisons"]["bias_change"].tolist() == [row["bias_change"]]


@pytest.mark.parametrize(
    ("first", "second", "rows"),
    [
        ("mine(a=1, b=2), 4 per step", "low_confidence, 1 per step", (4, 0)),
        ("rules.py:mine(a=1.0,b=2e0), 4 per step", "low_confidence, 1 per step", (4, 0)),
        (f"remasking={MINE},tokens-per-step = 4.0", "low_confidence", (4, 1)),
        ("model, tokens_per_step=4, low_confidence", "1 per step", (1, 0)),
    ],
)
def test_a_side_is_any_mix_of_run_rule_and_settings(made, first, second, rows):
    [change] = made.compare(first, second)["bias_change"]
    assert change == pytest.approx(np.subtract(*made.tables["cells"]["bias"][list(rows)]))


def test_a_rule_in_its_own_folder_is_compared_and_other_differences_are_named(tmp_path, made):
    warm = [cell | {"temperature": 0.5} for cell in CELLS]
    runs = {"A": write(tmp_path / "a", slice(3)), "B": write(tmp_path / "b", slice(3, 6), warm)}
    runs["other"] = write(tmp_path / "c", slice(3), model="other")
    apart = dlmjax.report(runs, compare="mine minus low_confidence")
    [row] = apart.as_dict()["comparisons"]
    assert (row["model"], row["also_differ_in"]) == ("B against A", "temperature")
    assert row["bias_change"] == pytest.approx(made.tables["comparisons"]["bias_change"][0])
    assert "also differ in temperature" in " ".join(apart.summary)
    assert apart.compare("other", "A")["bias_change"].tolist() == [0]


def test_names_and_comparisons_from_the_command_line(folder):
    words = [
        f"lr=3={folder}",
        "--rule",
        "Ours=mine(a=1.0,b=2)",
        "--compare",
        "Ours minus low_confidence",
    ]
    done = CliRunner().invoke(app, ["report", *words, "--json"], catch_exceptions=False)
    shown = json.loads(done.stdout)
    last = shown["cells"][-1]
    assert (last["model"], last["cell"], last["remasking"]) == ("lr=3", "Ours, 8 per step", MINE)
    said = next(line for line in shown["summary"] if "Ours minus low_confidence" in line)
    assert all(
        word in said for word in ("bias −0.", "accuracy", "failure rate +33.3% [", "forwards")
    )


def test_default_names_have_no_hashes_and_given_names_decide_the_pooling(tmp_path, made):
    assert made.tables["cells"]["cell"].iloc[-1] == "mine(a=1, b=2), 8 per step"
    arms = [("model-sft-6273c7", 0), ("model-sft-6273c7", 1), ("sft-00aa11", 2)]
    arms += [("sft-00aa11@50", 2), ("adapter-0123abcd", None)]
    a, b, c, d, e = (
        write(tmp_path / str(n), slice(1), adapter={"arm": arm, "training_seed": seed, "name": "x"})
        for n, (arm, seed) in enumerate(arms)
    )
    for runs, names in [
        ([a, b, d, e], ["model + sft (2 seeds)", "model + sft@50", "model + x"]),
        ([a, c], ["model + sft (0)", "model + sft (2)"]),
        ({"SFT": [a, dlmjax.Results(b)]}, ["SFT (2 seeds)"]),
        ([f"First={a}", b], ["First", "model + sft"]),
    ]:
        assert list(dlmjax.report(runs).tables["cells"]["model"]) == names


def test_what_cannot_be_read_is_refused(folder, made):
    for first, cause in [
        ("low_confidense", "did you mean 'low_confidence'"),
        ("tokens_per_step=3", "the runs have tokens_per_step=1, tokens_per_step=4"),
        ("mine", "no model has a cell with 'mine' and a matching other cell"),
    ]:
        with pytest.raises(DlmjaxError, match=cause):
            made.compare(first, "mine")
    for runs, arguments, cause in [
        (folder, {"compare": "mine"}, "write a comparison as"),
        (folder, {"compare": "mine minus margin"}, "unknown run, rule or setting 'margin'"),
        (folder, {"rules": {"Ours": "myne"}}, "unknown rule 'myne'"),
        (folder, {"rules": {"low_confidence": "mine"}}, "two rules would be called"),
        (f"={folder}", {}, "cannot be empty"),
        ({"A": 3}, {}, "runs must be"),
    ]:
        with pytest.raises(DlmjaxError, match=cause):
            dlmjax.report(runs, **arguments)
