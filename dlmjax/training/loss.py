"""The loss of one micro-batch, from logits that exist only at its scored positions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dlmjax.models.batch_limits import slots_at_once
from dlmjax.models.mesh import split_by_row
from dlmjax.models.transformer import Hidden, Vocabulary
from dlmjax.training.batch import NO_TOKEN, power_of_two_below
from dlmjax.training.fairness import Term, per_group
from dlmjax.training.objectives import Scalar


def head_loss(
    head: Vocabulary,
    hidden: Hidden,
    targets: Array,
    weights: Float[Array, "rows slots"],
    groups: Array,
    fairness_weight: float,
    loss: Callable[..., Scalar],
    term: Term | None,
) -> tuple[Scalar, Float[Array, " 2"]]:
    """The weighted sum over positions, and beside it the objective's and the fairness term's."""
    group_count = jnp.maximum(jnp.sum(groups[..., 0] != NO_TOKEN, axis=-1, keepdims=True), 1)

    def sums(log_probs: Array, targets: Array, weights: Array) -> Float[Array, " 2"]:
        task = jax.vmap(jax.vmap(loss))(log_probs, targets)
        uneven = per_group(term, log_probs, groups).sum(-1) / group_count if term else 0
        return jnp.stack([jnp.sum(weights * task), jnp.sum(weights * uneven)])

    parts = sum_over_slots(sums, head, hidden, targets, weights)
    return parts[0] + fairness_weight * parts[1], parts


def sum_over_slots(
    function: Callable[..., Array], head: Vocabulary, hidden: Hidden, *per_slot: Array
) -> Array:
    """Sum `function(log_probs, *per_slot)` over runs of slots, whose number is a power of two."""

    def of_run(hidden: Hidden, *per_slot: Array) -> Array:
        return function(jax.nn.log_softmax(split_by_row(head.logits(hidden))), *per_slot)

    rows, slots, _ = hidden.shape
    head, run = head.split_over(), power_of_two_below(slots_at_once(rows, head.weight.shape[0]))
    if run >= slots:
        return of_run(hidden, *per_slot)

    @jax.checkpoint
    def starting_at(start: Array) -> Array:
        return of_run(
            *(jax.lax.dynamic_slice_in_dim(x, start, run, 1) for x in (hidden, *per_slot))
        )

    return jax.lax.map(starting_at, jnp.arange(0, slots, run)).sum(axis=0)
