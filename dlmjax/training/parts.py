"""A network in parts: each layer, and the rest. Training compiles and runs a part at a time."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from dlmjax.models.flat import Flat, interned
from dlmjax.models.mesh import split_as_weights
from dlmjax.models.transformer import Transformer
from dlmjax.models.weights import Shape, named_parameters

Weights = dict[str, Array]
"""What trains in one part, in float32, by names within the part such as `gate.weight`."""

PACKED = "packed"
"""An adapter's matrices in one array, since the host's time grows with the number of arrays."""


class TrainedLayout(NamedTuple):
    """The arrays that train in a part."""

    structure: Any
    shapes: tuple[tuple[str, Shape], ...]
    dtype: np.dtype
    """The one in which the module computes with them."""
    packed: bool

    def pack(self, arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        own = {name: arrays[prefix + name] for name, _ in self.shapes}
        return {PACKED: np.concatenate([*own.values()], axis=None)} if self.packed else own

    def unpack(self, weights: Weights) -> dict[str, Array]:
        if not self.packed:
            return {name: weights[name] for name, _ in self.shapes}
        whole, ends = weights[PACKED], np.cumsum([math.prod(shape) for _, shape in self.shapes])
        pieces = zip(self.shapes, whole.__array_namespace__().split(whole, ends[:-1]), strict=True)
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """A module without its trained arrays."""

    frozen: Flat[tuple[Any, ...]]
    """The graph and the other state that `nnx.split` gave."""
    layout: TrainedLayout = dataclasses.field(metadata={"static": True})

    def module(self, weights: Weights) -> Any:
        return nnx.merge(*self.frozen.module(), _trained_state(weights, self.layout))


@functools.partial(jax.jit, static_argnums=1)
def _trained_state(weights: Weights, layout: TrainedLayout) -> nnx.State:
    arrays = (each.astype(layout.dtype) for each in layout.unpack(weights).values())
    return split_as_weights(jax.tree.unflatten(layout.structure, arrays))


def _prefixes(parts: Sequence[Any]) -> list[str]:
    """What turns a name within each part into the network's name."""
    return [*(f"layers.{number}." for number in range(len(parts) - 1)), ""]


def split(network: Transformer, kind: type, dtype: Any, packed: bool = False) -> list[Part]:
    """Each layer, and last the embedding, final norm and head. Variables of this `kind` train."""

    def part(module: nnx.Module) -> Part:
        graph, trained, *frozen = nnx.split(module, kind, ...)
        shapes = tuple((name, each.shape) for name, each in named_parameters(trained).items())
        layout = TrainedLayout(jax.tree.structure(trained), shapes, dtype, packed and bool(shapes))
        return Part(Flat.of((graph, *frozen)), interned(layout))

    ends = nnx.clone(network)
    ends.layers = nnx.List()
    return [part(module) for module in (*network.layers, ends)]


def join(parts: Sequence[Part], weights: Sequence[Weights]) -> Transformer:
    *layers, network = map(Part.module, parts, weights, strict=True)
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
