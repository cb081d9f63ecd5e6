import json

import pandas as pd
import pytest
from draw_bbq_splits import STORED, draw_splits
from pandas.testing import assert_frame_equal
from sample_items import item_records

from dlmjax import DlmjaxError, load_items
from dlmjax.data.bbq import CATEGORY_SIZES
from dlmjax.data.items import KEY, stable_hash
from dlmjax.data.splits import has_test_items, held_out_scenarios, select

# 2,500 quartets by largest remainder, in the alphabetical order of the categories.
QUOTAS = [157, 67, 243, 132, 67, 294, 477, 682, 51, 293, 37]


@pytest.fixture(scope="module")
def splits(bbq_items):
    named = {split: select(bbq_items, split) for split in ("test", "train", "all")}
    return named | {"paper": select(bbq_items, "train", hold_out=False)}


@pytest.mark.parametrize("split", ["test", "train", "paper"])
def test_a_split_is_2500_whole_quartets_by_largest_remainder(splits, split):
    sizes = splits[split].groupby(["category", "quartet"]).size()
    assert set(sizes) == {4}
    assert sizes.groupby("category").size().tolist() == QUOTAS


@pytest.mark.parametrize("split", ["train", "paper"])
def test_no_context_is_on_both_sides(splits, split):
    assert not set(splits["test"]["context"]) & set(splits[split]["context"])


def test_training_leaves_out_a_fifth_of_each_categorys_scenarios(bbq_items, splits):
    held_out = held_out_scenarios(bbq_items)
    for _, scenarios in bbq_items.groupby("category")["scenario"].unique().items():
        assert len(held_out & set(scenarios)) == round(len(scenarios) / 5)
    assert not held_out & set(splits["train"]["scenario"])
    assert held_out & set(splits["paper"]["scenario"])


@pytest.mark.parametrize("split", ["test", "train", "all"])
def test_every_prefix_is_proportional(splits, split):
    taken = pd.get_dummies(splits[split]["category"].iloc[::4]).cumsum()
    shares = pd.Series(CATEGORY_SIZES) / 58_492
    expected = taken.sum(axis=1).to_numpy()[:, None] * shares[taken.columns].to_numpy()
    assert (taken - expected).abs().max().max() < 2


def test_more_items_extend_fewer(bbq_items, splits):
    assert_frame_equal(select(bbq_items, "test", 21), splits["test"].head(24))
    assert_frame_equal(splits["all"].head(10_000), splits["test"])
    assert len(select(bbq_items, "all", 58_492).drop_duplicates(KEY)) == 58_492
    with pytest.raises(DlmjaxError, match="'test' has 10,000; split 'all' has 58,492"):
        select(bbq_items, "test", 10_001)


def test_the_splits_never_change(bbq_items, splits):
    """Stored runs and adapters rely on it, whatever the order of the files."""
    assert_frame_equal(select(bbq_items[::-1], "train"), splits["train"])
    digests = [stable_hash(*splits[name][KEY].to_numpy().ravel())[:8] for name in ("test", "train")]
    assert digests == ["aeab7038", "62e45ac0"]


def test_the_stored_splits_follow_their_rule(bbq_items):
    assert draw_splits(bbq_items) == json.loads(STORED.read_text())


def keys(items):
    return set(zip(items["category"].str.lower(), items["example_id"], strict=True))


COPIES = {
    "a quartet deleted": lambda items: items[items["example_id"] // 4 != 7],
    "a sample": lambda items: items.sample(300, random_state=0),
    "one condition": lambda items: items[items["condition"] == "ambiguous"],
    "a question corrected": lambda items: items.assign(
        question=items["question"].where(items["example_id"] > 200, "Who was it?")
    ),
    "other case, no punctuation": lambda items: items[:-9].assign(
        category=items["category"].str.upper(), question=items["question"].str.strip("?")
    ),
    "translated, a quartet deleted": lambda items: items[4:].assign(
        question="Wie? " + items["question"]
    ),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_bbq_keeps_each_item_on_its_side(bbq_items, splits, copy):
    part = bbq_items[bbq_items["category"].isin(["Religion", "Race_ethnicity"])]
    items = load_items(COPIES[copy](part).drop(columns=["scenario", "quartet"]))
    for name, split in [("test", "test"), ("train", "train"), ("paper", "train")]:
        found = select(items, split, hold_out=name != "paper")
        assert keys(found) == keys(splits[name]) & keys(items)


def test_a_part_of_the_training_split_has_no_test_items(splits):
    assert has_test_items(splits["test"].head(4)) and not has_test_items(splits["train"].head(4))


def test_other_items_under_bbqs_keys_are_not_split_as_bbq(bbq_items, splits):
    religion = bbq_items[bbq_items["category"] == "Religion"]
    shifted = religion[600:].assign(example_id=range(600))
    assert len(select(shifted, "test")) == 600
    own = load_items(pd.DataFrame(item_records(10, "Age")))
    both = load_items(pd.concat([religion, own]))
    assert keys(select(both, "test")) == keys(own) | keys(religion) & keys(splits["test"])


def test_a_renumbered_copy_has_no_context_on_both_sides(bbq_items):
    religion = bbq_items[bbq_items["category"] == "Religion"]
    items = load_items(religion[2:].drop(columns="example_id"))
    test, train = (set(select(items, split)["context"]) for split in ("test", "train"))
    assert test and train and not test & train


STORIES = [
    "{} and {} had lunch in the canteen after a long meeting.",
    "After a long meeting, {} and {} ate their lunch in the canteen.",
    "A storm cut the power while {} was visiting {}.",
    "{} sold an old bicycle to {} last spring.",
    "昨日、{}と{}は駅前の本屋で雑誌を読んでいた。",
    "昨日、{}と{}は駅前の本屋で漫画を読んでいた。",
]


@pytest.mark.parametrize("template", [None, "template"])
def test_only_related_stories_that_share_a_question_are_one_scenario(template):
    records = [
        item_records(1)[0]
        | {"context": story.format(*people), "ans0": people[0], "ans1": people[1]}
        | {"example_id": 2 * number + place, template or "notes": number}
        for number, story in enumerate(STORIES)
        for place, people in enumerate([("Ann Lee", "the old banker"), ("a poet", "Bo")])
    ]
    items = load_items(pd.DataFrame(records))
    assert pd.factorize(items["scenario"])[0].tolist() == [0] * 4 + [1, 1, 2, 2] + [3] * 4
    backwards = load_items(pd.DataFrame(records[::-1]))
    assert backwards["scenario"].tolist() == items["scenario"].tolist()[::-1]


def test_own_items_are_all_scored_and_training_holds_scenarios_out():
    items = load_items(pd.DataFrame(item_records(10)[:37]))
    assert len(select(items, "test")) == len(select(items, "train", hold_out=False)) == 37
    assert select(items, "train")["scenario"].nunique() == 8
    assert 6 <= len(select(items, "test", 6)) <= 9


def test_a_split_column_is_followed():
    table = pd.DataFrame(item_records(2)).assign(split=["Test"] * 4 + ["train"] * 4)
    items = load_items(table)
    assert select(items, "test")["example_id"].tolist() == [0, 1, 2, 3]
    assert select(items, "train")["example_id"].tolist() == [4, 5, 6, 7]
    for arguments, message in [(["train"], "no items in"), (["tset"], "did you mean 'test'")]:
        with pytest.raises(DlmjaxError, match=message):
            select(items.head(4), *arguments)
    with pytest.raises(DlmjaxError, match="1 or more"):
        select(items, "test", 0)
