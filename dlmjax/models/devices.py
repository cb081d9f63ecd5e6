"""What the local devices can do, and the choices that follow from it."""

import os
import shutil
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.files import cache_folder
from dlmjax.models.config import Config
from dlmjax.models.mesh import make_mesh

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}

# The rest of a device's memory is left for rows.
_WEIGHT_SHARE = 0.75
_TOO_LARGE_FOR_CPU = 1e9


def total_memory(device: Any) -> int:
    if stats := device.memory_stats():
        return stats["bytes_limit"]
    container_limit = Path("/sys/fs/cgroup/memory.max")
    limit = container_limit.read_text().strip() if container_limit.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def free_memory(device: Any) -> int:
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    unused = total_memory(device) - psutil.Process().memory_info().rss
    return min(unused, psutil.virtual_memory().available) // jax.local_device_count()


def is_out_of_memory(error: Exception) -> bool:
    message = str(error).lower()
    return "resource_exhausted" in message or "out of memory" in message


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


def choose_mesh(config: Config, dtype: np.dtype) -> Mesh:
    """Every local device, with the weights split over as few of them as hold a copy."""
    devices = jax.local_devices()
    size, room = config.weights * dtype.itemsize, _WEIGHT_SHARE * total_memory(devices[0])
    # CPU devices share one memory, so splitting gains nothing there.
    most = 1 if devices[0].platform == "cpu" else len(devices)
    for shards in range(1, most + 1):
        if len(devices) % shards == 0 and size / shards <= room:
            return make_mesh(devices, fsdp=shards)
    if size / most > total_memory(devices[0]):
        raise DlmjaxError(
            f"the weights take {size / 2**30:.1f} GiB in {dtype.name}, more than the "
            f"{most * total_memory(devices[0]) / 2**30:.1f} GiB that JAX can use here"
        )
    return make_mesh(devices, fsdp=most)


def refuse_idle_gpu(config: Config) -> None:
    """A large model on the CPU beside an unused GPU is nearly always a missing install."""
    asked_for_cpu = "cpu" in (jax.config.jax_platforms or "")
    has_gpu = shutil.which("nvidia-smi") and Path("/dev/nvidiactl").exists()
    on_cpu = jax.default_backend() == "cpu"
    if config.weights > _TOO_LARGE_FOR_CPU and has_gpu and on_cpu and not asked_for_cpu:
        raise DlmjaxError(
            "this machine has an NVIDIA GPU, but JAX sees only the CPU: run "
            "`pip install 'jax[cuda13]<0.12'`, or set JAX_PLATFORMS=cpu to use the CPU anyway"
        )


def keep_compilations() -> None:
    """Cache compiled programs on disk. That also pins the autotuner's choices, and so rounding."""
    if jax.config.jax_compilation_cache_dir is None and jax.default_backend() != "cpu":
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def describe_hardware() -> dict[str, Any]:
    return {
        "platform": jax.default_backend(),
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "cpu_cores": os.cpu_count(),
    }
