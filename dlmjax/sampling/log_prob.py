"""The log-probability of a step's random choices, for policy gradients.

A choice that can have no effect is left out, since it would only add noise to the gradient.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dlmjax.sampling.decision import Decision, Flags, Scores
from dlmjax.sampling.program import Program
from dlmjax.sampling.state import RowSettings
from dlmjax.sampling.user_code import fields_read
from dlmjax.sampling.vocabulary import Scalar

_AFTER_THE_DRAW = ("allow", "score", "finish", "remask", "rewrite", "update")
# A trapezoid rule in the log of time. On this smooth integrand its error is below float32's.
_SPACING = 0.05
_LOG_TIMES = np.arange(-20, 9, _SPACING).astype(np.float32)


def log_prob_of_draws_and_order(
    decision: Decision,
    of_draws: Scores,
    schedule_params: Any,
    settings: RowSettings,
    program: Program,
) -> Scalar:
    step = decision.step
    read = fields_read(program.rule, _AFTER_THE_DRAW, step)
    if not program.thresholded:
        read |= fields_read(program.schedule, ["count"], step.replace(params=schedule_params))

    # The draws that were not committed count too if they took part in the choice of positions.
    reads_every_draw = bool(read & {"drawn", "drawn_prob"})
    reads_masked = settings.end_tokens_last & program.rule.needs_model
    reads_masked |= bool(read & {"tokens", "confidence"}) or program.thresholded
    counted = step.commit | step.masked & reads_masked | ~step.masked & program.edits
    of_tokens = jnp.sum(of_draws, where=counted | reads_every_draw)

    temperature = settings.order_temperature
    ranked = step.allowed & ~decision.held_back & (temperature > 0)
    logits = jnp.where(ranked, decision.scores, 0) / jnp.where(temperature > 0, temperature, 1)
    if "rank" in read:
        return of_tokens + _of_order(logits, ranked, step.rank)
    return of_tokens + _of_set(
        logits, ranked & step.commit & decision.by_rank, ranked & ~step.commit
    )


def _of_order(logits: Scores, ranked: Flags, rank: Array) -> Scalar:
    """Plackett–Luce: each position is drawn from those that remain."""
    remaining = ranked & (rank >= rank[:, None]) | jnp.eye(rank.size, dtype=bool)
    return jnp.sum(
        logits - jax.nn.logsumexp(jnp.where(remaining, logits, -jnp.inf), -1), where=ranked
    )


def _of_set(logits: Scores, chosen: Flags, others: Flags) -> Scalar:
    """That the `chosen` are drawn before all `others`, in any order (Kool et al., 2020).

    With an exponential clock for each position, all of theirs ring before the others' first.
    """
    is_random = chosen.any() & others.any()
    log_rates = logits - jax.nn.logsumexp(jnp.where(others | ~is_random, logits, -jnp.inf))
    exposure = log_rates + _LOG_TIMES[:, None]
    # log(1 − exp(−x)), which is log x for a small x.
    has_rung = jnp.where(
        exposure < -20, exposure, jnp.log(-jnp.expm1(-jnp.exp(exposure.clip(-20, 4))))
    )
    log_density = _LOG_TIMES - np.exp(_LOG_TIMES) + jnp.sum(has_rung, axis=-1, where=chosen)
    return jnp.where(is_random, jax.nn.logsumexp(log_density) + np.log(_SPACING), 0)
