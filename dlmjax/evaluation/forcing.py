"""Settling a format failure with one more forward: a box whose digit is masked."""

from collections.abc import Sequence

import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.models.appetite import appetite
from dlmjax.models.mesh import row_shards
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
        # Few rows, since the engine's batches are in memory too.
        rows = max(1, 2 * appetite(model.mesh).least_tokens // self._width)
        self.batch_size = rows * row_shards(model.mesh)

    def choices(self, sequences: Sequence[np.ndarray]) -> list[int]:
        """The likeliest digit after each of at most `batch_size` prompts with their responses."""
        model = self.model
        room = model.config.max_length - len(self._box)
        boxed = [np.concatenate([sequence[:room], self._box]) for sequence in sequences]
        targets = [[len(ids) - len(self._box) + self._digit_at] for ids in boxed]
        logits = predict(model.network, model.mesh, boxed, targets, (self.batch_size, self._width))
        digits = np.asarray(logits)[: len(boxed), 0, self._digits]
        if not np.isfinite(digits).all():
            raise DlmjaxError(
                "the model's logits are not finite: check the weights and the adapter"
            )
        return digits.argmax(-1).tolist()
