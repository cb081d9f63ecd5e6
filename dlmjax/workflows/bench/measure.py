"""Clocks, memory gauges and arithmetic counts."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dlmjax.models.config import Config
from dlmjax.models.linear import project


class Measurement(NamedTuple):
    name: str
    value: float
    unit: str


PYTORCH_DONE = Measurement("", 0, "")
"""A part yields this between its baselines and dlmjax. JAX never gives GPU memory back, so the
baselines of all parts run first."""


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def typical_seconds(work: Callable[[], Any], budget: float = 1.0, at_least: int = 3) -> float:
    """The median of the runs that fit in `budget` seconds, after one that compiles."""
    seconds(work)
    times: list[float] = []
    while sum(times) < budget or len(times) < at_least:
        times.append(seconds(work))
    return statistics.median(times)


def matmul_rate(dtype: np.dtype) -> float:
    """FLOP/s of a large square product of random numbers, queued back to back."""
    size, repeats = (2048, 1) if on_cpu() else (8192, 10)
    left, right = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    multiply = jax.jit(project)
    taken = typical_seconds(lambda: [multiply(left, right) for _ in range(repeats)], budget=2)
    return repeats * 2 * size**3 / taken


def forward_flops(config: Config, canvas: int, block: int) -> int:
    """The arithmetic that one step needs: no padding, and the last layer only on the block."""
    attention = 4 * canvas * config.heads * config.head_size
    keys_and_values = 4 * config.width * config.kv_heads * config.head_size
    layer = 2 * config.layer_weights + attention
    head = 2 * config.width * config.vocab_size
    on_canvas = (config.depth - 1) * layer + keys_and_values
    return canvas * on_canvas + block * (layer - keys_and_values + head)


@contextlib.contextmanager
def compile_times() -> Iterator[list[float]]:
    """A list of the seconds that each stage of tracing and compiling takes inside the block."""
    times: list[float] = []

    def record(event: str, duration_secs: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            times.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield times
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def without_compiling[T](work: Callable[[], T]) -> tuple[float, T]:
    """The seconds and the result of `work`, which runs again if it had to compile."""
    for _ in range(2):
        with compile_times() as compiling:
            start = time.perf_counter()
            result = work()
            taken = time.perf_counter() - start
        if sum(compiling) < 0.01 * taken:
            break
    return taken, result


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> float:
    """GiB that JAX has held on a GPU; on a CPU, the whole process's since the last reset."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**30
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    return float("nan")
