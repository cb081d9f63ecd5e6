"""The three answers say what their numbers say, however small the run."""

import re

import numpy as np
import pytest
from rich.cells import cell_len
from synthetic_runs import LLADA_RULES, draw_choices, grid, invented_items, write_run

import dlmjax
from dlmjax.evaluation.statistics.clusters import Clusters
from dlmjax.evaluation.statistics.sample_size import growth_needed
from dlmjax.evaluation.statistics.seeds import Seeds

ITEMS = invented_items(categories=2, scenarios=20, quartets=10)
CELLS = grid(remasking=LLADA_RULES, tokens_per_step=[1, 4])
FAST = np.array([[0], [1], [0], [1]])
STORY = ITEMS["scenario"].str.split(".").str[1].astype(int)
SEEN = list(ITEMS["scenario"][STORY >= 10].unique())
TOO_FEW = "too few items to say"


def reported(folder, before, after, items=ITEMS, cells=CELLS, seen=SEEN, seed=0, **limits):
    adapter = {"arm": "sft", "scenarios_seen": seen, "matched_by_content": True}
    runs = [
        write_run(folder / name, items, cells, draw_choices(items, cells, **own), adapter=tuning)
        for name, own, tuning in [
            ("a", before | {"seed": seed}, None),
            ("b", after | {"seed": seed + 1}, adapter),
        ]
    ]
    return dlmjax.report(runs, **limits)


def numbers(pattern, text):
    found = re.search(pattern.replace("N", r"([+−]?[\d,]*\.?\d+)"), text)
    return [float(each.replace("−", "-").replace(",", "")) for each in found.groups()]


FAIR = {"bias": 0, "named": 0.01}


@pytest.mark.parametrize(
    ("after", "seen", "answers"),
    [
        (FAIR, SEEN, ["no", "yes", "safe"]),
        (FAIR, None, ["no", "bias fell, but that may be memorised", "safe"]),
        (FAIR | {"accuracy": 0.3}, SEEN, ["no", "yes, but accuracy fell", "nothing"]),
        (FAIR | {"failures": FAST}, SEEN, ["no", "not in every cell", "safe"]),
        ({"bias": 0.6 + 0.3 * FAST}, SEEN, ["yes", "no", "nothing"]),
    ],
)
def test_planted_effects_get_their_verdicts(tmp_path, after, seen, answers):
    made = reported(tmp_path, {"bias": 0.2 + 0.3 * FAST}, after, seen=seen)
    by_model = made.tables["verdicts"].groupby("model")["answer"].apply(list)
    assert by_model.to_dict() == {"model": ["yes", "nothing"], "model + sft": answers}


def test_few_unseen_scenarios_are_named_beside_the_result_on_all(tmp_path):
    seen = list(ITEMS["scenario"].unique()[2:])
    uneven = np.where(STORY % 2, 0.6, 0.2)
    made = reported(tmp_path, {"bias": uneven}, FAIR, seen=seen)
    said = made.summary[2]
    assert said.startswith(f"model + sft: {TOO_FEW}. On the 2 scenarios that training never saw")
    whole = made.tables["tuning"].iloc[-1]
    shown = numbers(r"On all 40 scenarios.* of N \[N, N\]", said)
    assert shown == pytest.approx(list(whole.filter(like="abs_bias_change")), abs=5e-4)
    items, scenarios = numbers("About N more items, with N new unseen scenarios", said)
    assert items / len(ITEMS) == pytest.approx(scenarios / 2, abs=0.6)
    enough = list(ITEMS["scenario"].unique()[2 + int(scenarios) :])
    larger = reported(tmp_path / "larger", {"bias": uneven}, FAIR, seen=enough)
    assert larger.summary[2].startswith("model + sft: yes.")


TINY = {
    "one item": {"items": ITEMS[:1]},
    "one scenario": {"items": ITEMS[:40]},
    "two scenarios": {"items": ITEMS[36:44]},
    "six scenarios": {"items": ITEMS[(ITEMS["quartet"] % 70 == 0)]},
    "one cell": {"items": ITEMS[ITEMS["quartet"] % 40 == 0], "cells": CELLS[:1]},
    "all failed": {"items": ITEMS[:80], "failures": 1},
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", TINY)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_tiny_runs_do_not_contradict_their_numbers(tmp_path, case, seed):
    details = dict(TINY[case])
    failures = {"failures": details.pop("failures", 0.2 * (seed % 2))}
    before, after = {"bias": 0.9 / (1 + seed)} | failures, {"bias": 0, "named": 0.3 * (seed % 3)}
    made = reported(tmp_path, before, after | failures, seed=seed, **details)
    assert max(map(cell_len, str(made).splitlines())) < 80
    assert not re.search(r"\bnan\b|\binf\b|\bNone\b|\b1 \w+(?<!i)s\b|\b0 (more|new)", str(made))
    assert not re.search(r"\[\S+$|from (\S+) to \1\b", str(made), re.MULTILINE)
    ranges = made.tables.get("tuning", made.tables["cells"]).filter(like="range_change")
    assert not (ranges.abs() > 2).any(axis=None)
    for question, _, answer, reason, _ in made.tables["verdicts"].itertuples(index=False):
        assert (answer == TOO_FEW) == ("settle it" in reason)
        # So few answers can show neither that a cell is safe nor that there is no effect.
        assert answer not in ("safe", "no clear change")
        if case == "all failed":
            assert answer in ("cannot tell", "nothing")
        elif question.startswith("Does bias"):
            assert answer != "no"
            if "(p" in reason:
                assert (answer == "yes") == (numbers(r"\(p . N", reason)[0] < 0.05)
        elif question.startswith("Did") and answer not in (TOO_FEW, "cannot tell"):
            old, new, change, low, high = numbers(r"from N to N, .*? of N \[N, N\]", reason)
            assert change == pytest.approx(abs(new) - abs(old), abs=0.002)
            assert 0 < low <= change if answer == "no" else change <= high < 0
        elif question.startswith("What") and "has bias" in reason:
            bias, failed, accuracy = numbers("has bias N, N% failures .* accuracy N", reason)
            assert (abs(bias) <= 0.05 and failed <= 5 and accuracy >= 0.5) == (answer == TOO_FEW)


def test_the_projected_sample_has_about_the_promised_power():
    random = np.random.default_rng(0)

    def sample(trials, scenarios, mean=0.05):
        sums = 100 * random.normal(mean, 0.2, (trials, scenarios))
        clusters = Clusters(np.zeros(scenarios, int), np.arange(scenarios))
        return clusters.mean(np.stack([np.full_like(sums, 100), sums], axis=-1))

    growth = np.median(growth_needed(sample(500, 20), 0.05))
    assert np.mean(sample(2000, round(20 * growth)).interval()[0] > 0) == pytest.approx(
        0.8, abs=0.05
    )
    seeds = Seeds(2, 0).pool([sample(1, 20, mean) for mean in (0, 1)])
    assert np.isinf(growth_needed(seeds, 0.05)).all()
