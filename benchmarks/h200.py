"""Compiling for H200s on a machine without one, and pricing the kernels. Needs the `cuda` extra.

A kernel's price is the longer of its matrix arithmetic and its memory traffic, plus a launch.
Nothing is autotuned or run, so a price is a floor and not a measurement. It leaves out the
network, elementwise arithmetic, and all but one trip of a loop whose length is unknown.
"""

import contextlib
import ctypes
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src import config as jax_config
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies
from jax.extend import core
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dlmjax.models.config import Config
from dlmjax.models.mesh import make_mesh, weight_sharding
from dlmjax.models.transformer import Transformer
from dlmjax.models.weights import abstract_transformer, named_parameters
from dlmjax.workflows.plan_machine import H200_BANDWIDTH as BANDWIDTH
from dlmjax.workflows.plan_machine import H200_MATMUL_RATE as MATMUL_RATE
from dlmjax.workflows.plan_machine import H200_MEMORY as MEMORY

# Guesses, in FLOP/s and seconds.
ATTENTION_RATE, LAUNCH = 400e12, 2e-6

_AS_CONFIGURED = {"xla_gpu_enable_triton_gemm": False}  # by `dlmjax.configure`
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 4_800_000_000_000,
    "device_memory_size": MEMORY,
    "cuda_compute_capability": "{major: 9}",
    "runtime_version": '"13.0.0"',
}
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")
_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_compiled: dict[Any, Any] = {}


class Kernel(NamedTuple):
    kind: str
    """matmul, attention, other, or a collective's name such as all-gather."""
    source: str
    flops: float
    bytes: float
    seconds: float
    """Of one run, as are `flops` and `bytes`."""
    runs: int
    in_loop: bool


@dataclasses.dataclass
class Stage:
    """One compiled program, and how often the host calls it."""

    name: str
    compiled: Any
    calls: int = 0

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return list(_kernels(_read_hlo(self.compiled.as_text())))

    @property
    def seconds(self) -> float:
        return self.calls * sum(kernel.seconds * kernel.runs for kernel in self.kernels)


@dataclasses.dataclass
class Work:
    """What `compile_stages` found. All sizes and times are those of one device."""

    stages: list[Stage]
    peak_bytes: int
    """The most that is live at once, the arguments included."""
    result: Any
    """The function's result, as shapes with shardings."""

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)

    @property
    def collectives(self) -> list[Kernel]:
        kernels = (kernel for stage in self.stages for kernel in stage.kernels)
        return [kernel for kernel in kernels if kernel.kind in _COLLECTIVES]


def mesh(devices: int = 1, fsdp: int = 1, tensor: int = 1) -> Mesh:
    device = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = (
        f'gpu_device_info {{{device}}} platform_name: "CUDA" device_description_str: "NVIDIA H200" '
        "runtime_version {major: 13} dnn_version_info {major: 9 minor: 12}"
    )
    found = topologies.get_topology_desc(
        "h200", "cuda", topology=f"1x1x{devices}", target_config=target
    )
    return make_mesh(found.devices, fsdp, tensor)


def abstract(tree: Any, on: Mesh, *axes: Any) -> Any:
    """Shapes in place of the arrays of `tree`, split over the mesh's `axes`."""
    sharding = NamedSharding(on, PartitionSpec(*axes))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def abstract_network(config: Config, on: Mesh) -> Transformer:
    """A transformer without data, as a GPU holds it: in bfloat16, with cuDNN's attention."""
    network = abstract_transformer(config.replace(attention="cudnn"))
    for name, parameter in named_parameters(network).items():
        sharding = weight_sharding(on, name, parameter.shape)
        parameter.set_value(jax.ShapeDtypeStruct(parameter.shape, "bfloat16", sharding=sharding))
    return network


def device_bytes(tree: Any) -> int:
    """What one device holds of some arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def compile_stages(on: Mesh, function: Callable[..., Any], *arguments: Any) -> Work:
    """Compile each jitted call that `function` makes on its own, as it would run outside `jit`."""
    with _as_if_on(on):
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        jaxpr = traced.jaxpr
        live = dict(zip(jaxpr.invars, jax.tree.leaves(arguments), strict=True))
        live |= {var: abstract(var.aval, on) for var in jaxpr.constvars}
        last_use = {v: n for n, call in enumerate(jaxpr.eqns) for v in _variables(call.invars)}
        # The caller holds the arguments and the results.
        held = {*jaxpr.invars, *_variables(jaxpr.outvars)}

        def value(atom: Any) -> Any:
            return abstract(atom.aval, on) if isinstance(atom, core.Literal) else live[atom]

        stages: dict[Any, Stage] = {}
        peak = 0
        for number, call in enumerate(jaxpr.eqns):
            inputs = [value(atom) for atom in call.invars]
            key = (call.params.get("jaxpr", call), on, *map(repr, inputs))
            _compiled[key] = _compiled.get(key) or _compile(call, inputs, on)
            name = call.params.get("name", call.primitive.name)
            stage = stages.setdefault(key, Stage(name, _compiled[key]))
            stage.calls += 1
            memory = stage.compiled.memory_analysis()
            new = memory.temp_size_in_bytes + memory.output_size_in_bytes
            peak = max(peak, device_bytes([*live.values()]) + new - memory.alias_size_in_bytes)
            donated = zip(call.invars, call.params.get("donated_invars", ()), strict=False)
            gone = set(_variables([atom for atom, given in donated if given]))
            live |= zip(call.outvars, stage.compiled.out_info, strict=True)
            for var in {*_variables(call.invars), *call.outvars}:
                if last_use.get(var, number) == number and (var in gone or var not in held):
                    del live[var]
        result = jax.tree.unflatten(jax.tree.structure(shapes), map(value, jaxpr.outvars))
    return Work(list(stages.values()), peak, result)


@contextlib.contextmanager
def _as_if_on(on: Mesh) -> Iterator[None]:
    """JAX asks the local GPU whether cuDNN's attention may be used, and there is none."""
    own_name = fused_attention_stablehlo.get_custom_call_name
    with (
        mock.patch.multiple(
            fused_attention_stablehlo,
            check_cudnn_version=lambda: 91200,
            check_compute_capability=lambda needed: float(needed) <= 9,
            get_custom_call_name=lambda *options, **named: _stand_in(own_name(*options, **named)),
        ),
        jax.sharding.use_abstract_mesh(on.abstract_mesh),
        jax_config.enable_compilation_cache(False),  # it cannot load these programs
    ):
        yield


@functools.cache
def _stand_in(cudnn_call: str) -> str:
    """A call with the same operands and layouts, since cuDNN needs a driver to plan its own."""
    name, never_run = cudnn_call.removeprefix("__cudnn$"), ctypes.CDLL(None).abort
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(never_run), "CUDA", api_version=0)
    return name


def _variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _compile(call: Any, inputs: list[Any], on: Mesh) -> Any:
    def run(_: Any, *values: Any) -> list[Any]:
        result = call.primitive.bind(*values, **call.primitive.get_bind_params(call.params))
        return list(result) if call.primitive.multiple_results else [result]

    donated = (1 + np.flatnonzero(call.params.get("donated_invars", ()))).tolist()
    # A call without inputs would otherwise be compiled for the local device.
    anchor = abstract(np.int32(0), on)
    jitted = jax.jit(run, donate_argnums=donated, keep_unused=True, compiler_options=_AS_CONFIGURED)
    return jitted.lower(anchor, *inputs).compile()


class _Instruction(NamedTuple):
    arrays: list[tuple[float, list[int]]]
    """The bytes per entry and the shape of each result."""
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> float:
        return sum(itemsize * math.prod(shape) for itemsize, shape in self.arrays)

    def find(self, pattern: str) -> str:
        return "".join(re.findall(pattern, self.attributes)[:1])

    def numbers(self, pattern: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.find(pattern))]


_Computation = dict[str, _Instruction]


def _read_hlo(text: str) -> dict[str, _Computation]:
    """Each computation by name. The entry's is empty."""
    module = {}
    for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)+)\}", text, re.M):
        lines = re.findall(r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\(([^)]*)\)(.*)", body)
        module["" if entry else name] = {
            result: _Instruction(_arrays(shape), opcode, re.findall(r"%([^\s,]+)", operands), rest)
            for result, shape, opcode, operands, rest in lines
        }
    return module


def _arrays(shape: str) -> list[tuple[float, list[int]]]:
    return [
        (int(bits or 8) / 8, [int(size) for size in re.findall(r"\d+", sizes)])
        for bits, sizes in re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    ]


def _kernels(
    module: dict[str, _Computation], name: str = "", runs: int = 1, in_loop: bool = False
) -> Iterator[Kernel]:
    for each in module[name].values():
        if each.opcode == "while":
            [trips] = each.numbers(r'known_trip_count":\{"n":"(\d+)') or [1]
            yield from _kernels(module, each.find(r"body=%([^\s,]+)"), runs * trips, True)
        # A cluster is several small fusions in one launch. Each is priced on its own.
        elif each.opcode in ("call", "conditional") or "__phased_block_cluster" in each.attributes:
            called = [word for word in re.findall(r"%([\w.-]+)", each.attributes) if word in module]
            branches = [list(_kernels(module, branch, runs, in_loop)) for branch in called]
            yield from max(branches, key=lambda found: sum(k.seconds * k.runs for k in found))
        elif each.opcode not in _NO_KERNEL and not each.opcode.endswith("-done"):
            fused = module[inner] if (inner := each.find(r"calls=%([^\s,]+)")) else {}
            kind, flops, rate = _arithmetic(each, module[name], fused)
            moved = _traffic(each, module[name], fused)
            seconds = LAUNCH + max(flops / rate, moved / BANDWIDTH)
            yield Kernel(kind, each.find('op_name="([^"]*)'), flops, moved, seconds, runs, in_loop)


def _arithmetic(
    kernel: _Instruction, around: _Computation, fused: _Computation
) -> tuple[str, float, float]:
    """The kernel's kind, its FLOPs on the matrix units, and their rate."""
    target = kernel.find('custom_call_target="([^"]*)')
    if "fmha" in target:
        scores = math.prod(kernel.numbers(r'"dimensions": ?\[(.*?)\]'))
        products = 5 if "Backward" in target else 2
        return "attention", 2 * products * scores * kernel.arrays[0][1][-1], ATTENTION_RATE
    dots = [(each, fused) for each in fused.values() if each.opcode == "dot"]
    flops, itemsize = 0, 2.0
    for dot, scope in [(kernel, around)] if "cublas" in target else dots:
        itemsize, left = scope[dot.operands[0]].arrays[0]
        summed = dot.numbers(r'lhs_contracting_dim\w+"?[=:][{\[](.*?)[}\]]')
        flops += 2 * math.prod(dot.arrays[0][1]) * math.prod(left[axis] for axis in summed)
    opcodes = [each.opcode.removesuffix("-start") for each in (kernel, *fused.values())]
    kind = next((name for name in _COLLECTIVES if name in opcodes), "matmul" if flops else "other")
    return kind, flops, MATMUL_RATE * (2 if itemsize == 1 else 1)


def _traffic(kernel: _Instruction, around: _Computation, fused: _Computation) -> float:
    def needed(name: str) -> float:
        """A fusion that only slices or gathers from an array reads only that much of it."""
        total = 0.0
        for user, each in fused.items():
            if name in each.operands:
                picks = each.opcode in ("slice", "dynamic-slice", "gather")
                if picks and each.operands[0] == name:
                    total += each.bytes
                else:
                    total += needed(user) if each.opcode == "bitcast" else math.inf
        return min(total or math.inf, fused[name].bytes)

    parameters = [name for name, each in fused.items() if each.opcode == "parameter"]
    whole = (around[name].bytes for name in set(kernel.operands))
    read = sum(map(needed, parameters) if fused else whole)
    if any(each.opcode in ("scatter", "dynamic-update-slice") for each in fused.values()):
        return 2 * max(read - kernel.bytes, 0)  # the updates alone, since it works in place
    return read + kernel.bytes
