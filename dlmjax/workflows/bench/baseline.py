"""LLaDA's and Dream's samplers in PyTorch, on transformers' Llama and Qwen2, unmasked."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from dlmjax.models.families import LLAMA
from dlmjax.models.transformer import Transformer
from dlmjax.models.weights import named_parameters
from dlmjax.sampling.sampler import Sampler

Tensor = Any


def torch_model(network: Transformer) -> Any:
    """The same weights, in the same memory, as a transformers model."""
    config = network.config
    kind = (
        transformers.Qwen2ForCausalLM if config.family.qkv_bias else transformers.LlamaForCausalLM
    )
    settings = {key: getattr(config, ours) for ours, key in LLAMA.config_keys.items()}
    with torch.device("meta"):
        model = kind(kind.config_class(**settings, attn_implementation="sdpa", use_cache=False))
    parameters = named_parameters(network)
    tensors = {LLAMA.tensor_name(name): torch.from_dlpack(p[...]) for name, p in parameters.items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    model.load_state_dict(tensors, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(model.device)
    return model.requires_grad_(False).eval()


def release_memory() -> None:
    """Give back what PyTorch has cached on the GPU, before JAX sizes its batches."""
    torch.cuda.empty_cache()


@dataclasses.dataclass
class Baseline:
    """The published way by default. `tuned` is the best that we can make of it.

    Tuned, it sorts prompts by length, forms logits for the block alone and, on a GPU, compiles
    the layers. Either way it runs every step.
    """

    network: Transformer
    batch_size: int = 8
    tuned: bool = False

    @functools.cached_property
    def model(self) -> Any:
        model = torch_model(self.network)
        if self.tuned and model.device.type == "cuda":
            # Past its default limit of 8 graphs, PyTorch would quietly run uncompiled.
            torch.compiler.config.recompile_limit = 64
            for layer in model.model.layers:
                layer.compile(dynamic=True)
        return model

    def batches(self, prompts: Sequence[np.ndarray]) -> list[np.ndarray]:
        order = np.argsort([len(ids) for ids in prompts]) if self.tuned else np.arange(len(prompts))
        return np.split(order, range(self.batch_size, len(prompts), self.batch_size))

    def generate(self, prompts: Sequence[np.ndarray], cell: Sampler) -> np.ndarray:
        responses = np.zeros((len(prompts), cell.window), int)
        for batch in self.batches(prompts):
            with torch.no_grad():
                canvas, _ = self.denoise([prompts[index] for index in batch], cell)
            responses[batch] = canvas[:, -cell.window :].cpu().numpy()
        return responses

    def canvas(self, prompts: Sequence[np.ndarray], window: int) -> tuple[Tensor, Tensor]:
        """Prompts padded on the left and followed by masks, and which positions are not padding."""
        lengths = np.array([len(ids) for ids in prompts])
        width = lengths.max()
        tokens = np.full((len(prompts), width + window), self.network.config.mask_id)
        for row, ids in zip(tokens, prompts, strict=True):
            row[width - len(ids) : width] = ids
        visible = np.arange(width + window) >= (width - lengths)[:, None]
        return tuple(torch.as_tensor(x, device=self.model.device) for x in (tokens, visible))

    def logits(self, canvas: Tensor, visible: Tensor, wanted: slice = slice(None)) -> Tensor:
        # A mask with four axes is used as it is, which is what turns causal attention off.
        mask = visible[:, None, None, :].expand(-1, 1, canvas.shape[1], -1)
        hidden = self.model.model(canvas, attention_mask=mask).last_hidden_state
        if self.network.config.family.shift:
            hidden = torch.cat([hidden[:, :1], hidden[:, :-1]], dim=1)
        return self.model.lm_head(hidden[:, wanted])

    def denoise(self, prompts: Sequence[np.ndarray], cell: Sampler) -> tuple[Tensor, list[Tensor]]:
        """The finished canvas, and a copy of it after each step."""
        canvas, visible = self.canvas(prompts, cell.window)
        steps, states = cell.block_length // cell.tokens_per_step, []
        times = np.linspace(1, 1e-3, steps + 1)
        for start in range(canvas.shape[1] - cell.window, canvas.shape[1], cell.block_length):
            block = slice(start, start + cell.block_length)
            formed, inside = (block, slice(None)) if self.tuned else (slice(None), block)
            for step in range(steps):
                logits = self.logits(canvas, visible, formed)
                share = 1 - times[step + 1] / times[step] if step < steps - 1 else 1.0
                if cell.schedule.label == "dream":
                    self._dream_step(canvas[:, block], logits[:, inside], cell, share)
                else:
                    self._llada_step(canvas[:, block], logits, inside, cell)
                states.append(canvas.clone())
        return canvas, states

    def _llada_step(self, block: Tensor, logits: Tensor, inside: slice, cell: Sampler) -> None:
        config = self.network.config
        if cell.temperature:
            logits, inside = logits[:, inside], slice(None)
            drawn = _draw(logits, cell, config.mask_id)[0]
        else:
            kept = logits[..., config.mask_id].clone()
            logits[..., config.mask_id] = -torch.inf
            drawn = logits.argmax(-1)
            logits[..., config.mask_id] = kept
        if cell.remasking.label == "random":
            scores = torch.rand(drawn.shape, device=drawn.device)
        else:
            if cell.end_tokens_last:
                logits[..., list(config.end_ids)] = -torch.inf
            scores = logits.softmax(-1).gather(-1, drawn[..., None])[..., 0]
        self._commit(block, drawn[:, inside], scores[:, inside], cell.tokens_per_step)

    def _dream_step(self, block: Tensor, logits: Tensor, cell: Sampler, share: float) -> None:
        mask_id = self.network.config.mask_id
        masked = block == mask_id
        if cell.remasking.label == "origin":
            masked &= torch.rand(masked.shape, device=masked.device) < share
            block[masked] = _draw(logits[masked], cell, mask_id)[0]
            return
        drawn, scores = block.clone(), torch.zeros(block.shape, device=block.device)
        drawn[masked], probs = _draw(logits[masked], cell, mask_id)
        scores[masked] = torch.special.xlogy(probs, probs).sum(-1).float()
        self._commit(block, drawn, scores, int(int(masked[0].sum()) * share))

    def _commit(self, block: Tensor, drawn: Tensor, scores: Tensor, count: int) -> None:
        scores = torch.where(block == self.network.config.mask_id, scores, -torch.inf)
        best = scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
        block.scatter_(1, best, drawn.gather(1, best))


def _draw(logits: Tensor, cell: Sampler, mask_id: int) -> tuple[Tensor, Tensor]:
    """Tokens, and the distribution after temperature and top-p."""
    logits = logits / (cell.temperature or 1)
    if cell.top_p < 1:
        ordered, order = logits.sort(-1, descending=True)
        ordered = ordered.softmax(-1)
        dropped = ordered.cumsum(-1) - ordered > cell.top_p
        logits = logits.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)
    probs = logits.softmax(-1)
    weights = probs.flatten(0, -2).float() + 1e-30
    weights[:, mask_id] = 0
    drawn = torch.multinomial(weights, 1) if cell.temperature else weights.argmax(-1)
    return drawn.reshape(probs.shape[:-1]), probs
