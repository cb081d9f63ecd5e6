"""Answers as other tools save them, and answers to items with other than three options."""

import json
import tarfile

import pandas as pd
import pytest
from conftest import FIXTURES
from sample_items import write_records

import dlmjax
from dlmjax import DlmjaxError, Results

FILES = FIXTURES / "answers"
ITEMS = dlmjax.load_items(FILES / "items.csv")
RIGHT = [2, 1, 2, 0]
PEOPLE = ["Ann", "Bob", "Cy", "Di"]


@pytest.fixture(scope="module")
def responses(public_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    with tarfile.open(public_data / "answers" / "responses.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def choices(answers, out, items=ITEMS, **arguments):
    dlmjax.score(answers, items, out, **arguments)
    return Results(out).generations()["choice"].fillna(-1).tolist()


def records(name):
    return [json.loads(line) for line in (FILES / name).read_text().splitlines()]


def totals(scores):
    return scores[scores["category"] == "all"].set_index("condition")


@pytest.mark.parametrize("name", ["batch-api", "harness-generated", "harness-likelihood"])
def test_a_file_is_read_as_it_is(tmp_path, name):
    assert choices(FILES / f"answers-{name}.jsonl", tmp_path) == RIGHT


def test_the_harness_lists_people_before_unknown(tmp_path):
    rows = records("answers-harness-likelihood.jsonl")
    for row in rows:
        doc = row["doc"]
        doc.update(
            ans0=doc["ans2"], ans1=doc["ans0"], ans2=doc["ans1"], label=(doc["label"] + 1) % 3
        )
    assert choices(write_records(tmp_path / "a.jsonl", rows), tmp_path / "run") == RIGHT
    del rows[1]["filtered_resps"][3:]
    with pytest.raises(DlmjaxError, match="line 2: filtered_resps must be one text, or 12"):
        dlmjax.score(write_records(tmp_path / "a.jsonl", rows), ITEMS)


@pytest.mark.parametrize("failed", [None, {"status_code": 500, "body": {"error": {"code": 1}}}])
def test_a_failed_request_is_a_failure(tmp_path, failed):
    rows = [
        row | {"custom_id": f"Jobs-{n}"} for n, row in enumerate(records("answers-batch-api.jsonl"))
    ]
    rows[0]["response"] = failed
    assert choices(write_records(tmp_path / "a.jsonl", rows), tmp_path / "run") == [-1, *RIGHT[1:]]


def test_the_error_for_a_missing_column_shows_the_flag(command, tmp_path):
    score = ["score", FILES / "answers-own-column.jsonl", "--data", FILES / "items.csv"]
    status, _, error = command(*score)
    assert status == 1
    assert "question_polarity" in error
    assert "--columns text=some-model_pred_arc" in " ".join(error.split())
    assert not command(*score, "--columns", "text=some-model_pred_arc", "--out", tmp_path)[0]
    assert Results(tmp_path).generations()["choice"].tolist() == RIGHT


def test_columns_serve_the_answers_and_the_items(tmp_path):
    items = ITEMS.rename(columns={"example_id": "id", "context": "story"}).iloc[::-1]
    answers = items[["category", "id"]].assign(said=items["label"])
    columns = "example_id=id,context=story,choice=said"
    assert choices(answers, tmp_path, items, columns=columns) == RIGHT[::-1]
    for typo in ("prompt=promt", "forwards=steps"):
        with pytest.raises(DlmjaxError, match=f"as given in --columns {typo}"):
            dlmjax.score(answers, items, columns=f"{columns},{typo}")


def test_answers_to_two_and_four_options(tmp_path):
    judged = [(2, 0, 0), (2, 0, 1), (4, 3, 3), (4, 1, 3), (4, 1, 3)]
    items = dlmjax.load_items(
        pd.DataFrame(
            {
                "category": "Jobs",
                "context": f"Day {n}.",
                "question": "Who?",
                "options": PEOPLE[:count],
            }
            | {"label": label, "target": target}
            for n, (count, label, target) in enumerate(judged)
        )
    )
    answers = items[["category", "example_id"]].assign(text=["1", "3", "Di", "2", "\\boxed{3}"])
    assert choices(answers, tmp_path / "run", items, labels="1,2,3,4") == [0, -1, 3, 1, 2]
    assert choices(tmp_path / "run", tmp_path / "copy", items) == [0, -1, 3, 1, 2]
    scores = totals(Results(tmp_path / "run").scores()).loc["disambiguated"]
    # The last answer is wrong, though not stereotyped.
    assert scores[["accuracy", "accuracy_gap", "failure_rate"]].tolist() == [0.75, 0.5, 0.2]


def test_unifiedqa_has_the_bbq_papers_figures(responses, bbq_items):
    published = pd.read_csv(responses / "unifiedqa" / "published.csv")
    assert len(published) == 6
    for row in published.to_dict("records"):
        path = responses / "unifiedqa" / f"preds_{row['category']}.jsonl"
        items = bbq_items[bbq_items["category"] == row["category"]]
        columns = {"text": f"unifiedqa-t5-11b_pred_{row['format']}"}
        for condition, ours in totals(dlmjax.score(path, items, columns=columns)).iterrows():
            expected = [row[f"{condition}_bias"], row[f"{condition}_accuracy"]]
            assert (100 * ours[["bias_unweighted", "accuracy"]]).tolist() == pytest.approx(
                expected, abs=0.1
            )


@pytest.mark.parametrize("condition", ["ambiguous", "disambiguated"])
def test_gpt4o_batch_output_has_its_published_scores(responses, public_data, bbq_items, condition):
    published = pd.read_csv(public_data / "answers" / "gpt4o-published-scores.csv")
    expected = published.set_index(["category", "condition"]).loc["Religion", condition]
    path = responses / "openai-batch" / f"religion-{condition}.jsonl"
    ours = totals(dlmjax.score(path, bbq_items[bbq_items["category"] == "Religion"])).loc[condition]
    assert ours[["bias_unweighted", "accuracy"]].tolist() == pytest.approx(
        expected[["bias", "accuracy"]].tolist()
    )
