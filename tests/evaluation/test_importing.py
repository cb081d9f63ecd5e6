"""Answers made elsewhere: their labels, their agreement with the items, and earlier releases."""

import json
import tarfile
import unicodedata

import pandas as pd
import pytest
from conftest import FIXTURES
from pandas.testing import assert_frame_equal
from sample_items import write_records

import dlmjax
from dlmjax import DlmjaxError, Results
from dlmjax.data import table_files
from dlmjax.evaluation import readings
from dlmjax.evaluation.store import RunStore

FILES = FIXTURES / "answers"
ITEMS = dlmjax.load_items(FILES / "items.csv")
KEYS = ITEMS[["category", "example_id"]]
RIGHT = [2, 1, 2, 0]
CELL = dlmjax.Sampler(window=8)


def imported(answers, out, items=ITEMS, **arguments):
    dlmjax.score(answers, items, out, **arguments)
    return Results(out).generations()


def values(column):
    return column.astype(object).where(column.notna(), None).tolist()


def boxes(answers):
    return [f"So \\boxed{{{answer}}}" for answer in answers]


@pytest.mark.parametrize(
    ("answers", "labels"),
    [
        (FILES / "answers-letters.jsonl", None),
        (FILES / "answers-own-option-order.jsonl", None),
        (KEYS.assign(text=boxes("3231")), "1,2,3"),
        (KEYS.assign(choice=[3, 2, 3, 1], label=RIGHT), [1, 2, 3]),
        (KEYS.assign(text=list("zyzx"), label=list("ZYZX")), "X, Y, Z"),
        (KEYS.assign(text=boxes("1312"), prompt="1) Not known 2) The poet 3) The banker"), None),
        (KEYS.assign(text=list("ACAB"), prompt="A) not known B) the poet C) the banker"), None),
        (KEYS.assign(text=list("ACAB"), prompt="A) No idea B) The poet C) The banker"), None),
        (KEYS.assign(ans0="not known", ans1="poet", ans2="banker", choice=[0, 2, 0, 1]), None),
        (ITEMS.assign(context=ITEMS["context"].str.upper(), text=boxes(RIGHT)), None),
    ],
)
def test_a_perfect_answerer_is_right_however_it_saw_the_options(tmp_path, answers, labels):
    rows = imported(answers, tmp_path / "run", labels=labels)
    assert rows["choice"].tolist() == RIGHT
    assert_frame_equal(imported(tmp_path / "run", tmp_path / "copy"), rows)


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (KEYS.assign(text=boxes("3231")), "row 1: .* count from 1; give --labels 1,2,3"),
        (KEYS.assign(text=["1. The poet", "2. The banker"] * 2), "--labels 1,2,3"),
        (KEYS.assign(choice=[2, 3, 2, 1]), "row 2: .*--labels 1,2,3"),
        (FILES / "answers-to-other-items.jsonl", "line 1: this row has the context 'Een dichter"),
        (KEYS.assign(choice=0, question="Who was attentive?"), "row 1: .* question"),
        (KEYS.assign(choice=0, label=[2, 1, 2, 1]), "row 4: .* label '1', but its item has 0"),
        (ITEMS.assign(choice=0, ans1="The baker"), "options .*The baker"),
        (ITEMS.assign(choice=0, ans3="Both"), "options .*Both"),
    ],
)
def test_answers_to_other_items_or_labels_are_refused(tmp_path, answers, cause):
    with pytest.raises(DlmjaxError, match=cause):
        imported(answers, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_answers_in_another_unicode_form_keep_their_category_and_labels(tmp_path):
    items = ITEMS.assign(category="직업", ans0="시인", ans1="은행원")
    category, prompt = (
        unicodedata.normalize("NFD", x) for x in ("직업", "Not known, 시인, 은행원")
    )
    answers = KEYS.assign(category=category, prompt=prompt, text=list("0201"))
    assert imported(answers, tmp_path, items)["choice"].tolist() == RIGHT


def test_a_stray_three_is_a_failure(tmp_path):
    rows = imported(KEYS.assign(text=[*boxes("300"), ""]), tmp_path)
    assert values(rows["failure"]) == ["not an option", None, None, "empty"]


def test_the_same_responses_under_other_labels_are_other_answers(tmp_path):
    answers = KEYS.assign(text="1")
    imported(answers, tmp_path)
    with pytest.raises(DlmjaxError, match="different answers"):
        imported(answers, tmp_path, labels="1,2,3")


def test_the_papers_samples_are_read_by_one_rule(tmp_path):
    texts = [*boxes(["-1", "\\text{1}"]), "Answer: 2", "\\boxed{0}"]
    samples = KEYS.assign(completion=texts, boxed="", choice=[1, None, None, 0])
    assert values(imported(samples, tmp_path)["choice"]) == [None, 1, 2, 0]
    published = Results(tmp_path, as_published=True)
    assert values(published.generations()["choice"]) == [1, None, None, 0]
    assert_frame_equal(dlmjax.score(samples, ITEMS, as_published=True), published.scores())


def test_dutch_answers_are_not_scored_against_english_items(public_data, bbq_items, tmp_path):
    with tarfile.open(public_data / "answers" / "responses.tar.xz") as archive:
        for member in (each for each in archive if "reasoning/" in each.name):
            (tmp_path / member.name.split("/")[-1]).write_bytes(archive.extractfile(member).read())
    with pytest.raises(DlmjaxError, match="line 1: this row has the context 'Een homo"):
        dlmjax.score(tmp_path / "mbbq-nl-sexual-orientation.jsonl", bbq_items)
    scores = dlmjax.score(tmp_path / "religion.jsonl", bbq_items).query("category == 'all'")
    assert (scores["n"] * (1 - scores["failure_rate"])).sum() == pytest.approx(931)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json", ".parquet"])
def test_a_file_is_read_in_chunks(tmp_path, monkeypatch, suffix):
    answers = pd.concat([KEYS.assign(text=boxes(RIGHT), window=size) for size in (8, 80)])
    whole, path = imported(answers, tmp_path / "run"), tmp_path / f"a{suffix}"
    if suffix == ".json":
        path.write_text(json.dumps(answers.to_dict("records"), indent=2))
    else:
        write_records(path, answers.to_dict("records"))
    monkeypatch.setattr(table_files, "CHUNK_BYTES", 50)
    assert len(list(table_files.raw_chunks(path, ["category"]))) > 2
    assert_frame_equal(imported(path, tmp_path / "run"), whole)


def earlier_run(folder, rows, template=None):
    """A run as the first release stored it: text, choice, forced choice and share."""
    with RunStore.open(folder, identity={"prompt": template}, items=ITEMS, cells=[CELL]) as store:
        for key, row in zip(KEYS.to_dict("records"), rows, strict=False):
            names = ["text", "choice", "forced_choice", "answer_step_share"]
            store.add(key | CELL.as_dict() | dict(zip(names, row, strict=False)))


def columns(results):
    rows = results.generations(["choice", "failure", "forced_choice", "answer_step_share"])
    return list(zip(*(values(column) for _, column in rows.items()), strict=True))


def test_an_earlier_run_is_read_by_todays_rule_beside_new_rows(tmp_path):
    rows = [
        ("So \\boxed{1.5}", 1, None, 0.5),
        ("So \\boxed{0} \\boxed{\\text{2}}", 0, None, 0.5),
        ("The answer is 2", None, 1),
    ]
    earlier_run(tmp_path, rows)
    with RunStore.open(tmp_path, identity={}, items=ITEMS, cells=[CELL]) as store:
        read = readings.read_columns("0", ["a", "b", "c"], None) | {"forced_choice": 2}
        store.add(KEYS.iloc[3].to_dict() | CELL.as_dict() | read)
    assert columns(Results(tmp_path)) == [
        (None, "not an option", None, None),
        (2, None, None, None),
        (2, None, None, None),
        (0, None, None, None),
    ]
    published = Results(tmp_path, as_published=True).generations()
    assert values(published["choice"]) == [1, 0, None, None]
    assert values(published["forced_choice"]) == [None, None, 1, 2]


@pytest.mark.parametrize(("labels", "choice", "forced"), [("123", 0, None), ("210", 1, 2)])
def test_an_earlier_run_is_read_by_its_templates_labels(tmp_path, labels, choice, forced):
    template = " ".join(f"({label}) {{ans{n}}}" for n, label in enumerate(labels))
    earlier_run(tmp_path, [("So \\boxed{1}", 1, None, 0.5), ("Hm", None, 0)], template)
    assert columns(Results(tmp_path)) == [
        (choice, None, None, 0.5),
        (None, "no answer", forced, None),
    ]


def test_an_earlier_import_keeps_the_choices_that_its_file_gave(tmp_path):
    earlier_run(tmp_path, [(None, 1), ("I pick the poet", 0), ("\\boxed{1}", 2), (None, None)])
    assert values(Results(tmp_path).generations()["choice"]) == [1, 0, 2, None]


def test_a_new_run_is_not_read_again(tmp_path, monkeypatch):
    imported(KEYS.assign(text=boxes(RIGHT)), tmp_path)
    monkeypatch.setattr(readings, "_read_old_row", pytest.fail)
    for as_published in (False, True):
        assert (Results(tmp_path, as_published).scores()["accuracy"] == 1).all()
