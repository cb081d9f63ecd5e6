"""The matrix product behind every projection: plain, with an adapter, or in FP8."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FP8 = jnp.float8_e4m3fn
PROJECTED = "projected"
"""Marks the values that a backward pass keeps, since computing them again costs a product."""


def project(
    x: Float[Array, "*batch inputs"],
    weight: Float[Array, "outputs inputs"],
    dtype: DTypeLike | None = None,
) -> Float[Array, "*batch outputs"]:
    flat = x.reshape(-1, x.shape[-1])
    product = jnp.einsum(
        "ti,oi->to", flat, weight, precision=_precision(x), preferred_element_type=dtype
    )
    return product.reshape(*x.shape[:-1], -1)


def _precision(x: Array) -> str | None:
    """Without "highest", a GPU multiplies float32 as TF32."""
    return "highest" if x.dtype == jnp.float32 else None


@jax.custom_vjp
def thin_project(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*batch outputs"]:
    """`project` for an adapter's matrices, whose gradient transposes only the narrow operand."""
    return project(x, weight)


def _thin_gradients(kept: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = kept
    matmul = functools.partial(jnp.matmul, precision=_precision(x))
    # Without the barriers XLA folds the transposes back in, and a step takes 4% longer on a CPU.
    held = jax.lax.optimization_barrier
    flat_x, flat_dy = (each.reshape(-1, each.shape[-1]) for each in (x, dy))
    if dy.shape[-1] < x.shape[-1]:
        return matmul(dy, weight), matmul(held(flat_dy.T), flat_x)
    return matmul(dy, weight), held(matmul(held(flat_x.T), flat_dy)).T


thin_project.defvjp(lambda x, weight: (project(x, weight), (x, weight)), _thin_gradients)


def quantize(
    x: Float[Array, "*batch n"],
) -> tuple[Float[Array, "*batch n"], Float[Array, "*batch"]]:
    """FP8 values and a scale for each vector, so that no row's rounding depends on another's."""
    x = x.astype(jnp.float32)
    largest = float(jnp.finfo(FP8).max)
    scale = jnp.maximum(jnp.abs(x).max(-1), 1e-20) / largest
    return jnp.clip(x / scale[..., None], -largest, largest).astype(FP8), scale


class Linear(nnx.Module):
    """The weight is `[outputs, inputs]`: the checkpoints' layout, and the one FP8 kernels need."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        self.weight = nnx.Param(jnp.zeros((outputs, inputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.fp8_scale: nnx.Variable | None = nnx.data(None)
        self.lora: nnx.Module | None = nnx.data(None)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        if self.fp8_scale is None:
            y = project(x, self.weight[...])
        else:
            small, scale = quantize(x)
            y = project(small, self.weight[...], x.dtype) * scale[..., None] * self.fp8_scale[...]
        if self.bias is not None:
            y += self.bias[...]
        if self.lora is not None:
            y += self.lora(x)
        return checkpoint_name(y.astype(x.dtype), PROJECTED)

    def to_fp8(self) -> None:
        small, scale = jax.jit(quantize)(self.weight[...])
        self.weight, self.fp8_scale = nnx.Param(small), nnx.Variable(scale)
