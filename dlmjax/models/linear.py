"""The matrix product behind every projection: plain, with an adapter, or in FP8."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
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
    precision: jax.lax.PrecisionLike = None,
) -> Float[Array, "*batch outputs"]:
    flat, precision = x.reshape(-1, x.shape[-1]), precision or _precision(x)
    product = jnp.einsum(
        "ti,oi->to", flat, weight, precision=precision, preferred_element_type=dtype
    )
    return product.reshape(*x.shape[:-1], -1)


def _precision(x: Array) -> str | None:
    """Without "highest", a GPU multiplies float32 as TF32."""
    return "highest" if x.dtype == jnp.float32 else None


@jax.custom_jvp
def wide_project(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*batch outputs"]:
    """`project` into float32. Its gradient needs no float32 copy of the weight."""
    return project(x, weight, jnp.float32)


wide_project.defjvps(
    lambda dx, y, x, weight: project(dx, weight).astype(y.dtype),
    lambda dweight, y, x, weight: project(x, dweight).astype(y.dtype),
)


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


def _project_fp8(x: Array, weight: Array, dtype: DTypeLike) -> Array:
    """Unless the algorithm is named, a GPU sums FP8 products in fewer bits than float32's."""
    product = functools.partial(project, dtype=dtype)
    precise = functools.partial(product, precision=jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32)
    return jax.lax.platform_dependent(x, weight, cuda=precise, default=product)


class Lora(nnx.Module):
    """The update `scale * b @ a` to a weight."""

    def __init__(
        self, a: Float[Array, "rank inputs"], b: Float[Array, "outputs rank"], scale: Array
    ) -> None:
        self.a, self.b, self.scale = nnx.LoRAParam(a), nnx.LoRAParam(b), nnx.Variable(scale)


class Linear(nnx.Module):
    """The weight is `[outputs, inputs]`: the checkpoints' layout, and the one FP8 kernels need."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        self.weight = nnx.Param(jnp.zeros((outputs, inputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.fp8_scale: nnx.Variable | None = nnx.data(None)
        self.lora: Lora | None = nnx.data(None)

    def __call__(
        self, x: Float[Array, "*batch inputs"], residual: Array | None = None
    ) -> Float[Array, "*batch outputs"]:
        """The projection of `x`, plus `residual`."""
        return self.plus(x, *_updates(x, [self]), residual)

    def plus(self, x: Array, *terms: Array | None) -> Array:
        """The terms are summed first: cuBLAS adds one term to a product at no cost."""
        if self.fp8_scale is None:
            y = project(x, self.weight[...])
        else:
            small, scale = quantize(x)
            y = _project_fp8(small, self.weight[...], x.dtype)
            y = y * scale[..., None] * self.fp8_scale[...]
        if self.bias is not None:
            y += self.bias[...]
        if given := [term for term in terms if term is not None]:
            y += functools.reduce(jnp.add, given)
        return checkpoint_name(y.astype(x.dtype), PROJECTED)

    def to_fp8(self) -> None:
        if self.fp8_scale is not None:
            return
        small, scale = jax.jit(quantize)(self.weight[...])
        self.weight, self.fp8_scale = nnx.Param(small), nnx.Variable(scale)


def project_each(x: Float[Array, "*batch inputs"], *linears: Linear) -> list[Array]:
    """Several projections of one input, which their adapters then read only once."""
    updates = _updates(x, linears)
    return [linear.plus(x, update) for linear, update in zip(linears, updates, strict=True)]


def _updates(x: Array, linears: Sequence[Linear]) -> list[Array | None]:
    """What each one's adapter adds to its projection of `x`."""
    loras = [linear.lora for linear in linears if linear.lora is not None]
    if not loras:
        return [None] * len(linears)
    stacked = jnp.concatenate([lora.a[...] for lora in loras]).astype(x.dtype)
    narrow = checkpoint_name(thin_project(x, stacked), PROJECTED)
    parts = jnp.split(narrow, np.cumsum([lora.a.shape[0] for lora in loras[:-1]]), axis=-1)
    updates = (
        thin_project(part, (lora.b[...] * lora.scale[...]).astype(x.dtype))
        for lora, part in zip(loras, parts, strict=True)
    )
    return [None if linear.lora is None else next(updates) for linear in linears]
