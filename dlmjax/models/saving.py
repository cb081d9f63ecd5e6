"""Writing weights as a model folder, in the layout of their family's own checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from dlmjax.files import write_file, write_json
from dlmjax.models.checkpoint import INDEX, SMALL_FILES, Checkpoint, write_tensors
from dlmjax.models.weights import stored_tensors

_SHARD_BYTES = 2**31


def write_model(
    folder: Path, like: Checkpoint, weights: Mapping[str, Any], dtype: np.dtype
) -> None:
    """`weights` go by our names. The config and the tokenizer are those of `like`."""
    stored: dict[str, Any] = {}
    for name, weight in weights.items():
        theirs = stored_tensors(like.config, name, weight.shape)
        stored |= zip(theirs, weight if weight.ndim == 3 else [weight], strict=True)
    shards = split_state_dict_into_shards_factory(
        stored,
        get_storage_size=lambda weight: weight.size * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in shards.filename_to_tensors.items():
        write_tensors(folder / file, {n: np.asarray(stored[n]).astype(dtype) for n in names})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        write_json(folder / INDEX, index)
    for name in set(SMALL_FILES) - {INDEX, "config.json"}:
        if (like.folder / name).exists():
            write_file(folder / name, (like.folder / name).read_bytes())
    stated = {key: dtype.name for key in ("dtype", "torch_dtype") if key in like.raw_config}
    # Last, so that a folder cut short is not taken for a model.
    write_json(folder / "config.json", like.raw_config | stated)
