"""Adding up gradients across processes.

Each process holds the model on a mesh of its own devices, as it does in a sweep, so rollouts and
training share one copy of the weights. The `data` axis continues across the processes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dlmjax.errors import DlmjaxError


def world_mesh(mesh: Mesh) -> Mesh:
    """Every process's mesh, stacked on a new first axis."""
    devices = [jax.local_devices(process_index=n) for n in range(jax.process_count())]
    if list(mesh.devices.flat) != jax.local_devices() or len(set(map(len, devices))) > 1:
        raise DlmjaxError(
            "each process must train on all its devices, and have as many as the rest"
        )
    return Mesh(np.reshape(devices, (-1, *mesh.devices.shape)), ("process", *mesh.axis_names))


def sum_over_processes(tree: Any, mesh: Mesh) -> Any:
    world = world_mesh(mesh)
    leaves, structure = jax.tree.flatten(tree)
    specs = tuple(leaf.sharding.spec for leaf in leaves)
    with jax.set_mesh(mesh):
        stacked = [
            _view(x, (jax.process_count(), *x.shape[1:]), world, PartitionSpec("process", *spec))
            for x, spec in zip(_with_first_axis(leaves, specs), specs, strict=True)
        ]
    with jax.set_mesh(world):
        try:
            totals = jax.block_until_ready(_sum_first_axis(stacked, specs))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise DlmjaxError(
                f"cannot add up the gradients; another process may have died: {reason}"
            ) from error
        sums = zip(totals, specs, strict=True)
        return jax.tree.unflatten(structure, [_view(x, x.shape, mesh, spec) for x, spec in sums])


def _view(x: jax.Array, shape: tuple[int, ...], mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    """The same buffers as part of an array on another mesh. Nothing is copied."""
    buffers = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), buffers)


@functools.partial(jax.jit, static_argnums=1)
def _with_first_axis(leaves: list[jax.Array], specs: tuple[PartitionSpec, ...]) -> list[jax.Array]:
    longer = [PartitionSpec(None, *spec) for spec in specs]
    return jax.lax.with_sharding_constraint([x[None] for x in leaves], longer)


# Shared autotuning would wait for process 0, which alone may find this in its compilation cache.
@functools.partial(jax.jit, static_argnums=1, compiler_options={"xla_gpu_shard_autotuning": False})
def _sum_first_axis(leaves: list[jax.Array], specs: tuple[PartitionSpec, ...]) -> list[jax.Array]:
    return jax.lax.with_sharding_constraint([jnp.sum(x, axis=0) for x in leaves], list(specs))
