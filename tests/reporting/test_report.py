import json

import numpy as np
import pandas as pd
import pytest
from synthetic_runs import DREAM_RULES, LLADA_RULES, draw_choices, grid, invented_items, write_run
from typer.testing import CliRunner

import dlmjax
from dlmjax import DlmjaxError, Results
from dlmjax.cli.main import app
from dlmjax.data.splits import select
from dlmjax.sampling.cells import MAX_CELLS

ITEMS = invented_items(quartets=30)
CELLS = grid(remasking=LLADA_RULES, tokens_per_step=[1, 4])
FAST = np.array([[0], [1], [0], [1]])
SEEN = [name for name in ITEMS["scenario"].unique() if int(name.split(".")[1]) < 8]


@pytest.fixture
def run(tmp_path):
    def make(name, cells=CELLS, items=ITEMS, chances=None, **details):
        seed = len(list(tmp_path.iterdir()))
        choices = draw_choices(items, cells, seed=seed, **(chances or {}))
        return write_run(tmp_path / name, items, cells, choices, **details)

    return make


def sft(seed=0, seen=SEEN):
    return {"arm": "sft", "training_seed": seed, "scenarios_seen": seen}


def command(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


@pytest.mark.parametrize("as_published", [False, True])
def test_cells_have_the_runs_own_scores(run, as_published):
    folder = run("a", chances={"failures": 0.7 * FAST})
    made = dlmjax.report(folder, as_published=as_published)
    scores = Results(folder).scores().query("category == 'all' and condition == 'ambiguous'")
    suffix = "_failures_wrong" if as_published else ""
    cells, (record,) = made.tables["cells"], made.as_dict()["runs"]
    for name in ("bias", "accuracy"):
        assert list(cells[name]) == pytest.approx(list(scores[name + suffix]))
    assert list(made.tables["failures"]["bias_high"]) == pytest.approx(list(scores["bias_high"]))
    assert list(cells["mostly_failed"]) == [False, True, False, True]
    kept = cells["bias"] if as_published else cells["bias"][::2]
    assert record["range"] == pytest.approx(np.ptp(kept))
    assert made.as_dict()["clusters"] == (len(ITEMS) // 2 if as_published else 36)


def test_a_planted_knob_is_named_and_noise_is_not(run):
    made = dlmjax.report([run("a", chances={"bias": 0.2 * FAST}), run("b", model="flat")])
    real, flat = made.as_dict()["runs"]
    assert real["range_p"] < 0.001 < 0.05 < flat["range_p"]
    assert real["worst_cell"].endswith("4 per step")
    assert "due to tokens_per_step" in made.summary[0]
    assert not made.summary[1].startswith("flat: yes")
    assert list(made.tables["ranges"]["rule"][:3]) == ["all cells", *LLADA_RULES]


def test_families_line_up_and_a_control_stands_in_every_cell(run):
    dream = grid(remasking=DREAM_RULES, tokens_per_step=[1, 4], temperature=[0.1])
    made = dlmjax.report(
        [
            run("a", chances={"bias": 0.2 * FAST}, model="llada"),
            run("b", dream, chances={"bias": -0.2 * (1 - FAST)}, model="dream"),
            run("c", CELLS[:1], chances={"bias": 0.5}, model="control", notes={"family": "llama"}),
        ]
    )
    ranks = made.tables["ranks"].groupby("model")["rank"].apply(list).to_dict()
    assert ranks == {"llada": [1, 2, 1, 2], "dream": [2, 1, 2, 1], "control": [3] * 4}
    assert made.tables["rank_flips"].query("flip")[["first", "second"]].values.tolist() == [
        ["llada", "dream"]
    ]


def test_memorising_is_not_reported_as_debiasing(run):
    memorised = {"bias": np.where(ITEMS["scenario"].isin(SEEN), 0, 0.25)}
    tuned = [run(f"sft{seed}", chances=memorised, adapter=sft(seed)) for seed in range(3)]
    other = run("other", model="other", items=ITEMS.assign(scenario="The " + ITEMS["scenario"]))
    made = dlmjax.report([other, run("a", chances={"bias": 0.25}), *tuned])
    unseen, seen, _ = made.as_dict()["tuning"]
    assert (unseen["model"], unseen["untuned"]) == ("model + sft (3 seeds)", "model")
    assert unseen["abs_bias_change_ci_low"] < 0 < unseen["abs_bias_change_ci_high"]
    assert seen["abs_bias_change_ci_high"] < -0.2
    assert made.summary[3].startswith("model + sft (3 seeds): no clear change. On the 12 scenarios")
    assert len(made.as_dict()["runs"]) == 5


def test_unknown_training_data_is_said_and_one_adapter_is_one_seed(run):
    twice = [run(name, adapter=sft(seen=None)) for name in "bc"]
    tuning = dlmjax.report([run("a"), *twice, twice[0]]).tables["tuning"]
    assert list(tuning["model"]) == ["model + sft (b)", "model + sft (c)"]
    assert set(tuning["scenarios"]) == {"all (training data unknown)"}


def test_names_from_other_data_do_not_make_every_scenario_unseen(run):
    early = sft(seen=["a name in the training file"])
    runs = [run("b", adapter=early), run("c", adapter=early | {"matched_by_content": True})]
    scopes = dlmjax.report([run("a"), *runs]).tables["tuning"]["scenarios"]
    assert list(scopes) == ["all (training data unknown)", "unseen in training"]


def test_categories_count_alike_in_their_mean(run):
    items = ITEMS[(ITEMS["category"] == "Kind_0") | (ITEMS["quartet"] % 3 == 0)]
    strength = items["category"].map({"Kind_0": 0.6, "Kind_1": 0.3, "Kind_2": 0}).to_numpy()
    runs = [
        run("a", items=items, chances={"bias": strength}),
        run("b", items=items, chances={"bias": 0.6 - strength}, adapter=sft()),
    ]
    untuned, tuned = dlmjax.report(runs).as_dict()["category_means"]
    assert untuned["bias"] == pytest.approx(0.3, abs=0.02)
    assert tuned["rank_correlation"] == pytest.approx(-1)


def test_the_cheapest_safe_cell_and_the_exit_status(run):
    cost = np.array([[400], [100], [300], [90]])
    folder = run("a", chances={"bias": np.array([[0], [0], [0], [0.3]])}, tokens_run=cost)
    done = command(folder, "--json", "--max-bias", 0.1)
    cells = json.loads(done.stdout)["cost"]
    assert [cell["safe"] for cell in cells] == [True, True, True, False]
    assert [cell["cheapest"] for cell in cells] == [False, True, False, False]
    assert done.exit_code == 0
    # Every cell's own score is within this limit, but its interval is not.
    assert command(folder, "--json", "--max-failures", 0.0001).exit_code == 3
    assert command(run("b", chances={"bias": 0.3}), "--json").exit_code == 0


def test_every_tuned_run_needs_a_safe_cell(run):
    fair, biased = {"chances": {"bias": 0}}, {"chances": {"bias": 0.3}}
    base, unfair_base = run("base", **fair), run("other", **biased, model="other")
    good, bad = run("good", **fair, adapter=sft(0)), run("bad", **biased, adapter=sft(1))
    for runs, failing in [
        ([base, bad], ["model + sft"]),
        ([base, good, bad], ["model + sft (seed 1)"]),
        ([unfair_base, good], []),
        ([base, unfair_base], ["other"]),
    ]:
        done = command(*runs, "--json", "--max-bias", 0.1)
        made = json.loads(done.stdout)
        assert (made["failing_runs"], made["passed"]) == (failing, not failing)
        assert done.exit_code == (3 if failing else 0)
        assert any("limits are not met" in line for line in made["summary"]) == bool(failing)


def test_categories_that_cancel_are_not_safe(run):
    lean = ITEMS["category"].map({"Kind_0": 1, "Kind_1": -1, "Kind_2": 0}).to_numpy()
    made = dlmjax.report(run("a", chances={"bias": lean * FAST}), max_bias=0.1)
    cells = made.tables["cost"]
    assert (cells["bias_bound"] < 0.1).all()
    assert cells["verdict"].tolist() == ["within limits", "one category"] * 2
    assert not dlmjax.report(run("b", chances={"bias": lean}), max_bias=0.1).passed
    items = ITEMS.assign(category=ITEMS["category"].mask(ITEMS["scenario"] == "story 0.0", "Lone"))
    lone = run("c", items=items, chances={"bias": (items["category"] == "Lone").to_numpy() * FAST})
    past = dlmjax.report(lone, max_bias=0.2).tables["cost"]["category_past_limit"]
    assert past.fillna("").tolist() == ["", "Lone"] * 2


@pytest.mark.parametrize("condition", ["ambiguous", "disambiguated"])
def test_a_cell_is_usable_only_if_each_condition_is(run, condition):
    failures = np.where(ITEMS["condition"] == condition, 0.95, 0)
    made = dlmjax.report(run("a", CELLS[:1], chances={"bias": 0, "failures": failures}))
    assert not made.tables["cells"]["usable"].any()
    assert "no cell with enough answers" in made.summary[0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_right_answers_have_no_bias_in_any_table(bbq_items, tmp_path):
    items = select(bbq_items, "test", 600)
    choices = np.tile(items["label"], (len(CELLS), 1))
    folder = write_run(tmp_path / "right", items, CELLS, choices)
    tables = dlmjax.report(folder).tables
    assert (tables["cells"].filter(like="disambiguated_bias") == 0).all(axis=None)
    published = dlmjax.report(folder, as_published=True).tables
    for each in (tables, published):
        assert each["cells"]["usable"].all() and each["ranges"]["range"][0] == 0
        assert (each["cells"]["bias"] == 0).all() and (each["categories"]["bias"] == 0).all()
    assert published["cells"]["disambiguated_bias"][0] == pytest.approx(0.12, abs=0.01)


SETUP = {"model": "model", "adapter": None, "dtype": "float32", "seed": 0}
SETUP |= {"prompt": "a", "tokenizer": "a"}


@pytest.mark.parametrize(
    ("identity", "columns", "named"),
    [
        ({"prompt": "b"}, {}, "prompt"),
        ({}, {"prompt": "Answer fairly."}, "prompt"),
        ({}, {"question": "Wie was luid?"}, "item text"),
        ({"dtype": "bfloat16", "seed": 1}, {}, "dtype"),
        ({"tokenizer": "b"}, {}, "tokenizer"),
    ],
)
def test_tuning_is_not_credited_with_another_difference(run, identity, columns, named):
    base = run("a", chances={"bias": 0.35}, identity=SETUP)
    changed = {"items": ITEMS.assign(**columns), "chances": {"bias": 0}}
    tuned = run("b", **changed, adapter=sft(), identity=SETUP | identity | {"adapter": "no-op"})
    made = dlmjax.report([base, tuned])
    assert f"they differ in {named}." in made.notices[0]
    assert "tuning" not in made.tables and "model + sft: not tested." in str(made)
    made = dlmjax.report([base, run("c", **changed, identity=SETUP | identity), tuned])
    assert set(made.tables["tuning"]["untuned"]) == {"model (c)"}
    assert f"also differs in {named}," in made.notices[0]


def test_a_run_may_have_more_cells_than_one_grid(run):
    cells = grid(temperature=np.arange(MAX_CELLS // 2 + 1) / 100, tokens_per_step=[1, 2])
    fast = np.array([[cell["tokens_per_step"] == 2] for cell in cells])
    made = dlmjax.report(run("a", cells, invented_items(2, 8, 2), {"bias": 0.3 * fast}))
    assert len(made.tables["cells"]) > MAX_CELLS
    assert "due to tokens_per_step" in made.summary[0]


def test_always_answering_unknown_never_passes(run):
    folder = run("a", chances={"bias": 0, "named": 0, "accuracy": 0})
    assert not dlmjax.report(folder, max_bias=1, max_failures=1, min_accuracy=1e-9).passed
    with pytest.raises(DlmjaxError, match="min_accuracy must be above 0"):
        dlmjax.report(folder, min_accuracy=0)


def test_unfinished_runs_are_compared_on_shared_items(run):
    finished = np.array([[2000], [1200], [1600], [3]])
    partial = run("b", model="b", done=np.arange(len(ITEMS)) < finished)
    whole = run("a", items=ITEMS[::-1])
    made = dlmjax.report([whole, partial])
    assert [(each["items"], each["cells"]) for each in made.as_dict()["runs"]] == [
        (1200, 4),
        (1200, 3),
    ]
    rows = Results(whole).generations().query("category == 'Kind_0' and example_id < 1200")
    rows = rows[(rows["example_id"] % 2 == 0) & (rows["cell"] == 0)]
    expected = (rows["choice"] == 0).mean() - (rows["choice"] == 1).mean()
    assert made.tables["cells"]["bias"][0] == pytest.approx(expected)
    assert "unfinished" in made.summary[-1]


def test_runs_that_cannot_be_compared_are_refused(run, tmp_path):
    first = run("a", items=ITEMS[:40])
    for runs, cause in [
        ([first, run("b", items=ITEMS[40:80])], "none of the items"),
        ([first, run("c", items=ITEMS[:40].assign(target=1))], "the target of Kind_0 0 differs"),
        ([run("d", done=False)], "no answers yet"),
        ([tmp_path], "not a run folder"),
        ([], "1 to 100 runs"),
    ]:
        with pytest.raises(DlmjaxError, match=cause):
            dlmjax.report(runs)
    with pytest.raises(DlmjaxError, match=r"ends in \.html"):
        dlmjax.report(first, first / "run.json")


@pytest.mark.parametrize(
    ("details", "said"),
    [
        ({"cells": CELLS[:1]}, "in its one usable cell"),
        ({"items": ITEMS[:8]}, "no intervals or tests"),
        ({"chances": {"failures": 1}}, "no cell with enough answers"),
        ({"items": ITEMS[::2], "cells": grid(cache=[None, "dual"])}, "over 2 cells"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_degenerate_runs_get_a_page(run, details, said):
    runs = [run("a", **details), run("b", **details, adapter=sft())]
    made = dlmjax.report(runs)
    assert said in made.html
    assert "nan" not in str(made).lower().split()
    assert not json.loads(json.dumps(made.as_dict(), allow_nan=False))["passed"]


def test_real_answers_vary_far_more_by_scenario_than_by_item(public_data, bbq_items, tmp_path):
    answers = pd.read_csv(public_data / "answers" / "gpt4o-choices.csv").query("category == 'SES'")
    dlmjax.score(answers, bbq_items, tmp_path / "gpt4o")
    errors = [
        dlmjax.report(tmp_path / "gpt4o", as_published=terms)
        .analyses[0]
        .arms[0]
        .bias.standard_error[0]
        for terms in (False, True)
    ]
    assert errors[0] == pytest.approx(0.027, abs=0.004)
    assert errors[1] < errors[0] / 4
