"""The device mesh, and how rows and weights are laid over it."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from dlmjax.errors import DlmjaxError

ROWS = ("data", "fsdp")

_MESH_AXES = {
    "rows": ROWS,
    "heads": "tensor",
    "mlp": "tensor",
    # Weights that are split over `fsdp` are gathered a layer at a time.
    "width": "fsdp",
    # Experts stay where they are, and see the rows of all devices that share a copy of them.
    "experts": "fsdp",
    "expert_rows": "data",
    "vocab": "fsdp",
    "vocab_width": "tensor",
    # With `fsdp` first, each device's tokens are among those of the head that it already holds.
    "target_vocab": ("fsdp", "data"),
}
"""Logical axis → the axes of the mesh over which it is split."""

_WEIGHT_AXES: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(["query", "key", "value", "query_key_value"], ("heads", "width")),
    **dict.fromkeys(["gate", "up"], ("mlp", "width")),
    **dict.fromkeys(["embedding", "head"], ("vocab", "vocab_width")),
    "output": ("width", "heads"),
    "down": ("width", "mlp"),
    **dict.fromkeys(["expert_gate", "expert_up"], ("experts", "mlp", None)),
    "expert_down": ("experts", None, "mlp"),
}


def spec(*axes: str | None) -> PartitionSpec:
    """How an array is split whose leading dimensions are these logical axes."""
    return PartitionSpec(*(axis and _MESH_AXES[axis] for axis in axes))


def make_mesh(devices: Sequence[Any], fsdp: int = 1, tensor: int = 1) -> Mesh:
    """A data × fsdp × tensor mesh. `data` takes the devices that the other two leave."""
    if min(fsdp, tensor) < 1 or len(devices) % (fsdp * tensor):
        raise DlmjaxError(f"fsdp {fsdp} × tensor {tensor} does not divide {len(devices)} devices")
    return Mesh(np.reshape(devices, (-1, fsdp, tensor)), ("data", "fsdp", "tensor"))


def row_shards(mesh: Mesh | AbstractMesh) -> int:
    """A batch's size must be a multiple of this."""
    return math.prod(mesh.shape[axis] for axis in ROWS)


def row_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, spec("rows"))


def weight_spec(mesh: Mesh | AbstractMesh, parameter: str, shape: tuple[int, ...]) -> PartitionSpec:
    """Matrices are split along each axis that the mesh divides; the rest is replicated."""
    module = re.search(r"\w+(?=\.weight\b)|expert_\w+", parameter)
    sized = zip(spec(*_WEIGHT_AXES.get(module[0], ())) if module else (), shape, strict=False)
    return PartitionSpec(
        *(axis if axis and n % mesh.shape[axis] == 0 else None for axis, n in sized)
    )


def weight_sharding(mesh: Mesh, parameter: str, shape: tuple[int, ...]) -> NamedSharding:
    return NamedSharding(mesh, weight_spec(mesh, parameter, shape))


def current_mesh() -> AbstractMesh | None:
    """The mesh of several devices that we are to split work over. A user's own is left alone."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and {*ROWS, "tensor"} <= set(mesh.auto_axes) else None


def constrain(arrays: Any, *axes: str | None) -> Any:
    """Inside `jit`, split the leading dimensions of arrays as these logical axes."""
    return jax.lax.with_sharding_constraint(arrays, spec(*axes)) if current_mesh() else arrays


def split_by_row(arrays: Any) -> Any:
    """Inside `jit`, keep arrays split by row over the current mesh, so weights move to them."""
    return constrain(arrays, "rows")


def split_as_weights(tree: Any) -> Any:
    """Inside `jit`, split each array as the weight that its path names, and replicate the rest."""
    mesh = jax.sharding.get_abstract_mesh()

    def split(path: tuple[Any, ...], x: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return jax.lax.with_sharding_constraint(x, weight_spec(mesh, name, x.shape))

    return jax.tree.map_with_path(split, tree)
