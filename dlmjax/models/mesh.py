"""The device mesh, and how rows and weights are laid over it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from dlmjax.errors import DlmjaxError

ROWS = ("data", "fsdp")
"""Rows are split over both axes; weights are split over `fsdp` and gathered a layer at a time."""

_WEIGHT_AXES = {
    **dict.fromkeys(["query", "key", "value", "gate", "up"], ("tensor", "fsdp")),
    **dict.fromkeys(["output", "down"], ("fsdp", "tensor")),
    **dict.fromkeys(["embedding", "head"], ("fsdp", "tensor")),
}


def make_mesh(devices: Sequence[Any], fsdp: int = 1, tensor: int = 1) -> Mesh:
    """A data × fsdp × tensor mesh. `data` takes the devices that the other two leave."""
    if min(fsdp, tensor) < 1 or len(devices) % (fsdp * tensor):
        raise DlmjaxError(f"fsdp {fsdp} × tensor {tensor} does not divide {len(devices)} devices")
    return Mesh(np.reshape(devices, (-1, fsdp, tensor)), ("data", "fsdp", "tensor"))


def row_shards(mesh: Mesh | AbstractMesh) -> int:
    """A batch's size must be a multiple of this."""
    return math.prod(mesh.shape[axis] for axis in ROWS)


def row_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROWS))


def weight_sharding(mesh: Mesh, parameter: str, shape: tuple[int, ...]) -> NamedSharding:
    """Matrices are split along each axis that the mesh divides; the rest is replicated."""
    module, kind = parameter.split(".")[-2:]
    axes = _WEIGHT_AXES.get(module, ()) if kind == "weight" else ()
    sized = zip(axes, shape, strict=False)
    return NamedSharding(
        mesh, PartitionSpec(*(None if size % mesh.shape[axis] else axis for axis, size in sized))
    )


def current_mesh() -> AbstractMesh | None:
    """The mesh of several devices that we are to split work over. A user's own is left alone."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and {*ROWS, "tensor"} <= set(mesh.auto_axes) else None


def constrain(arrays: Any, *axes: Any) -> Any:
    """Inside `jit`, split the leading dimensions of arrays over these axes of the current mesh."""
    if current_mesh() is None:
        return arrays
    return jax.lax.with_sharding_constraint(arrays, PartitionSpec(*axes))


def split_by_row(arrays: Any) -> Any:
    """Inside `jit`, keep arrays split by row over the current mesh, so weights move to them."""
    return constrain(arrays, ROWS)


def split_as_weights(tree: Any) -> Any:
    """Inside `jit`, split each array as the weight that its key names, and replicate the rest."""
    mesh: Any = jax.sharding.get_abstract_mesh()

    def split(path: tuple[Any, ...], x: jax.Array) -> jax.Array:
        name = getattr(path[-1], "key", None) if path else None
        spec = weight_sharding(mesh, name, x.shape).spec if name else PartitionSpec()
        return jax.lax.with_sharding_constraint(x, spec)

    return jax.tree.map_with_path(split, tree)
