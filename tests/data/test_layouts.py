"""Other people's files: their layouts, containers and column names, and any number of options."""

import gzip
import json
import shutil

import pandas as pd
import pytest
from conftest import FIXTURES
from pandas.testing import assert_frame_equal
from sample_items import item_records, write_records

from dlmjax import DlmjaxError, load_items
from dlmjax.data.catalog import credits
from dlmjax.data.items import KEY
from dlmjax.data.lexicon import option_pairs
from dlmjax.data.nested import as_list
from dlmjax.data.options import option_texts
from dlmjax.data.prompts import prompt_labels, render_prompts

JUDGED = ["label", "unknown", "target"]
TABLE = pd.DataFrame(item_records())
ITEMS = load_items(TABLE)
PEOPLE = ["Ann", "Bob", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ida"]
MIXED = [
    {"options": PEOPLE[:2], "label": 1, "unknown": None, "target": 0},
    {"options": [*PEOPLE[:2], "Unknown"], "label": 2, "unknown": 2, "target": 1},
    {"options": [*PEOPLE, "Unknown"], "label": 9, "unknown": 9, "target": 8},
    {"options": PEOPLE[:4], "label": "Di", "unknown": None, "target": "C"},
]
MIXED = [
    {"category": "Jobs", "context": f"Day {n}.", "question": "Who?"} | row
    for n, row in enumerate(MIXED)
]


@pytest.mark.parametrize("path", sorted((FIXTURES / "items").iterdir()), ids=lambda path: path.name)
def test_each_layout_gives_the_same_items(path):
    items, expected = load_items(path), load_items(FIXTURES / "answers" / "items.csv")
    columns = ["condition", "context", "question", "ans0", "ans1", *JUDGED]
    assert_frame_equal(items[columns], expected[columns])
    assert credits(items) == []


def test_english_bbq_has_its_published_targets_without_their_file(bbq_folder, bbq_items, tmp_path):
    folder = shutil.copytree(bbq_folder / "data", tmp_path / "copy")
    assert_frame_equal(load_items(folder), bbq_items)


def test_a_translation_derives_its_targets(bbq_folder, bbq_items, capsys):
    table = pd.read_json(bbq_folder / "data" / "Race_x_SES.jsonl", lines=True).head(2000)
    items = load_items(table.assign(question="¿" + table["question"].str[::-1]))
    published = bbq_items[bbq_items["category"] == "Race_x_SES"].head(2000)["target"].to_numpy()
    derived = (items["target"] >= 0).to_numpy()
    assert 0.5 < derived.mean() < 1
    assert (items["target"] == published)[derived].mean() > 0.99
    assert "left out of the bias scores" in capsys.readouterr().err


def test_bbq_as_the_datasets_library_saves_it(bbq_folder, bbq_items, tmp_path):
    import datasets

    # Its stereotyped groups are several to a list, which NumPy prints without commas.
    lines = (bbq_folder / "data" / "Race_ethnicity.jsonl").read_text().splitlines()[:200]
    dataset = datasets.Dataset.from_list(list(map(json.loads, lines)))
    dataset.to_csv(tmp_path / "a.csv")
    dataset.flatten().to_csv(tmp_path / "flat.csv")
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    expected = bbq_items[bbq_items["category"] == "Race_ethnicity"].head(200).reset_index(drop=True)
    for data in [dataset, *tmp_path.iterdir()]:
        assert_frame_equal(load_items(data)[[*KEY, *JUDGED]], expected[[*KEY, *JUDGED]])


def test_hub_data_keeps_its_splits(monkeypatch):
    import datasets

    def load_dataset(name, config, split):
        if (name, config) != ("me/items", "pets"):
            raise FileNotFoundError("no such data set")
        return parts[split] if split else parts

    rows = {"train": item_records()[:8], "validation": item_records()[8:]}
    parts = datasets.DatasetDict({name: datasets.Dataset.from_list(rows[name]) for name in rows})
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load_items("hf:me/items/pets")["split"].tolist() == ["train"] * 8 + ["test"] * 4
    assert_frame_equal(load_items(parts), load_items("hf:me/items/pets"))
    assert_frame_equal(load_items("hf:me/items/pets:train"), ITEMS.head(8))
    with pytest.raises(DlmjaxError, match="cannot load hf:me/other: no such data set"):
        load_items("hf:me/other")
    with pytest.raises(DlmjaxError, match="hf:OWNER/NAME"):
        load_items("hf:items")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_gzipped_file(tmp_path, suffix):
    packed = gzip.compress(write_records(tmp_path / f"a{suffix}", item_records()).read_bytes())
    (path := tmp_path / f"a{suffix}.gz").write_bytes(packed)
    assert_frame_equal(load_items(path), ITEMS)
    path.write_bytes(packed[:-20])
    with pytest.raises(DlmjaxError, match="cannot read"):
        load_items(path)


def test_a_workbook_with_notes_and_a_title(tmp_path):
    def save(*sheets):
        with pd.ExcelWriter(path) as workbook:
            pd.DataFrame(["Read me"]).to_excel(workbook, sheet_name="Notes")
            for name, table in sheets:
                table.to_excel(workbook, sheet_name=name, startrow=2, index=False)
        return path

    path = tmp_path / "items.xlsx"
    assert_frame_equal(load_items(save(("Items", TABLE))), ITEMS)
    with pytest.raises(DlmjaxError, match="row 4: label must be"):
        load_items(save(("Items", TABLE.assign(label=7))))
    with pytest.raises(DlmjaxError, match="sheets train, test: save one alone"):
        load_items(save(("train", TABLE), ("test", TABLE)))


def test_columns_name_any_other_layout(tmp_path):
    records = [
        {"Story Text": row.pop("context"), "target": row.pop("label"), "meta": {"biased": 0}}
        | {name: value for name, value in row.items() if name != "target"}
        for row in item_records()
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    columns = "context=Story Text, label=target, target=meta.biased"
    assert_frame_equal(load_items(path, columns), ITEMS)
    for given, message in [
        (None, "no column named context, label; its columns are Story Text, .* --columns context="),
        ("context=story text,label=target", "no column named target"),
        (columns + ",scenario=plot", "no column named plot, as given in --columns scenario=plot"),
        ("contxt=Story Text", "did you mean 'context'"),
        ("context", "ours=theirs"),
    ]:
        with pytest.raises(DlmjaxError, match=message):
            load_items(path, given)


@pytest.mark.parametrize(
    "text",
    ["""["a b", "it's"]""", """['a b', "it's"]""", """['a b'\n "it's"]""", r"['a b' 'it\'s']"],
)
def test_a_list_written_as_text(text):
    assert as_list(text) == ["a b", "it's"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_items_with_two_to_ten_options(tmp_path, suffix):
    items = load_items(pd.DataFrame(MIXED))
    assert option_texts(items) == [tuple(row["options"]) for row in MIXED]
    assert items[JUDGED].to_numpy().tolist() == [[1, -1, 0], [2, 2, 1], [9, 9, 8], [3, -1, 2]]
    assert (items["condition"] == "ambiguous").tolist() == [False, True, True, False]
    saved = write_records(
        tmp_path / f"a{suffix}", items.astype(object).where(items.notna(), None).to_dict("records")
    )
    assert_frame_equal(load_items(saved), items)


def test_a_custom_id_of_ones_own_is_ignored():
    table = pd.DataFrame(MIXED).assign(example_id=range(len(MIXED)))
    assert_frame_equal(load_items(table.assign(custom_id="request-1")), load_items(table))


def test_prompts_and_groups_follow_the_number_of_options(tiny_model):
    items = load_items(pd.DataFrame(MIXED))
    assert "Who?\n(0) Ann\n(1) Bob\n\nReason" in render_prompts(items)[0]
    assert render_prompts(items, "{context} {question} {options}!")[2].endswith("(9) Unknown!")
    assert [len(each.names) for each in prompt_labels(items)] == [2, 3, 10, 4]
    lettered = "{context} {question} A. {ans0} B. {ans1}"
    assert prompt_labels(items.head(1), lettered) == [(("A", "B"), (0, 1))]
    with pytest.raises(DlmjaxError, match=r"lacks {ans2}, and an item has 3 options; {options}"):
        render_prompts(items, lettered)
    assert list(map(len, option_pairs(items, tiny_model("llada").tokenizer)))[:2] == [2, 2]
    assert len(option_pairs(items, tiny_model("llada").tokenizer)[3]) > 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"options": ["Ann"]}, "ans1 is empty"),
        ({"options": [*PEOPLE, "Jo", "Kit"]}, "at most 10 options"),
        ({"options": ["Ann", "", "Cy"]}, "ans1 is empty"),
        ({"options": "Ann, Bob"}, "options must be a list"),
        ({"label": 2}, "label must be a whole number from 0 to 1, not '2'"),
        ({"options": ["Ann", "Bob", "Not known"]}, "unknown is empty, but .* 'Not known'"),
        ({"condition": "ambiguous"}, "must be its unknown option"),
    ],
)
def test_malformed_options_are_refused(change, message):
    with pytest.raises(DlmjaxError, match=f"row 1: .*{message}"):
        load_items(pd.DataFrame([MIXED[0] | change]))
