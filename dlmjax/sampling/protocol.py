"""What a remasking rule or a schedule is: pure functions of one step of one row."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of one block, as a rule sees it."""

    masked: Bool[Array, " block"]
    index: Int[Array, ""]
    """This step's number within the block, from 0."""
    steps: Int[Array, ""]
    """The block's steps, `block_length // tokens_per_step`. The last commits all that is left."""
    key: PRNGKeyArray
    # What the model says. A schedule sees these only if it declares `needs_model`.
    tokens: Int[Array, " block"] = None  # type: ignore[assignment]
    """The drawn token where masked, and the committed one elsewhere."""
    probs: Float[Array, "block vocab"] = None  # type: ignore[assignment]

    @property
    def confidence(self) -> Float[Array, " block"]:
        """The probability of each of `tokens`."""
        return jnp.take_along_axis(self.probs, self.tokens[:, None], axis=-1)[:, 0]

    def replace(self, **changes: Any) -> "Step":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How many positions a step commits."""

    count: Callable[[Step], Int[Array, ""]]
    needs_model: bool = False
    """If false, steps with a count of 0 are found in advance and cost no forward."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """Which positions a step commits: the masked ones with the highest `score`."""

    score: Callable[[Step], Float[Array, " block"]]
    schedule: Schedule | None = None
    """Replaces the sampler's schedule."""
    needs_model: bool = True
    """If false, `end_tokens_last` and `confidence_dtype` do not apply."""
