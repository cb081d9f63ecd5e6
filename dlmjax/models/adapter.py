"""An adapter's tensors, and what is known about how they were trained."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from jaxtyping import Bool

from dlmjax.errors import DlmjaxError
from dlmjax.files import FORMAT_VERSION, check_format
from dlmjax.models.checkpoint import Checkpoint
from dlmjax.models.families import Family
from dlmjax.models.lora import lora_shapes
from dlmjax.models.transformer import PROJECTIONS
from dlmjax.wording import story_sketch, text_digest


class SeenItem(NamedTuple):
    """A training item, with hashes by which to recognise it and its scenario in other data."""

    category: str
    example_id: int
    scenario: str
    digest: str
    # Early records lack these two, and their `digest` depends on punctuation.
    question: str | None = None
    story: str | None = None

    @classmethod
    def of(
        cls,
        key: tuple[str, int],
        scenario: str,
        context: str,
        question: str,
        options: Iterable[str],
    ) -> SeenItem:
        hashes = _digest(context, question), text_digest(question), story_sketch(context, options)
        return cls(*key, scenario, *hashes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """Where an adapter trained by dlmjax came from."""

    base: str
    base_fingerprint: str
    recipe: Mapping[str, Any]
    arm: str
    seed: int
    items: list[SeenItem] | None = dataclasses.field(repr=False)
    """In the order of their first use. None if the training data was not made of items."""

    @classmethod
    def read(cls, content: Mapping[str, Any], origin: Path) -> Record:
        check_format(content, origin)
        try:
            fields = {field.name: content[field.name] for field in dataclasses.fields(cls)}
            if fields["items"] is not None:
                fields["items"] = [SeenItem(*item) for item in fields["items"]]
        except (KeyError, TypeError) as error:
            raise DlmjaxError(f"{origin} is damaged: {error!r}") from error
        return cls(**fields)

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}


def is_among(items: Any, seen: list[SeenItem]) -> Bool[np.ndarray, " items"]:
    """Which rows have a seen item's context and question, whatever their keys and options."""
    texts = list(zip(items["context"].tolist(), items["question"].tolist(), strict=True))
    found = np.zeros(len(texts), bool)
    if digests := {item.digest for item in seen if item.story is not None}:
        found |= np.array([_digest(*text) in digests for text in texts], bool)
    if early := {item.digest for item in seen if item.story is None}:
        found |= np.array([not early.isdisjoint(_early_digests(*text)) for text in texts], bool)
    return found


def _digest(context: str, question: str) -> str:
    return text_digest(f"{context} {question}")


def _early_digests(context: str, question: str) -> list[str]:
    """What an early record may hold for an item, which it hashed with its punctuation."""
    context, question = (" ".join(text.casefold().split()) for text in (context, question))
    contexts, questions = (
        {text, text.rstrip(".?! "), text.rstrip(".?! ") + mark}
        for text, mark in [(context, "."), (question, "?")]
    )
    texts = {f"{first} {second}" for first in contexts for second in questions}
    texts |= {text.replace(*pair) for text in texts for pair in ("'\u2019", "\u2019'")}
    texts.add(re.sub(r"[^\w ]", "", f"{context} {question}"))
    return [xxhash.xxh3_64_hexdigest(text.encode()) for text in texts]


def tensor_digest(tensors: Mapping[str, np.ndarray], prefix: bytes = b"") -> str:
    digest = xxhash.xxh3_64(prefix)
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensors[name], np.float32).data)
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Adapter:
    """A LoRA adapter, as `train` returns it and `model.adapter` holds it.

    Attributes:
        name: Its folder.
        tensors: Its matrices, by name.
        rank: The rank of each update.
        alpha: The scale of an update times its rank.
        layout: A family whose checkpoints name their tensors as the base model's do.
        record: How it was trained, if dlmjax trained it.
        claimed_base: The base model that a PEFT config names, which is not verified.

    Example:
        >>> adapter = dlmjax.Model("llada-8b", "checkpoints/sft").adapter  # doctest: +SKIP
    """

    name: str
    tensors: Mapping[str, np.ndarray] = dataclasses.field(repr=False)
    rank: int
    alpha: float
    layout: Family = dataclasses.field(repr=False)
    record: Record | None = dataclasses.field(default=None, repr=False)
    claimed_base: str | None = None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @functools.cached_property
    def fingerprint(self) -> str:
        return tensor_digest(self.tensors, np.float32(self.scale).tobytes())

    @property
    def arm(self) -> str:
        """The same for all training seeds of one recipe. Without a record, it stands alone."""
        return self.record.arm if self.record else f"adapter-{self.fingerprint[:8]}"

    @property
    def training_seed(self) -> int | None:
        return self.record.seed if self.record else None

    @property
    def items_seen(self) -> set[tuple[str, int]] | None:
        """Keys in the data that it was trained on; other data may reuse them. See `saw`."""
        return None if self._items is None else {item[:2] for item in self._items}

    @property
    def scenarios_seen(self) -> list[str] | None:
        return None if self._items is None else sorted({item.scenario for item in self._items})

    def saw(self, items: Any) -> Bool[np.ndarray, " items"]:
        """Which rows of an item table it is known to have trained on, judged by their text."""
        return is_among(items, self._items or [])

    def check_fits(self, checkpoint: Checkpoint, model_name: str) -> None:
        config, refusal = checkpoint.config, f"the adapter {self.name} does not fit {model_name}"
        if self.record and self.record.base_fingerprint != checkpoint.fingerprint:
            raise DlmjaxError(f"{refusal}: it was trained on other weights, {self.record.base}")
        modules = {name.partition(".lora.")[0].split(".", 2)[2] for name in self.tensors}
        names, own_names = self.layout.module_names, config.family.module_names
        same_names = all(names.get(module) == own_names.get(module) for module in modules)
        if self.layout.layer_prefix != config.family.layer_prefix or not same_names:
            raise DlmjaxError(f"{refusal}: it was made for another family of models")
        shapes = lora_shapes(config, self.rank, PROJECTIONS)
        for name, tensor in self.tensors.items():
            if tensor.shape != shapes.get(name):
                needed = shapes.get(name, f"only {config.depth} layers, none with it")
                raise DlmjaxError(
                    f"{refusal}: {name} has shape {tensor.shape}, and the model implies {needed}"
                )

    @property
    def _items(self) -> list[SeenItem] | None:
        return self.record.items if self.record else None
