"""Modules in a form that is cheap to pass to a compiled function."""

import dataclasses
import functools
from typing import Any

import jax
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat[Module]:
    """A module's arrays and structure. `jit` reads this in C++, and an `nnx.Module` in Python."""

    arrays: list[Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, module: Module | Flat[Module]) -> Flat[Module]:
        if isinstance(module, Flat):
            return module
        arrays, structure = jax.tree.flatten(module)
        return cls(arrays, interned(structure))

    def module(self) -> Module:
        return jax.tree.unflatten(self.structure, self.arrays)


@functools.cache
def interned(value: Any) -> Any:
    """One object for all equal values, which `jit`'s cache then matches without comparing them."""
    return value
