"""A model as users hold it: weights, tokenizer and default settings."""

import copy
import functools
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from dlmjax.arguments import checked
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.models import devices
from dlmjax.models.adapter import Adapter
from dlmjax.models.adapter_folder import AdapterSource, load_adapter
from dlmjax.models.checkpoint import Checkpoint
from dlmjax.models.config import NO_MASK_ID
from dlmjax.models.families import LLADA
from dlmjax.models.lora import with_lora
from dlmjax.models.predict import Ids, predict
from dlmjax.models.tokenizer import Tokenizer
from dlmjax.models.transformer import Transformer
from dlmjax.models.weights import build_transformer
from dlmjax.recipes import bundled_recipes, read_recipe
from dlmjax.settings import table
from dlmjax.terminal import notice

_SAMPLER = {name: type(default) for name, default in LLADA.sampler.items()}
_PRESET = table(
    hub_id=str, revision=str, folder=str, toy=bool, grid=dict, sampler=_SAMPLER, makers_setting=dict
)
# Padded, they stay within the 32-bit indices of a GPU's kernels.
_MOST_LOGITS = 2**30


@checked
class Model:
    """A model's weights, tokenizer and default settings. The weights load when first used.

    Args:
        source: A preset's name or TOML file, a hub id or a folder.
        adapter: A training folder, a PEFT folder or an `Adapter`.
        dtype: "bfloat16" or "float32". By default float32 only on a CPU where it fits.
        mesh: The devices to run on; by default every local one.
        for_planning: The model will never run, so it need not suit this machine.

    Example:
        >>> dlmjax.Model("demo").sampler_defaults["window"]
        32
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        adapter: AdapterSource | None = None,
        dtype: Any = None,
        mesh: Mesh | None = None,
        *,
        for_planning: bool = False,
    ) -> None:
        self.name = str(source)
        self.checkpoint, self.preset = _find(source)
        config = self.checkpoint.config
        # Before any weights are fetched, and before a run records the CPU's dtype.
        if not for_planning:
            devices.refuse_two_cudnns()
            devices.refuse_idle_gpu(config)
        self.tokenizer = Tokenizer(self.checkpoint.folder, config.family)
        self.dtype = devices.choose_dtype(config, dtype)
        self.dtype_was_given = dtype is not None
        self.mesh = mesh or devices.choose_mesh(config, self.dtype, must_fit=not for_planning)
        named_ends = {self.tokenizer.token_id(token) for token in config.family.end_tokens}
        end_ids = self.checkpoint.declared_end_ids() | {
            id_ for id_ in named_ends if id_ is not None
        }
        capability = devices.compute_capability(jax.local_devices()[0])
        block = {"block_length": config.block_length} if config.block_length else {}
        self.sampler_defaults = {**config.family.sampler, **block, **self.preset.get("sampler", {})}
        self.makers_setting = self.preset.get("makers_setting", config.family.makers_setting)
        self.config = config.replace(
            mask_id=self._mask_id(),
            end_ids=tuple(sorted(end_ids)),
            block_length=config.block_length and self.sampler_defaults["block_length"],
            attention=devices.choose_attention(config, self.dtype, capability),
        )
        self.adapter = self._checked(adapter)
        # A list, so that the copies that `with_adapter` makes share it.
        self._loaded_base: list[Transformer] = []

    def __repr__(self) -> str:
        name = repr(self.name) + (f" + {self.adapter.name!r}" if self.adapter else "")
        return f"Model({name}, {self.config.weights / 1e6:,.1f}M weights, {self.dtype.name})"

    @property
    def label(self) -> str:
        """Its name for results, without the folders of this machine."""
        return Path(self.name).resolve().name

    @functools.cached_property
    @jax.ensure_compile_time_eval()  # its first use may be inside a user's `jit`
    def network(self) -> Transformer:
        """The weights as a pytree, with the adapter if there is one. See `Transformer.logits`."""
        if not self._loaded_base:
            read = self.checkpoint.read
            self._loaded_base.append(
                build_transformer(self.config, self.dtype, self.mesh, lambda name, _: read(name))
            )
        [base] = self._loaded_base
        if self.adapter is None:
            return base
        return with_lora(base, self.adapter.tensors, self.adapter.scale, self.mesh)

    @checked
    def with_adapter(self, adapter: AdapterSource | None) -> Model:
        """This model with another adapter, or none. The two share their base weights."""
        other = copy.copy(self)
        other.adapter = self._checked(adapter)
        vars(other).pop("network", None)
        return other

    def logits(self, ids: Any, lengths: Any = None) -> Float[np.ndarray | Array, "*ids vocab"]:
        """One forward pass, which also runs under `jit`, `vmap` and `grad`.

        Args:
            ids: Token ids, `[tokens]` or `[rows, width]` padded on the right.
            lengths: The tokens in each row; by default all.

        Returns:
            Float32 logits, in which entry i predicts position i in every family. They are a NumPy
            array for one plain sequence, and otherwise a JAX array.

        Example:
            >>> dlmjax.load("demo").logits([[5, 6, 7], [5, 6, 0]], [3, 2]).shape[:2]
            (2, 3)
        """
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((ids, lengths))):
            ids = self._check_batch(ids, lengths)
            # Inside a user's `jit`, even an operation on constants gives a tracer.
            if ids.ndim == 1 and lengths is None and not isinstance(jnp.sign(0), jax.core.Tracer):
                logits = predict(self.network, self.mesh, [ids], [np.arange(len(ids))])
                # Each further device has a row of padding, which need not come to the host.
                return np.array(np.asarray(logits[0])[: len(ids)])
        return self.network.logits(ids, lengths)

    def _check_batch(self, ids: Any, lengths: Any) -> np.ndarray:
        is_batch = np.iterable(ids) and any(map(np.iterable, ids))
        rows: Any = ids if is_batch else [ids]
        widths = [np.size(row) for row in rows]
        counts = np.ravel(widths if lengths is None else lengths)
        if len(set(widths)) > 1 or len(counts) != len(rows) or counts.dtype.kind not in "iu":
            raise DlmjaxError("pad the rows of ids to one width, and give a length for each")
        for row, count in zip(rows, counts, strict=True):
            if lengths is not None and not 0 < count <= widths[0]:
                raise DlmjaxError(f"a length must be from 1 to {widths[0]}, not {count}")
            self.check_ids(row if lengths is None else row[:count])
        if sum(widths) > (most := _MOST_LOGITS // self.config.vocab_size):
            raise DlmjaxError(f"logits takes at most {most:,} tokens, not {sum(widths):,}")
        return np.asarray(ids, np.int32)

    def check_ids(self, ids: Ids, window: int = 0, what: str = "the prompt") -> np.ndarray:
        """`ids` as an array, if the model can take them with `window` more tokens after."""
        tokens, config = np.asarray(ids), self.config
        if tokens.ndim != 1 or tokens.size == 0 or tokens.dtype.kind not in "iu":
            raise DlmjaxError(f"{what} must be text or a non-empty list of token ids")
        if tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise DlmjaxError(f"{what} has a token id outside 0 to {config.vocab_size - 1}")
        if len(tokens) + window > config.max_length:
            raise DlmjaxError(
                f"{what} is too long: {len(tokens)} tokens and a window of {window} "
                f"exceed the model's {config.max_length} positions"
            )
        return tokens.astype(np.int32)

    def _mask_id(self) -> int:
        config, own = self.checkpoint.config, self.tokenizer.mask_id
        if config.mask_id != NO_MASK_ID or not config.family.is_diffusion:
            return config.mask_id
        if own is None or own >= config.vocab_size:
            raise DlmjaxError(
                "config.json has no mask_token_id, and the tokenizer has no usable mask_token"
            )
        return own

    def _checked(self, source: AdapterSource | None) -> Adapter | None:
        if source is None:
            return None
        adapter = load_adapter(source)
        adapter.check_fits(self.checkpoint, self.name)
        claimed, actual = adapter.claimed_base, self.checkpoint.hub_id
        if not adapter.record and claimed and actual and claimed.lower() != actual.lower():
            notice(f"{adapter.name} names {claimed} as its base model, and this is {actual}.")
        return adapter


ModelSource = Model | str | os.PathLike[str]


def as_model(model: ModelSource) -> Model:
    return model if isinstance(model, Model) else Model(model)


@checked
def load(
    source: str | os.PathLike[str],
    adapter: AdapterSource | None = None,
    dtype: Any = None,
    mesh: Mesh | None = None,
) -> Model:
    """Open a model and load its weights.

    Args:
        source: A preset's name or TOML file, a hub id or a folder.
        adapter: A training folder, a PEFT folder or an `Adapter`.
        dtype: "bfloat16" or "float32". By default float32 only on a CPU where it fits.
        mesh: The devices to run on; by default every local one.

    Returns:
        The model.

    Example:
        >>> model = dlmjax.load("demo")
    """
    model = Model(source, adapter, dtype, mesh)
    _ = model.network
    return model


def _find(source: str | os.PathLike[str]) -> tuple[Checkpoint, dict[str, Any]]:
    name, path, presets = str(source), Path(source).expanduser(), bundled_recipes("models")
    if isinstance(source, str) and name in presets:
        path = presets[name]
    if path.suffix.lower() == ".toml":
        preset = read_recipe("models", path, _PRESET)
        if ("folder" in preset) == ("hub_id" in preset):
            raise DlmjaxError(f"{path} needs either `hub_id` or `folder`")
        place = preset.get("hub_id") or path.parent / Path(preset["folder"]).expanduser()
        return Checkpoint(place, preset.get("revision")), preset
    if path.is_dir():
        return Checkpoint(path), {}
    if "/" not in name:
        raise unknown("model", name, [*presets, "a folder", "a hub id"])
    if isinstance(source, Path) or name.count("/") > 1 or name[0] in "./~" or path.exists():
        raise DlmjaxError(f"{name} is not a model folder")
    # A preset knows what the checkpoint's files do not, such as its makers' setting.
    known = (read_recipe("models", each, _PRESET) for each in presets.values())
    same = (preset for preset in known if preset.get("hub_id", "").lower() == name.lower())
    return Checkpoint(name), next(same, {})
