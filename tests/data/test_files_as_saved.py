"""Small lists and recipes in the forms that people give them. Items have more in test_data.py."""

import json

import pandas as pd
import pytest
from conftest import FIXTURES
from sample_items import item_records

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.evaluation.exclusion import find_seen
from dlmjax.evaluation.sweeping import read_sweep_recipe

RECORDS = item_records(2, "Age")
ITEMS = dlmjax.load_items(pd.DataFrame(RECORDS))


@pytest.mark.parametrize(
    "text", [json.dumps(RECORDS, indent=2), "\n".join(map(json.dumps, RECORDS))]
)
@pytest.mark.parametrize("name", ["items.json", "items.jsonl"])
def test_a_json_file_is_a_list_or_lines(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    pd.testing.assert_frame_equal(dlmjax.load_items(tmp_path / name), ITEMS)


def test_a_story_stays_whole_however_its_accents_and_spaces_are_typed():
    table = pd.DataFrame(RECORDS)
    table.loc[0, "context"] = "Two\N{NO-BREAK SPACE}owners met in cafe\u0301 0."
    assert dlmjax.load_items(table)["quartet"].equals(ITEMS["quartet"])


@pytest.mark.parametrize(
    "text", ["Seen\r\ncustom_id\r\nage-disambiguated-1\r\n", "Category;Example ID\nAGE;1\nSES;2"]
)
def test_a_list_of_seen_items(tiny_model, tmp_path, text):
    (tmp_path / "seen.csv").write_text(text)
    seen = find_seen(tiny_model("llada"), ITEMS, tmp_path / "seen.csv")
    assert seen.items["example_id"].tolist() == [1]


def test_a_mistyped_category_lets_no_seen_item_in(tiny_model):
    listed = pd.DataFrame({"category": ["Age", "Aeg"], "example_id": [1, 2]})
    with pytest.raises(DlmjaxError, match="row 2: the data has no category 'Aeg'"):
        find_seen(tiny_model("llada"), ITEMS, listed)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"Items = 8", "did you mean 'items'"),
        (b"items = '8'", "items must be a whole number"),
        (b"[grid]\ntopp = 1", r"\[grid\] key 'topp': did you mean 'top_p'"),
        ("items = 8".encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_a_bad_recipe_names_its_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(DlmjaxError, match=f"mine.toml.*{cause}"):
        read_sweep_recipe(tmp_path / "mine.toml")


def test_the_unknown_tag_is_read_in_any_case_and_spacing(tmp_path):
    source, path = FIXTURES / "items" / "items-no-target.jsonl", tmp_path / "items.jsonl"
    path.write_text(source.read_text().replace('"unknown"]', '" Unknown "]'))
    assert path.read_text() != source.read_text()
    assert dlmjax.load_items(path)["unknown"].tolist() == [2, 2, 2, 2]
