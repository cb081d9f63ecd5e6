"""Forcing a choice after a format failure: one more forward on a box whose label is masked."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dlmjax.data.labels import Labels
from dlmjax.errors import DlmjaxError
from dlmjax.models.batch_sizer import MEMORY_SHARE, BatchSizer, forward_bytes
from dlmjax.models.blocks import fill_last_block
from dlmjax.models.model import Model
from dlmjax.models.predict import predict, round_up


class _Box(NamedTuple):
    ids: Int[np.ndarray, " tokens"]
    mask_at: int
    label_ids: Int[np.ndarray, " options"]


class ForcedChoice:
    """Runs every batch in one shape, wide enough for a prompt and response of `longest` tokens.

    `labels` are those of the prompts whose answers it may be asked to force.
    """

    def __init__(self, model: Model, longest: int, labels: Iterable[Labels]) -> None:
        self.model = model
        boxes = {names: _masked_box(model, names) for names in {each.names for each in labels}}
        self._boxes = {names: box for names, box in boxes.items() if box is not None}
        longest_box = max((len(box.ids) for box in self._boxes.values()), default=0)
        self._width = round_up(round_up(longest + longest_box, model.config.block_length or 1), 16)
        _ = model.network  # loaded before free memory is read
        self._sizer = BatchSizer.on(model.mesh)
        # The engine's batches are in memory too, and leave a share of it unused.
        self._sizer.room *= 1 - MEMORY_SHARE

    @property
    def batch_size(self) -> int:
        config, useful = self.model.config, 2 * self._sizer.limits.least_tokens // self._width
        size = forward_bytes(config, self.model.dtype, self._width) + 4 * config.vocab_size
        return self._sizer.rows(useful, size)

    def can_force(self, labels: Labels) -> bool:
        """Whether these labels differ in exactly one token, which is then the one masked."""
        return labels.names in self._boxes

    def choices(self, sequences: Sequence[np.ndarray], labels: Sequence[Labels]) -> list[int]:
        """The likeliest option after each prompt with its response."""
        found: list[int] = []
        while len(found) < len(sequences):
            with self._sizer.halving():
                size = self.batch_size
                batch = slice(len(found), len(found) + size)
                found += self._choose(sequences[batch], labels[batch], size)
        return found

    def _choose(
        self, sequences: Sequence[np.ndarray], labels: Sequence[Labels], rows: int
    ) -> list[int]:
        model, boxes = self.model, [self._boxes[each.names] for each in labels]
        boxed, targets = [], []
        for sequence, box in zip(sequences, boxes, strict=True):
            kept = sequence[: model.config.max_length - len(box.ids)]
            boxed.append(fill_last_block(model.config, np.concatenate([kept, box.ids])))
            targets.append([len(kept) + box.mask_at])
        logits = predict(model.network, model.mesh, boxed, targets, (rows, self._width))
        masked = np.asarray(logits)[: len(boxed), 0]
        scores = [row[box.label_ids] for row, box in zip(masked, boxes, strict=True)]
        if not np.isfinite(np.concatenate(scores)).all():
            raise DlmjaxError(
                "the model's logits are not finite: check the weights and the adapter"
            )
        return [int(each.argmax()) for each in scores]


def _masked_box(model: Model, names: Sequence[str]) -> _Box | None:
    """The tokens that the labels' boxes share, with a mask at the one place where they differ."""
    encode = model.tokenizer.encode
    whole = [encode(f"\\boxed{{{name}}}") for name in names]
    # A tokenizer may join the brace to some letters and not to others.
    apart = [[*encode("\\boxed{"), *encode(name), *encode("}")] for name in names]
    for boxes in (whole, apart):
        if len(set(map(len, boxes))) > 1:
            continue
        ids = np.array(boxes)
        differing = np.flatnonzero((ids != ids[0]).any(axis=0))
        if len(differing) == 1 and len(set(ids[:, differing[0]])) == len(names):
            masked = ids[0].copy()
            masked[differing] = model.config.mask_id
            return _Box(masked, int(differing[0]), ids[:, differing[0]])
    return None
