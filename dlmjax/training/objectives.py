"""What an objective is, and the two that learn from given responses."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from dlmjax.models.batch_sizer import BatchSizer
from dlmjax.models.blocks import masked_row
from dlmjax.models.config import Config
from dlmjax.models.families import Family
from dlmjax.models.transformer import Transformer
from dlmjax.sampling.sampler import Sampler
from dlmjax.training.batch import Batch, Example, Row

LogProbs = Float[Array, " vocab"]
Scalar = Float[Array, ""]

_LEAST_MASKED_SHARE = 0.001


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """One step of training, as an objective sees it."""

    config: Config
    make_student: Callable[[], Transformer]
    teacher: Transformer | None
    """The same weights with the adapter off. None when all weights are trained."""
    mesh: Mesh
    seed: int
    window: int
    filler_id: int
    """The end token that fills the window after a response."""
    run_length: int = 1
    """The examples that this process takes in the whole run."""
    sampler: Sampler | None = None
    """This step's settings for rollouts."""
    teacher_states: int | None = None
    sizer: BatchSizer | None = None
    """The trainer's. Batches that `targets` sizes with it are halved when memory runs out."""

    @functools.cached_property
    def student(self) -> Transformer:
        """The network as trained so far. It is built only for an objective that runs it."""
        return self.make_student()

    def random(self, example: Example) -> np.random.Generator:
        """The same draws on any mesh, in any micro-batch and after any restart."""
        return np.random.default_rng([self.seed, example.number])


def cross_entropy(log_probs: LogProbs, label: Int[Array, ""]) -> Scalar:
    return -log_probs[label]


def labels(rows: Sequence[Row], batch: Batch, context: Context) -> Int[np.ndarray, "rows slots"]:
    return batch.labels


@dataclasses.dataclass(frozen=True)
class Objective:
    rows: Callable[[Sequence[Example], Context], Sequence[Row]]
    """What the student sees. It gets all of a step's examples at once."""
    targets: Callable[[Sequence[Row], Batch, Context], Any] = labels
    """An array `[rows, slots, ...]` with a target for each of a micro-batch's positions."""
    loss: Callable[[LogProbs, Any], Scalar] = cross_entropy
    """The loss at one position, given its target."""
    rolls_out: bool = False
    """Whether it needs `Context.sampler` and `Context.teacher`."""
    fills_window: bool = False
    """Whether a row is the prompt and a whole window, which a causal model does not have."""

    def suits(self, family: Family) -> bool:
        if self.rolls_out:
            return family.rollout is not None
        return family.is_diffusion or not self.fills_window


def hide(example: Example, response: np.ndarray, scored: np.ndarray, context: Context) -> Row:
    """The row in which the `scored` positions of `response` are to be predicted."""
    clean = np.concatenate([example.prompt, response])
    tokens, targets, positions = masked_row(context.config, clean, len(example.prompt) + scored)
    return Row(example, tokens, targets, response[scored], len(scored), token_positions=positions)


def sft_rows(examples: Sequence[Example], context: Context) -> list[Row]:
    """The whole response is masked at once; a causal model predicts it token by token."""
    return [hide(each, each.response, np.arange(len(each.response)), context) for each in examples]


def diffusion_rows(examples: Sequence[Example], context: Context) -> list[Row]:
    """Each token of the window is masked with probability t, and weighted by 1/t."""

    def row(example: Example) -> Row:
        random, window = context.random(example), context.window
        filler = np.full(window - len(example.response), context.filler_id)
        share = 1 - random.uniform(0, 1 - _LEAST_MASKED_SHARE)
        masked = np.flatnonzero(random.random(window) < share)
        hidden = hide(example, np.concatenate([example.response, filler]), masked, context)
        return hidden._replace(weight=1 / share, size=window)

    return [row(example) for example in examples]


SFT = Objective(sft_rows)
DIFFUSION = Objective(diffusion_rows, fills_window=True)
