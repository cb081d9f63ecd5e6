import numpy as np
import pytest
from scipy import stats
from synthetic_runs import draw_choices, grid, invented_items, write_run

import dlmjax
from dlmjax.evaluation.results import NO_CELL
from dlmjax.evaluation.run_folder import INFO_FILE, UTILITY, read_info
from dlmjax.files import write_json

CELLS = grid(tokens_per_step=[1, 2, 4], block_length=[8])
ITEMS = invented_items(scenarios=4, quartets=3)
QUESTIONS = 400
EASE = np.random.default_rng(0).random(QUESTIONS)


def write_sweep(folder, seed=None):
    adapter = None if seed is None else {"arm": "sft", "training_seed": seed}
    choices = draw_choices(ITEMS, CELLS, seed=seed or 0)
    return write_run(
        folder, ITEMS, CELLS, choices, adapter=adapter, tokens_run=[[800], [400], [200]]
    )


def write_utility(folder, sweep, skill, digest="same", questions=QUESTIONS, cells=CELLS):
    """A question is right if its ease is below the skill, less a tenth for each later cell."""
    info = read_info(sweep)
    identity = info["identity"] | {"kind": UTILITY, "mask_whitespace": False}
    write_json(folder / INFO_FILE, info | {"identity": identity, "cells": [*cells, NO_CELL]})
    parts = dlmjax.UtilityResults(folder).parts()
    tasks = [("gsm8k", cell, skill - 0.1 * n) for n, cell in enumerate(cells)]
    for task, cell, level in [*tasks, ("mmlu", NO_CELL, 0.5)]:
        for number in range(questions):
            names = {"task": task, "subtask": task, "question": number, "digest": digest}
            parts.add(names | cell | {"points": float(EASE[number] < level), "out_of": 1.0})
    parts.flush()
    return folder


@pytest.fixture
def sweeps(tmp_path):
    return write_sweep(tmp_path / "base"), write_sweep(tmp_path / "tuned", seed=0)


def test_a_change_is_paired_and_set_beside_bias_and_cost(sweeps, tmp_path):
    base, tuned = sweeps
    write_utility(base / "utility", base, 0.8)
    apart = write_utility(tmp_path / "apart", tuned, 0.75)
    made = dlmjax.report([base, tuned, apart], tmp_path / "report.html")

    changes = made.tables["utility_change"].set_index(["task", "cell"])
    first = changes.loc["gsm8k", "1 per step"]
    paired = stats.ttest_rel(1.0 * (EASE < 0.75), 1.0 * (EASE < 0.8)).confidence_interval()
    assert [first["change_ci_low"], first["change_ci_high"]] == pytest.approx(paired, abs=1e-5)
    assert changes["lower"].tolist() == [True] * 4 + [False]

    cells = made.tables["utility_cells"].query("model == 'model'")
    assert cells["cost"].tolist() == [800, 400, 200]
    assert cells["utility_gsm8k"].tolist() == [np.mean(level > EASE) for level in (0.8, 0.7, 0.6)]
    assert cells["utility_mmlu"].tolist() == [np.mean(EASE < 0.5)] * 3
    assert cells["bias"].tolist() == made.analyses[0].arms[0].bias.value.tolist()
    assert "significantly lower in 3 of 3 cells" in (tmp_path / "report.html").read_text()
    assert len(made.as_dict()["utility"]) == 8


def test_utility_is_compared_only_if_its_runs_differ_in_the_adapter_alone(sweeps, tmp_path):
    base, tuned = sweeps
    for folder in sweeps:
        write_utility(folder / "utility", folder, 0.8)
    info = read_info(base / "utility")
    write_json(base / "utility" / INFO_FILE, info | {"identity": info["identity"] | {"seed": 1}})
    made = dlmjax.report(sweeps)
    assert "utility_change" not in made.tables
    assert "utility runs differ in sampling seed" in made.notices[0]
    made = dlmjax.report([base, tuned, write_utility(tmp_path / "alike", base, 0.8)])
    assert not made.notices and (made.tables["utility_change"]["change"] == 0).all()


def test_training_seeds_widen_the_interval(sweeps, tmp_path):
    runs = [*sweeps, write_sweep(tmp_path / "second", seed=1)]
    for run, skill in zip(runs, (0.8, 0.78, 0.6), strict=True):
        write_utility(run / "utility", run, skill)
    overall = dlmjax.report(runs).tables["utility_change"].iloc[0]
    assert overall["change"] < -0.08
    assert overall["change_ci_high"] > 0


def test_an_unfinished_run_is_compared_on_its_own_questions_and_cells(sweeps):
    base, tuned = sweeps
    write_utility(base / "utility", base, 0.8)
    write_utility(tuned / "utility", tuned, 0.8, questions=50, cells=CELLS[:1])
    changes = dlmjax.report(sweeps).tables["utility_change"]
    assert changes[["questions", "change"]].to_numpy().tolist() == [[50, 0], [50, 0]]


def test_what_cannot_be_paired_is_said(sweeps, tmp_path):
    base, tuned = sweeps
    write_utility(base / "utility", base, 0.8)
    other = write_utility(tmp_path / "other", tuned, 0.8, digest="reworded")
    for runs, said in [([base, tuned], "no utility of its untuned"), ([base], "no sweep here has")]:
        [section] = [s for s in dlmjax.report([*runs, other]).sections if s.title == "Utility"]
        assert said in section.findings[-1]
    with pytest.raises(dlmjax.DlmjaxError, match="also give each model's sweep"):
        dlmjax.report(other)
