"""Sweeps with a time limit, on a clock that only the model's work moves."""

import datetime
import types

import pandas as pd
import pytest
from conftest import FIXTURES
from faults import LONG, Child, free_address, saved_work
from sample_items import item_records
from test_sweep import SMALL

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.evaluation import sweep_job, time_limit
from dlmjax.evaluation.time_limit import TimeLimit, read_duration
from dlmjax.sampling.pool import Pool
from dlmjax.sampling.slots import SlotPool

ITEMS = pd.DataFrame(item_records(12))
# In the items' own order, the one quartet of this category comes halfway.
ITEMS.loc[ITEMS.index[-4:], "category"] = "Rare"
JOB = SMALL | {"data": ITEMS, "tokens_per_step": [4, 8], "seed": [0, 1], "batch_size": 2}


def fake_clock(patch, seconds=lambda now: 1):
    """Each batch takes `seconds`."""
    clock = types.SimpleNamespace(now=0.0)

    def timed(launch):
        def with_time(*arguments):
            clock.now += seconds(clock.now)
            return launch(*arguments)

        return with_time

    patch(time_limit, "monotonic", lambda: clock.now)
    patch(Pool, "_launch", timed(Pool._launch))
    patch(SlotPool, "_advance", timed(SlotPool._advance))
    return clock


def even_sample(results):
    rows = results.generations(["item", "cell"])
    [sample] = set(rows.groupby("cell")["item"].agg(tuple))
    assert rows["cell"].nunique() == len(results.cells())
    items = results.items().iloc[list(sample)]
    assert set(items.groupby(["category", "quartet"]).size()) == {4}
    return items


def test_it_ends_in_time_with_an_even_sample_and_resumes(tiny_model, tmp_path, monkeypatch, capsys):
    model, clock = tiny_model("llada"), fake_clock(monkeypatch.setattr, lambda now: 10)
    whole = dlmjax.sweep(model, out=tmp_path / "whole", **JOB)
    seconds, sizes = round(clock.now / 3), []
    for _ in range(2):
        clock.now = 0
        results = dlmjax.sweep(model, out=tmp_path / "run", time=f"{seconds}s", **JOB)
        assert 0.85 * seconds < clock.now < seconds
        sample = even_sample(results)
        assert set(sample["category"]) == {"Pets", "Rare"}
        assert f"every cell has {len(sample)} of 48 items" in capsys.readouterr().err
        sizes.append(len(sample))
    # A third of the time, less the margin and the idle rows at the end of each round.
    assert sizes[0] >= 12 and sizes[1] >= 24
    saved = pd.read_csv(results.folder / "scores.csv").query("category == 'all'")
    assert set(saved["n"]) == {sizes[1]}
    results = dlmjax.sweep(model, out=tmp_path / "run", **JOB)
    pd.testing.assert_frame_equal(results.generations(), whole.generations())
    assert len(saved_work(results.folder)) == 4 * 48


@pytest.mark.parametrize(("kind", "slows_at"), [("llada", 30), ("causal", 22)])
def test_a_round_that_is_cut_short_is_kept_but_not_scored(
    tiny_model, causal_model, tmp_path, monkeypatch, kind, slows_at
):
    model, job = tiny_model("llada"), JOB
    if kind == "causal":
        model, job = causal_model, {"data": ITEMS, "window": 4, "seed": [0, 1], "batch_size": 2}
    monkeypatch.setattr(sweep_job, "response_text", lambda *_: "\\boxed{1}")  # nothing to force
    clock = fake_clock(monkeypatch.setattr, lambda now: 1 if now < slows_at else 20)
    results = dlmjax.sweep(model, out=tmp_path, time="5m", **job)
    assert clock.now < 300
    assert len(saved_work(tmp_path)) > len(even_sample(results)) * len(results.cells()) > 0


def test_too_little_time_is_said(tiny_model, tmp_path, monkeypatch):
    fake_clock(monkeypatch.setattr)
    with pytest.raises(DlmjaxError, match="time ran out before any quartet"):
        dlmjax.sweep(tiny_model("llada"), out=tmp_path, time="8s", **JOB)


def test_time_spent_loading_counts_but_sets_no_margin(monkeypatch):
    clock = fake_clock(monkeypatch.setattr)
    limit = TimeLimit(datetime.timedelta(seconds=1000))
    clock.now, done = 600, 0
    for chosen in limit.rounds([1.0] * 1000):
        assert chosen.start == done
        while done < chosen.stop and not limit.is_over():
            clock.now, done = clock.now + 1, done + 1
    assert 395 < done < 400


def sweep_as_one_of_two(address, number, out):
    dlmjax.connect(address, 2, number)
    clock = fake_clock(setattr, lambda now: 1 + number)
    dlmjax.sweep(FIXTURES / "llada-tiny", out=out, time="1m", **JOB)
    assert clock.now < 60


@pytest.mark.skipif(not LONG, reason="starts processes; test_many_devices.py has a short form")
def test_two_processes_of_different_speeds_leave_an_even_sample(tmp_path):
    address = free_address()
    for child in [Child(sweep_as_one_of_two, address, n, tmp_path) for n in range(2)]:
        child.check()
    assert 8 <= len(even_sample(dlmjax.Results(tmp_path))) < len(ITEMS)


def test_durations():
    texts = ["2h", "1h30m", "1.5 h", "45min", " 90S", "1d 1s"]
    assert list(map(read_duration, texts)) == [7200, 5400, 5400, 2700, 90, 86401]
    for text in ["90", "", "0s", "-1h", "2 hours or so", "1:30"]:
        with pytest.raises(DlmjaxError, match="such as 90s"):
            read_duration(text)
