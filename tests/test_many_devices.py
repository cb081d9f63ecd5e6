"""Eight virtual devices and two real processes give the rows that one device gives."""

import os
import queue
import shutil
import sys
import types

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import FIXTURES
from faults import Child, free_address
from sample_items import item_records, write_records
from small_jobs import GRID, write_utility_data

import dlmjax
from dlmjax.cli.main import main
from dlmjax.models import devices, distributed
from dlmjax.models.mesh import make_mesh
from dlmjax.workflows.bench.subjects import LLADA_8B

DREAM = FIXTURES / "dream-tiny"


def on_eight_devices(data, out, grid):
    jax.config.update("jax_num_cpu_devices", 8)
    replicated = dlmjax.load(DREAM)
    assert replicated.mesh.shape["data"] == 8
    dlmjax.sweep(replicated, data=data, out=out, items=12, **grid)
    sharded = dlmjax.load(DREAM, mesh=make_mesh(jax.devices(), fsdp=2, tensor=2))
    assert sharded.network.layers[0].mlp.gate.weight[...].addressable_shards[0].data.shape == (
        80,
        32,
    )
    dlmjax.sweep(sharded, data=data, out=out, **grid)


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "items.jsonl", item_records(5))


def assert_same_as_one_device(model, data, out, grid):
    alone = dlmjax.sweep(model, data=data, out=out.with_name("alone"), **grid).generations()
    pd.testing.assert_frame_equal(dlmjax.Results(out).generations(), alone)
    assert len(pd.read_parquet(out / "generations")) == len(alone)


def test_eight_devices_with_whole_and_with_sharded_weights(tiny_model, data, tmp_path):
    grid = GRID | {"cache": "none,dual", "cfg_scale": 0.5}
    Child(on_eight_devices, data, tmp_path / "run", grid).check()
    assert_same_as_one_device(tiny_model("dream"), data, tmp_path / "run", grid)


def command_line(n, *arguments):
    sys.argv = ["dlmjax", *(argument.replace("{n}", n) for argument in arguments)]
    try:
        main()
    finally:
        jax.distributed.shutdown()  # as on exit, which a forked child skips


def two_processes(launcher, *arguments, name="sweep"):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in GRID.items()]
    command = [name, f"--model={DREAM}", f"--coordinator={free_address()}", *flags, *arguments]
    command += [] if launcher == "mpi" else ["--processes=2", "--process-id={n}"]
    mpi = [{"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": n} for n in "01"]
    jobs = [
        Child(command_line, str(n), *command, env=mpi[n] if launcher == "mpi" else {})
        for n in range(2)
    ]
    return [job.wait() for job in jobs]


def test_two_processes_share_a_run_that_one_begins_and_one_ends(tiny_model, data, tmp_path):
    model, out = tiny_model("dream"), tmp_path / "run"
    dlmjax.sweep(model, data=data, out=out, items=4, **GRID)
    leader, follower = two_processes(
        "flags", f"--data={data}", f"--out={out}", "--items=16", "--time=1h"
    )
    assert (leader[0], follower[0]) == (0, 0), leader[1] + follower[1]
    assert "bias" in leader[1] and "bias" not in follower[1]
    parts = sorted(len(pd.read_parquet(part)) for part in out.glob("generations/*"))
    assert parts == [8, 12, 12]
    dlmjax.sweep(model, data=data, out=out, **GRID)
    assert_same_as_one_device(model, data, out, GRID)

    for status, errors in two_processes(
        "mpi", f"--data={data}", f"--out={out}", "--dtype=bfloat16"
    ):
        assert status == 1 and "different dtype" in errors


def test_two_processes_share_a_utility_run(tiny_model, tmp_path):
    data, tasks = write_utility_data(tmp_path / "data"), "gsm8k,mmlu"
    flags = [f"--data={data}", f"--tasks={tasks}", f"--out={tmp_path}/run"]
    leader, follower = two_processes("flags", *flags, name="utility")
    assert (leader[0], follower[0]) == (0, 0), leader[1] + follower[1]
    assert "exact_match" in leader[1] and "exact_match" not in follower[1]
    assert [len(pd.read_parquet(part)) for part in tmp_path.glob("run/answers/*")] == [3, 3]
    shared = dlmjax.UtilityResults(tmp_path / "run")
    alone = dlmjax.utility(tiny_model("dream"), tasks, data=data, out=tmp_path / "alone", **GRID)
    same = ["task", "question", "cell", "texts", "metrics"]
    pd.testing.assert_frame_equal(shared.answers(same), alone.answers(same))
    pd.testing.assert_frame_equal(shared.scores(), alone.scores())


def test_processes_with_other_settings_or_disks_are_refused(data, tmp_path):
    def assert_refused(message, *flags):
        for status, errors in two_processes("flags", f"--data={data}", "--items=4", *flags):
            assert status == 1 and message in errors

    assert_refused("given different", "--seed={n}", f"--out={tmp_path}/run")
    assert_refused("all processes share", f"--out={tmp_path}/{{n}}")
    assert not list(tmp_path.rglob("generations"))
    # As if each host had an older run of its own.
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    assert_refused("all processes share", f"--out={tmp_path}/{{n}}")


SHELL = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "40405"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, (2, 1, [])),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, (8, 1, [1])),
        ({"SLURM_STEP_NUM_TASKS": "8", "CUDA_VISIBLE_DEVICES": "0"}, (8, 1, [])),
        (SHELL | {"TERMINAL": "/dev/pts/0"}, None),
        (SHELL | {"TERMINAL": "/dev/pts/0", "PMI_SIZE": "8", "PMI_RANK": "0"}, None),
        (SHELL, (8, 1, [1])),  # a further `srun` in that shell
        (
            {"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"},
            (4, 3, [1]),
        ),
    ],
)
def test_launchers_say_which_process_and_gpus(monkeypatch, env, expected):
    calls = []
    monkeypatch.setattr("psutil.Process.terminal", lambda _: env.get("TERMINAL"))
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"} | env)
    monkeypatch.setattr(
        jax.distributed,
        "initialize",
        lambda address, count, rank, local_device_ids, **_: calls.append(
            (count, rank, local_device_ids)
        ),
    )
    distributed.connect()
    assert calls == ([expected] if expected else [])


def test_a_wait_for_other_processes_is_announced(monkeypatch):
    said = queue.Queue()
    monkeypatch.setattr(distributed, "_QUIET_START_SECONDS", 0)
    monkeypatch.setattr(distributed, "notice", said.put)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *_, **__: said.put(said.get(timeout=60))
    )
    distributed.connect("127.0.0.1:7700", 8, 0)
    assert "Process 0 of 8 is waiting" in said.get()


@pytest.mark.parametrize(("gigabytes", "shards"), [(60, 1), (19, 1), (12, 2), (6, 4)])
def test_weights_are_sharded_only_as_far_as_needed(monkeypatch, gigabytes, shards):
    gpu = types.SimpleNamespace(
        platform="gpu", memory_stats=lambda: {"bytes_limit": gigabytes * 1e9}
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu] * 8)
    monkeypatch.setattr(devices, "make_mesh", lambda _, fsdp: fsdp)
    assert devices.choose_mesh(LLADA_8B, np.dtype("bfloat16")) == shards
