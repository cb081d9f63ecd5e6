"""`Denoiser`: the denoising loop as pure functions, for use inside your own JAX code."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError
from dlmjax.models.model import ModelSource, as_model
from dlmjax.models.predict import Ids, pad_rows
from dlmjax.models.transformer import Transformer
from dlmjax.sampling import generation, stages
from dlmjax.sampling.canvas import has_exact_cache
from dlmjax.sampling.cells import row_key
from dlmjax.sampling.engine import response_of
from dlmjax.sampling.pool import unstack_rows
from dlmjax.sampling.program import Params, Program
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.state import Info, Prompts, State, masked_row, steps_in_block
from dlmjax.sampling.traces import Generation

PromptIds = Int[Array, "rows width"]
Lengths = Int[Array, " rows"]


class Denoiser:
    """The static part of sampling: shapes, rule and token ids. The weights are an argument.

    `init`, `step` and `run` are pure, and work under `jit`, `vmap`, `shard_map` and `grad`.

    Args:
        model: Supplies the architecture, the tokenizer and the sampler's defaults.
        sampler: The settings. By default, the model's.

    Example:
        >>> model = dlmjax.load("demo")
        >>> denoiser = dlmjax.Denoiser(model, dlmjax.Sampler(tokens_per_step=4))
        >>> ids, lengths = denoiser.encode(["Who was late?"])
        >>> state, infos = jax.jit(denoiser.run)(model.network, ids, lengths, jax.random.key(0))
        >>> [response] = denoiser.decode(state)
    """

    @checked
    def __init__(self, model: ModelSource, sampler: Sampler | None = None) -> None:
        self.model = model = as_model(model)
        self.sampler = generation.resolve_for(model, sampler)
        self._program = Program.of(self.sampler)
        self._row = masked_row(self.sampler, model.config.mask_id, model.config.vocab_size)

    @property
    def max_steps(self) -> int:
        """The most steps that a response can take, and the length of `run`'s `infos`."""
        cell = self.sampler
        steps = steps_in_block(cell) + cell.edit_steps * self._program.rewrites
        # The prompt's tail can make one more block, and each block is run again to be stored.
        more = self.model.config.family.attention_pattern == "block_causal"
        return (cell.window // cell.block_length + more) * (steps + more)

    def init(
        self, network: Transformer, prompt_ids: PromptIds, lengths: Lengths, key: PRNGKeyArray
    ) -> State:
        """A fully masked response for each prompt.

        Args:
            network: `model.network`, or a transformer of the same architecture.
            prompt_ids: Padded on the right with any token.
            lengths: Of the prompts, each from 1 to their padded width.
            key: One random key, or one for each row.

        Returns:
            A state with `tokens` and `commit_step` of shape `[rows, window]`, and `done`.
        """
        prompt_ids, lengths, key = self._checked(network, prompt_ids, lengths, key)
        rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(lengths), *x.shape)), self._row)
        prompts = Prompts(prompt_ids, lengths, lengths + self.sampler.window)
        state = rows._replace(key=jax.random.key_data(key), prompts=prompts)
        return _start(network, state, Params.of(self.sampler), self._program)

    def step(self, network: Transformer, state: State, params: Any = None) -> tuple[State, Info]:
        """One forward pass, and one step of every row that is not done.

        Args:
            network: As for `init`.
            state: From `init` or an earlier step.
            params: Replaces the rule's own `params`.

        Returns:
            The next state, and what the step did.
        """
        return _step(network, state, Params.of(self.sampler, params), self._program)

    def run(
        self,
        network: Transformer,
        prompt_ids: PromptIds,
        lengths: Lengths,
        key: PRNGKeyArray,
        params: Any = None,
    ) -> tuple[State, Info]:
        """`init`, and then `step` until every row is done, as one compiled loop.

        Steps after that are skipped, except under `vmap`, where all `max_steps` run. A gradient
        recomputes each step's activations rather than storing them.

        Returns:
            The last state, and the steps' infos stacked along a first axis of `max_steps`.
        """
        state = self.init(network, prompt_ids, lengths, key)
        return _loop(network, state, Params.of(self.sampler, params), self._program, self.max_steps)

    def encode(self, prompts: str | Iterable[str | Ids]) -> tuple[np.ndarray, np.ndarray]:
        """`prompt_ids` and `lengths` for prompts as `generate` takes them."""
        ids = generation.encode(self.model, prompts, self.sampler.window)
        lengths = np.array([len(each) for each in ids], np.int32)
        return pad_rows(ids, len(ids), int(lengths.max(initial=1))), lengths

    def keys(self, prompt_ids: np.ndarray, lengths: np.ndarray, seed: int = 0) -> PRNGKeyArray:
        """The key that `generate` gives each of these prompts, for the same tokens."""
        prompts = zip(prompt_ids, lengths, strict=True)
        names = generation.numbered(str(ids[:length].tolist()) for ids, length in prompts)
        keys = jnp.array(np.array(list(map(row_key(self.sampler, seed), names))))
        return jax.random.wrap_key_data(keys, impl="threefry2x32")

    def decode(self, state: State) -> list[Generation]:
        """The responses in a finished state, as `generate` returns them."""
        batch = jax.device_get(state._replace(prompts=None, cache=None, rule_state=None))
        rows = unstack_rows(batch, range(len(batch.done)))
        found = (response_of(row, self.sampler, self.model.config) for row in rows)
        return [generation.as_generation(self.model, response) for response in found]

    def _checked(self, network: Any, ids: Any, lengths: Any, key: Any) -> tuple[Array, ...]:
        if not isinstance(network, Transformer):
            raise DlmjaxError(f"network must be `model.network`, not a {type(network).__name__}")
        try:
            ids, lengths = (jnp.asarray(x).astype(jnp.int32, copy=False) for x in (ids, lengths))
            key = jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")
        except (TypeError, ValueError) as error:
            raise DlmjaxError(
                f"give arrays of ids and lengths, and a jax.random.key: {error}"
            ) from None
        if ids.ndim != 2 or lengths.shape != ids.shape[:1] or key.shape not in ((), lengths.shape):
            raise DlmjaxError(
                "prompt_ids must be [rows, width], lengths [rows], and key one key or [rows]; "
                f"they are {list(ids.shape)}, {list(lengths.shape)} and {list(key.shape)}"
            )
        if not isinstance(ids, jax.core.Tracer) and not isinstance(lengths, jax.core.Tracer):
            for row, length in zip(np.asarray(ids), np.asarray(lengths), strict=True):
                if not 1 <= length <= len(row):
                    raise DlmjaxError(f"lengths must be from 1 to {len(row)}, not {length}")
                self.model.check_ids(row[:length], self.sampler.window)
        return ids, lengths, key if key.shape else jax.random.split(key, len(lengths))


@functools.partial(jax.jit, static_argnames="program")
def _start(network: Transformer, state: State, params: Params, program: Program) -> State:
    network = network.with_fp8() if program.fp8 else network
    if has_exact_cache(network.config):
        state = stages.prefill(network, state, program)
        room = (0, 0), (0, stages.response_room(network.config, program)), (0, 0), (0, 0)
        return state._replace(cache=jax.tree.map(lambda x: jnp.pad(x, room), state.cache))
    cache = jax.eval_shape(lambda: stages.full_step(network, state, params, program)[0].cache)
    return state._replace(cache=jax.tree.map(jnp.zeros_like, cache))


@functools.partial(jax.jit, static_argnames="program")
def _step(
    network: Transformer, state: State, params: Params, program: Program
) -> tuple[State, Info]:
    network = network.with_fp8() if program.fp8 else network
    span = program.window if program.cache == "prefix" else program.block_length
    inputs = network, state, params, program
    full = functools.partial(stages.full_step, *inputs, with_info=True)
    cached = functools.partial(stages.cached_step, *inputs, span, with_info=True)
    if program.cache:
        return jax.lax.cond(jnp.any(state.step > 0), cached, full)
    return cached() if has_exact_cache(network.config) else full()


@functools.partial(jax.jit, static_argnames=("program", "steps"))
def _loop(
    network: Transformer, state: State, params: Params, program: Program, steps: int
) -> tuple[State, Info]:
    """A `scan` and not a `while_loop`, which has no gradient. Steps after the end are skipped."""
    network = network.with_fp8() if program.fp8 else network
    # Under `shard_map`, what a loop carries must start out varying like all that it depends on.
    inputs = jax.tree.leaves((network, state, params))
    zero = sum(jnp.zeros_like(x, jnp.int32, shape=()) for x in inputs)

    def varying(tree: Any) -> Any:
        return jax.tree.map(lambda x: x + jnp.asarray(zero, x.dtype), tree)

    @jax.checkpoint
    def step(state: State) -> tuple[State, Info]:
        return varying(_step(network, state, params, program))

    def skip(state: State) -> tuple[State, Info]:
        return state, varying(jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state)[1]))

    def body(state: State, _: None) -> tuple[State, Info]:
        return jax.lax.cond(state.done.all(), skip, step, state)

    return jax.lax.scan(body, varying(state), length=steps)
