"""What tells one model family from another: config keys, tensor names and sampler defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

Settings = Mapping[str, Any]
"""Values by the name of a `Sampler` field."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    name: str
    attention_pattern: Literal["bidirectional", "causal", "block_causal"]
    shift: int
    """Position i is predicted by output i − shift."""
    qkv_bias: bool = False
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a response, besides those that the config names."""
    adds_start: bool = False
    """Whether a base model's prompt gets the start token, though its tokenizer adds none."""

    config_keys: Mapping[str, str]
    """Our `Config` field → the key in config.json."""
    supported: Mapping[str, tuple[Any, ...]]
    """Options in config.json that change the maths → the values that are implemented."""
    layer_prefix: str
    module_names: Mapping[str, str]
    """Our module → the checkpoint's. A layer's modules follow `layer_prefix` and its number."""

    sampler: Settings
    """The default cell."""
    grid: Mapping[str, tuple[Any, ...]]
    """The axes of the default sweep."""
    task_settings: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    """Where the paper's cell for a utility task differs from the default."""
    rollout: Settings | None = None
    """How dOPSD samples. None if dOPSD is not defined for the family."""

    @property
    def is_diffusion(self) -> bool:
        """Whether it fills in masks. The others write one token after another."""
        return self.attention_pattern != "causal"

    @property
    def causal(self) -> bool:
        return not self.is_diffusion

    def takes(self, setting: str) -> bool:
        """Whether a field of `Sampler` may differ from its default."""
        return self.is_diffusion or setting in (
            "window",
            "temperature",
            "top_p",
            "top_k",
            "stop_at_end",
            "fp8",
        )

    def tensor_name(self, parameter: str) -> str:
        """The checkpoint's name for one of ours, such as `layers.3.gate.weight`."""
        match parameter.split("."):
            case ["layers", number, module, *rest]:
                return ".".join([self.layer_prefix, number, self.module_names[module], *rest])
            case [module, *rest]:
                return ".".join([self.module_names[module], *rest])
        raise KeyError(parameter)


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

LLAMA = Family(
    name="llama",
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

QWEN2 = dataclasses.replace(LLAMA, name="qwen2", qkv_bias=True)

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

FAMILIES = {family.name: family for family in (LLADA, DREAM, LLAMA, QWEN2)}
