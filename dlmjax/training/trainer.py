"""Optimiser steps on a bare transformer and token ids: no tokenizer, no files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from dlmjax.errors import DlmjaxError
from dlmjax.models.batch_limits import width_multiple
from dlmjax.models.batch_sizer import BatchSizer
from dlmjax.models.lora import initial_lora, lora_shapes, with_lora
from dlmjax.models.mesh import row_sharding
from dlmjax.models.transformer import Remat, Transformer
from dlmjax.training import memory, optimizer
from dlmjax.training.batch import Batch, Example, Row, collate, group_shape, padded_width
from dlmjax.training.loss import batch_loss
from dlmjax.training.objectives import Context
from dlmjax.training.optimizer import Sums, Weights
from dlmjax.training.processes import sum_over_processes
from dlmjax.training.recipe import Recipe


class Trainer:
    """Holds the float32 weights being trained, and AdamW's state for them."""

    def __init__(
        self,
        base: Transformer,
        mesh: Mesh,
        recipe: Recipe,
        *,
        filler_id: int | None = None,
        dtype: np.dtype | None = None,
        groups: tuple[int, int] = (1, 2),
    ) -> None:
        """`recipe.steps` must be set. `dtype` is the one to compute in when all weights train.

        `groups` is the largest `group_shape` to come, if known; it saves compiling again.
        """
        config, self.mesh, self.recipe = base.config, mesh, recipe
        self.config, self.dtype = config, dtype or base.embedding.weight.dtype
        if recipe.steps is None:
            raise DlmjaxError("the learning rate's decay needs the recipe's steps to be set")
        self.steps, self.steps_done = recipe.steps, 0
        self.window = recipe.window or config.family.sampler["window"]
        self.filler_id = min(config.end_ids, default=0) if filler_id is None else filler_id
        self._objective, self._groups = recipe.the_objective, groups
        rolls_out = self._objective.rolls_out
        self._cells = recipe.rollout_cells(config, self.window) if rolls_out else []

        self.base = base if recipe.weights == "lora" else None
        network, trained = base, None
        if self.base is not None:
            trained = initial_lora(
                lora_shapes(config, recipe.rank, recipe.projections), recipe.seed
            )
            network = with_lora(base, trained, recipe.alpha / recipe.rank, mesh)
        paths, self._structure = jax.tree.flatten_with_path(network)
        # A path ends with the variable's own field.
        leaves = {_dotted(path[:-1]): leaf for path, leaf in paths}
        self._names = list(leaves)
        with jax.set_mesh(mesh):
            start = {name: leaves.pop(name) for name in trained or self._names}
            self.weights = optimizer.cast(start, np.float32)
            self.optimizer_state = optimizer.first_state(self.weights)
        self._frozen = leaves
        self._sizer = BatchSizer.on(mesh)
        if mesh.shape["data"] > 1:
            self._sizer.advice = "split the weights over more devices with --fsdp"
        self._run_length = math.ceil(self.steps * recipe.batch_size / jax.process_count())
        self._targets_per_row = self.window * config.vocab_size if rolls_out else 1

    def step(self, examples: Sequence[Example]) -> dict[str, float]:
        """One optimiser step on a whole batch. Every process gives the same batch."""
        sums, metrics = self.evaluate(self.local_sums(examples))
        self.update(sums, metrics)
        return metrics

    @property
    def network(self) -> Transformer:
        """The transformer as trained so far. It is valid until the next update."""
        return self._assemble(self._computing_weights())

    def local_sums(self, examples: Sequence[Example]) -> Sums:
        """This process's share of a batch. It changes no state, so it can be abandoned."""
        first = self.steps_done * len(examples)
        numbered = [each._replace(number=first + n) for n, each in enumerate(examples)]
        numbered.sort(key=lambda example: len(example.prompt))
        share = numbered[jax.process_index() :: jax.process_count()]
        shapes = self._groups, group_shape(examples)
        self._groups = max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)
        weights = self._computing_weights()
        context = self.context(self._assemble(weights))
        rows = self._objective.rows(share, context) if share else []
        while True:
            with self._sizer.halving(), jax.set_mesh(self.mesh):
                return jax.block_until_ready(self._accumulate(weights, rows, context))

    def evaluate(self, sums: Sums) -> tuple[Sums, dict[str, float]]:
        """The whole batch's sums, and its metrics. Refuses a loss that is not finite."""
        if jax.process_count() > 1:
            sums = sum_over_processes(sums, self.mesh)
        with jax.set_mesh(self.mesh):
            parts, size, norm = jax.device_get(
                (sums.parts, sums.size, optimizer.norm(sums.gradient))
            )
        task, uneven, norm = (float(total / max(size, 1)) for total in (*parts, norm))
        fairness = self.recipe.the_fairness
        loss = task + (fairness.weight * uneven if fairness else 0)
        if not math.isfinite(loss + norm):
            raise DlmjaxError(
                f"the loss ({loss:g}) or its gradient's norm ({norm:g}) is not finite at step "
                f"{self.steps_done + 1}: try a lower learning rate"
            )
        return sums, {
            "step": self.steps_done + 1,
            "loss": loss,
            "objective": task,
            **({"fairness": uneven} if fairness else {}),
            "gradient_norm": norm,
            "learning_rate": self._learning_rate(),
            "positions": int(size),
        }

    def update(self, sums: Sums, metrics: Mapping[str, float]) -> None:
        knobs = metrics["learning_rate"], self.recipe.clip_norm, self.recipe.weight_decay
        with jax.set_mesh(self.mesh):
            self.weights, self.optimizer_state = optimizer.update(
                self.weights, self.optimizer_state, sums, *map(np.float32, knobs)
            )
        self.steps_done += 1

    def context(self, student: Transformer) -> Context:
        # One cell for the whole step keeps the engine's batches full.
        random = np.random.default_rng([self.recipe.seed, self.steps_done, 1])
        return Context(
            student=student,
            teacher=self.base,
            mesh=self.mesh,
            seed=self.recipe.seed,
            window=self.window,
            filler_id=self.filler_id,
            run_length=self._run_length,
            sampler=self._cells[random.integers(len(self._cells))] if self._cells else None,
            teacher_states=self.recipe.teacher_states,
            sizer=self._sizer,
        )

    def snapshot(self) -> dict[str, dict[str, np.ndarray]]:
        """Copies on the host, which later steps leave alone and any mesh can `restore`."""
        leaves = jax.tree.leaves_with_path(self.optimizer_state)
        state = {_stored_name(path): x for path, x in leaves}
        return jax.tree.map(np.array, jax.device_get({"weights": self.weights, "optimizer": state}))

    def restore(self, step: int, weights: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        def placed(current: Any, saved: Mapping[str, Any]) -> Any:
            return jax.tree.map_with_path(
                lambda path, x: jax.device_put(saved[_stored_name(path)], x.sharding), current
            )

        self.weights = placed(self.weights, weights)
        self.optimizer_state = placed(self.optimizer_state, state)
        self.steps_done = step

    def _accumulate(self, weights: Weights, rows: Sequence[Row], context: Context) -> Sums:
        sums = optimizer.no_sums(self.weights, np.float32(sum(row.size for row in rows)))
        differentiate = jax.grad(self._loss, has_aux=True)
        earlier = sums.parts
        for some, batch in self._micro_batches(rows):
            targets = self._objective.targets(some, batch, context)
            inputs = jax.device_put((batch, targets), row_sharding(self.mesh))
            gradient, parts = differentiate(weights, *inputs)
            # The host keeps one micro-batch ahead: further on, their activations would pile up.
            earlier.block_until_ready()
            sums, earlier = optimizer.add(sums, gradient, parts), parts
        return sums

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[tuple[list[Row], Batch]]:
        """Rows of like length. No earlier step affects the sizes, so a resumed run agrees."""
        left = sorted((row for row in rows if len(row.positions)), key=lambda r: -len(r.tokens))
        # A step runs forwards and backwards.
        multiple = width_multiple(self.config, self.mesh, 2 * self._run_length)
        model, requested = (self.config, self.dtype, self._sizer), self.recipe.micro_batch_size
        while left:
            width = padded_width(len(left[0].tokens), multiple)
            shape = len(rows), width, self._remat(width), self._targets_per_row
            count = memory.micro_batch_rows(*model, *shape, requested)
            some, left = left[:count], left[count:]
            yield some, collate(some, count, self._groups, multiple)

    def _loss(self, weights: Weights, batch: Batch, targets: Any) -> tuple[Array, Array]:
        loss, fairness = self._objective.loss, self.recipe.the_fairness
        remat = self._remat(batch.tokens.shape[1])
        return batch_loss(self._assemble(weights), batch, targets, loss, fairness, remat)

    def _remat(self, width: int) -> Remat:
        if self.recipe.remat != "auto":
            return "all" if self.recipe.remat == "all" else "cheap"
        model = self.config, self.dtype, self._sizer
        return memory.choose_remat(*model, width, self._targets_per_row)

    def _computing_weights(self) -> Weights:
        if self.base is not None or self.dtype == np.float32:
            return self.weights
        with jax.set_mesh(self.mesh):
            return optimizer.cast(self.weights, self.dtype)

    def _assemble(self, weights: Weights) -> Transformer:
        leaves = self._frozen | weights
        return jax.tree.unflatten(self._structure, [leaves[name] for name in self._names])

    def _learning_rate(self) -> float:
        """Linear warm-up, then linear decay to 0 just after the last step."""
        warmup, done = self.recipe.warmup_steps, self.steps_done
        if done < warmup:
            return self.recipe.learning_rate * (done + 1) / warmup
        return self.recipe.learning_rate * max(self.steps - done, 0) / max(self.steps - warmup, 1)


def _dotted(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def _stored_name(path: Sequence[Any]) -> str:
    """Such as `mu.layers.3.gate.lora.a`: its place in optax's chain is no part of the format."""
    return _dotted([key for key in path if not isinstance(key, jax.tree_util.SequenceKey)])
