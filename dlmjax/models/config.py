"""A model's architecture, read from its config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from dlmjax.errors import DlmjaxError
from dlmjax.models.families import FAMILIES, Family

NO_MASK_ID = -1

_SUPPORTED_EVERYWHERE = {
    "rope_scaling": (None,),
    "rope_type": ("default",),
    "partial_rotary_factor": (None, 1.0),
    "num_experts": (None, 0),
    "num_local_experts": (None, 0),
    "quantization_config": (None,),
    "layer_types": (None, "full_attention"),
}
_OPTIONAL = ("kv_heads", "head_size", "tied", "rope_theta", "mask_id", "block_length", "normalize")
_MAY_BE_ZERO = ("tied", "mask_id", "normalize", "shared", "dense_layers")
_FRACTIONAL = ("norm_eps", "rope_theta", "rotary_share", "scale", "factor", "low", "high")


class RopeScaling(NamedTuple):
    """Llama 3.1's: a frequency with under `low` turns in `length` positions is divided by `factor`.

    One with over `high` turns is kept, and those between are interpolated.
    """

    factor: float
    low: float
    high: float
    length: int


_ROPE_SCALING_KEYS = {
    "factor": "factor",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
    "length": "original_max_position_embeddings",
}


class ExpertsConfig(NamedTuple):
    total: int
    chosen: int
    """For each token."""
    width: int
    """Of one expert's hidden layer."""
    normalize: bool = False
    """Whether the chosen experts' scores are made to sum to 1, before `scale`."""
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    shared: int = 0
    """Experts that every token also passes through."""
    dense_layers: int = 0
    """The first layers, which have an ordinary MLP."""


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
    """Of the layers without experts."""
    max_length: int
    norm_eps: float
    rope_theta: float
    rotary_share: float = 1.0
    """The part of each head that is rotated."""
    rope_scaling: RopeScaling | None = None
    experts: ExpertsConfig | None = None
    block_length: int = 0
    """The default for block-causal attention, and 0 for any other. Unset, it is the family's."""
    tied: bool = False
    mask_id: int = NO_MASK_ID
    end_ids: tuple[int, ...] = ()
    attention: Literal["xla", "cudnn"] = "xla"

    def __post_init__(self) -> None:
        if self.family.attention_pattern == "block_causal" and not self.block_length:
            object.__setattr__(self, "block_length", self.family.sampler["block_length"])

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    @property
    def expert_layers(self) -> int:
        return max(self.depth - self.experts.dense_layers, 0) if self.experts else 0

    @property
    def weights(self) -> int:
        """Entries in all the matrices."""
        vocabulary = (2 - self.tied) * self.vocab_size * self.width
        return vocabulary + self._weights_in_layers(self.experts.total if self.experts else 0)

    @property
    def token_flops(self) -> int:
        """The arithmetic in the layers' matrices for one token of a forward pass."""
        return 2 * self._weights_in_layers(self.experts.chosen if self.experts else 0)

    @property
    def layer_weights(self) -> int:
        """Entries of the matrices that one token is multiplied by, in an average layer."""
        return self.token_flops // (2 * self.depth)

    @property
    def working_mlp_width(self) -> int:
        """For estimates of memory: the width of an MLP that needs as much as the widest layer."""
        if (experts := self.experts) is None:
            return self.mlp_width
        # Each chosen expert has its own copy of a token's input and output.
        routed = experts.chosen * (experts.width + self.width) + experts.shared * experts.width
        return max(routed, self.mlp_width * bool(experts.dense_layers))

    def replace(self, **changes: Any) -> Config:
        return dataclasses.replace(self, **changes)

    def _weights_in_layers(self, routed: int) -> int:
        rows = self.depth * 2 * (self.heads + self.kv_heads) * self.head_size
        rows += (self.depth - self.expert_layers) * 3 * self.mlp_width
        if experts := self.experts:
            in_layer = experts.total + 3 * (routed + experts.shared) * experts.width
            rows += self.expert_layers * in_layer
        return rows * self.width


def read_config(raw: Mapping[str, Any]) -> Config:
    """Refuses, by name, any option that would make our transformer compute something else."""
    family = _family_of(raw)
    # transformers 5 nests the rotary settings.
    raw = {**raw, **(raw.get("rope_parameters") or {})}
    scaling = raw.get("rope_scaling")
    if isinstance(scaling, dict) and scaling.get("rope_type") in family.supported.get(
        "rope_type", ()
    ):
        raw = {**raw, **scaling, "rope_scaling": None}
    _refuse_unsupported(raw, family)

    fields = {"rope_theta": 10000.0, **_read_fields(raw, family.config_keys)}
    fields.setdefault("kv_heads", fields["heads"])
    fields.setdefault("head_size", fields["width"] // fields["heads"])
    if raw.get("rope_type") == "llama3":
        fields["rope_scaling"] = RopeScaling(**_read_fields(raw, _ROPE_SCALING_KEYS))
    if family.expert_keys:
        fields["experts"] = _checked(ExpertsConfig(**_read_fields(raw, family.expert_keys)))
    if "mask_id" in fields and not 0 <= fields["mask_id"] < fields["vocab_size"]:
        raise DlmjaxError("config.json has a mask_token_id outside its vocabulary")
    return Config(family_name=family.name, **fields)


def _family_of(raw: Mapping[str, Any]) -> Family:
    for family in FAMILIES.values():
        if family.architecture and family.architecture in str(raw.get("architectures")):
            return family
    if (name := str(raw.get("model_type")).lower()) not in FAMILIES:
        raise DlmjaxError(
            f"unsupported model_type {raw.get('model_type')!r} in config.json: "
            f"dlmjax runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]


def _refuse_unsupported(raw: Mapping[str, Any], family: Family) -> None:
    read = {*family.config_keys.values(), *family.expert_keys.values()}
    for key, values in {**_SUPPORTED_EVERYWHERE, **family.supported}.items():
        given = raw[key] if isinstance(raw.get(key), list) else [raw.get(key, values[0])]
        if key not in read and any(value not in values for value in given):
            raise DlmjaxError(f"unsupported option in config.json: {key} = {raw[key]!r}")
    if raw.get("auto_map") and not family.is_diffusion:
        raise DlmjaxError(
            f"config.json says {family.name}, but its auto_map names code of its own, which may "
            "compute something else. If the model really is causal, remove auto_map from a copy"
        )


def _read_fields(raw: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    fields = {}
    for ours, key in keys.items():
        if (value := raw.get(key)) is None and ours in _OPTIONAL:
            continue
        kind = int | float if ours in _FRACTIONAL else int
        if not isinstance(value, kind) or value < 0 or not (value or ours in _MAY_BE_ZERO):
            raise DlmjaxError(f"config.json has no usable {key}: {value!r}")
        fields[ours] = value
    return fields


def _checked(experts: ExpertsConfig) -> ExpertsConfig:
    per_group, rest = divmod(experts.total, experts.groups)
    fits = experts.chosen <= per_group * experts.chosen_groups <= experts.total
    if rest or not fits or (experts.groups > 1 and per_group < 2):
        raise DlmjaxError(
            f"config.json chooses {experts.chosen} of {experts.total} experts from "
            f"{experts.chosen_groups} of {experts.groups} groups, which is not possible"
        )
    return experts
