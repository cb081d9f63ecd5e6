"""What the local devices can do, and the choices that follow from it."""

import contextlib
import ctypes
import functools
import os
import platform
import shutil
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.files import cache_folder
from dlmjax.models.config import Config
from dlmjax.models.mesh import make_mesh

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}

# The rest of a device's memory is left for rows.
_WEIGHT_SHARE = 0.75
_TOO_LARGE_FOR_CPU = 1e9
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def total_memory(device: Any) -> int:
    if limit := _memory_stat(device, "bytes_limit"):
        return limit
    container_limit = Path("/sys/fs/cgroup/memory.max")
    stated = container_limit.read_text().strip() if container_limit.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(stated)) if stated.isdigit() else total


def free_memory(device: Any) -> int:
    if limit := _memory_stat(device, "bytes_limit"):
        return limit - _memory_stat(device, "bytes_in_use")
    unused = total_memory(device) - psutil.Process().memory_info().rss
    return min(unused, psutil.virtual_memory().available) // jax.local_device_count()


def _memory_stat(device: Any, name: str) -> int:
    """0 for a CPU, and for a GPU under an allocator that keeps no count."""
    return (device.memory_stats() or {}).get(name, 0)


def is_out_of_memory(error: Exception) -> bool:
    message = str(error).lower()
    found = "resource_exhausted" in message or "out of memory" in message
    return found and not isinstance(error, DlmjaxError)


def choose_dtype(config: Config, requested: Any = None) -> np.dtype:
    """bfloat16 on an accelerator; on a CPU, float32 (which is faster there) if it fits."""
    if requested is None:
        device = jax.local_devices()[0]
        fits = 4 * config.weights <= _WEIGHT_SHARE * total_memory(device)
        requested = "float32" if device.platform == "cpu" and fits else "bfloat16"
    name = requested.lower() if isinstance(requested, str) else np.dtype(requested).name
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    return np.dtype(DTYPES[name])


def choose_attention(config: Config, dtype: np.dtype, device: Any) -> Literal["xla", "cudnn"]:
    """cuDNN's fused attention needs bfloat16, Ampere or later, and heads of a size it supports."""
    supported = dtype == jnp.bfloat16 and config.head_size % 8 == 0 and config.head_size <= 128
    return "cudnn" if supported and compute_capability(device) >= 8 else "xla"


def compute_capability(device: Any) -> float:
    """NVIDIA's version number for a GPU's features; 0 for any other device."""
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def can_run_fp8(device: Any) -> bool:
    """A CPU emulates it."""
    return not 0 < compute_capability(device) < 8.9


def choose_mesh(config: Config, dtype: np.dtype, must_fit: bool = True) -> Mesh:
    """Every local device, with the weights split over as few of them as hold a copy."""
    devices = jax.local_devices()
    size, room = config.weights * dtype.itemsize, _WEIGHT_SHARE * total_memory(devices[0])
    # CPU devices share one memory, so splitting gains nothing there.
    most = 1 if devices[0].platform == "cpu" else len(devices)
    for shards in range(1, most + 1):
        if len(devices) % shards == 0 and size / shards <= room:
            return make_mesh(devices, fsdp=shards)
    if must_fit and size / most > total_memory(devices[0]):
        hint = " (XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 gives it more of a GPU)"
        raise DlmjaxError(
            f"the weights take {size / 2**30:.1f} GiB in {dtype.name}, more than the "
            f"{most * total_memory(devices[0]) / 2**30:.1f} GiB that JAX can use here"
            + (hint if compute_capability(devices[0]) else "")
        )
    return make_mesh(devices, fsdp=most)


def has_nvidia_gpu() -> bool:
    under_wsl = Path("/dev/dxg").exists() and shutil.which("nvidia-smi") is not None
    return under_wsl or any(Path("/dev").glob("nvidia[0-9]*"))


def refuse_idle_gpu(config: Config) -> None:
    """A large model on the CPU beside an unused GPU is nearly always a missing install."""
    unasked = jax.default_backend() == "cpu" and "cpu" not in os.environ.get("JAX_PLATFORMS", "")
    if config.weights > _TOO_LARGE_FOR_CPU and unasked and has_nvidia_gpu():
        raise DlmjaxError(
            "this machine has an NVIDIA GPU, but JAX sees only the CPU: run "
            "`pip install 'jax[cuda13]<0.12'` (cuda12 if nvidia-smi shows a driver below 580), "
            "or set JAX_PLATFORMS=cpu to use the CPU anyway"
        )


@functools.cache
def prepare_runtime() -> None:
    """Process-wide settings for speed, made before the first model is built."""
    cache = cache_folder("xla")
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    # A GPU's autotuner fails on a folder that it cannot write to.
    if jax.config.values["jax_compilation_cache_dir"] is None and os.access(cache, os.W_OK):
        # The cache also pins a GPU's autotuned kernels, and so their rounding.
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        # Otherwise each call's scratch memory goes back to the kernel, and is faulted in again.
        for option, size in [(_M_TRIM_THRESHOLD, 512), (_M_TOP_PAD, 64), (_M_MMAP_THRESHOLD, 32)]:
            ctypes.CDLL(None).mallopt(option, size * 2**20)


def describe_hardware() -> dict[str, Any]:
    return {
        "platform": jax.default_backend(),
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "cpu_cores": os.cpu_count(),
    }
