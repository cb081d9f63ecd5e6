"""An SFT step and a dOPSD step in PyTorch with PEFT."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import peft
import torch

from dlmjax.models.families import LLAMA
from dlmjax.models.transformer import PROJECTIONS
from dlmjax.sampling.sampler import Sampler
from dlmjax.training.batch import Example
from dlmjax.training.recipe import Recipe
from dlmjax.workflows.bench.baseline import Baseline, Tensor


class BaselineTrainer:
    """Accumulates gradients over micro-batches of the baseline's batch size."""

    def __init__(self, baseline: Baseline, recipe: Recipe) -> None:
        self.baseline, self.recipe = baseline, recipe
        self.mask_id = baseline.network.config.mask_id
        modules = [LLAMA.module_names[name] for name in PROJECTIONS]
        config = peft.LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules=modules)
        # This adds the adapter to the baseline's own model.
        self.adapted = peft.get_peft_model(baseline.model, config)
        self.weights = [weight for weight in self.adapted.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, recipe.learning_rate, weight_decay=0)

    def step(self, examples: Sequence[Example], rollout: Sampler | None = None) -> float:
        """SFT, or dOPSD if there is a sampler to roll out with. Returns the loss."""
        numbered = [example._replace(number=n) for n, example in enumerate(examples)]
        total, positions = 0.0, 0
        for batch in self.baseline.batches([example.prompt for example in numbered]):
            some = [numbered[index] for index in batch]
            losses = self._dopsd(some, rollout) if rollout else self._sft(some)
            losses.sum().backward()
            total, positions = total + losses.detach().sum(), positions + losses.numel()
        for weight in self.weights:
            weight.grad /= positions
        torch.nn.utils.clip_grad_norm_(self.weights, self.recipe.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total) / positions

    def _response_logits(self, canvas: Tensor, visible: Tensor, length: int) -> Tensor:
        wanted = slice(-length if self.baseline.tuned else None, None)
        return self.baseline.logits(canvas, visible, wanted)[:, -length:].float()

    def _sft(self, examples: list[Example]) -> Tensor:
        labels = np.stack([example.response for example in examples]).astype(np.int64)
        canvas, visible = self.baseline.canvas([each.prompt for each in examples], labels.shape[1])
        logits = self._response_logits(canvas, visible, labels.shape[1])
        wanted = torch.as_tensor(labels, device=logits.device).flatten()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted, reduction="none")

    def _dopsd(self, examples: list[Example], rollout: Sampler) -> Tensor:
        prompts, window = [example.prompt for example in examples], rollout.window
        _, visible = self.baseline.canvas(prompts, window)
        students, targets = [], []
        with torch.no_grad():
            with self._merged():
                states = torch.stack(self.baseline.denoise(prompts, rollout)[1], dim=1)
            for example, row, row_visible in zip(examples, states, visible, strict=True):
                # Random weights write no end tokens, so every position is eligible.
                masked = row[:, -window:] == self.mask_id
                qualifying = int((2 * masked.sum(1) > window).sum())
                state = np.random.default_rng([self.recipe.seed, example.number]).integers(
                    qualifying
                )
                students.append(row[state])
                target = self._teach(row[state + 1 :], row_visible, masked[state + 1 :])
                targets.append(target[masked[state]])
        canvas = torch.stack(students)
        logits = self._response_logits(canvas, visible, window)[canvas[:, -window:] == self.mask_id]
        divergence = torch.nn.functional.kl_div
        return divergence(logits.log_softmax(-1), torch.cat(targets), reduction="none").sum(-1)

    @contextlib.contextmanager
    def _merged(self) -> Iterator[None]:
        """Tuned, it rolls out in float32 with the adapter merged, as dlmjax does."""
        if not (self.baseline.tuned and self.baseline.model.dtype == torch.float32):
            yield
            return
        # PEFT merges in place, and dlmjax shares these weights.
        frozen = [weight for weight in self.adapted.parameters() if not weight.requires_grad]
        shared = [weight.data for weight in frozen]
        for weight in frozen:
            weight.data = weight.data.clone()
        self.adapted.merge_adapter()
        yield
        self.adapted.unmerge_adapter()
        for weight, data in zip(frozen, shared, strict=True):
            weight.data = data

    def _teach(self, states: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """Each position's mean distribution over the states that mask it, or else the last's."""
        shares = masked.float()
        shares[-1, ~masked.any(0)] = 1
        shares /= shares.sum(0)
        target, size = 0, self.baseline.batch_size
        with self.adapted.disable_adapter():
            for some, weights in zip(states.split(size), shares.split(size), strict=True):
                logits = self._response_logits(some, visible.expand_as(some), masked.shape[1])
                target += (weights[..., None] * logits.softmax(-1)).sum(0)
        return target
