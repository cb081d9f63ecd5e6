"""What tells one model family from another: config keys, tensor names and sampler defaults."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

Settings = Mapping[str, Any]
"""Values by the name of a `Sampler` field."""

_CAUSAL_SETTINGS = ("window", "temperature", "top_p", "top_k", "stop_at_end")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    name: str
    """Its `model_type` in config.json, unless `architecture` tells it from another family."""
    architecture: str | None = None
    attention_pattern: Literal["bidirectional", "causal", "block_causal"]
    shift: int
    """Position i is predicted by output i − shift."""
    qkv_bias: bool = False
    qk_norm: bool = False
    """Whether each head's query and key are normalised before the rotary embedding."""
    router: Literal["softmax", "sigmoid"] = "softmax"
    """How experts are scored. A sigmoid router also has a bias, for choosing only."""
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a response, besides those that the config names."""
    adds_start: bool = False
    """Whether a base model's prompt gets the start token, though its tokenizer adds none."""
    template_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Variables for the chat template."""

    config_keys: Mapping[str, str]
    """Our `Config` field → the key in config.json."""
    expert_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The same for `ExpertsConfig`."""
    supported: Mapping[str, tuple[Any, ...]]
    """Options in config.json that change the maths → the values that are implemented."""
    layer_prefix: str
    module_names: Mapping[str, str]
    """Our module → the checkpoint's. A layer's modules follow `layer_prefix` and its number.

    `{}` stands for an expert's number.
    """

    sampler: Settings
    """The default cell."""
    grid: Mapping[str, tuple[Any, ...]]
    """The axes of the default sweep."""
    makers_setting: Settings | None = None
    """What its makers recommend, where that differs from the default cell."""
    task_settings: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    """Where the paper's cell for a utility task differs from the default."""
    rollout: Settings | None = None
    """How dOPSD samples. None if dOPSD is not defined for the family."""

    @property
    def is_diffusion(self) -> bool:
        """Whether it fills in masks. The others write one token after another."""
        return self.attention_pattern != "causal"

    @property
    def fuses_qkv(self) -> bool:
        return "query_key_value" in self.module_names

    def takes(self, setting: str) -> bool:
        """Whether a field of `Sampler` may differ from its default."""
        if setting == "fp8":
            return not self.expert_keys
        if setting == "cache":  # the others' caches are exact, and always on
            return self.attention_pattern == "bidirectional"
        return self.is_diffusion or setting in _CAUSAL_SETTINGS

    def tensor_name(self, parameter: str) -> str:
        """The checkpoint's name for one of ours, such as `layers.3.gate.weight`."""
        found = re.fullmatch(r"(?:layers\.(\d+)\.)?((?:shared\.)?\w+)(.*)", parameter)
        assert found
        number, module, rest = found.groups()
        layer = f"{self.layer_prefix}.{number}." if number else ""
        return layer + self.module_names[module] + rest


_OFF = (None, False)
_ROLLOUT = {
    "tokens_per_step": 1,
    "temperature": 1.0,
    "top_p": 0.95,
    "tempered_confidence": True,
    "end_tokens_last": False,
}

LLADA = Family(
    name="llada",
    attention_pattern="bidirectional",
    shift=0,
    end_tokens=("<|endoftext|>", "<|eot_id|>"),
    config_keys={
        "vocab_size": "embedding_size",
        "width": "d_model",
        "depth": "n_layers",
        "heads": "n_heads",
        "kv_heads": "n_kv_heads",
        "mlp_width": "mlp_hidden_size",
        "max_length": "max_sequence_length",
        "norm_eps": "rms_norm_eps",
        "rope_theta": "rope_theta",
        "tied": "weight_tying",
        "mask_id": "mask_token_id",
    },
    supported={
        **dict.fromkeys(["alibi", "attention_layer_norm", "bias_for_layer_norm"], _OFF),
        **dict.fromkeys(["include_bias", "include_qkv_bias", "input_emb_norm"], _OFF),
        **dict.fromkeys(["multi_query_attention", "scale_logits"], _OFF),
        **dict.fromkeys(["layer_norm_with_affine", "rope"], (True,)),
        "activation_type": ("silu",),
        "block_group_size": (1,),
        "block_type": ("llama",),
        "clip_qkv": (None,),
        "layer_norm_type": ("rms",),
    },
    layer_prefix="model.transformer.blocks",
    module_names={
        "embedding": "model.transformer.wte",
        "final_norm": "model.transformer.ln_f",
        "head": "model.transformer.ff_out",
        "attention_norm": "attn_norm",
        "query": "q_proj",
        "key": "k_proj",
        "value": "v_proj",
        "output": "attn_out",
        "mlp_norm": "ff_norm",
        "gate": "ff_proj",
        "up": "up_proj",
        "down": "ff_out",
    },
    sampler={
        "window": 256,
        "block_length": 32,
        "remasking": "low_confidence",
        "schedule": "even",
        "temperature": 0.0,
        "top_p": 1.0,
        "end_tokens_last": True,
        "tempered_confidence": False,
    },
    grid={
        "remasking": ("low_confidence", "random"),
        "block_length": (8, 32, 128),
        "tokens_per_step": (1, 2, 4, 8),
    },
    task_settings={"gsm8k": {"block_length": 8, "end_tokens_last": False}},
    rollout=_ROLLOUT,
)

_DECODER = Family(
    name="decoder",
    attention_pattern="causal",
    shift=1,
    config_keys={
        "vocab_size": "vocab_size",
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "mlp_width": "intermediate_size",
        "max_length": "max_position_embeddings",
        "norm_eps": "rms_norm_eps",
        "rope_theta": "rope_theta",
        "tied": "tie_word_embeddings",
    },
    supported={
        **dict.fromkeys(["attention_bias", "mlp_bias", "rope_interleaved"], _OFF),
        **dict.fromkeys(["use_mrope", "use_sliding_window"], _OFF),
        "hidden_act": ("silu",),
    },
    layer_prefix="model.layers",
    module_names={
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "head": "lm_head",
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
    # Left to right is a block of one token.
    sampler={**LLADA.sampler, "block_length": 1, "end_tokens_last": False},
    grid={},
)

LLAMA = dataclasses.replace(
    _DECODER,
    name="llama",
    supported={**_DECODER.supported, "rope_type": ("default", "llama3")},
    # Llama 3.1's own default. Without it, Llama 3.2's template writes today's date in each prompt.
    template_options={"date_string": "26 Jul 2024"},
)

QWEN2 = dataclasses.replace(_DECODER, name="qwen2", qkv_bias=True)

QWEN3 = dataclasses.replace(
    _DECODER,
    name="qwen3",
    qk_norm=True,
    module_names={
        **_DECODER.module_names,
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
    },
    template_options={"enable_thinking": False},
)

DREAM = dataclasses.replace(
    QWEN2,
    name="dream",
    attention_pattern="bidirectional",
    end_tokens=("<|endoftext|>", "<|im_end|>"),
    config_keys={**QWEN2.config_keys, "mask_id": "mask_token_id"},
    sampler={
        "window": 256,
        "block_length": None,  # the window
        "remasking": "low_entropy",
        "schedule": "dream",
        "temperature": 0.1,
        "top_p": 0.9,
        "end_tokens_last": False,
        "tempered_confidence": True,
    },
    grid={**LLADA.grid, "remasking": ("low_entropy", "origin")},
    rollout={**_ROLLOUT, "order_temperature": 0.5},
    adds_start=True,
)

SDAR = dataclasses.replace(
    QWEN3,
    name="sdar",
    attention_pattern="block_causal",
    shift=0,
    end_tokens=("<|endoftext|>", "<|im_end|>"),
    template_options={},
    config_keys={**DREAM.config_keys, "block_length": "block_size"},
    sampler={**LLADA.sampler, "block_length": 4, "temperature": 1.0, "end_tokens_last": False},
    grid={**LLADA.grid, "block_length": (4, 8, 16), "tokens_per_step": (1, 2, 4)},
    makers_setting={"threshold": 0.85},
)

_EXPERT_MODULES = {
    "router": "mlp.gate.weight",
    **{f"expert_{name}": f"mlp.experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")},
}
_EXPERT_COUNTS = {"total": "num_experts", "chosen": "num_experts_per_tok"}

SDAR_MOE = dataclasses.replace(
    SDAR,
    name="sdar_moe",
    expert_keys={**_EXPERT_COUNTS, "width": "moe_intermediate_size", "normalize": "norm_topk_prob"},
    supported={**SDAR.supported, "decoder_sparse_step": (1,), "mlp_only_layers": (None,)},
    module_names={**SDAR.module_names, **_EXPERT_MODULES},
)

LLADA2 = dataclasses.replace(
    SDAR,
    name="llada2_moe",
    router="sigmoid",
    end_tokens=("<|endoftext|>", "<|role_end|>"),
    config_keys={**DREAM.config_keys, "rotary_share": "partial_rotary_factor"},
    expert_keys={
        **SDAR_MOE.expert_keys,
        "scale": "routed_scaling_factor",
        "groups": "n_group",
        "chosen_groups": "topk_group",
        "shared": "num_shared_experts",
        "dense_layers": "first_k_dense_replace",
    },
    supported={
        **SDAR.supported,
        **dict.fromkeys(["norm_head", "norm_softmax", "use_bias", "use_qkv_bias"], _OFF),
        **dict.fromkeys(["moe_router_enable_expert_bias", "use_qk_norm", "use_rmsnorm"], (True,)),
        "expert_capacity": (None,),  # LLaDA2.2's routing by blocks
        "score_function": ("sigmoid",),
        "using_split_qkv_in_self_attention": _OFF,
    },
    module_names={
        **{name: _DECODER.module_names[name] for name in ("attention_norm", "mlp_norm")},
        **{name: _DECODER.module_names[name] for name in ("final_norm", "head")},
        **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        **{f"shared.{name}": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
        **_EXPERT_MODULES,
        "router_bias": "mlp.gate.expert_bias",
        "embedding": "model.word_embeddings",
        "query_key_value": "attention.query_key_value",
        "query_norm": "attention.query_layernorm",
        "key_norm": "attention.key_layernorm",
        "output": "attention.dense",
    },
    sampler={**LLADA.sampler, "end_tokens_last": False},
    grid={**LLADA.grid, "block_length": (8, 16, 32)},
    makers_setting={"threshold": 0.95},
)

LLADA_MOE = dataclasses.replace(
    SDAR_MOE,
    name="llada_moe",
    architecture="LLaDAMoEModel",
    attention_pattern="bidirectional",
    end_tokens=LLADA2.end_tokens,
    config_keys={**DREAM.config_keys, "mlp_width": "dense_intermediate_size"},
    expert_keys={**_EXPERT_COUNTS, "width": "expert_intermediate_size"},
    supported={
        **SDAR.supported,
        **dict.fromkeys(["moe_router_enable_expert_bias", "norm_topk_prob"], _OFF),
        **dict.fromkeys(["clip_qkv", "shared_expert_intermediate_size"], (None,)),
        **dict.fromkeys(["moe_layer_freq", "router_num_group", "routed_scaling_factor"], (None, 1)),
        "moe_router_score_function": (None, "softmax"),
        "qk_layernorm": (True,),
    },
    sampler=LLADA2.sampler,
    grid=LLADA.grid,
    makers_setting=None,
    rollout=_ROLLOUT,
)

_ALL = (LLADA, DREAM, LLAMA, QWEN2, QWEN3, SDAR, SDAR_MOE, LLADA2, LLADA_MOE)
FAMILIES = {family.name: family for family in _ALL}
