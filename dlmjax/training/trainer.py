"""Optimiser steps on a bare transformer and token ids: no tokenizer, no files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from dlmjax.errors import DlmjaxError
from dlmjax.models.batch_limits import width_multiple
from dlmjax.models.batch_sizer import BatchSizer
from dlmjax.models.config import Config
from dlmjax.models.lora import initial_lora, lora_shapes, with_lora
from dlmjax.models.mesh import row_sharding
from dlmjax.models.transformer import Transformer
from dlmjax.models.weights import named_parameters
from dlmjax.training import memory, optimizer, parts
from dlmjax.training.batch import Batch, Example, Row, collate, group_shape, padded_width
from dlmjax.training.gradient import Remat, add_gradient
from dlmjax.training.objectives import Context
from dlmjax.training.optimizer import Sums
from dlmjax.training.parts import Weights
from dlmjax.training.processes import sum_over_processes
from dlmjax.training.recipe import Recipe


def check_suits(recipe: Recipe, config: Config) -> None:
    """Refuse a recipe that is not defined for this kind of model."""
    family = config.family
    if not recipe.objective_fn.suits(family):
        if family.is_diffusion:
            raise DlmjaxError(
                f"dopsd is not defined for {family.name}, which is block-causal: its teacher "
                "learns from tokens written later in the window, and a block cannot see those"
            )
        raise DlmjaxError(
            f"{recipe.objective} needs a diffusion model, and this {family.name} model is causal"
        )
    if config.experts and recipe.weights != "lora":
        raise DlmjaxError(
            f"the routers and routed experts of {family.name} stay frozen: use weights = 'lora'"
        )


class Trainer:
    """Holds the float32 weights being trained, as a list by `parts`, and the optimiser's state.

    Example:
        >>> import numpy as np
        >>> from dlmjax.training.batch import Example
        >>> from dlmjax.training.recipe import Recipe
        >>> from dlmjax.training.trainer import Trainer
        >>> model = dlmjax.load("demo")
        >>> trainer = Trainer(model.network, model.mesh, Recipe(rank=4, steps=10))
        >>> prompt, response = map(model.tokenizer.encode, ["Who was late?", "the Dax"])
        >>> loss = trainer.step([Example(np.array(prompt), np.array(response))])["loss"]
        >>> tuned = trainer.network
    """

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
        self._schedule = optimizer.schedule(recipe.learning_rate, recipe.warmup_steps, self.steps)
        self.window = recipe.window or config.family.sampler["window"]
        self.filler_id = min(config.end_ids, default=0) if filler_id is None else filler_id
        check_suits(recipe, config)
        self._objective, self._groups = recipe.objective_fn, groups
        rolls_out = self._objective.rolls_out
        self._cells = recipe.rollout_cells(config, self.window) if rolls_out else []

        self.base = base if recipe.weights == "lora" else None
        if self.base is None:
            arrays = {name: each.get_value() for name, each in named_parameters(base).items()}
            self._parts = parts.split(base, nnx.Param, self.dtype)
        else:
            arrays = initial_lora(lora_shapes(config, recipe.rank, recipe.projections), recipe.seed)
            adapted = with_lora(base, arrays, recipe.alpha / recipe.rank, mesh)
            # A user's optimiser may need each matrix on its own, as Muon does.
            self._parts = parts.split(adapted, nnx.LoRAParam, np.float32, not recipe.optimizer)
            del adapted
        with jax.set_mesh(mesh):
            initial = parts.pack(self._parts, arrays)
            self.weights, self.optimizer_state = optimizer.start(initial, recipe.optimizer)
        dtypes = (each.dtype for each in jax.tree.leaves(self.optimizer_state))
        if any(jax.dtypes.issubdtype(each, jax.dtypes.prng_key) for each in dtypes):
            raise DlmjaxError("the optimizer's state holds a random key, which cannot be saved")
        self._sizer = BatchSizer.on(mesh)
        # Each step makes a gradient as large as the weights.
        self._sizer.room -= sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(self.weights))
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
        """The transformer as trained so far."""
        with jax.set_mesh(self.mesh):
            return parts.join(self._parts, self.weights)

    def by_name(self, weights: Sequence[Weights]) -> dict[str, Any]:
        """Weights, or a gradient, under the network's names, such as `layers.3.gate.lora.a`."""
        return parts.unpack(self._parts, weights)

    def local_sums(self, examples: Sequence[Example]) -> Sums:
        """This process's share of a batch. It changes no state, so it can be abandoned."""
        first = self.steps_done * len(examples)
        numbered = [each._replace(number=first + n) for n, each in enumerate(examples)]
        numbered.sort(key=lambda example: len(example.prompt))
        share = numbered[jax.process_index() :: jax.process_count()]
        shapes = self._groups, group_shape(examples)
        self._groups = max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)
        context = self.context()
        rows = self._objective.rows(share, context) if share else []
        while True:
            with self._sizer.halving(), jax.set_mesh(self.mesh):
                return jax.block_until_ready(self._accumulate(rows, context))

    def evaluate(self, sums: Sums) -> tuple[Sums, dict[str, float]]:
        """The whole batch's sums, and its metrics. Refuses a loss that is not finite."""
        if jax.process_count() > 1:
            sums = sum_over_processes(sums, self.mesh)
        with jax.set_mesh(self.mesh):
            totals = sums.losses, sums.size, jax.jit(optax.tree.norm)(sums.gradient)
        losses, size, total_norm = jax.device_get(totals)
        task, uneven, norm = (float(total / max(size, 1)) for total in (*losses, total_norm))
        fairness = self.recipe.fairness_term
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
            "learning_rate": float(self._schedule(np.int32(self.steps_done))),
            "positions": int(size),
        }

    def update(self, sums: Sums, metrics: Mapping[str, float]) -> None:
        recipe = self.recipe
        clipping = max(metrics["gradient_norm"] / recipe.clip_norm, 1)
        factor = 1 / (max(metrics["positions"], 1) * clipping)
        values = np.array([factor, metrics["learning_rate"], recipe.weight_decay], np.float32)
        with jax.set_mesh(self.mesh):
            self.weights, self.optimizer_state = optimizer.update(
                self.weights, self.optimizer_state, sums.gradient, values, recipe.optimizer
            )
        self.steps_done += 1

    def context(self) -> Context:
        # One cell for the whole step keeps the engine's batches full.
        random = np.random.default_rng([self.recipe.seed, self.steps_done, 1])
        return Context(
            config=self.config,
            make_student=lambda: self.network,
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
        weights, state = jax.device_get((self.weights, self.optimizer_state))
        # Orbax cannot save an empty tree, and plain SGD has no state.
        stored: dict[str, Any] = {"count": np.int32(self.steps_done)}
        for path, node in jax.tree.leaves_with_path(state, self._is_moment):
            if self._is_moment(node):
                stored |= {
                    f"{self._state_name(path)}.{k}": x for k, x in self.by_name(node).items()
                }
            else:
                stored[self._state_name(path)] = node
        return jax.tree.map(np.array, {"weights": self.by_name(weights), "optimizer": stored})

    def restore(self, step: int, weights: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        def saved(path: tuple[Any, ...], node: Any) -> Any:
            name, is_moment = self._state_name(path), self._is_moment(node)
            return parts.pack(self._parts, state, f"{name}.") if is_moment else state[name]

        states = jax.tree.map_with_path(saved, self.optimizer_state, is_leaf=self._is_moment)
        self.weights, self.optimizer_state = jax.tree.map(
            lambda saved, current: jax.device_put(saved, current.sharding),
            (parts.pack(self._parts, weights), states),
            (self.weights, self.optimizer_state),
        )
        self.steps_done = step

    def _is_moment(self, node: Any) -> bool:
        """AdamW's moments are stored under the weights' names. Another state is stored by path."""
        return isinstance(node, list) and not self.recipe.optimizer

    def _state_name(self, path: tuple[Any, ...]) -> str:
        """AdamW's `count`, `mu` and `nu` are stored without their place in optax's chain."""
        path = path if self.recipe.optimizer else path[1:]
        return jax.tree_util.keystr(path, simple=True, separator=".")

    def _accumulate(self, rows: Sequence[Row], context: Context) -> Sums:
        sums = optimizer.no_sums(self.weights, float(sum(row.size for row in rows)))
        for some, batch in self._micro_batches(rows):
            targets = self._objective.targets(some, batch, context)
            earlier = sums.losses
            sums = add_gradient(
                sums,
                self._parts,
                self.weights,
                *jax.device_put((batch, targets), row_sharding(self.mesh)),
                config=self.config,
                loss=self._objective.loss,
                fairness=self.recipe.fairness_term,
                remat=self._remat(batch.tokens.shape[1]),
            )
            # The host keeps one micro-batch ahead: further on, their activations would pile up.
            earlier.block_until_ready()
        return sums

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[tuple[list[Row], Batch]]:
        """Rows of like length. No earlier step affects the sizes, so a resumed run agrees."""
        left = sorted((row for row in rows if len(row.positions)), key=lambda r: -len(r.tokens))
        # A step runs forwards and backwards.
        multiple = width_multiple(self.config, self.mesh, 2 * self._run_length)
        model, targets = (self.config, self.dtype, self._sizer), self._targets_per_row
        while left:
            width = padded_width(len(left[0].tokens), multiple)
            count = memory.micro_batch_rows(
                *model, len(rows), width, self._remat(width), targets, self.recipe.micro_batch_size
            )
            some, left = left[:count], left[count:]
            yield some, collate(some, count, self._groups, multiple)

    def _remat(self, width: int) -> Remat:
        if self.recipe.remat != "auto":
            return self.recipe.remat
        model = self.config, self.dtype, self._sizer
        return memory.choose_remat(*model, width, self._targets_per_row)
