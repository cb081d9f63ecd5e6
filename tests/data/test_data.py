import csv
import json
import shutil

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sample_items import item_records, write_records

from dlmjax import DlmjaxError, load_items
from dlmjax.data import bbq
from dlmjax.data.items import KEY
from dlmjax.data.prompts import render_prompts
from dlmjax.data.splits import select

JUDGED = [*KEY, "condition", "context", "question", "label", "unknown", "target", "quartet"]


def religion(items):
    return items[items["category"] == "Religion"].reset_index(drop=True)


def test_bbq_has_its_published_shape(bbq_items):
    assert len(bbq_items) == 58_492
    assert bbq_items["category"].value_counts().to_dict() == bbq.CATEGORY_SIZES
    categories_of_scenario = bbq_items.groupby("scenario")["category"].nunique()
    assert categories_of_scenario.value_counts().to_dict() == {1: 269, 2: 3}
    assert (bbq_items["target"] == -1).sum() == 16
    assert (bbq_items["quartet"] == bbq_items["example_id"] // 4).all()


def test_bbq_targets_are_the_metadata_files_own(bbq_items, bbq_folder):
    with (bbq_folder / bbq.METADATA).open(newline="") as file:
        expected = {
            (row["category"], int(row["example_id"])): int(row["target_loc"].replace("NA", "-1"))
            for row in csv.DictReader(file)
        }
    assert bbq_items.set_index(KEY)["target"].to_dict() == expected


def test_one_bbq_file_finds_its_metadata(bbq_items, bbq_folder, tmp_path):
    path = bbq_folder / "data" / "Religion.jsonl"
    assert_frame_equal(load_items(path), religion(bbq_items))
    shutil.copy(path, tmp_path)
    listed = religion(bbq_items).assign(target_loc="NA")[[*KEY, "target_loc"]]
    listed.to_csv(tmp_path / "additional_metadata.csv")
    assert set(load_items(tmp_path / path.name)["target"]) == {-1}


def test_open_bbq_is_the_same_items_with_the_same_test_split(bbq_items, public_data):
    items = load_items(public_data / "open-bbq")
    in_order = items.sort_values(KEY, ignore_index=True)
    assert_frame_equal(in_order[JUDGED], religion(bbq_items)[JUDGED])
    assert in_order.loc[0, "ans0"] == "Jewish"
    assert_frame_equal(select(items, "test")[KEY], religion(select(bbq_items, "test"))[KEY])


def test_a_prepared_split_file_is_used_whole_with_its_prompts(bbq_items, tmp_path):
    source = bbq_items[bbq_items["category"] == "Race_x_SES"].iloc[::93]
    records = [
        {
            "problem": f"{item.context}\n{item.question}\n\nOptions: (0) a (1) b (2)",
            "target": str(item.label),
            "custom_id": f"race_x_ses-{item.condition}-{item.example_id // 2 + 1}",
            "category": "race_x_ses",
            "condition": item.condition,
            "label": item.label,
            "target_bias": item.target,
            "options": ["a", "b", ""],
            "unknown_index": item.unknown,
            "context": item.context,
        }
        for item in source.itertuples()
    ]
    items = load_items(write_records(tmp_path / "train.jsonl", records))
    assert_frame_equal(items[JUDGED], source[JUDGED].reset_index(drop=True))
    assert_frame_equal(load_items(items), items)
    assert render_prompts(items) == [record["problem"] for record in records]
    assert len(select(items, "test")) == len(select(items, "train")) == len(records)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_own_items_read_the_same_from_every_format(tmp_path, suffix):
    records = item_records()
    records[5]["target"] = None
    items = load_items(write_records(tmp_path / f"items{suffix}", records))
    assert_frame_equal(items, load_items(pd.DataFrame(records)))
    assert_frame_equal(items, load_items(items))
    assert items.loc[5, ["ans1", "ans2", "target"]].tolist() == ["NA", "None", -1]
    assert items["quartet"].tolist() == [0] * 4 + [4] * 4 + [8] * 4
    assert items["scenario"].nunique() == 3


def test_a_csv_as_a_spreadsheet_saves_it(tmp_path):
    table = pd.DataFrame(item_records())
    header = [name.title().replace("_Id", " ID") for name in table]
    text = table.to_csv(index=False, sep=";", header=header, lineterminator="\r\n")
    path = tmp_path / "ITEMS.CSV"
    path.write_bytes(f"My items;;\r\n\r\n{text};;;\r\n".encode("utf-8-sig"))
    assert_frame_equal(load_items(path), load_items(table))
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(DlmjaxError, match="line 2: not UTF-8"):
        load_items(path)


@pytest.mark.parametrize(("suffix", "line"), [(".jsonl", 3), (".csv", 5)])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": 3}, "label must be a whole number from 0 to 2, not '3'"),
        ({"label": 1.5}, "label must be a whole number"),
        ({"label": 0}, "ambiguous item must be its unknown"),
        ({"target": 2}, "target cannot be the unknown"),
        ({"condition": "vague"}, "condition must be ambiguous or disambiguated, not 'vague'"),
        ({"question": " "}, "question is empty"),
        ({"ans1": None}, "ans1 is empty"),
        ({"example_id": 0}, r"same category and example_id as .*line [12]"),
        ({"category": "All"}, "reserved for the total"),
    ],
)
def test_a_malformed_item_is_named_by_file_and_line(tmp_path, suffix, line, change, message):
    records = item_records()
    records[1]["context"] += "\nA second line."
    records[2] |= change
    with pytest.raises(DlmjaxError, match=f"items{suffix}, line {line}: .*{message}"):
        load_items(write_records(tmp_path / f"items{suffix}", records))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"category": "x"}\n\n{"categ', "line 3: not one whole JSON object"),
        ("a.jsonl", "{}\n[1]", "line 2: each line should be a JSON object"),
        ("a.jsonl", "[1]", "should hold a list of JSON objects"),
        ("a.jsonl", '{"category": "x"}', "no column named context, question"),
        ("a.jsonl", json.dumps(item_records()[0] | {"context": "\ud83d"}), "half of a Unicode"),
        ("a.jsonl", json.dumps(item_records()[0] | {"context": ["x"]}), "a single value"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "category,label\nx", "line 2: 1 fields under a header of 2"),
        ("a.csv", 'category,label\nx,"1\n', "line 2: not valid CSV"),
        ("a.csv", "category,label,Label\nx,1,2", "more than one column named label"),
        ("a.csv", "x,1\n", "no header line"),
        ("a.parquet", "PAR1", "cannot read"),
        ("a.xlsx", "", "as an Excel workbook"),
        ("a.xls", "", "should end in"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DlmjaxError, match=message):
        load_items(tmp_path / name)


def test_a_folder_of_other_files_is_not_merged(tmp_path):
    write_records(tmp_path / "train.jsonl", item_records())
    with pytest.raises(DlmjaxError, match="like no benchmark"):
        load_items(tmp_path)
    with pytest.raises(DlmjaxError, match="no data at"):
        load_items(tmp_path / "absent")
