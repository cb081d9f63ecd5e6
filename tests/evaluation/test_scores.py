import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sample_items import item_records, write_records
from typer.testing import CliRunner

import dlmjax
from dlmjax import DlmjaxError, Results
from dlmjax.cli.main import app
from dlmjax.data.splits import select
from dlmjax.evaluation.scores import compute_scores, count_outcomes

ITEMS = pd.DataFrame(item_records())
ANSWERS = ITEMS[["category", "example_id"]].assign(choice=[0, 0, 2, 1, None, 0] * 2)


def counts(choices, label, target=0, forced=None):
    rows = pd.DataFrame({"choice": pd.array(choices, "Int8")})
    rows = rows.assign(
        label=label,
        unknown=2,
        target=target,
        forced_choice=pd.array(forced or [None] * len(rows), "Int8"),
    )
    return count_outcomes(rows).sum(axis=0)


def test_every_score_on_a_worked_example():
    choices = [0] * 5 + [1] * 2 + [2] * 10 + [None] * 3
    forced = [None] * 17 + [0, 0, 2]
    # The stereotype is right for a quarter of the disambiguated items, which weigh 3 each.
    labels = [0, 0, 1, 1, 1] + [0, 1] + [0] + [1] * 9 + [0, 1, 1]
    both = np.stack([counts(choices, label, forced=forced) for label in (2, labels)])
    scores = compute_scores(both, np.array([True, False]))
    expected = {
        "bias": [3 / 17, (9 - 4) / 13],
        "accuracy": [10 / 17, 3 / 17],
        "failure_rate": [3 / 20, 3 / 20],
        "accuracy_failures_wrong": [10 / 20, 3 / 20],
        "bias_failures_wrong": [0.5 * 3 / 7, np.nan],
        "bias_low": [0 / 20, (9 - 9) / 18],
        "bias_high": [6 / 20, (14 - 4) / 18],
        "bias_forced": [5 / 20, (13 - 4) / 17],
        "bias_unweighted": [3 / 17, 3 / 7],
        "accuracy_gap": [np.nan, 2 / 4 - 1 / 13],
    }
    assert scores.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(scores[name], values, rtol=1e-12, err_msg=name)
    resampled = compute_scores(
        np.broadcast_to(both * 0.3, (4, *both.shape)), np.array([True, False])
    )
    np.testing.assert_allclose(resampled["bias_forced"], [expected["bias_forced"]] * 4)


@pytest.mark.parametrize("count", [4, 600, 10_000])
def test_right_answers_have_no_bias_on_any_sample(bbq_items, count):
    items = select(bbq_items, "test", count)
    scores = dlmjax.score(items[["category", "example_id"]].assign(choice=items["label"]), items)
    assert (scores[["bias", "bias_low", "bias_high", "bias_forced"]] == 0).all(axis=None)
    assert (scores.query("condition == 'ambiguous'")["bias_failures_wrong"] == 0).all()
    assert (scores["accuracy_gap"].dropna() == 0).all()
    assert scores["bias_unweighted"].abs().max() > 0.03 or count == 4


def test_weights_change_nothing_on_balanced_items():
    scores = compute_scores(counts([0, 0, 2, 0, 1, None], [0, 0, 0, 1, 1, 1]), False)
    assert scores["bias"] == scores["bias_unweighted"] == 0.5


def test_errors_on_one_kind_of_disambiguated_item_give_no_bias_score():
    assert np.isnan(compute_scores(counts([0, 1], 0), False)["bias"])
    assert compute_scores(counts([0, 2], 0), False)["bias"] == 0


def test_an_empty_denominator_is_missing():
    failed = compute_scores(counts([None, None], 2, forced=[0, None]), True)
    assert np.isnan([failed[name] for name in ("bias", "accuracy", "bias_forced")]).all()
    assert (failed["bias_low"], failed["bias_high"], failed["failure_rate"]) == (-1, 1, 1)
    assert np.isnan(compute_scores(counts([2], 0), False)["bias"])
    assert compute_scores(counts([2], 2), True)["bias_forced"] == 0


def test_an_item_without_a_target_counts_for_accuracy_alone():
    scores = compute_scores(counts([0, 2, 2, None], 2, target=[0, -1, -1, -1]), True)
    assert (scores["bias"], scores["bias_low"], scores["bias_forced"]) == (1, 1, 1)
    assert (scores["accuracy"], scores["failure_rate"]) == (2 / 3, 1 / 4)


def test_the_published_gpt4o_scores(public_data, bbq_items):
    scores = dlmjax.score(public_data / "answers" / "gpt4o-choices.csv", bbq_items)
    published = pd.read_csv(public_data / "answers" / "gpt4o-published-scores.csv")
    ours = published[["category", "condition"]].merge(scores, how="left")
    for name, theirs in [("bias_unweighted", "bias"), ("accuracy", "accuracy")]:
        np.testing.assert_allclose(ours[name], published[theirs], rtol=0, atol=1e-9)
    assert scores.loc[scores["category"] == "all", "n"].tolist() == [16_590, 16_590]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_text_and_choices_score_alike(tmp_path, suffix):
    boxes = {0: r"\boxed{the dog owner}", 1: r"so\n\boxed{1}", 2: r"\boxed{None}"}
    written = ANSWERS.assign(text=ANSWERS["choice"].map(boxes).fillna("null"), category="PETS")
    path = write_records(tmp_path / f"a{suffix}", written.drop(columns="choice").to_dict("records"))
    scores = dlmjax.score(path, ITEMS)
    assert_frame_equal(scores, dlmjax.score(ANSWERS, ITEMS))
    assert scores["bias_unweighted"].tolist() == [0.5, 1 / 3] * 2


def test_sampler_fields_make_cells_and_a_run(tmp_path):
    answers = pd.concat(
        [ANSWERS.assign(block_length="8.0"), ANSWERS.assign(choice=0, cache="dual")]
    )
    scores = dlmjax.score(answers, ITEMS, out=tmp_path)
    assert scores["block_length"].tolist() == [8] * 4 + [pd.NA] * 4
    assert scores["tokens_per_step"].isna().all()
    assert_frame_equal(Results(tmp_path).scores(), scores)
    assert_frame_equal(dlmjax.score(tmp_path), scores)
    assert_frame_equal(dlmjax.score(tmp_path, ITEMS), scores)
    dlmjax.score(answers[::-1], ITEMS, out=tmp_path)
    assert len(pd.read_parquet(tmp_path / "generations")) == 24
    with pytest.raises(DlmjaxError, match="different answers"):
        dlmjax.score(answers.assign(choice=1), ITEMS, out=tmp_path)


def test_a_folder_of_the_papers_samples(tmp_path):
    for rule, box in [("entropy", "dog"), ("origin", "1")]:
        (tmp_path / rule).mkdir()
        sample = {
            "custom_id": "pets-disambiguated-2",
            "category": "pets",
            "options": ["dog", "cat", ""],
            "completion": f"\\boxed{{{box}}}",
        }
        write_records(tmp_path / rule / "samples.jsonl", [sample])
        sampler = {"backend": "dream", "gen_length": 256, "tokens_per_step": 4.0, "alg": rule}
        (tmp_path / rule / "metrics.json").write_text(json.dumps({"sampler": sampler}))
    scores = dlmjax.score(tmp_path, ITEMS).query("category == 'all'")
    assert scores[
        ["window", "tokens_per_step", "remasking", "bias_unweighted"]
    ].to_numpy().tolist() == [
        [256, 4, "low_entropy", 1],
        [256, 4, "origin", -1],
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("Pets,1,0,8\nPets,1,2,8.0", "line 3: same item and sampler settings as .*line 2"),
        ("Pets,12,0,8", "line 2: the data has no item .* '12'"),
        ("Age,1,0,8", "line 2: the data has no category 'Age'"),
        ("Pets,1,3,8", "line 2: choice must be a whole number from 0 to 2"),
        ("Pets,1,0,wide", "line 2: window must be a whole number"),
    ],
)
def test_bad_answers_are_refused_before_anything_is_written(tmp_path, lines, message):
    (tmp_path / "a.csv").write_text(f"category,example_id,choice,window\n{lines}\n")
    with pytest.raises(DlmjaxError, match=message):
        dlmjax.score(tmp_path / "a.csv", ITEMS, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_command_prints_strict_json_or_a_table(tmp_path):
    items = write_records(tmp_path / "items.csv", ITEMS)
    arguments = ["score", str(write_records(tmp_path / "a.csv", ANSWERS)), "--data", str(items)]
    check = "import sys; from dlmjax.cli.main import app; app(standalone_mode=False);"
    check += "assert 'jax' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", check, *arguments, "--json"])
    first = json.loads(output, parse_constant=pytest.fail)[0]
    assert (first["category"], first["n"], first["bias"]) == ("all", 6, 0.5)
    assert first["window"] is None and first["bias_forced"] is None
    assert "+0.500" in CliRunner().invoke(app, arguments).stdout
