"""Quick comparisons of design choices that depend on the device. The first of each is in use."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from dlmjax.models.attention import Rotary, attend
from dlmjax.models.linear import project
from dlmjax.models.mlp import Mlp
from dlmjax.models.transformer import Hidden, Layer, Placement, linears
from dlmjax.workflows.bench import measure
from dlmjax.workflows.bench.measure import Measurement
from dlmjax.workflows.bench.subjects import Subject

_CANVAS = 432
_LAYERS = 4


def compare_choices(subject: Subject) -> Iterator[Measurement]:
    layers = list(subject.network.layers)[:_LAYERS]
    rows = 2 if measure.on_cpu() else 32

    def timed(name: str, function: Callable, weights: Any, rows: int = rows) -> Measurement:
        x = jax.random.normal(
            jax.random.key(0), (rows, _CANVAS, subject.config.width), subject.dtype
        )
        positions = jnp.tile(jnp.arange(_CANVAS), (rows, 1))
        at = Placement(positions, jnp.full(rows, _CANVAS), Rotary.at(positions, subject.config))
        taken = measure.typical_seconds(functools.partial(function, weights, x, at), budget=0.7)
        return Measurement(name, 1e3 * taken / rows, "ms per row")

    one_by_one = functools.partial(_in_turn, jax.jit(_layer))
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *layers)
    yield timed(f"{_LAYERS} layers, a program each", one_by_one, layers)
    yield timed(f"{_LAYERS} layers, unrolled", jax.jit(functools.partial(_in_turn, _layer)), layers)
    yield timed(f"{_LAYERS} layers, scanned", jax.jit(_scanned), stacked)
    if not measure.on_cpu():
        cublas = jax.jit(_layer, compiler_options={"xla_gpu_enable_triton_gemm": False})
        yield timed(f"{_LAYERS} layers, cuBLAS only", functools.partial(_in_turn, cublas), layers)

    groups = [("query", "key", "value"), ("gate", "up")]
    apart = [[linears(layers[0])[name].weight[...] for name in group] for group in groups]
    yield timed("projections, separate", jax.jit(_projections), apart)
    yield timed("projections, fused", jax.jit(_projections), [[jnp.concatenate(g)] for g in apart])

    yield from _ceiling(subject, layers, timed)

    for size in (rows, rows // 2, rows * 2, rows * 4):
        yield timed(f"{size} rows in a batch", one_by_one, layers, size)


def _ceiling(
    subject: Subject, layers: list[Layer], timed: Callable[..., Measurement]
) -> Iterator[Measurement]:
    """What a layer's two kinds of product reach on their own: the engine cannot beat their mean."""
    config, rate = subject.config, measure.matmul_rate(subject.dtype)

    def attention(_: Layer, x: Hidden, at: Placement) -> Hidden:
        query = x.reshape(*x.shape[:2], config.heads, -1)
        shared = query[:, :, : config.kv_heads]
        return attend(query, shared, -shared, at.lengths, config, False).reshape(x.shape)

    def products(layer: Layer, x: Hidden, at: Placement) -> Hidden:
        attention, mlp = layer.attention, layer.mlp
        assert isinstance(mlp, Mlp)
        shared = jnp.tile(attention.key(x) + attention.value(x), config.heads // config.kv_heads)
        x = attention.output(attention.query(x) + shared)
        return mlp.down(mlp.gate(x) + mlp.up(x)) / 2

    for name, part, flops in [
        ("the seven projections alone", products, 2 * config.layer_weights),
        ("attention alone", attention, 4 * _CANVAS * config.heads * config.head_size),
    ]:
        ms = timed(name, functools.partial(_in_turn, jax.jit(part)), layers).value
        yield Measurement(
            name, 100 * len(layers) * _CANVAS * flops / (ms / 1e3) / rate, "% of the rate"
        )


def _layer(layer: Layer, x: Hidden, at: Placement) -> Hidden:
    return layer(x, at)[0]


def _in_turn(run: Callable, layers: list[Layer], x: Hidden, at: Placement) -> Hidden:
    return functools.reduce(lambda x, layer: run(layer, x, at), layers, x)


def _scanned(stacked: Layer, x: Hidden, at: Placement) -> Hidden:
    return jax.lax.scan(lambda x, layer: (_layer(layer, x, at), None), x, stacked)[0]


def _projections(groups: list[list[jax.Array]], x: Hidden, at: Placement) -> Any:
    attention, mlp = ([project(x, weight) for weight in group] for group in groups)
    gate, up = mlp if len(mlp) == 2 else jnp.split(mlp[0], 2, axis=-1)
    return attention, jax.nn.silu(gate) * up
