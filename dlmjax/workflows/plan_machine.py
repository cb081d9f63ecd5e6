"""The machine that a plan is for: this one, or a GPU that is not here."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from dlmjax.models import devices
from dlmjax.models.batch_limits import GPU_LIMITS, BatchLimits, batch_limits
from dlmjax.models.batch_sizer import MEMORY_SHARE, BatchSizer
from dlmjax.models.config import Config
from dlmjax.models.mesh import row_shards
from dlmjax.models.model import Model
from dlmjax.runtime import GPU_MEMORY_FRACTION
from dlmjax.workflows.bench.measure import matmul_rate, on_cpu, typical_seconds

H200_MEMORY = 151_397_597_184
H200_MATMUL_RATE, H200_BANDWIDTH = 790e12, 4.3e12
"""As others have measured them, in bfloat16 FLOP/s and bytes/s."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """One model as some devices would run it. Rates are those of all the devices together."""

    description: str
    config: Config
    dtype: np.dtype
    matmul_rate: float
    bandwidth: float
    memory: float
    """What JAX can use of one device."""
    limits: BatchLimits = GPU_LIMITS
    row_shards: int = 1
    weight_shards: int = 1

    @property
    def weight_bytes(self) -> float:
        """On one device."""
        return self.config.weights * self.dtype.itemsize / self.weight_shards

    def sizer(self) -> BatchSizer:
        room = MEMORY_SHARE * (self.memory - self.weight_bytes)
        return BatchSizer(self.limits, self.row_shards, room)


def machine_for(model: Model, tflops: float | None) -> Machine:
    """The local GPUs. Without any, a GPU of `tflops`, an H200 for a large model, or the CPU."""
    if on_cpu() and (tflops or model.config.weights > devices.MOST_WEIGHTS_FOR_CPU):
        return _absent_gpu(model, tflops)
    device, mesh = model.mesh.local_devices[0], model.mesh
    # CPU devices share their cores.
    count = 1 if on_cpu() else jax.device_count()
    rate = tflops * 1e12 if tflops else count * _matmul_rate(model.dtype)
    name = "this CPU" if on_cpu() else f"{count} × {device.device_kind}"
    return Machine(
        description=_describe(name, rate, model.dtype, "given" if tflops else "measured here"),
        config=model.config,
        dtype=model.dtype,
        matmul_rate=rate,
        bandwidth=H200_BANDWIDTH * rate / H200_MATMUL_RATE if tflops else count * _bandwidth(),
        memory=devices.total_memory(device),
        limits=batch_limits(mesh),
        row_shards=row_shards(mesh),
        weight_shards=mesh.shape["fsdp"],
    )


def _absent_gpu(model: Model, tflops: float | None) -> Machine:
    dtype = model.dtype if model.dtype_was_given else np.dtype(jnp.bfloat16)
    # Exact float32 products do not use the matrix units. This is the data sheet's rate.
    own_rate = H200_MATMUL_RATE if dtype == jnp.bfloat16 else 67e12
    rate = tflops * 1e12 if tflops else own_rate
    name = "a GPU with an H200's memory" if tflops else "one H200"
    source = "given" if tflops else "a projection, since there is no GPU here"
    return Machine(
        description=_describe(name, rate, dtype, source),
        config=model.config.replace(attention=devices.choose_attention(model.config, dtype, 9)),
        dtype=dtype,
        matmul_rate=rate,
        bandwidth=H200_BANDWIDTH * rate / own_rate,
        memory=GPU_MEMORY_FRACTION * H200_MEMORY,
    )


def _describe(name: str, rate: float, dtype: np.dtype, source: str) -> str:
    shown = f"{rate / 1e12:,.0f}" if rate >= 1e14 else f"{rate / 1e12:.3g}"
    return f"{name} at {shown} TFLOP/s in {dtype} ({source})"


_matmul_rate = functools.cache(matmul_rate)


@functools.cache
def _bandwidth() -> float:
    """Bytes read and written in a second, on an array larger than the caches."""
    array, repeats = jnp.zeros(2**25 if on_cpu() else 2**27), 1 if on_cpu() else 50
    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)

    def run() -> jax.Array:
        nonlocal array
        for _ in range(repeats):
            array = add_one(array)
        return array

    return repeats * 2 * array.nbytes / typical_seconds(run, budget=0.2)
