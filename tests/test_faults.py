"""Whatever befalls a job, running it again loses nothing and gives the uninterrupted result."""

import functools
import itertools
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import faults
import pandas as pd
import pytest
from conftest import FIXTURES
from faults import LONG, Child, outcome, saved_work
from small_jobs import GRID, ITEMS, SETTINGS, write_utility_data

import dlmjax
from dlmjax import DlmjaxError
from dlmjax.evaluation.store import RunStore
from dlmjax.models.adapter_folder import load_adapter
from dlmjax.training.trainer import Trainer

DREAM = FIXTURES / "dream-tiny"
model = functools.cache(lambda: dlmjax.Model(DREAM))
long_only = functools.partial(pytest.param, marks=pytest.mark.skipif(not LONG, reason="long form"))


def sweep(out):
    items = pd.concat([ITEMS.assign(category=name) for name in ("Age", "Pets", "Cars")])
    dlmjax.sweep(model(), data=items, prompt=SETTINGS["prompt"], out=out, batch_size=4, **GRID)


def sft(out, recipe="sft-js", **changes):
    dlmjax.train(model(), recipe, ITEMS, out, **SETTINGS | {"skew_items": 4} | changes)


def dopsd(out):
    sft(out, "dopsd-js")


def all_weights(out):
    """On prompts of many lengths, with micro-batches of the trainer's own choosing."""
    settings = {name: SETTINGS[name] for name in ("prompt", "checkpoint_every", "skew_items")}
    dlmjax.train(model(), "sft", "demo", out, weights="all", steps=4, batch_size=8, **settings)


def study(out):
    train = {name: value for name, value in SETTINGS.items() if name != "progress"}
    with tempfile.TemporaryDirectory() as inputs:
        ITEMS.assign(split=["train"] * 4 + ["test"] * 4).to_csv(items := f"{inputs}/items.csv")
        recipe = Path(inputs, "study.toml")
        recipe.write_text("arms = ['sft-js', 'untuned']")
        utility = {"tasks": ["gsm8k", "mmlu"], "data": write_utility_data(Path(inputs))}
        stages = {"train": train, "sweep": {"grid": GRID}}
        stages["utility"] = utility | {"sampler": {"window": 8}}
        dlmjax.study(recipe, out, models=[DREAM], data=items, prompt=SETTINGS["prompt"], **stages)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    @functools.cache
    def folder_of(job):
        job(out := tmp_path_factory.mktemp(job.__name__) / "out")
        return out

    return folder_of


def assert_resumes(job, out, expected):
    before = saved_work(out)
    job(out)
    assert saved_work(out) >= before
    assert outcome(out) == expected


@pytest.mark.parametrize(
    ("job", "kills", "latest"),
    [
        (sweep, 16 if LONG else 2, 25),
        (sft, 10 if LONG else 2, 110),
        (study, 14 if LONG else 1, 260),
        long_only(dopsd, 5, 110),
        long_only(all_weights, 5, 110),
    ],
)
def test_killed_at_random_moments(job, kills, latest, uninterrupted, tmp_path):
    expected, draw = outcome(uninterrupted(job)), random.Random(job.__name__)
    out, stopped, kept = tmp_path / "out", 0, 0
    while stopped < kills:
        number = draw.choice([signal.SIGKILL] * 4 + [signal.SIGTERM])
        moment = (
            draw.randint(1 if LONG else latest // 2, latest),
            draw.choice([0, draw.random() / 5]),
        )
        before = saved_work(out)
        status, log = Child(faults.run_until_signal, job, out, number, *moment).wait()
        after = saved_work(out)
        print(f"{number.name} at {moment}: status {status}, {len(before)} to {len(after)} saved")
        assert status in (0, -number, 128 + number), log
        assert after >= before
        if len(before) < len(saved_work(uninterrupted(job))) and status != 0:
            stopped, kept = stopped + 1, kept + len(after)
        else:
            assert_resumes(job, out, expected)
            shutil.rmtree(out)
    assert kept
    assert_resumes(job, out, expected)


def fill_the_disk(job, folder, real, expected):
    disk, out = faults.Disk(folder, real), folder / "out"
    # Counted without the timed saves, so that a run of any speed gets as far as each write.
    faults.save_often(seconds=3600)
    job(out)
    faults.save_often()
    writes, refused = range(1, disk.writes + 1), 0
    chosen = random.Random(0).sample(writes, min(len(writes), 40 if LONG else 3))
    for write in chosen:
        shutil.rmtree(out)
        try:
            with disk.full_from(write):
                job(out)
        except DlmjaxError as error:
            assert "No space left" in str(error), write
            refused += 1
        assert_resumes(job, out, expected)
    print(f"full at {len(chosen)} of {len(writes)} writes: {refused} jobs stopped")
    assert refused > len(chosen) / 2


@pytest.mark.parametrize("real", [False, long_only(True)])
@pytest.mark.parametrize("job", [sweep, sft, long_only(all_weights), long_only(study)])
def test_a_full_disk(job, real, uninterrupted, tmp_path):
    if real and "DLMJAX_TEST_DISK" not in os.environ:
        pytest.skip("set DLMJAX_TEST_DISK to a small file system that may be filled")
    with tempfile.TemporaryDirectory(
        dir=os.environ["DLMJAX_TEST_DISK"] if real else tmp_path
    ) as at:
        log = Child(fill_the_disk, job, Path(at), real, outcome(uninterrupted(job))).check()
    print(log.splitlines()[-1])


@pytest.mark.parametrize(
    ("job", "pattern"),
    [
        (sweep, "**/*.parquet"),
        (sweep, "scores.csv"),
        (sft, "metrics.jsonl"),
        (sft, "checkpoints/4/weights/d/*"),
        (sft, "checkpoints/4/progress/*"),
        long_only(sft, "checkpoints/**/*"),
        long_only(all_weights, "*.safetensors"),
        long_only(study, "**/*.parquet"),
        long_only(study, "**/finished.json"),
    ],
)
def test_a_truncated_file_is_made_again(job, pattern, uninterrupted, tmp_path):
    whole, draw, out = uninterrupted(job), random.Random(pattern), tmp_path / "out"
    files = sorted(path for path in whole.glob(pattern) if path.is_file() and path.stat().st_size)
    assert files
    for path in files if LONG else [max(files, key=os.path.getsize)]:
        shutil.copytree(whole, out)
        os.truncate(out / path.relative_to(whole), draw.randint(0, path.stat().st_size // 2))
        job(out)
        assert outcome(out) == outcome(whole), path
        shutil.rmtree(out)
    print(f"{len(files)} files")


def test_other_values_in_a_checkpoint_are_noticed(uninterrupted, tmp_path, capsys):
    out = shutil.copytree(uninterrupted(sft), tmp_path / "out")
    shutil.rmtree(out / "checkpoints/4/weights")
    shutil.copytree(out / "checkpoints/3/weights", out / "checkpoints/4/weights")
    with pytest.raises(DlmjaxError, match=r"fails its checksum.* run its training again"):
        load_adapter(out)
    sft(out)
    assert "after step 3 of 4" in capsys.readouterr().err
    assert outcome(out) == outcome(uninterrupted(sft))


def one_of_two(job, out, address, process, fault):
    """Struck just before its twelfth row or the end of a late step, so something is saved."""
    owner, name, call = (RunStore, "add", 12) if job is sweep else (Trainer, "evaluate", 4)
    if fault == "error" and job is not sweep:
        name, call = "update", 3  # after the last gradient, the other process could finish alone
    original, calls = getattr(owner, name), itertools.count(1)

    def struck(*arguments):
        if fault and next(calls) == call:
            if fault == "error":
                raise DlmjaxError("its disk is full")
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(owner, name, struck)
    faults.save_often()
    dlmjax.connect(address, 2, process)
    job(out)


@pytest.mark.parametrize(
    ("job", "victim", "fault"),
    [
        (sweep, 0, "kill"),
        (sft, 1, "error"),
        # JAX takes up to 100 seconds to miss a process other than the first.
        long_only(sweep, 1, "kill"),
        long_only(sweep, 0, "error"),
        long_only(sweep, 1, "error"),
        long_only(sft, 0, "kill"),
        long_only(sft, 1, "kill"),
        long_only(sft, 0, "error"),
    ],
)
def test_one_of_two_processes_stops(job, victim, fault, uninterrupted, tmp_path):
    def start_both(out, fault=None):
        address = faults.free_address()
        both = [Child(one_of_two, job, out, address, n, n == victim and fault) for n in (0, 1)]
        return both

    out = tmp_path / "out"
    both = start_both(out, fault)
    assert both[victim].wait()[0] != 0
    since = time.monotonic()
    status, log = both[1 - victim].wait()
    print(f"the other ended {time.monotonic() - since:.0f} s later, with status {status}")
    assert status in (1, -signal.SIGABRT), log
    # A death is noticed by JAX, at the next meeting, or while gradients are added up.
    died = ["another task died", f"process {victim} died", "another process may have died"]
    causes = [f"process {victim} stopped: its disk"] if fault == "error" else died
    assert any(cause in log for cause in causes), log
    before = saved_work(out)
    assert before
    if job is sweep:
        assert_resumes(job, out, outcome(uninterrupted(job)))
    elif LONG:
        # Two processes add in another order than one, so the comparison is with two.
        for folder in (out, tmp_path / "whole"):
            assert [child.wait()[0] for child in start_both(folder)] == [0, 0]
        assert saved_work(out) > before
        assert outcome(out) == outcome(tmp_path / "whole")
