"""The training settings that have flags. This imports no JAX, so that `--help` is quick."""

import dataclasses
import os
from typing import Literal

from dlmjax.sampling.sampler import Length
from dlmjax.settings import Count, Positive, Scale, Settings, Whole

# These change how a run is carried out and not what it learns, so a resumed run may change them.
EXECUTION = ("micro_batch_size", "remat", "checkpoint_every", "tensorboard", "skew_items")
DEFAULT_EPOCHS = 3
# Three epochs of a small file are a few steps, in which an adapter hardly moves from zero.
LEAST_DEFAULT_STEPS = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    """The part of a `Recipe` that is plain values.

    Args:
        steps: Optimiser steps, in place of epochs.
        epochs: Passes over the data; by default 3, or enough for 200 steps.
        batch_size: Examples in a step, in all.
        learning_rate: The peak; it decays to 0.
        warmup_steps: Steps over which the learning rate rises to its peak.
        weight_decay: AdamW's weight decay.
        clip_norm: The gradient's largest norm.
        seed: Seed of every random draw.
        weights: Train an adapter, all weights, or all weights from random ones.
        rank: The adapter's rank.
        alpha: The adapter's scale times its rank.
        saved_dtype: The dtype in which a whole model is saved.
        fairness_weight: The fairness term's weight.
        lexicon: default, none or a file.
        split: train, test or all.
        items: Train on only this many.
        hold_out: Leave out a fifth of the scenarios.
        prompt: A prompt template, or a file of one.
        system: A system prompt, for each example that has none.
        window: Tokens in a whole response.
        teacher_states: dOPSD: sample this many of a rollout's states.
        micro_batch_size: Rows a process runs at once.
        remat: What to recompute in the backward pass.
        checkpoint_every: Steps between checkpoints.
        tensorboard: Also log for TensorBoard.
        skew_items: Items to measure skew on; 0 for none.
    """

    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Count = 32
    learning_rate: Positive = 4e-5
    warmup_steps: Whole = 0
    weight_decay: Scale = 0.0
    clip_norm: Positive = 1.0
    seed: Whole = 0
    weights: Literal["lora", "all", "scratch"] = "lora"
    rank: Count = 32
    alpha: Positive = 32
    saved_dtype: Literal["bfloat16", "float32"] | None = None
    fairness_weight: Scale | None = None
    lexicon: str | os.PathLike[str] = "default"
    split: str = "train"
    items: Count | None = None
    hold_out: bool = True
    prompt: str | os.PathLike[str] | None = None
    system: str | None = None
    window: Length | None = None
    teacher_states: Count | None = None
    micro_batch_size: Count | None = None
    remat: Literal["auto", "cheap", "all"] = "auto"
    checkpoint_every: Count = 100
    tensorboard: bool = False
    skew_items: Whole = 128
