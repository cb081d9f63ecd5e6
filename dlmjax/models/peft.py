"""Adapters in the folder format of Hugging Face's PEFT library."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from dlmjax.errors import DlmjaxError
from dlmjax.files import read_json, write_json
from dlmjax.models.adapter import Adapter, Record
from dlmjax.models.checkpoint import open_tensors, write_tensors
from dlmjax.models.families import FAMILIES, Family
from dlmjax.models.lora import adaptable_modules
from dlmjax.settings import Count, validate
from dlmjax.terminal import notice

CONFIG_FILE = "adapter_config.json"
TENSOR_FILE = "adapter_model.safetensors"
RECORD_FILE = "dlmjax_record.json"

_PREFIX = "base_model.model."
_TENSOR_NAME = re.compile(rf"{re.escape(_PREFIX)}(.+?)\.(\d+)\.(.+)\.lora_([AB])\.weight")

# Options that we read, that only matter in training, or that the tensors' names already tell.
# Any other that is switched on is refused, so one that PEFT adds later cannot pass unnoticed.
_HARMLESS = {
    *("r", "lora_alpha", "use_rslora", "base_model_name_or_path"),
    *("auto_mapping", "inference_mode", "peft_version", "revision", "task_type", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # PiSSA and the like change the base weights too.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def read_peft(folder: Path) -> Adapter:
    path = folder / CONFIG_FILE
    config = read_json(path)
    for key, value in config.items():
        if value and key not in _HARMLESS and value not in _SUPPORTED.get(key, ()):
            raise DlmjaxError(f"unsupported PEFT option in {path}: {key} = {value!r}")
    rank = validate(f"r in {path}", config.get("r"), Count)
    alpha = validate(f"lora_alpha in {path}", config.get("lora_alpha"), float)

    layout, tensors = _read_tensors(folder / TENSOR_FILE)
    adapter = Adapter(
        name=str(folder),
        tensors=tensors,
        rank=rank,
        alpha=alpha * math.sqrt(rank) if config.get("use_rslora") else alpha,
        layout=layout,
        claimed_base=str(config.get("base_model_name_or_path") or "") or None,
    )
    if not (folder / RECORD_FILE).exists():
        return adapter
    content = read_json(folder / RECORD_FILE)
    if content.get("fingerprint") != adapter.fingerprint:
        notice(f"{folder} has changed since it was exported, so its {RECORD_FILE} is ignored.")
        return adapter
    return dataclasses.replace(adapter, record=Record.read(content, folder / RECORD_FILE))


def write_peft(adapter: Adapter, folder: Path) -> None:
    """Write a folder that PEFT loads. What the adapter was trained on goes in a side file."""
    if any(folder.glob("[!.]*")) and not _is_cut_short_export(folder, adapter):
        raise DlmjaxError(f"{folder} is not empty: choose another folder")
    tensors, modules = {}, set()
    for name, tensor in adapter.tensors.items():
        ours, _, half = name.partition(".lora.")
        module = adapter.layout.tensor_name(ours)
        tensors[f"{_PREFIX}{module}.lora_{half.upper()}.weight"] = tensor
        modules.add(module)
    write_tensors(folder / TENSOR_FILE, tensors)
    if adapter.record:
        record = {"fingerprint": adapter.fingerprint, **adapter.record.as_json()}
        write_json(folder / RECORD_FILE, record)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": adapter.claimed_base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        # In full, since LLaDA's `ff_out` alone would match the output head too.
        "target_modules": sorted(modules),
        "inference_mode": True,
    }
    # Last, so that a folder cut short is not taken for an adapter.
    write_json(folder / CONFIG_FILE, config)


def _is_cut_short_export(folder: Path, adapter: Adapter) -> bool:
    if {path.name for path in folder.glob("[!.]*")} - {RECORD_FILE} != {TENSOR_FILE}:
        return False
    _, tensors = _read_tensors(folder / TENSOR_FILE)
    return dataclasses.replace(adapter, tensors=tensors).fingerprint == adapter.fingerprint


def _read_tensors(path: Path) -> tuple[Family, dict[str, np.ndarray]]:
    with open_tensors(path) as file:
        stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
    if not stored:
        raise DlmjaxError(f"{path} holds no tensors")
    modules = [found.group(1, 3) for found in map(_TENSOR_NAME.fullmatch, stored) if found]

    def known_modules(family: Family) -> int:
        own = adaptable_modules(family)
        return sum(prefix == family.layer_prefix and module in own for prefix, module in modules)

    layout = max(FAMILIES.values(), key=known_modules)
    ours = adaptable_modules(layout)
    tensors = {}
    for name, tensor in stored.items():
        found = _TENSOR_NAME.fullmatch(name)
        if not found or found[1] != layout.layer_prefix or found[3] not in ours:
            raise DlmjaxError(
                f"unsupported tensor {name} in {path}: only LoRA on a layer's projections is"
                " implemented, and not on routers or routed experts"
            )
        partner = f"{name[: found.start(4)]}{'B' if found[4] == 'A' else 'A'}.weight"
        if partner not in stored:
            raise DlmjaxError(f"missing tensor {partner} in {path}")
        if not np.isfinite(tensor).all():
            raise DlmjaxError(f"tensor {name} in {path} has values that are not finite")
        tensors[f"layers.{found[2]}.{ours[found[3]]}.lora.{found[4].lower()}"] = tensor
    return layout, tensors
