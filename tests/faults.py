"""The fault driver: jobs in processes of their own, stopped or starved of disk at chosen moments.

A moment is a job's n-th operation on a file in its folder, so it does not depend on the machine's
speed. `DLMJAX_TEST_FAULTS=long` asks for the long form; docs/architecture.md has the command.
"""

import atexit
import contextlib
import errno
import faulthandler
import json
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import pyarrow.parquet as pq

import dlmjax
from dlmjax.evaluation import run_folder
from dlmjax.models.adapter_folder import newest_step, read_progress

LONG = os.environ.get("DLMJAX_TEST_FAULTS") == "long"

# Children are forked from a process that has done the imports but has not started JAX.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "dlmjax.cli.main",
        "dlmjax.workflows.study",
        "dlmjax.evaluation.utility.job",
        "transformers.models.qwen2.tokenization_qwen2",
        "pytest",
    ]
)
_PATIENCE_SECONDS = 1800
_SMALL_DISK_BYTES = 2**28


class Child:
    """`function(*arguments)` in a new process, with `env` added to its environment."""

    def __init__(self, function, *arguments, env=None):
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        env = os.environ | {"JAX_PLATFORMS": "cpu"} | (env or {})
        self._process = _FORKS.Process(
            target=_run_logged, args=(self._log.name, env, function, arguments), daemon=True
        )
        self._process.start()

    def wait(self):
        """Its exit status, which is minus the signal that ended it, and all that it printed."""
        self._process.join(_PATIENCE_SECONDS)
        status = self._process.exitcode
        if status is None:
            self._process.kill()
        with self._log:
            return status, self._log.read()

    def check(self):
        status, log = self.wait()
        assert status == 0, log
        return log


def _run_logged(log, env, function, arguments):
    os.environ.update(env)
    dlmjax.configure()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    # JAX aborts from a thread of its own, and reading a running thread's stack can itself crash.
    faulthandler.enable(all_threads=False)
    try:
        function(*arguments)
    finally:
        # As a real process would. This is where JAX takes leave of the other processes.
        atexit._run_exitfuncs()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def save_often(seconds=0.01):
    """So that a small sweep has as many moments of each kind as a large one."""
    run_folder.FLUSH_SECONDS, run_folder.PART_ROWS = seconds, 8


def on_file_operation(folder, react):
    """Call `react(needs_room)` just before Python changes anything under `folder`, for good."""

    def hook(event, details):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            is_change = event != "open" or details[2] & (os.O_WRONLY | os.O_RDWR)
            # `rmtree` names files relative to their open folder.
            if is_change and (str(details[0]).startswith(str(folder)) or event == "os.rmdir"):
                react(event in ("open", "os.mkdir"))

    sys.addaudithook(hook)


def run_until_signal(job, out, signal, moment, delay=0):
    """A `delay` moves the signal off the operation, into computing or a library's own writing."""
    left = [moment]

    def count(needs_room):
        left[0] -= 1
        if left[0] == 0 and delay:
            threading.Timer(delay, os.kill, [os.getpid(), signal]).start()
        elif left[0] == 0:
            os.kill(os.getpid(), signal)
            time.sleep(0.05)

    save_often()
    on_file_operation(out, count)
    job(out)


class Disk:
    """Fills up at a chosen write: truly, if `folder` is a small file system of its own."""

    def __init__(self, folder, real):
        assert not real or shutil.disk_usage(folder).total <= _SMALL_DISK_BYTES
        self.writes, self._full_from, self._real = 0, None, real
        self._ballast = os.open(folder / "ballast", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        on_file_operation(folder, self._before)

    @contextlib.contextmanager
    def full_from(self, write):
        self.writes, self._full_from = 0, write
        try:
            yield
        finally:
            self._full_from = None
            os.ftruncate(self._ballast, 0)

    def _before(self, needs_room):
        self.writes += needs_room
        if needs_room and self._full_from and self.writes >= self._full_from:
            if not self._real:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with contextlib.suppress(OSError):
                while os.write(self._ballast, bytes(2**16)):
                    pass


def saved_work(out):
    """Each saved row and step. A step has its duration, so one that ran again would differ."""
    steps = [
        (name, json.dumps(metrics))
        for name, folder in _find(out, "checkpoints")
        if (step := newest_step(folder.parent))
        for metrics in read_progress(folder.parent, step)["metrics"]
    ]
    work = [*_rows(out), *steps]
    assert len(set(work)) == len(work), "something was computed twice"
    return set(work)


def outcome(out):
    """All that a finished job made, bit for bit, apart from how long it took."""
    made = {"rows": sorted(_rows(out))}
    for name, path in [*_find(out, "*.csv"), *_find(out, "*.safetensors")]:
        made[name] = path.read_bytes()
    for name, path in _find(out, "metrics.jsonl"):
        made[name] = [json.loads(line) | {"seconds": 0} for line in path.read_text().splitlines()]
        made[name, "state"] = read_progress(path.parent, newest_step(path.parent))["checksums"]
    for name, path in _find(out, "report.json"):
        made[name] = path.read_text().replace(str(out), "")
    assert not [*out.rglob("*.partial"), *out.rglob("*tmp*")]
    return made


def _rows(out):
    """From the files, since `Results` would hide a repeated row."""
    for name, folder in [*_find(out, "generations"), *_find(out, "answers")]:
        for part in folder.glob("*.parquet"):
            yield from ((name, repr(row)) for row in pq.read_table(part).to_pylist())


def _find(out, pattern):
    return [(str(path.relative_to(out)), path) for path in sorted(Path(out).rglob(pattern))]
