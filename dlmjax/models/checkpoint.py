"""A model's files, in a folder or on the Hugging Face hub. Only data is ever read from them."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
import safetensors.numpy
import xxhash
from huggingface_hub import utils as hub_utils

from dlmjax.errors import DlmjaxError, explaining
from dlmjax.files import cache_folder, read_json, write_file, write_json
from dlmjax.models.config import read_config
from dlmjax.models.weights import parameter_shapes, stored_tensors
from dlmjax.terminal import notice

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SMALL_FILES = [
    INDEX,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]
_FLOAT_TYPES = ("F32", "F16", "BF16")
_SLOW_TO_HASH = 2**32
# In seconds: 24 days. With more, httpcore2 2.19 overflows while it connects.
_LONGEST_TIMEOUT = 2**31 // 1000


class Checkpoint:
    """Opening one reads its config. The weights are fetched and checked when first needed."""

    def __init__(self, source: Path | str, revision: str | None = None) -> None:
        """`source` is a folder as a `Path`, or a hub id."""
        self.hub_id = None if isinstance(source, Path) else source
        self.folder = source if isinstance(source, Path) else self._download(SMALL_FILES, revision)
        self.raw_config = read_json(self.folder / "config.json")
        self.config = read_config(self.raw_config)

    def declared_end_ids(self) -> set[int]:
        extra = self.folder / "generation_config.json"
        configs = [self.raw_config, read_json(extra) if extra.exists() else {}]
        declared = [config.get("eos_token_id") for config in configs]
        return {int(token) for ids in declared if ids is not None for token in np.ravel(ids)}

    def read(self, parameter: str) -> np.ndarray:
        tensors: list[np.ndarray] = []
        places = self._places[parameter]
        # Opened afresh each time, so that pages already read do not stay mapped.
        for path, names in itertools.groupby(places, key=places.__getitem__):
            with open_tensors(path) as shard:
                tensors += map(shard.get_tensor, names)
        is_stacked = "{}" in self.config.family.tensor_name(parameter)
        return np.stack(tensors) if is_stacked else tensors[0]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the architecture and every weight, wherever they are and however sharded."""
        shards = sorted({path for places in self._places.values() for path in places.values()})
        stamps = [(str(path.resolve()), path.stat()) for path in shards]
        state = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stamps]
        note = cache_folder("fingerprints") / xxhash.xxh3_128_hexdigest(repr(state).encode())
        if (weights := _read_note(note)) is None:
            if sum(stat.st_size for _, stat in stamps) > _SLOW_TO_HASH:
                notice("Reading the weights once for their fingerprint.")
            digest = xxhash.xxh3_128()
            for parameter in sorted(self._places):
                digest.update(self.read(parameter).view(np.uint8).data)
            weights = digest.hexdigest()
            with contextlib.suppress(DlmjaxError):  # a read-only cache only costs time
                write_json(note, {"weights": weights, "checksum": _checksum(weights)})
        config = self.config
        maths = f"{config.family_name} {config.heads} {config.norm_eps:g} {config.rope_theta:g}"
        if config.experts or config.rope_scaling:
            options = [*(config.experts or ()), *(config.rope_scaling or ()), config.rotary_share]
            maths += "".join(f" {option:g}" for option in options)
        return xxhash.xxh3_64_hexdigest(f"{weights} {maths} {config.mask_id}".encode())

    @functools.cached_property
    def _places(self) -> dict[str, dict[str, Path]]:
        """Each parameter's tensors and their files, once all are found and of the right shape."""
        names = self._shard_names()
        if self.hub_id and not all((self.folder / name).exists() for name in names):
            self._download(names, revision=self.folder.name)

        found = {}
        for path in (self.folder / name for name in names):
            with open_tensors(path) as shard:
                for name in shard.keys():  # noqa: SIM118  (not a dict)
                    header = shard.get_slice(name)
                    found[name] = (path, tuple(header.get_shape()), header.get_dtype())

        def place(name: str, expected: tuple[int, ...]) -> Path:
            if name not in found:
                raise DlmjaxError(f"missing tensor {name} in {self.folder}")
            path, shape, dtype = found.pop(name)
            if shape != expected:
                raise DlmjaxError(
                    f"tensor {name} has shape {shape}; config.json implies {expected}"
                )
            if dtype not in _FLOAT_TYPES:
                raise DlmjaxError(f"tensor {name} is {dtype}: quantised weights are not supported")
            return path

        places = {}
        for parameter, whole in parameter_shapes(self.config).items():
            tensors = stored_tensors(self.config, parameter, whole)
            places[parameter] = {name: place(name, shape) for name, shape in tensors.items()}
        tied_head = self.config.family.tensor_name("head.weight")
        for name in found:
            if name != tied_head and not name.endswith("rotary_emb.inv_freq"):
                raise DlmjaxError(f"unexpected tensor {name}: this layout is not supported")
        return places

    def _shard_names(self) -> list[str]:
        """As in transformers, a single file wins over an index left by an earlier save."""
        index = self.folder / INDEX
        if (self.folder / SINGLE_FILE).exists() or not index.exists():
            return [SINGLE_FILE]
        listed = read_json(index).get("weight_map")
        if not isinstance(listed, dict):
            raise DlmjaxError(f"{index} has no weight_map")
        # The hub would take a name as a pattern, and the file system as a path.
        for name in (names := sorted(set(map(str, listed.values())))):
            if not re.fullmatch(r"[^/\\:*?\[]+\.safetensors", name):
                raise DlmjaxError(f"{index} lists {name!r}, not a safetensors file beside it")
        return names

    def _download(self, names: list[str], revision: str | None) -> Path:
        assert self.hub_id
        constants = huggingface_hub.constants
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
        # Only the weights take long enough for a progress bar.
        silenced = names is SMALL_FILES and not hub_utils.are_progress_bars_disabled()
        if silenced:
            hub_utils.disable_progress_bars()
        try:
            folder = huggingface_hub.snapshot_download(
                self.hub_id, revision=revision, allow_patterns=names
            )
        except Exception as error:  # the client's errors share no base class
            # The cause, such as a gated repository, comes below the status line.
            reason = " ".join(str(error).split())
            raise DlmjaxError(f"cannot fetch {self.hub_id} from the hub: {reason}") from error
        finally:
            if silenced:
                hub_utils.enable_progress_bars()
        return Path(folder)


def _read_note(path: Path) -> str | None:
    """The cached hash of the weights, unless it is absent or damaged."""
    with contextlib.suppress(DlmjaxError):
        note = read_json(path)
        if note.get("checksum") == _checksum(weights := str(note.get("weights"))):
            return weights
    return None


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise DlmjaxError(f"missing weight shard {path} (only safetensors files are read)")
    damaged = explaining(f"damaged weight shard {path}", safetensors.SafetensorError)
    with damaged, safetensors.safe_open(path, framework="numpy") as shard:
        yield shard


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    # Not `save_file`, which makes a file that only its owner can read.
    write_file(path, safetensors.numpy.save(contiguous, metadata={"format": "pt"}))
