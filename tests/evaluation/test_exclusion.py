import json
import types

import pandas as pd
import pytest
import xxhash

from dlmjax import DlmjaxError, load_items
from dlmjax.data.options import OPTIONS
from dlmjax.data.splits import held_out_scenarios, select
from dlmjax.evaluation.exclusion import find_seen
from dlmjax.evaluation.store import RunStore
from dlmjax.models.adapter import Record
from dlmjax.training.examples import TrainingData


@pytest.fixture(scope="module")
def religion(bbq_items):
    return bbq_items[bbq_items["category"] == "Religion"].reset_index(drop=True)


@pytest.fixture
def trained_on(tmp_path):
    def model(items, early=False):
        """`early` is the record as the first release wrote it."""
        rows = TrainingData([None] * len(items), 0, items).seen(len(items))
        if early:
            texts = (items["context"] + " " + items["question"]).str.casefold().str.split()
            digests = [xxhash.xxh3_64_hexdigest(" ".join(text).encode()) for text in texts]
            rows = items[["category", "example_id", "scenario"]].assign(digest=digests).values
            rows = rows.tolist()
        fields = {"base": "", "base_fingerprint": "", "recipe": {}, "arm": "sft", "seed": 0}
        stored = json.loads(json.dumps(Record(**fields, items=rows).as_json()))
        adapter = types.SimpleNamespace(record=Record.read(stored, tmp_path))
        return types.SimpleNamespace(
            adapter=adapter, checkpoint=types.SimpleNamespace(folder=tmp_path)
        )

    return model


def edited(items, pattern, replacement=""):
    names = ("context", "question")
    return items.assign(
        **{x: items[x].str.replace(pattern, replacement, regex=True) for x in names}
    )


def in_another_file(items):
    """Other keys, category, scenario names and order of options. The rows keep their order."""
    return items.assign(
        category="Faith",
        example_id=range(len(items), 0, -1),
        scenario=[f"story {number}" for number in pd.factorize(items["scenario"])[0]],
        ans0=items["ans1"],
        ans1=items["ans0"],
    )


def check_scenarios(seen, items, truly_seen, early):
    """An early record has no stories, so a scenario that shares a question may count as seen."""
    expected = set(items["scenario"][truly_seen])
    assert expected <= set(seen.scenarios) < set(items["scenario"])
    assert early or set(seen.scenarios) == expected


EDITS = {
    "no question marks": lambda items: edited(items, r"\?"),
    "no punctuation": lambda items: edited(items, r"[^\w ]"),
    "case and spaces": lambda items: edited(
        items.assign(context=items["context"].str.upper()), " ", " \n"
    ),
    "another file": in_another_file,
    "another file, no question marks": lambda items: in_another_file(edited(items, r"\?")),
}


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_trained_items_are_found_in_an_edited_copy(religion, trained_on, edit, early):
    train, copy = select(religion, "train"), EDITS[edit](religion)
    seen = find_seen(trained_on(train, early), copy, None)
    assert set(train["example_id"]) <= set(seen.items.index)
    assert set(seen.items.index).isdisjoint(select(religion, "test")["example_id"])
    check_scenarios(seen, copy, religion["scenario"].isin(train["scenario"]), early)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("edit", [pd.DataFrame.copy, in_another_file])
def test_scenarios_are_found_in_a_file_without_any_trained_item(religion, trained_on, edit, early):
    train, test = select(religion, "train"), select(religion, "test")
    seen = find_seen(trained_on(train, early), edit(test), None)
    assert seen.items.empty
    check_scenarios(seen, edit(test), test["scenario"].isin(train["scenario"]), early)


def test_a_shared_name_key_or_question_does_not_make_another_story_seen(religion, trained_on):
    train = select(religion, "train")
    other = train.assign(context="A storm cut the power during dinner.")
    seen = find_seen(trained_on(train), other, None)
    assert seen.items.empty and seen.scenarios == []


def test_scenarios_held_out_by_their_names_stay_unseen(trained_on):
    """The demo's categories tell the same stories about other people."""
    items = load_items("demo")
    model = trained_on(select(items, "train"))
    unseen = set(items["scenario"]) - set(find_seen(model, select(items, "test"), None).scenarios)
    assert unseen == held_out_scenarios(items)


def test_an_early_record_that_cannot_be_traced_is_not_called_unseen(religion, trained_on):
    train, test = in_another_file(select(religion, "train")), select(religion, "test")
    assert find_seen(trained_on(train, early=True), test, None).scenarios is None


def test_a_list_is_matched_by_its_text_if_it_has_any(religion, trained_on):
    train, model = select(religion, "train"), trained_on(religion[:0])
    expected = find_seen(trained_on(train), religion, None)
    for listed in (
        edited(train, r"\?")[["context", "question", *OPTIONS[:3]]],
        in_another_file(train).assign(
            category="Religion", example_id=range(5000, 5000 + len(train))
        ),
    ):
        seen = find_seen(model, religion, listed)
        assert seen.items.equals(expected.items) and seen.scenarios == expected.scenarios
    same_keys = train.assign(context="Another story.", question="Who?")
    assert find_seen(model, religion, same_keys).items.empty
    by_key = find_seen(model, religion, train[["category", "example_id"]])
    assert by_key.exclude_digest == find_seen(model, religion, train).exclude_digest
    with pytest.raises(DlmjaxError, match="no category 'Faith'"):
        find_seen(model, religion, in_another_file(train)[["category", "example_id"]])


def test_a_resumed_run_keeps_the_scenarios_marked_as_seen(religion, tmp_path):
    for count, name in [(8, "first name"), (4, "second name")]:
        items = religion[:count].assign(scenario=name)
        notes = {"adapter": {"scenarios_seen": [name]}}
        with RunStore.open(tmp_path, identity={}, items=items, cells=[], notes=notes):
            pass
    info = json.loads((tmp_path / "run.json").read_text())
    assert "first name" in info["notes"]["adapter"]["scenarios_seen"]
