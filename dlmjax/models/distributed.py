"""Several processes as one job, started by Slurm, MPI or flags."""

import contextlib
import itertools
import json
import os
import threading
from collections.abc import Iterator

import jax
import psutil

# JAX has no public way to its coordinator's key-value store; Orbax also uses this one.
from jax._src.distributed import global_state

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.terminal import notice

# What each launcher calls the number of processes, this one's rank, and its rank on its host.
# Slurm's step variables are set by `srun` alone, so a plain command in a batch script stays alone.
_LAUNCHERS = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
]
_WEEK_MS = 7 * 24 * 3600 * 1000
# The processes of a job meet a moment apart, so only a longer wait is worth a message.
_QUIET_START_SECONDS, _QUIET_MEETING_SECONDS = 10, 60
_meetings = itertools.count()


@checked
def connect(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Join the job's other processes, if there are any. Call it before loading a model.

    Args:
        coordinator: Process 0's `host:port`. Under `srun` or `mpirun` the rest is known.
        processes: How many processes there are.
        process_id: This process's number, from 0.

    Example:
        >>> dlmjax.connect("node0:1234", processes=2, process_id=0)  # doctest: +SKIP
    """
    if jax.distributed.is_initialized():
        return
    devices: list[int] | None = []  # to JAX, all that are visible
    for count, rank, local_rank in _LAUNCHERS:
        # `srun` also sets the PMI variables, but only `mpirun` sets their local rank.
        if (count.startswith("SLURM") or local_rank not in os.environ) and _is_in_slurm_shell():
            continue
        if processes is None and int(os.environ.get(count, 1)) > 1:
            processes, process_id = int(os.environ[count]), int(os.environ[rank])
            devices = [int(os.environ.get(local_rank, 0))] if _shares_gpus() else []
    if processes in (None, 1) and (coordinator is None or processes == 1):
        return
    if processes is None or process_id is None or not 0 <= process_id < processes:
        raise DlmjaxError("give --processes N and a --process-id from 0 to N − 1")
    if coordinator and not coordinator.rpartition(":")[2].isdigit():
        raise DlmjaxError(f"--coordinator must be host:port, not {coordinator!r}")
    on_loopback = coordinator and coordinator.startswith(("127.", "localhost:", "[::1]"))
    # That service would swallow SIGTERM, and so keep a cancelled job running.
    jax.config.update("jax_enable_preemption_service", False)
    waiting = (
        f"Process {process_id} of {processes} is waiting up to 5 minutes for the others to start. "
        "To run it alone, give --processes 1."
    )
    try:
        with _notice_after(_QUIET_START_SECONDS, waiting):
            jax.distributed.initialize(
                coordinator,
                processes,
                process_id,
                local_device_ids=None if "JAX_LOCAL_DEVICE_IDS" in os.environ else devices,
                # JAX would listen on every interface.
                coordinator_bind_address=coordinator if on_loopback else None,
                shutdown_timeout_seconds=60,
            )
    except ValueError as error:
        raise DlmjaxError(f"{error} Give process 0's address as --coordinator host:port") from error


def _is_in_slurm_shell() -> bool:
    """Whether this was started in the shell of `srun --pty`, which only the first task has.

    A further `srun` in that shell passes SLURM_PTY_PORT on, but gives its tasks no terminal.
    """
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in os.environ and not is_the_task and bool(psutil.Process().terminal())


@contextlib.contextmanager
def _notice_after(seconds: float, message: str) -> Iterator[None]:
    timer = threading.Timer(seconds, notice, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _shares_gpus() -> bool:
    """Whether other processes on this host can see this one's GPUs."""
    env = os.environ
    on_host = int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS") or 0)
    on_host = on_host or -(
        -int(env.get("SLURM_STEP_NUM_TASKS", 1)) // int(env.get("SLURM_STEP_NUM_NODES", 1))
    )
    visible = env.get("CUDA_VISIBLE_DEVICES")
    return on_host > 1 and (visible is None or visible.count(",") + 1 >= on_host)


def is_leader() -> bool:
    return jax.process_index() == 0


def exchange(message: str) -> list[str]:
    """Every process's message, once all have sent one. Raises if one has failed instead.

    It goes through the coordinator, since a collective would time out while a slow host works.
    """
    client = global_state.client
    if client is None:
        return [message]
    meeting, messages = _send({"message": message}), []
    for other in range(jax.process_count()):
        with _notice_after(_QUIET_MEETING_SECONDS, f"Waiting for process {other}."), _coordinator():
            sent = json.loads(client.blocking_key_value_get(f"{meeting}/{other}", _WEEK_MS))
        if "failure" in sent:
            raise _OtherProcessError(f"process {other} stopped: {sent['failure']}")
        messages.append(sent["message"])
    return messages


def wait_for_all() -> None:
    exchange("")


def require_same(job: str) -> None:
    """`job` stands for all that determines this process's results."""
    if len(set(exchange(job))) > 1:
        raise DlmjaxError("the processes were given different models, settings or data")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Leave the block when all processes do. An error in one stops the rest when they next meet."""
    try:
        yield
    except _OtherProcessError:
        raise
    except Exception as error:
        if global_state.client is not None:
            _send({"failure": str(error) or repr(error)})
        raise
    wait_for_all()


class _OtherProcessError(DlmjaxError):
    pass


@contextlib.contextmanager
def _coordinator() -> Iterator[None]:
    """It runs in process 0, and JAX is slow to notice that it has gone."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        raise _OtherProcessError("process 0 died, or cannot be reached") from error


def _send(content: dict[str, str]) -> str:
    assert global_state.client
    meeting = f"dlmjax/{next(_meetings)}"
    with _coordinator():
        global_state.client.key_value_set(f"{meeting}/{jax.process_index()}", json.dumps(content))
    return meeting
