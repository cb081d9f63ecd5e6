"""The settings of the denoising loop."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from dlmjax.errors import DlmjaxError, unknown

MAX_WINDOW = 4096

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _setting(
    kind: type,
    about: str,
    default: Any = None,
    valid: tuple[Callable[[Any], bool], str] | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    metadata = {"kind": kind, "about": about, "valid": valid, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


_LENGTH = (lambda value: 1 <= value <= MAX_WINDOW, f"from 1 to {MAX_WINDOW}")
_COUNT = (lambda value: 1 <= value < 2**31, "from 1 to 2**31 − 1, or none")
_SCALE = (lambda value: 0 <= value < math.inf, "0 or more")
_SHARE = (lambda value: 0 < value <= 1, "above 0 and at most 1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """How a response is denoised. A field left unset takes the model's default."""

    window: int = _setting(int, "Tokens in the response.", valid=_LENGTH)
    block_length: int = _setting(int, "Tokens in a block; blocks fill in order.", valid=_LENGTH)
    tokens_per_step: int = _setting(int, "Tokens committed per step.", 1, _LENGTH)
    remasking: Any = _setting(str, "The rule that ranks masked positions, or FILE.py:NAME.")  # noqa: RUF009
    schedule: Any = _setting(str, "The schedule of how many positions each step commits.")  # noqa: RUF009
    temperature: float = _setting(float, "0 takes the likeliest token.", valid=_SCALE)
    top_p: float = _setting(float, "Draw from the likeliest tokens of this mass.", valid=_SHARE)
    top_k: int | None = _setting(int, "Draw from this many of the likeliest tokens.", valid=_COUNT)
    cfg_scale: float = _setting(float, "Classifier-free guidance; doubles the cost.", 0.0, _SCALE)
    end_tokens_last: bool = _setting(bool, "Commit end tokens after everything else.")
    tempered_confidence: bool = _setting(bool, "Rank after temperature, top-p and top-k.")
    order_temperature: float = _setting(float, "Above 0, sample the commit order.", 0.0, _SCALE)
    confidence_dtype: str = _setting(
        str, "Precision of the ranking.", "float32", choices=("float32", "bfloat16")
    )
    stop_at_end: bool = _setting(bool, "End the response at its first end token.", True)
    threshold: float | None = _setting(
        float, "Approximate: commit every token at least this likely.", valid=_SHARE
    )
    cache: str | None = _setting(
        str, "Approximate: reuse keys and values within a block.", choices=("prefix", "dual")
    )
    fp8: bool = _setting(bool, "Approximate: multiply matrices in 8-bit floats.", False)

    def __post_init__(self) -> None:
        for name in SETTINGS:
            object.__setattr__(self, name, read_setting(name, getattr(self, name)))
        for part, whole in [("block_length", "window"), ("tokens_per_step", "block_length")]:
            size, total = getattr(self, part), getattr(self, whole)
            if size and total and total % size:
                raise DlmjaxError(f"{part} {size} does not divide {whole} {total}")

    def replace(self, **changes: Any) -> "Sampler":
        return dataclasses.replace(self, **changes)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, as a run stores them: a resolved rule or schedule is its label."""
        return {name: getattr(value, "label", value) for name, value in vars(self).items()}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Sampler":
        """Fill the unset fields. A default block longer than the window shrinks to it."""
        filled = dict(vars(self))
        filled |= {name: value for name, value in defaults.items() if filled[name] is None}
        if self.block_length is None:
            filled["block_length"] = min(filled["block_length"] or math.inf, filled["window"])
        return Sampler(**filled)


SETTINGS = {field.name: field for field in dataclasses.fields(Sampler)}


def effective_settings(cell: Mapping[str, Any]) -> dict[str, Any]:
    """A cell's settings, with a fixed value for each that the others leave without effect."""
    settings = dict(cell)
    if settings["threshold"] is not None:
        settings |= {"tokens_per_step": 1, "schedule": "even"}
    if settings["temperature"] == 0 and not settings["tempered_confidence"]:
        settings |= {"top_p": 1.0, "top_k": None}
    if settings["temperature"] in (0, 1) and settings["top_p"] == 1 and not settings["top_k"]:
        settings["tempered_confidence"] = False
    return settings


def read_setting(name: str, value: Any) -> Any:
    """One field's value in its own type, from a Python value or from text such as a flag's."""
    if name not in SETTINGS:
        raise unknown("sampler setting", name, SETTINGS)
    field = SETTINGS[name]
    kind, valid, choices = (field.metadata[key] for key in ("kind", "valid", "choices"))
    if name in ("remasking", "schedule") and (callable(value) or dataclasses.is_dataclass(value)):
        return value
    text = str(value).strip()
    if text.lower() == "none":
        return field.default
    try:
        if kind is bool:
            value = _TRUTH[text.lower()]
        elif kind is int and isinstance(value, numbers.Real) and float(value).is_integer():
            value = int(float(text))
        else:
            value = kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise DlmjaxError(f"{name} must be {wanted}, not {text!r}") from None
    if valid and not valid[0](value):
        raise DlmjaxError(f"{name} must be {valid[1]}, not {value}")
    if choices and value not in choices:
        raise unknown(name, value, choices)
    return value
