"""Writing weights as a model folder, in the layout of their family's own checkpoints."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dlmjax.files import atomic_write, write_json
from dlmjax.models.checkpoint import INDEX, SINGLE_FILE, SMALL_FILES, Checkpoint, write_tensors

_SHARD_BYTES = 2**31


def write_model(
    folder: Path, like: Checkpoint, weights: Mapping[str, Any], dtype: np.dtype
) -> None:
    """`weights` go by our names. The config and the tokenizer are those of `like`."""
    shards: dict[int, list[str]] = {}
    total = 0
    for name, weight in weights.items():
        shards.setdefault(total // _SHARD_BYTES, []).append(name)
        total += weight.size * dtype.itemsize

    file_of: dict[str, str] = {}
    for number, names in enumerate(shards.values(), start=1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if shards.keys() - {0}
            else SINGLE_FILE
        )
        tensors = {
            like.config.family.tensor_name(name): np.asarray(weights[name]).astype(dtype)
            for name in names
        }
        write_tensors(folder / file, tensors)
        file_of |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": file_of})
    for name in set(SMALL_FILES) - {INDEX, "config.json"}:
        if (like.folder / name).exists():
            with atomic_write(folder / name) as partial:
                shutil.copyfile(like.folder / name, partial)
    stated = {key: dtype.name for key in ("dtype", "torch_dtype") if key in like.raw_config}
    # Last, so that a folder cut short is not taken for a model.
    write_json(folder / "config.json", like.raw_config | stated)
