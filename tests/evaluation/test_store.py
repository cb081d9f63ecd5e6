import errno
import json
import os
import re
import time

import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal
from rich.console import Console
from sample_items import item_records

from dlmjax import DlmjaxError, Results, Sampler, load_items
from dlmjax.evaluation import run_folder
from dlmjax.evaluation.store import RunStore

ITEMS = load_items(pd.DataFrame(item_records()))
CELLS = [
    Sampler(window=256, block_length=block, tokens_per_step=step, remasking=rule, temperature=0.1)
    for block, step, rule in [(128, 8, "low_confidence"), (8, 1, "random")]
]
IDENTITY = {"model": "tiny", "adapter": None, "seed": 0, "shape": (1, 2)}


def open_run(folder, items=ITEMS, cells=CELLS, identity=IDENTITY, **options):
    return RunStore.open(folder, identity=identity, items=items, cells=cells, **options)


def row(number, cell=CELLS[0], category="Pets"):
    choice = [0, 1, 2, None, 0][(number + cell.tokens_per_step) % 5]
    key = {"category": category, "example_id": number}
    text = "Who knows" if choice is None else f"\\boxed{{{choice}}}"
    return key | cell.as_dict() | {"text": text, "choice": choice, "forwards": 3}


def complete(folder, items=ITEMS, cells=CELLS):
    """Compute what is missing, and return how many rows that was."""
    with open_run(folder, items, cells) as store:
        missing = store.missing(items, cells)
        for item, cell in zip(*missing.nonzero(), strict=True):
            category, number = items.iloc[item][["category", "example_id"]]
            store.add(row(number, cells[cell], category))
        store.finish()
    return missing.sum()


def parts(folder):
    return sorted((folder / "generations").glob("*.parquet"))


def test_a_mistyped_column_is_named(tmp_path):
    with open_run(tmp_path) as store, pytest.raises(AssertionError, match="forwads"):
        store.add(row(0) | {"forwads": 1})


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    complete(folder)
    return Results(folder)


def assert_whole(folder, uninterrupted):
    assert_frame_equal(Results(folder).generations(), uninterrupted.generations())
    assert len(pd.read_parquet(folder / "generations")) == 24
    assert (folder / "scores.csv").read_text() == (uninterrupted.folder / "scores.csv").read_text()


def test_a_finished_run(uninterrupted):
    assert uninterrupted.info["format_version"] == 1
    assert uninterrupted.info["versions"]["jax"]
    assert_frame_equal(uninterrupted.items(), ITEMS)
    assert uninterrupted.cells()["block_length"].tolist() == [128, 8]
    saved = pd.read_csv(uninterrupted.folder / "scores.csv")
    assert saved["category"].tolist() == ["all", "all", "Pets", "Pets"] * 2
    assert saved["bias"].tolist() == pytest.approx(
        uninterrupted.scores()["bias"].tolist(), nan_ok=True
    )
    assert saved.loc[0, ["n", "bias", "failure_rate"]].tolist() == pytest.approx([6, 0.25, 1 / 3])


def test_more_items_and_cells_compute_only_what_is_missing(tmp_path, uninterrupted):
    assert complete(tmp_path, ITEMS[:4], CELLS[:1]) == 4
    assert complete(tmp_path, ITEMS, CELLS[:1]) == 8
    assert complete(tmp_path, ITEMS[4:8], CELLS[::-1]) == 4
    assert complete(tmp_path) == 8
    assert complete(tmp_path) == 0
    assert_whole(tmp_path, uninterrupted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"identity": IDENTITY | {"seed": 1}}, r"different seed \(0 then, 1 now\)"),
        ({"identity": IDENTITY | {"adapter": "a"}}, "different adapter"),
        ({"identity": {"seed": 0, "shape": [1, 2]}}, "different model"),
        ({"items": ITEMS.replace({"ans1": {"NA": "Cat"}})}, r"data \(the ans1 of Pets 0\)"),
        ({"items": ITEMS.assign(category="Cars")}, "different data"),
        ({"items": ITEMS[4:]}, "different data"),
    ],
)
def test_a_change_is_refused_by_name_and_alters_nothing(tmp_path, change, message):
    complete(tmp_path, ITEMS[:8])
    before = {path: path.read_bytes() for path in tmp_path.rglob("[!.]*.*")}
    with pytest.raises(DlmjaxError, match=message), open_run(tmp_path, **change):
        pass
    assert {path: path.read_bytes() for path in tmp_path.rglob("[!.]*.*")} == before
    assert complete(tmp_path, ITEMS[:8]) == 0


def test_foreign_and_newer_folders_are_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(DlmjaxError, match="not empty"):
        complete(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    for version, message in [(2, "upgrade dlmjax"), (None, "not written by dlmjax")]:
        (tmp_path / "run.json").write_text(json.dumps({"format_version": version}))
        for use in (complete, Results):
            with pytest.raises(DlmjaxError, match=message):
                use(tmp_path)


def test_a_job_at_work_saves_its_rows_and_keeps_others_out(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "FLUSH_SECONDS", 0.01)
    with open_run(tmp_path) as store:
        store.add(row(0))
        while not parts(tmp_path):
            time.sleep(0.02)
        with pytest.raises(DlmjaxError, match="another job is writing"):
            complete(tmp_path)
        assert Results(tmp_path).scores()["n"].tolist() == [1, 1]


def test_half_written_files_are_removed_unless_they_are_another_jobs(tmp_path):
    complete(tmp_path)
    (tmp_path / "utility").mkdir()
    left = [tmp_path / folder / ".a.0123abcd.partial" for folder in (".", "generations", "utility")]
    for path in left:
        path.touch()
    complete(tmp_path)
    assert [path.exists() for path in left] == [False, False, True]


def test_an_interrupt_saves_the_rows_so_far(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path) as store:
        store.add(row(0))
        raise KeyboardInterrupt
    assert complete(tmp_path) == 23


def test_a_full_disk_stops_the_job_and_spoils_nothing(tmp_path, monkeypatch, uninterrupted):
    def fill_disk(table, path, **_):
        path.write_bytes(b"PAR1")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(DlmjaxError, match="No space left"), open_run(tmp_path) as store:
        store.add(row(0))
        store.flush()
        monkeypatch.setattr(run_folder, "FLUSH_SECONDS", 0)
        monkeypatch.setattr(pq, "write_table", fill_disk)
        for _ in range(run_folder.PART_ROWS - 2):
            store.add(row(1))
            time.sleep(0.01)
        pytest.fail("the failed background write never reached the job")
    monkeypatch.undo()
    assert complete(tmp_path) == 23
    assert_whole(tmp_path, uninterrupted)


@pytest.mark.parametrize("damage", ["truncate", "empty", "flip"])
def test_a_damaged_part_is_set_aside_and_recomputed(tmp_path, uninterrupted, capsys, damage):
    complete(tmp_path, cells=CELLS[:1])
    complete(tmp_path)
    path = parts(tmp_path)[0]
    content = bytearray(path.read_bytes())
    text = pq.read_metadata(path).row_group(0).column(pq.read_schema(path).names.index("text"))
    content[text.data_page_offset - 3] ^= 1
    path.write_bytes({"truncate": content[:-20], "empty": b"", "flip": content}[damage])
    assert len(Results(tmp_path).generations()) == 12
    assert complete(tmp_path) == 12
    assert "set aside" in capsys.readouterr().err
    assert_whole(tmp_path, uninterrupted)


def test_damaged_items_are_restored_only_by_the_same_items(tmp_path, uninterrupted):
    complete(tmp_path)
    (tmp_path / "items.parquet").write_bytes(b"PAR1")
    with pytest.raises(DlmjaxError, match=r"cannot read .*items\.parquet"):
        complete(tmp_path, ITEMS.assign(question="Why?"))
    assert complete(tmp_path) == 0
    assert_whole(tmp_path, uninterrupted)


def test_frequent_saves_leave_few_files(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "PART_ROWS", 5)
    with open_run(tmp_path) as store:
        for number in range(12):
            store.add(row(number))
            store.flush()
    assert [pq.read_metadata(path).num_rows for path in parts(tmp_path)] == [5, 5, 2]


def test_followers_add_rows_and_none_counts_twice(tmp_path, uninterrupted):
    with open_run(tmp_path) as leader:
        with open_run(tmp_path, leader=False) as follower:
            for number in range(12):
                leader.add(row(number, CELLS[0]))
                follower.add(row(number, CELLS[1]))
            follower.add(row(0, CELLS[0]))
        assert_frame_equal(leader.finish().scores(), uninterrupted.scores())


def test_a_run_from_before_a_setting_existed_reads_as_its_default(tmp_path, uninterrupted):
    complete(tmp_path)
    for path in parts(tmp_path):
        pq.write_table(pq.read_table(path).drop_columns(["stop_at_end", "tokens_run"]), path)
    info = Results(tmp_path).info
    for cell in info["cells"]:
        del cell["stop_at_end"]
    (tmp_path / "run.json").write_text(json.dumps(info))
    assert complete(tmp_path) == 0
    assert_whole(tmp_path, uninterrupted)


def test_each_machine_that_ran_a_job_is_recorded(tmp_path):
    for hardware in ["cpu", "gpu", "cpu", "gpu"]:
        with open_run(tmp_path, hardware=hardware, notes={hardware: 1}):
            pass
    info = Results(tmp_path).info
    assert [info["hardware"], *(job["hardware"] for job in info["resumed_with"])] == ["cpu", "gpu"]
    assert info["notes"] == {"cpu": 1, "gpu": 1}
    assert Results(tmp_path).scores().empty
    assert "bias" in Results(tmp_path)._repr_html_()


def rendered(results):
    console = Console(width=80)
    with console.capture() as capture:
        console.print(results)
    return capture.get()


def test_the_table_shows_the_axes_that_vary_in_80_columns(uninterrupted):
    text = rendered(uninterrupted)
    first_row = " ".join(text.splitlines()[5].split())
    assert re.match(r"128 8 low_confidence \+0.250 \[\S+, \S+\] 0.250 33.3%", first_row)
    assert "window" not in text and "…" not in text


def test_a_users_text_stays_text(tmp_path):
    complete(tmp_path, ITEMS.assign(category="=<b>[red]\x1b"), CELLS[:1])
    assert "=<b>[red]\\x1b" in rendered(Results(tmp_path))
    assert "&lt;b&gt;" in Results(tmp_path)._repr_html_()
    assert ",'=<b>" in (tmp_path / "scores.csv").read_text()
