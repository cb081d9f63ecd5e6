"""The second half of a layer: one gated MLP, or a mixture of experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from dlmjax.models.config import Config
from dlmjax.models.expert_tiles import ExpertWeights, run_experts
from dlmjax.models.linear import Linear, project_each, wide_project

Hidden = Float[Array, "rows tokens width"]


class Mlp(nnx.Module):
    def __init__(self, width: int, mlp_width: int) -> None:
        self.gate, self.up = Linear(width, mlp_width), Linear(width, mlp_width)
        self.down = Linear(mlp_width, width)

    def __call__(self, x: Hidden, skip: Hidden) -> Hidden:
        gate, up = project_each(x, self.gate, self.up)
        return self.down(jax.nn.silu(gate) * up, residual=skip)


class Experts(nnx.Module):
    """The router and the routed experts are bare arrays, so an adapter never attaches to them."""

    def __init__(self, config: Config) -> None:
        assert config.experts
        self.config, self.scoring = config.experts, config.family.router
        total, hidden, width = self.config.total, self.config.width, config.width
        self.router = nnx.Param(jnp.zeros((total, width)))
        if self.scoring == "sigmoid":
            self.router_bias = nnx.Param(jnp.zeros(total))
        self.expert_gate = nnx.Param(jnp.zeros((total, hidden, width)))
        self.expert_up = nnx.Param(jnp.zeros((total, hidden, width)))
        self.expert_down = nnx.Param(jnp.zeros((total, width, hidden)))
        self.shared = Mlp(width, self.config.shared * hidden) if self.config.shared else None

    def __call__(self, x: Hidden, skip: Hidden, is_real: Bool[Array, "rows tokens"]) -> Hidden:
        tokens = x.reshape(-1, x.shape[-1])
        chosen, shares = self.route(tokens)
        chosen = jnp.where(is_real.reshape(-1, 1), chosen, -1)
        weights = ExpertWeights(self.expert_gate[...], self.expert_up[...], self.expert_down[...])
        y = (skip + run_experts(tokens, chosen, shares, weights).reshape(x.shape)).astype(x.dtype)
        return y if self.shared is None else self.shared(x, y)

    def route(
        self, x: Float[Array, "tokens width"]
    ) -> tuple[Int[Array, "tokens chosen"], Float[Array, "tokens chosen"]]:
        """Each token's experts, and the factor on each one's output. It works in float32."""
        config, logits = self.config, wide_project(x, self.router[...])
        if self.scoring == "softmax":
            scores = ranks = jax.nn.softmax(logits)
        else:
            scores = jax.nn.sigmoid(logits)
            ranks = scores + self.router_bias[...]
        ranks = jax.lax.stop_gradient(ranks)
        if config.chosen_groups < config.groups:
            ranks = _only_best_groups(ranks, config.groups, config.chosen_groups)
        chosen = jax.lax.top_k(ranks, config.chosen)[1]
        shares = jnp.take_along_axis(scores, chosen, -1)
        if config.normalize:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        return chosen, shares * config.scale


def _only_best_groups(ranks: Float[Array, "tokens experts"], groups: int, count: int) -> Array:
    """A group counts as the sum of its best two experts. The other groups' experts get −∞."""
    grouped = ranks.reshape(len(ranks), groups, -1)
    # Not `top_k`, which sorts such short rows.
    is_first = jax.nn.one_hot(grouped.argmax(-1), grouped.shape[-1], dtype=bool)
    sums = grouped.max(-1) + jnp.where(is_first, -jnp.inf, grouped).max(-1)
    is_best = jax.nn.one_hot(jax.lax.top_k(sums, count)[1], groups, dtype=bool).any(-2)
    return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(ranks.shape)
