"""What the local devices can do, and the choices that follow from it."""

import importlib.metadata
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
from dlmjax.models.config import Config
from dlmjax.models.mesh import make_mesh

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}
MOST_WEIGHTS_FOR_CPU = 1e9
"""A larger model is taken to be meant for a GPU."""

# A CPU's memory is shared with everything else on the machine.
_FLOAT32_SHARE = 0.75
# A tenth more than the weights holds a few rows. Sharding would gather every layer at every step.
_WEIGHTS_AND_ROWS = 1.1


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


def choose_dtype(config: Config, requested: Any = None) -> np.dtype:
    """bfloat16 on an accelerator; on a CPU, float32 (which is faster there) if it fits."""
    if requested is None:
        device = jax.local_devices()[0]
        fits = 4 * config.weights <= _FLOAT32_SHARE * total_memory(device)
        requested = "float32" if device.platform == "cpu" and fits else "bfloat16"
    name = requested.lower() if isinstance(requested, str) else np.dtype(requested).name
    if name not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    return np.dtype(DTYPES[name])


def choose_attention(config: Config, dtype: np.dtype, capability: float) -> Literal["xla", "cudnn"]:
    """cuDNN's fused attention needs bfloat16, Ampere or later, and heads of a size it supports."""
    supported = dtype == jnp.bfloat16 and config.head_size % 8 == 0 and config.head_size <= 128
    return "cudnn" if supported and capability >= 8 else "xla"


def compute_capability(device: Any) -> float:
    """NVIDIA's version number for a GPU's features; 0 for any other device."""
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def can_run_fp8(device: Any) -> bool:
    """A CPU emulates it."""
    return not 0 < compute_capability(device) < 8.9


def choose_mesh(config: Config, dtype: np.dtype, must_fit: bool = True) -> Mesh:
    """Every local device, with the weights split over as few of them as hold a copy."""
    devices = jax.local_devices()
    size, room = config.weights * dtype.itemsize, total_memory(devices[0])
    # CPU devices share one memory, so splitting gains nothing there.
    most = 1 if devices[0].platform == "cpu" else len(devices)
    for shards in range(1, most + 1):
        if len(devices) % shards == 0 and _WEIGHTS_AND_ROWS * size / shards <= room:
            return make_mesh(devices, fsdp=shards)
    if must_fit and size / most > room:
        hint = " (XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 gives it more of a GPU)"
        raise DlmjaxError(
            f"the weights take {size / 2**30:.1f} GiB in {dtype.name}, more than the "
            f"{most * room / 2**30:.1f} GiB that JAX can use here"
            + (hint if compute_capability(devices[0]) else "")
        )
    return make_mesh(devices, fsdp=most)


def has_nvidia_gpu() -> bool:
    under_wsl = Path("/dev/dxg").exists() and shutil.which("nvidia-smi") is not None
    return under_wsl or any(Path("/dev").glob("nvidia[0-9]*"))


def refuse_idle_gpu(config: Config) -> None:
    """A large model on the CPU beside an unused GPU is nearly always a missing install."""
    unasked = jax.default_backend() == "cpu" and "cpu" not in os.environ.get("JAX_PLATFORMS", "")
    if config.weights > MOST_WEIGHTS_FOR_CPU and unasked and has_nvidia_gpu():
        raise DlmjaxError(
            "this machine has an NVIDIA GPU, but JAX sees only the CPU: run "
            "`pip install 'jax[cuda13]<0.13'` (cuda12 if nvidia-smi shows a driver below 580), "
            "or set JAX_PLATFORMS=cpu to use the CPU anyway"
        )


def refuse_two_cudnns(with_torch: bool = False) -> None:
    """cuDNN for CUDA 12 and for 13 install the same files, so only the later one works.

    That is harmless if it is the one that JAX needs, and PyTorch is not used.
    """
    cudnns = {cuda: _installed(f"nvidia-cudnn-cu{cuda}") for cuda in (12, 13)}
    if not all(cudnns.values()) or not has_nvidia_gpu() or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    for cuda, files in cudnns.items():
        needed = with_torch or _installed(f"jax-cuda{cuda}-plugin")
        if needed and any(f.size and f.size != Path(f.locate()).stat().st_size for f in files):
            raise DlmjaxError(
                "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 are both installed, and one has "
                "overwritten the other. Make a new environment with JAX and PyTorch for the same "
                "CUDA: for 12, install a PyTorch built for it, and peft, not the `bench` extra"
            )


def _installed(name: str) -> list[importlib.metadata.PackagePath]:
    """The shared libraries of an installed package."""
    found = importlib.metadata.distributions(name=name)
    files = (file for package in found for file in package.files or [])
    return [file for file in files if ".so" in file.suffixes and Path(file.locate()).exists()]


def describe_hardware() -> dict[str, Any]:
    return {
        "platform": jax.default_backend(),
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "cpu_cores": os.cpu_count(),
    }
