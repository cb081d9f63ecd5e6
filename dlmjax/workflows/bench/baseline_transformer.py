"""SDAR's and LLaDA2's transformer in PyTorch, on dlmjax's own weights, with a cache."""

import torch
from torch.nn import functional

from dlmjax.models.transformer import Transformer
from dlmjax.models.weights import named_parameters
from dlmjax.workflows.bench.baseline import Tensor

Weights = dict[str, Tensor]


class TorchTransformer:
    """`grouped` runs all experts in one call. Otherwise they run in a loop, as their makers do."""

    def __init__(self, network: Transformer, grouped: bool) -> None:
        self.config, self.grouped = network.config, grouped
        self.weights = {
            name.removesuffix(".weight"): torch.from_dlpack(parameter[...])
            for name, parameter in named_parameters(network).items()
        }
        self.layers = [
            {n.removeprefix(prefix): w for n, w in self.weights.items() if n.startswith(prefix)}
            for prefix in (f"layers.{number}." for number in range(self.config.depth))
        ]
        self.device = self.weights["embedding"].device

    def empty_cache(self, rows: int, length: int) -> Tensor:
        config = self.config
        shape = config.depth, 2, rows, config.kv_heads, length, config.head_size
        return self.weights["embedding"].new_zeros(shape)

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        span: slice,
        block_length: int,
        cache: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """The logits of `tokens`, or of those that are `wanted`.

        `positions` are those of all the columns up to the end of `span`, where the tokens are.
        Padding has negative ones. The keys and values of `span` are written into `cache`.
        """
        blocks = positions[:, None, None].div(block_length, rounding_mode="floor")
        visible = (blocks >= 0) & (blocks <= blocks[..., span].mT)
        rotation, x = self._rotation(positions[:, span]), self.weights["embedding"][tokens]
        for number, layer in enumerate(self.layers):
            query, key, value = self._heads(layer, self._norm(x, layer["attention_norm"]), rotation)
            if cache is not None:
                cache[number, 0, :, :, span], cache[number, 1, :, :, span] = key, value
                key, value = cache[number, ..., : span.stop, :]
            mixed = self._attend(query, key, value, visible)
            if wanted is not None and layer is self.layers[-1]:
                x, mixed = x[wanted], mixed[wanted]
            x = x + functional.linear(mixed, layer["output"])
            normed = self._norm(x, layer["mlp_norm"])
            x = x + (self._experts(layer, normed) if "router" in layer else _mlp(layer, normed))
        head = self.weights.get("head", self.weights["embedding"])
        return functional.linear(self._norm(x, self.weights["final_norm"]), head)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, self.config.norm_eps)

    def _rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        half = int(self.config.head_size * self.config.rotary_share) // 2
        frequencies = self.config.rope_theta ** -(torch.arange(half, device=self.device) / half)
        angles, dtype = positions[:, None, :, None] * frequencies, self.weights["embedding"].dtype
        return angles.cos().to(dtype), angles.sin().to(dtype)

    def _heads(self, layer: Weights, x: Tensor, rotation: tuple[Tensor, Tensor]) -> list[Tensor]:
        """Queries, keys and values, each [rows, heads, tokens, head_size]."""
        config, (cos, sin) = self.config, rotation
        if "query_key_value" in layer:
            sizes = [config.head_size * n for n in (config.heads, config.kv_heads, config.kv_heads)]
            parts = functional.linear(x, layer["query_key_value"]).split(sizes, -1)
        else:
            parts = [functional.linear(x, layer[name]) for name in ("query", "key", "value")]
        query, key, value = (y.unflatten(-1, (-1, config.head_size)).transpose(1, 2) for y in parts)

        def rotate(y: Tensor) -> Tensor:
            half = cos.shape[-1]
            a, b, rest = y[..., :half], y[..., half : 2 * half], y[..., 2 * half :]
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

        query, key = self._norm(query, layer["query_norm"]), self._norm(key, layer["key_norm"])
        return [rotate(query), rotate(key), value]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
        """The heads that share keys are run as one longer head, so those keys are read once."""
        rows, heads, tokens, size = query.shape
        mask = visible.repeat(1, 1, heads // key.shape[1], 1)
        query = query.reshape(rows, key.shape[1], -1, size)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        return mixed.reshape(rows, heads, tokens, size).transpose(1, 2).flatten(2)

    def _route(self, layer: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their shares."""
        experts, logits = self.config.experts, functional.linear(x.float(), layer["router"].float())
        assert experts
        scores = logits.sigmoid() if "router_bias" in layer else logits.softmax(-1)
        ranks = scores + layer.get("router_bias", 0)
        if experts.chosen_groups < experts.groups:
            groups = ranks.unflatten(-1, (experts.groups, -1))
            left_out = experts.groups - experts.chosen_groups
            worst = groups.topk(2).values.sum(-1).topk(left_out, largest=False).indices
            worst = worst[..., None].expand(-1, -1, groups.shape[-1])
            ranks = groups.scatter(1, worst, -torch.inf).flatten(1)
        chosen = ranks.topk(experts.chosen).indices
        shares = scores.gather(-1, chosen)
        total = shares.sum(-1, keepdim=True) if experts.normalize else 1
        return chosen, (shares / total * experts.scale).to(x.dtype)

    def _experts(self, layer: Weights, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        tokens = x.flatten(0, -2)
        chosen, shares = self._route(layer, tokens)
        order = chosen.flatten().argsort()
        sources = order // chosen.shape[1]
        counts = torch.bincount(chosen.flatten(), minlength=len(layer["router"]))
        gate, up, down = (layer[f"expert_{name}"] for name in ("gate", "up", "down"))
        if self.grouped:
            ends, inputs = counts.cumsum(0).int(), tokens[sources]
            gated, upped = (functional.grouped_mm(inputs, w.mT, offs=ends) for w in (gate, up))
            outputs = functional.grouped_mm(functional.silu(gated) * upped, down.mT, offs=ends)
        else:
            parts = enumerate(tokens[sources].split(counts.tolist()))
            outputs = torch.cat([_gated(y, gate[n], up[n], down[n]) for n, y in parts if len(y)])
        total = _mlp(layer, tokens, "shared.") if "shared.up" in layer else torch.zeros_like(tokens)
        return total.index_add_(0, sources, outputs.mul_(shares.flatten()[order, None])).view_as(x)


def _mlp(layer: Weights, x: Tensor, prefix: str = "") -> Tensor:
    return _gated(x, *(layer[prefix + name] for name in ("gate", "up", "down")))


def _gated(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    hidden = functional.silu(functional.linear(x, gate)) * functional.linear(x, up)
    return functional.linear(hidden, down)
