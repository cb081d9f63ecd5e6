"""A network in parts: each layer, and the rest. Training compiles and runs a part at a time."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from dlmjax.models.flat import interned
from dlmjax.models.mesh import split_as_weights
from dlmjax.models.transformer import Transformer
from dlmjax.models.weights import Shape

Weights = dict[str, Array]
"""What trains in one part, in float32.

An adapter's matrices are packed into one array, since the host's time grows with their number.
"""

_PACKED = "lora.packed"


class Layout(NamedTuple):
    """What all layers have in common. Names are those within the part, such as `gate.weight`."""

    structure: Any
    names: tuple[str, ...]
    trained: tuple[tuple[str, Shape], ...]
    dtype: np.dtype
    """The one in which the module takes its trained arrays."""
    packed: bool

    def pack(self, arrays: Mapping[str, Any], prefix: str) -> Weights:
        own = {name: arrays[prefix + name] for name, _ in self.trained}
        if not self.packed:
            return own
        # Any common factor would do as the width. With two axes, it decays as matrices do.
        width = math.gcd(*(each.size for each in own.values()))
        return {_PACKED: np.concatenate([each.reshape(-1, width) for each in own.values()])}

    def unpack(self, weights: Weights) -> dict[str, Array]:
        if not self.packed:
            return weights
        whole = weights[_PACKED]
        ends = np.cumsum([math.prod(shape) // whole.shape[1] for _, shape in self.trained])
        pieces = whole.__array_namespace__().split(whole, ends[:-1])
        return {
            name: piece.reshape(shape)
            for (name, shape), piece in zip(self.trained, pieces, strict=True)
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """A module without its trained arrays."""

    frozen: dict[str, Array]
    layout: Layout = dataclasses.field(metadata={"static": True})

    def module(self, weights: Weights) -> Any:
        arrays = self.frozen | _for_computing(weights, self.layout)
        return jax.tree.unflatten(self.layout.structure, map(arrays.get, self.layout.names))


@functools.partial(jax.jit, static_argnums=1)
def _for_computing(weights: Weights, layout: Layout) -> dict[str, Array]:
    arrays = layout.unpack(weights)
    return split_as_weights({name: each.astype(layout.dtype) for name, each in arrays.items()})


def _prefixes(parts: Sequence[Any]) -> list[str]:
    """What turns a name within each part into the network's name."""
    return [*(f"layers.{number}." for number in range(len(parts) - 1)), ""]


def split(network: Transformer, adapter: Collection[str] | None, dtype: np.dtype) -> list[Part]:
    """Each layer, and last a transformer without layers: the embedding, final norm and head.

    The arrays named in `adapter` train. Without one, all do, and they compute in `dtype`.
    """
    ends = jax.tree.map(lambda leaf: leaf, network)
    modules, ends.layers = [*ends.layers, ends], nnx.List()
    parts = []
    for prefix, module in zip(_prefixes(modules), modules, strict=True):
        arrays = named_arrays(module)
        names = tuple(arrays)
        chosen = [name for name in names if adapter is None or prefix + name in adapter]
        trained = tuple((name, arrays.pop(name).shape) for name in chosen)
        packed = bool(adapter and trained)
        wanted = np.dtype(np.float32 if packed else dtype)
        layout = Layout(jax.tree.structure(module), names, trained, wanted, packed)
        parts.append(Part(arrays, interned(layout)))
    return parts


def join(parts: Sequence[Part], weights: Sequence[Weights]) -> Transformer:
    *layers, network = map(Part.module, parts, weights)
    network.layers = nnx.List(layers)
    return network


def pack(parts: Sequence[Part], arrays: Mapping[str, Any], prefix: str = "") -> list[Weights]:
    """Each part's weights, from arrays under `prefix` and the network's names."""
    named = zip(parts, _prefixes(parts), strict=True)
    return [part.layout.pack(arrays, prefix + own) for part, own in named]


def unpack(parts: Sequence[Part], weights: Sequence[Weights]) -> dict[str, Any]:
    """The inverse of `pack`."""
    return {
        prefix + name: array
        for part, each, prefix in zip(parts, weights, _prefixes(parts), strict=True)
        for name, array in part.layout.unpack(each).items()
    }


def named_arrays(module: nnx.Module) -> dict[str, Array]:
    # A path ends with the variable's own field.
    return {dotted(path[:-1]): leaf for path, leaf in jax.tree.leaves_with_path(module)}


def dotted(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")
