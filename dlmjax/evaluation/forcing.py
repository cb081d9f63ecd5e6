"""Settling a format failure with one more forward: a box whose digit is masked."""

from collections.abc import Sequence

import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.models.batch_sizer import MEMORY_SHARE, BatchSizer, forward_bytes
from dlmjax.models.model import Model
from dlmjax.models.predict import predict, round_up


class Forcer:
    """Runs every batch in one shape, wide enough for a prompt and response of `longest` tokens."""

    def __init__(self, model: Model, longest: int) -> None:
        self.model = model
        boxes = [model.tokenizer.encode(f"\\boxed{{{digit}}}") for digit in range(3)]
        differing = [at for at, ids in enumerate(zip(*boxes, strict=False)) if len(set(ids)) > 1]
        self.is_possible = len(differing) == 1 and len(set(map(len, boxes))) == 1
        self._digit_at = differing[0]
        self._digits = np.array([box[self._digit_at] for box in boxes])
        self._box = np.array(boxes[0])
        self._box[self._digit_at] = model.config.mask_id
        self._width = round_up(longest + len(self._box), 16)
        _ = model.network  # loaded before free memory is read
        self._sizer = BatchSizer.on(model.mesh)
        # The engine's batches are in memory too, and leave a share of it unused.
        self._sizer.room *= 1 - MEMORY_SHARE

    @property
    def batch_size(self) -> int:
        config, useful = self.model.config, 2 * self._sizer.limits.least_tokens // self._width
        size = forward_bytes(config, self.model.dtype, self._width) + 4 * config.vocab_size
        return self._sizer.rows(useful, size)

    def choices(self, sequences: Sequence[np.ndarray]) -> list[int]:
        """The likeliest digit after each prompt with its response."""
        found: list[int] = []
        while len(found) < len(sequences):
            with self._sizer.halving():
                size = self.batch_size
                found += self._choose(sequences[len(found) : len(found) + size], size)
        return found

    def _choose(self, sequences: Sequence[np.ndarray], rows: int) -> list[int]:
        model = self.model
        room = model.config.max_length - len(self._box)
        boxed = [np.concatenate([sequence[:room], self._box]) for sequence in sequences]
        targets = [[len(ids) - len(self._box) + self._digit_at] for ids in boxed]
        logits = predict(model.network, model.mesh, boxed, targets, (rows, self._width))
        digits = np.asarray(logits)[: len(boxed), 0, self._digits]
        if not np.isfinite(digits).all():
            raise DlmjaxError(
                "the model's logits are not finite: check the weights and the adapter"
            )
        return digits.argmax(-1).tolist()
