"""An adapter's tensors, and what is known about how they were trained."""

import dataclasses
import functools
from collections.abc import Mapping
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


class SeenItem(NamedTuple):
    category: str
    example_id: int
    scenario: str
    digest: str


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
    def read(cls, content: Mapping[str, Any], origin: Path) -> "Record":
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

    def saw(self, items: Any) -> Bool[np.ndarray, " items"]:
        """Which rows of an item table it is known to have trained on, judged by their text."""
        seen = {item.digest for item in self.items or ()}
        return np.array([digest in seen for digest in item_digests(items)], bool)


def item_digests(items: Any) -> list[str]:
    """A hash of each item's context and question, whatever its key, case or order of options."""
    texts = map("{} {}".format, items["context"], items["question"])
    return [xxhash.xxh3_64_hexdigest(" ".join(text.casefold().split()).encode()) for text in texts]


def tensor_digest(tensors: Mapping[str, np.ndarray], prefix: bytes = b"") -> str:
    digest = xxhash.xxh3_64(prefix)
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensors[name], np.float32).data)
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Adapter:
    name: str
    tensors: Mapping[str, np.ndarray] = dataclasses.field(repr=False)
    rank: int
    alpha: float
    layout: Family = dataclasses.field(repr=False)
    """A family whose checkpoints name their tensors as the base model's do."""
    record: Record | None = dataclasses.field(default=None, repr=False)
    claimed_base: str | None = None
    """The base model that a PEFT config names, which nothing vouches for."""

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
        return self.record.saw(items) if self.record else np.zeros(len(items), bool)

    def check_fits(self, checkpoint: Checkpoint, model_name: str) -> None:
        config, refusal = checkpoint.config, f"the adapter {self.name} does not fit {model_name}"
        if self.record and self.record.base_fingerprint != checkpoint.fingerprint:
            raise DlmjaxError(f"{refusal}: it was trained on other weights, {self.record.base}")
        if self.layout.layer_prefix != config.family.layer_prefix:
            raise DlmjaxError(f"{refusal}: it was made for another family of models")
        shapes = lora_shapes(config, self.rank, PROJECTIONS)
        for name, tensor in self.tensors.items():
            if tensor.shape != shapes.get(name):
                needed = shapes.get(name, f"only {config.depth} layers")
                raise DlmjaxError(
                    f"{refusal}: {name} has shape {tensor.shape}, and the model implies {needed}"
                )

    @property
    def _items(self) -> list[SeenItem] | None:
        return self.record.items if self.record else None
