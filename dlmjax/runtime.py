"""The settings that affect a whole process. Only `configure` changes them."""

import contextlib
import ctypes
import logging
import os
import platform
import sys

lazy from jax.experimental.compilation_cache import compilation_cache

from dlmjax.arguments import checked
from dlmjax.files import cache_folder

GPU_MEMORY_FRACTION = 0.9
"""JAX's share of a GPU. The rest is for CUDA's context, cuDNN and NCCL."""

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


@checked
def configure() -> None:
    """Give this process the command line's settings. Call it before JAX computes anything.

    It turns on JAX's compilation cache, gives JAX 90% of a GPU instead of 75%, leaves matrix
    products to cuBLAS, lets `malloc` keep freed memory, and silences lm-eval's warnings.
    A setting of JAX or XLA that you have made is kept.

    Example:
        >>> dlmjax.configure()  # doctest: +SKIP
    """
    # JAX refuses to start if both names are set.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
    # cuBLAS adds an adapter's term inside the product, and XLA's Triton kernels cannot.
    if "xla_gpu_enable_triton_gemm" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_enable_triton_gemm=false".strip()
    _cache_compilations()
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each call's scratch memory goes back to the kernel, and is faulted in again.
        for option, size in [(_M_TRIM_THRESHOLD, 512), (_M_TOP_PAD, 64), (_M_MMAP_THRESHOLD, 32)]:
            ctypes.CDLL(None).mallopt(option, size * 2**20)
    logging.getLogger("lm_eval").setLevel(logging.ERROR)


def _cache_compilations() -> None:
    """The cache also pins a GPU's autotuned kernels, and so their rounding."""
    # XLA's autotuning folder is not safe to share between jobs: a failed write ends the compile.
    autotuning = "xla_gpu_per_fusion_autotune_cache_dir"
    _replace_default("jax_persistent_cache_enable_xla_caches", autotuning, "none")
    folder = cache_folder("xla")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    writable = os.access(folder, os.W_OK)
    if writable and _replace_default("jax_compilation_cache_dir", None, os.fspath(folder)):
        _replace_default("jax_persistent_cache_min_compile_time_secs", 1, 0)
        if "jax" in sys.modules:
            compilation_cache.reset_cache()


def _replace_default(name: str, default: object, value: object) -> bool:
    """Set an option of JAX's unless the user has. This does not import JAX, which is slow."""
    jax = sys.modules.get("jax")
    if name.upper() in os.environ or (jax and jax.config.values[name] != default):
        return False
    if jax:
        jax.config.update(name, value)
    else:
        os.environ[name.upper()] = str(value)
    return True
