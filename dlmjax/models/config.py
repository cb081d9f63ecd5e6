"""A model's architecture, read from its config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from dlmjax.errors import DlmjaxError
from dlmjax.models.families import FAMILIES, Family

NO_MASK_ID = -1

_OPTIONAL = ("kv_heads", "head_size", "tied", "rope_theta")
_SUPPORTED_EVERYWHERE = {
    "rope_scaling": (None,),
    "rope_type": ("default",),
    "partial_rotary_factor": (None, 1.0),
    "num_experts": (None, 0),
    "num_local_experts": (None, 0),
    "quantization_config": (None,),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    family_name: str
    vocab_size: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    max_length: int
    norm_eps: float
    rope_theta: float
    tied: bool = False
    mask_id: int = NO_MASK_ID
    end_ids: tuple[int, ...] = ()
    attention: Literal["xla", "cudnn"] = "xla"

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    @property
    def layer_weights(self) -> int:
        """Entries in the seven matrices of one layer."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (attention + 3 * self.mlp_width)

    @property
    def weights(self) -> int:
        return self.depth * self.layer_weights + (2 - self.tied) * self.vocab_size * self.width

    @property
    def token_flops(self) -> int:
        """The arithmetic in the layers' matrices for one token of a forward pass."""
        return 2 * self.depth * self.layer_weights

    def replace(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, **changes)


def read_config(raw: Mapping[str, Any]) -> Config:
    """Refuses, by name, any option that would make our transformer compute something else."""
    family = FAMILIES.get(str(raw.get("model_type")).lower())
    if family is None:
        raise DlmjaxError(
            f"unsupported model_type {raw.get('model_type')!r} in config.json: "
            f"dlmjax runs {', '.join(FAMILIES)}"
        )
    # transformers 5 nests the rotary settings.
    raw = {**raw, **(raw.get("rope_parameters") or {})}
    for key, values in {**_SUPPORTED_EVERYWHERE, **family.supported}.items():
        if key in raw and raw[key] not in values:
            raise DlmjaxError(f"unsupported option in config.json: {key} = {raw[key]!r}")
    if "sliding_attention" in (raw.get("layer_types") or ()):
        raise DlmjaxError("unsupported option in config.json: layer_types has sliding_attention")

    fields: dict[str, Any] = {"rope_theta": 10000.0}
    for ours, key in family.config_keys.items():
        if (value := raw.get(key)) is None and ours in _OPTIONAL:
            continue
        kind = int | float if ours in ("norm_eps", "rope_theta") else int
        if not isinstance(value, kind) or (value <= 0 and ours not in ("tied", "mask_id")):
            raise DlmjaxError(f"config.json has no usable {key}: {value!r}")
        fields[ours] = value
    fields.setdefault("kv_heads", fields["heads"])
    fields.setdefault("head_size", fields["width"] // fields["heads"])
    if not family.causal and not 0 <= fields["mask_id"] < fields["vocab_size"]:
        raise DlmjaxError("config.json has a mask_token_id outside its vocabulary")
    return Config(family_name=family.name, **fields)
