"""Low-rank adapters beside a transformer's projections.

They are never merged into bfloat16 weights, where most of a small update would be rounded away.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.models.config import Config
from dlmjax.models.families import FAMILIES, Family
from dlmjax.models.linear import Lora, project
from dlmjax.models.transformer import PROJECTIONS, Transformer, linears
from dlmjax.models.weights import Shape, parameter_shapes

Tensors = Mapping[str, Any]
"""Arrays by parameter name, such as `layers.3.gate.lora.a`."""

_FUSED, _QKV = "query_key_value", {"query", "key", "value"}
# In a model this small an adapter takes a tenth of the time, and a merged copy at most 1 GiB.
_MOST_WEIGHTS_MERGED = 2**28


def adaptable_modules(family: Family) -> dict[str, str]:
    """A checkpoint's name for each projection in a layer, such as `self_attn.q_proj` → ours."""
    kinds = (*PROJECTIONS, _FUSED)
    return {theirs: ours for ours, theirs in family.module_names.items() if _last(ours) in kinds}


def lora_shapes(config: Config, rank: int, projections: Iterable[str]) -> dict[str, Shape]:
    """A projection goes by our name for it or by the checkpoint's, such as `q_proj`.

    `gate`, `up` and `down` are those of dense layers and shared experts, never of routed experts.
    """
    wanted = {_our_name(name, config.family) for name in projections}
    if config.family.fuses_qkv and wanted & _QKV:
        if not wanted >= _QKV:
            raise DlmjaxError(
                f"{config.family_name} has one matrix for query, key and value: name all three"
            )
        wanted.add(_FUSED)
    shapes: dict[str, Shape] = {}
    for parameter, shape in parameter_shapes(config).items():
        module, _, kind = parameter.rpartition(".")
        if kind == "weight" and _last(module) in wanted:
            shapes |= {f"{module}.lora.a": (rank, shape[1]), f"{module}.lora.b": (shape[0], rank)}
    if not shapes:
        raise DlmjaxError("this model's MLPs are all routed experts, which take no adapter")
    return shapes


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _our_name(name: str, family: Family) -> str:
    def short_names(family: Family) -> dict[str, str]:
        return {_last(theirs): _last(ours) for theirs, ours in adaptable_modules(family).items()}

    known = short_names(family) | {each: each for each in PROJECTIONS}
    if name in known:
        return known[name]
    elsewhere = {short_names(other).get(name) for other in FAMILIES.values()}
    for own, ours in known.items():
        if ours in elsewhere:
            raise DlmjaxError(f"{family.name} has no {name!r}: did you mean {own!r}?")
    raise unknown(f"{family.name} projection", name, known)


def initial_lora(shapes: Mapping[str, Shape], seed: int) -> dict[str, np.ndarray]:
    """PEFT's start: `a` is uniform within 1/√inputs, and `b` is 0, so nothing changes yet."""

    def tensor(name: str, shape: Shape) -> np.ndarray:
        bound = shape[1] ** -0.5 if name.endswith(".a") else 0
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return random.uniform(-bound, bound, shape).astype(np.float32)

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def with_lora(base: Transformer, tensors: Tensors, scale: float, mesh: Mesh) -> Transformer:
    """A transformer that shares the weights of `base`, with the adapter whole on each device."""
    wide = {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}
    placed, factor = jax.device_put(
        (wide, np.asarray(scale, jnp.float32)), NamedSharding(mesh, PartitionSpec())
    )
    network = nnx.clone(base)
    for name, linear in linears(network).items():
        if f"{name}.lora.a" in placed:
            linear.lora = Lora(placed[f"{name}.lora.a"], placed[f"{name}.lora.b"], factor)
    return network


def merged_if_small(network: Transformer) -> Transformer:
    """For many forward passes: a small float32 model with its adapter added to its matrices."""
    is_wide = network.embedding.weight.dtype == jnp.float32
    if not is_wide or network.config.weights > _MOST_WEIGHTS_MERGED:
        return network
    merged = nnx.clone(network)
    for linear in (each for each in linears(merged).values() if each.lora is not None):
        weight = linear.weight[...]
        total = jax.device_put(_add_update(weight, linear.lora), weight.sharding)
        linear.weight, linear.lora = nnx.Param(total), None
    return merged


@jax.jit
def _add_update(weight: Float[Array, "outputs inputs"], lora: Lora) -> Array:
    return weight + project(lora.b[...] * lora.scale[...], lora.a[...].T)
