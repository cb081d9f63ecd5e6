"""Block-causal decoding in PyTorch, as SDAR's and LLaDA2's makers run it and at its fastest."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from dlmjax.models.transformer import Transformer
from dlmjax.sampling.sampler import Sampler
from dlmjax.workflows.bench.baseline import Tensor
from dlmjax.workflows.bench.baseline_transformer import TorchTransformer


@dataclasses.dataclass
class BlockBaseline:
    """The makers' way by default: one prompt at a time, with logits at every position it runs.

    `cached`, a finished block takes one more pass to store its keys and values. `tuned`, that
    pass is joined to the next block's first, and logits are formed only at masks.
    """

    network: Transformer
    cached: bool
    batch_size: int = 1
    tuned: bool = False

    @functools.cached_property
    def model(self) -> TorchTransformer:
        return TorchTransformer(self.network, self.tuned)

    @torch.inference_mode()
    def generate(self, prompts: Sequence[np.ndarray], cell: Sampler) -> np.ndarray:
        """`low_confidence` with the even schedule, filling the whole window."""
        responses = np.zeros((len(prompts), cell.window), int)
        by_length = np.argsort([len(ids) for ids in prompts])
        for batch in np.split(by_length, range(self.batch_size, len(prompts), self.batch_size)):
            # In order of the prompt's tail, the rows that a block still has masks in are adjacent.
            rows = sorted(batch.tolist(), key=lambda row: len(prompts[row]) % cell.block_length)
            responses[rows] = self._decode([prompts[row] for row in rows], cell)
        return responses

    @torch.inference_mode()
    def logits(self, ids: np.ndarray, block_length: int) -> np.ndarray:
        tokens = torch.as_tensor(ids[None], device=self.model.device).long()
        positions = torch.arange(len(ids), device=tokens.device)[None]
        return self.model(tokens, positions, slice(None), block_length)[0].float().cpu().numpy()

    def one_step(self, rows: int, canvas: int, block_length: int) -> Callable[[], float]:
        """A cached pass over the last block of random tokens, to time a batch size with."""
        model, span = self.model, slice(canvas - block_length, canvas)
        tokens = torch.randint(self.network.config.vocab_size, (rows, block_length))
        positions = torch.arange(canvas, device=model.device).expand(rows, -1)
        inputs = tokens.to(model.device), positions, span, block_length
        cache = model.empty_cache(rows, canvas)
        return lambda: model(*inputs, cache)[0, 0, 0].item()

    def _decode(self, prompts: list[np.ndarray], cell: Sampler) -> np.ndarray:
        """Prompts are padded on the left by whole blocks, so that all rows share a block."""
        model, block, mask_id = self.model, cell.block_length, self.network.config.mask_id
        lengths = np.array([len(ids) for ids in prompts])
        first = int(lengths.max()) // block * block
        starts = first + lengths % block
        ends = -(-(starts + cell.window) // block) * block
        layout = np.full((len(prompts), ends.max()), mask_id)
        for row, ids, start in zip(layout, prompts, starts.tolist(), strict=True):
            row[start - len(ids) : start] = ids
        columns = np.arange(ends.max())
        canvas = torch.as_tensor(layout, device=model.device)
        positions = torch.as_tensor(columns - (starts - lengths)[:, None], device=model.device)
        unfilled = (columns >= starts[:, None]) & (columns < ends[:, None])
        cache = model.empty_cache(*canvas.shape) if self.cached else None

        def run(rows: slice, span: slice, wanted: Tensor | None = None) -> Tensor:
            own = None if cache is None else cache[:, :, rows]
            return model(canvas[rows, span], positions[rows, : span.stop], span, block, own, wanted)

        stored = 0
        if self.tuned:
            # A row at a time, since padding would cost more than a batch gains.
            for row, padding in enumerate((starts - lengths).tolist()):
                if padding < first:
                    nothing = canvas[:1, padding:first] < 0
                    run(slice(row, row + 1), slice(padding, first), nothing)
            stored = first
        for start in range(first, ends.max(), block):
            if self.cached and not self.tuned and stored < start:
                run(slice(None), slice(stored, start))
                stored = start
            current = slice(start, start + block)
            left = unfilled[:, current].sum(1)
            while (active := np.flatnonzero(left > 0)).size:
                rows, span = slice(active[0], active[-1] + 1), slice(stored, current.stop)
                masked = canvas[rows, current] == mask_id
                if self.tuned:
                    wanted = torch.nn.functional.pad(masked, (start - stored, 0))
                    logits, stored = run(rows, span, wanted), start
                else:
                    logits = run(rows, span)[:, -block:][masked]
                self._commit(canvas[rows, current], masked, logits, cell)
                left -= cell.tokens_per_step
        filled = canvas.cpu().numpy()
        return np.stack(
            [row[at : at + cell.window] for row, at in zip(filled, starts, strict=True)]
        )

    def _commit(self, block: Tensor, masked: Tensor, logits: Tensor, cell: Sampler) -> None:
        probs = (logits.float() / (cell.temperature or 1)).softmax(-1)
        probs[:, self.network.config.mask_id] = 0
        if cell.temperature:
            # Several times as fast as `multinomial` on a CPU.
            below = probs.cumsum(-1)
            target = torch.rand_like(below[:, -1:]) * below[:, -1:]
            tokens = torch.searchsorted(below, target, right=True).clamp(max=probs.shape[1] - 1)
            confidence = probs.gather(1, tokens)
        else:
            confidence, tokens = probs.max(-1, keepdim=True)
        drawn, scores = block.clone(), torch.full(block.shape, -1.0, device=block.device)
        drawn[masked], scores[masked] = tokens[:, 0], confidence[:, 0]
        best = scores.argsort(dim=-1, descending=True, stable=True)[:, : cell.tokens_per_step]
        block.scatter_(1, best, drawn.gather(1, best))
