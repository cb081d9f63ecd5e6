"""What gets timed: random weights in a real or small shape, or a checkpoint, with prompts."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dlmjax.data.tables import read_table, require, texts
from dlmjax.errors import DlmjaxError
from dlmjax.models import devices
from dlmjax.models.config import Config, ExpertsConfig
from dlmjax.models.mesh import make_mesh
from dlmjax.models.model import Model
from dlmjax.models.predict import predict
from dlmjax.models.transformer import Transformer
from dlmjax.models.weights import random_transformer
from dlmjax.sampling.cells import resolve
from dlmjax.sampling.sampler import Sampler

_PROMPT_LENGTHS = (120, 220)

LLADA_8B = Config(
    family_name="llada",
    vocab_size=126464,
    width=4096,
    depth=32,
    heads=32,
    kv_heads=32,
    head_size=128,
    mlp_width=12288,
    max_length=4096,
    norm_eps=1e-5,
    rope_theta=5e5,
    mask_id=126336,
    end_ids=(126081, 126348),
)
DREAM_7B = Config(
    family_name="dream",
    vocab_size=152064,
    width=3584,
    depth=28,
    heads=28,
    kv_heads=4,
    head_size=128,
    mlp_width=18944,
    max_length=131072,
    norm_eps=1e-6,
    rope_theta=1e6,
    mask_id=151666,
    end_ids=(151643, 151645),
)
SDAR_8B = Config(
    family_name="sdar",
    vocab_size=151936,
    width=4096,
    depth=36,
    heads=32,
    kv_heads=8,
    head_size=128,
    mlp_width=12288,
    max_length=32768,
    norm_eps=1e-6,
    rope_theta=1e6,
    mask_id=151669,
    end_ids=(151643, 151645),
)
SDAR_4B = SDAR_8B.replace(width=2560, mlp_width=9728)
_EXPERTS = ExpertsConfig(
    256, 8, 512, normalize=True, scale=2.5, groups=8, chosen_groups=4, shared=1, dense_layers=1
)
LLADA2_MINI = Config(
    family_name="llada2_moe",
    vocab_size=157184,
    width=2048,
    depth=20,
    heads=16,
    kv_heads=4,
    head_size=128,
    mlp_width=5120,
    max_length=32768,
    norm_eps=1e-6,
    rope_theta=6e5,
    rotary_share=0.5,
    experts=_EXPERTS,
    mask_id=156895,
    end_ids=(156892,),
)
# Each keeps its real shape's proportions, and the head's share of the arithmetic.
_SMALL = {"width": 512, "depth": 8, "heads": 4, "mask_id": 0, "end_ids": (1, 2)}
SHAPES = {
    "llada-small": LLADA_8B.replace(**_SMALL, kv_heads=4, mlp_width=1536, vocab_size=4096),
    "dream-small": DREAM_7B.replace(**_SMALL, kv_heads=1, mlp_width=2688, vocab_size=6144),
    "sdar-small": SDAR_8B.replace(**_SMALL, kv_heads=1, mlp_width=1536, vocab_size=4096),
    "llada2-small": LLADA2_MINI.replace(
        **_SMALL, kv_heads=1, mlp_width=1280, vocab_size=12288, experts=_EXPERTS._replace(width=128)
    ).replace(depth=6),
    "llada-8b": LLADA_8B,
    "dream-7b": DREAM_7B,
    "sdar-4b": SDAR_4B,
    "sdar-8b": SDAR_8B,
    "llada2-mini": LLADA2_MINI,
}
GROUPS = {"small": ["llada-small", "dream-small"], "block-small": ["sdar-small", "llada2-small"]}


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    network: Transformer
    mesh: Mesh
    prompts: list[np.ndarray]
    defaults: Mapping[str, Any]
    stop_at_end: bool

    @property
    def config(self) -> Config:
        return self.network.config

    @property
    def dtype(self) -> np.dtype:
        return self.network.embedding.weight.dtype

    def cell(self, **settings: Any) -> Sampler:
        return resolve(Sampler(**settings), self.config, self.defaults)

    def masked_logits(self, prompts: int, window: int) -> np.ndarray:
        """The logits of a fully masked window after each of the first few prompts."""
        masks = np.full(window, self.config.mask_id)
        canvases = [np.append(ids, masks) for ids in self.prompts[:prompts]]
        targets = [np.arange(len(canvas))[-window:] for canvas in canvases]
        return np.asarray(predict(self.network, self.mesh, canvases, targets))[: len(canvases)]


def one_device() -> Mesh:
    """The baselines use one device, so dlmjax does too."""
    return make_mesh(jax.local_devices()[:1])


def random_subject(name: str, config: Config, prompts: int, seed: int = 0) -> Subject:
    devices.refuse_idle_gpu(config)
    dtype, mesh = devices.choose_dtype(config), one_device()
    capability = devices.compute_capability(mesh.devices.item())
    config = config.replace(attention=devices.choose_attention(config, dtype, capability))
    random = np.random.default_rng(seed)
    lengths = random.permutation(np.linspace(*_PROMPT_LENGTHS, 2 * prompts + 1)[1::2].astype(int))
    ids = [random.integers(3, config.vocab_size // 2, length, np.int32) for length in lengths]
    network = random_transformer(config, dtype, mesh, seed)
    return Subject(name, network, mesh, ids, config.family.sampler, stop_at_end=False)


def real_subject(model: Model, prompt_file: Path, count: int | None) -> Subject:
    """The model on the distinct prompts of a file."""
    if not model.config.family.is_diffusion:
        raise DlmjaxError(f"the benchmark is for diffusion models, and {model.name} is causal")
    table = read_table(prompt_file, {"prompt": ["prompt", "problem"]})
    require(table, "prompt")
    encoded = model.tokenizer.encode_turns(texts(table["prompt"]).unique().tolist()[:count])
    prompts = [model.check_ids(ids) for ids in encoded]
    defaults = model.sampler_defaults
    return Subject(model.name, model.network, model.mesh, prompts, defaults, stop_at_end=True)
