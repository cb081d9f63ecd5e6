"""Build a transformer one tensor at a time, each placed straight on its devices."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from dlmjax.errors import DlmjaxError, is_out_of_memory
from dlmjax.models.config import Config
from dlmjax.models.mesh import weight_sharding
from dlmjax.models.transformer import Transformer, stored_name

Shape = tuple[int, ...]


def named_parameters(module: nnx.Module | nnx.State) -> dict[str, nnx.Variable]:
    """The variables of a module or of its state, by name, such as `layers.3.gate.weight`."""
    return {stored_name(path): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


def abstract_transformer(config: Config) -> Transformer:
    return nnx.eval_shape(lambda: Transformer(config))


def parameter_shapes(config: Config) -> dict[str, Shape]:
    parameters = named_parameters(abstract_transformer(config))
    return {name: parameter.shape for name, parameter in parameters.items()}


def stored_tensors(config: Config, parameter: str, shape: Shape) -> dict[str, Shape]:
    """A checkpoint's tensors for one parameter: several, for the experts that we stack."""
    name = config.family.tensor_name(parameter)
    return {name.format(n): shape[1:] for n in range(shape[0])} if "{}" in name else {name: shape}


def build_transformer(
    config: Config, dtype: np.dtype, mesh: Mesh, tensor: Callable[[str, Shape], Any]
) -> Transformer:
    """`tensor(name, shape)` supplies each parameter."""
    network = abstract_transformer(config)
    # Largest first: their temporary copies are then made while memory is still empty.
    by_size = sorted(named_parameters(network).items(), key=lambda item: -item[1].size)
    for name, parameter in by_size:
        sharding = weight_sharding(mesh, name, parameter.shape)
        try:
            # Rounding a router's bias would change which experts it chooses.
            kind = np.float32 if name.endswith("router_bias") else dtype
            value = tensor(name, parameter.shape).astype(kind, copy=False)
            parameter.set_value(jax.device_put(value, sharding).block_until_ready())
        except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
            if not (isinstance(error, MemoryError) or is_out_of_memory(error)):
                raise
            size = config.weights * np.dtype(dtype).itemsize / 2**30
            raise DlmjaxError(
                f"out of memory while loading {size:.1f} GiB of weights: "
                "another model or program may be using the device"
            ) from error
    return network


def random_transformer(config: Config, dtype: np.dtype, mesh: Mesh, seed: int = 0) -> Transformer:
    def tensor(name: str, shape: Shape) -> jax.Array:
        if len(shape) == 1:
            return jnp.full(shape, name.endswith("norm.weight"), dtype)
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        return jax.random.normal(key, shape) * shape[-1] ** -0.5

    return build_transformer(config, dtype, mesh, tensor)
