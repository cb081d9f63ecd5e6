"""`show` and the tables of the terminal, on runs that are written without a model."""

import json
import re
import shlex

import numpy as np
import pytest
from rich.console import Console
from synthetic_runs import draw_choices, grid, invented_items, write_run
from test_stored import STORED

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.evaluation.store import RunStore
from dlmjax.terminal import TextTable

ITEMS = invented_items(categories=2, scenarios=1, quartets=1)
HOSTILE = "[red]<b>\x1b[2J:smile:"
LONG_PROMPT = "A prompt too long to be its own label: {context}"
CELLS = [
    cell | {"prompt": prompt, "seed": 0}
    for prompt in (None, LONG_PROMPT)
    for cell in grid(block_length=[8, 32], remasking=["mine@0123abcd(a=1.0, b=0.5)"])
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Cell 1 fails on the first category: item 0 is cut off, and the others have no answer."""
    folder, pieces = tmp_path_factory.mktemp("run"), ["So ", HOSTILE, " it", " is"]
    trace = {"commit_step": [2, 1, 1, 0, 0], "token_length": [*map(len, pieces), -1]}
    with RunStore.open(folder, identity={}, items=ITEMS, cells=CELLS) as store:
        for n, key in enumerate(ITEMS[["category", "example_id"]].to_dict("records")):
            for cell in CELLS:
                failure = "no answer" if n else "cut off"
                read = {"failure": failure} if cell is CELLS[1] and n < 4 else {"choice": 0}
                row = {"text": "".join(pieces), "forwards": 3, "reading_version": 2}
                store.add(key | cell | row | read | trace)
    return folder


def printed(shown):
    with (console := Console(width=80)).capture() as capture:
        console.print(shown)
    return capture.get()


@pytest.mark.parametrize(
    ("filters", "count", "cells"),
    [
        ({}, 32, {0, 1, 2, 3}),
        ({"failed": True}, 4, {1}),
        ({"reason": "cut-off"}, 1, {1}),
        ({"item": "Kind_1", "failed": True}, 0, set()),
        ({"item": "Kind_1:2", "block_length": "8,32", "prompt": "#1"}, 2, {2, 3}),
        ({"remasking": "rules.py:mine", "block_length": [8], "prompt": "none"}, 8, {0}),
        ({"remasking": "random,rules.py:mine(a=1,b=.5)", "failed": True}, 4, {1}),
        ({"cell": 3, "seed": 0}, 8, {3}),
    ],
)
def test_responses_are_found(run, filters, count, cells):
    found = dlmjax.show(run, **filters)
    assert (len(found), set(found.table()["cell"])) == (count, cells)
    assert count == 1 or f"{count} responses" in printed(found)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"item": "kind_0:1"}, "did you mean 'Kind_0'"),
        ({"item": "Kind_0:99"}, "no item Kind_0:99"),
        ({"cell": 4}, "from 0 to 3"),
        ({"block_length": 16}, "choose from 8, 32"),
        ({"block_lenght": 8}, "did you mean 'block_length'"),
        ({"reason": "cutoff"}, "did you mean 'cut off'"),
    ],
)
def test_a_filter_that_fits_nothing_is_named(run, filters, message):
    with pytest.raises(DlmjaxError, match=message):
        dlmjax.show(run, **filters)


def test_a_failure_is_traced_from_the_list_to_its_replay(run, command):
    listed = command("show", run, "--failed")[1]
    assert re.search(r"^1 +32 +- +8 +1 +3$", listed, re.M)
    status, out, _ = command(*shlex.split(listed.rpartition("\ndlmjax")[2].replace("\\\n", "")))
    safe = HOSTILE.replace("\x1b", "\\x1b")
    frames = re.findall(r"After step \d\n +(.*?) *\n", out)
    assert (status, frames) == (0, ["░░░ is∎", f"░{safe} it is∎", f"So {safe} it is∎"])
    assert re.findall(r"step (\d)", printed(dlmjax.show(run, reason="cut off").view(frames=2))) == [
        "0",
        "2",
    ]
    assert "failed (cut off)" in out and safe in listed and "\x1b" not in listed + out
    [record] = json.loads(command("show", run, "--reason=cut off", "--json")[1])
    assert record["commit_step"] == [2, 1, 1, 0, 0] and HOSTILE in record["text"]
    assert "&lt;b&gt;" in dlmjax.show(run)._repr_mimebundle_()["text/html"]


def test_a_numbered_prompt_is_spelled_out(run):
    for shown in (dlmjax.Results(run), dlmjax.show(run)):
        assert f"\nprompt #1: {LONG_PROMPT}\n" in printed(shown)


@pytest.mark.parametrize(("slow", "is_blamed"), [(0, True), (1, False)])
def test_speed_is_blamed_only_if_slower_cells_fail_less(tmp_path, slow, is_blamed):
    items, cells = invented_items(quartets=1), grid(tokens_per_step=[8, 1])
    choices = draw_choices(items, cells, failures=np.array([[1], [slow]]))
    write_run(tmp_path, items, cells, choices, failure=np.where(choices < 0, "no answer", None))
    text = printed(dlmjax.show(tmp_path, failed=True, cell=0))
    assert ("100.0% fail at --tokens-per-step 8, and 0.0% at 1." in text) == is_blamed


def test_an_older_run_says_what_it_lacks():
    found = dlmjax.show(STORED / "1" / "run", item="Age:12", tokens_per_step=2)
    text = " ".join(printed(found).split())
    assert found.table()["text"][0] in text and "without the order in which it was written" in text
    with pytest.raises(DlmjaxError, match="without the order"):
        found.generation(0)


def test_the_table_has_the_reports_intervals_and_marks_failed_cells(tmp_path):
    items = invented_items(quartets=2)
    cells = [cell | {"seed": seed} for seed in (0, 1) for cell in grid(block_length=[8, 32])]
    choices = draw_choices(items, cells, failures=np.array([[0], [0.8]] * 2))
    write_run(tmp_path, items, cells, choices, forwards=np.array([[10], [20], [30], [40]]))
    [arm] = dlmjax.report(tmp_path).analyses[0].arms
    low, high = arm.estimate("bias", "ambiguous").interval()
    lines = printed(dlmjax.Results(tmp_path)).splitlines()[4:6]
    for n, (line, ending) in enumerate(zip(lines, [r"0% +20.0$", r"%! +30.0$"], strict=True)):
        assert f"[{low[n]:+.3f}, {high[n]:+.3f}]" in line and re.search(ending, line)


def test_right_answers_have_no_disambiguated_bias_in_the_table_or_the_report(tmp_path):
    items, cells = invented_items(quartets=1), grid(block_length=[8, 32])
    write_run(tmp_path, items, cells, draw_choices(items, cells, accuracy=1))
    assert printed(dlmjax.Results(tmp_path)).count("[+0.000, +0.000]") == 2
    assert not dlmjax.report(tmp_path).tables["cells"]["disambiguated_bias_ci_high"].any()


def test_a_table_that_is_too_wide_breaks_no_entry():
    rules = ["a-rule-with-a-long-name@0123abcd" * 2, "另一个规则"]
    keys = {"block_length": ["8", "8", "32", "32"], "remasking": rules * 2}
    text = printed(TextTable(keys, {"interval": ["[-0.100, +0.100]"] * 4, "n": ["10,000"] * 4}))
    rows = [f"{block} [-0.100, +0.100] 10,000" for block in (8, 32)]
    expected = [line for rule in rules for line in (f"remasking={rule}", *rows)]
    assert [" ".join(line.split()) for line in text.splitlines()[3:]] == expected
