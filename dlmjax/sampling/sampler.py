"""The settings of the denoising loop."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from annotated_types import Interval

from dlmjax.errors import DlmjaxError, unknown
from dlmjax.settings import Scale, Settings, validate

MAX_WINDOW = 4096
Length = Annotated[int, Interval(ge=1, le=MAX_WINDOW)]
Share = Annotated[float, Interval(gt=0, le=1)]
RuleField = Literal["remasking", "schedule"]
RULE_FIELDS: tuple[RuleField, ...] = ("remasking", "schedule")

# None until `with_defaults`. Typed as Any, since all that reads these fields comes after it.
_UNSET: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler(Settings):
    """How a response is denoised. A field left unset takes the model's default.

    Args:
        window: Tokens in the response.
        block_length: Tokens in a block; blocks fill in order.
        tokens_per_step: Tokens committed per step.
        remasking: The rule that ranks masked positions, or FILE.py:NAME.
        schedule: The schedule of how many positions each step commits.
        temperature: 0 takes the likeliest token.
        top_p: Draw from the likeliest tokens of this mass.
        top_k: Draw from this many of the likeliest tokens.
        cfg_scale: Classifier-free guidance; doubles the cost.
        end_tokens_last: Commit end tokens after everything else.
        tempered_confidence: Rank after temperature, top-p and top-k.
        order_temperature: Above 0, sample the commit order.
        confidence_dtype: Precision of the ranking.
        stop_at_end: End the response at its first end token.
        threshold: Approximate: commit every token at least this likely.
        edit_threshold: Rewrite a committed token if another is drawn above this probability.
        edit_steps: The most steps that may only rewrite, once a block has no mask.
        cache: Approximate: reuse keys and values within a block.
        fp8: Approximate: multiply matrices in 8-bit floats.

    Example:
        >>> sampler = dlmjax.Sampler(block_length=8, remasking="random")
        >>> sampler.replace(tokens_per_step=2).tokens_per_step
        2
    """

    window: Length = _UNSET
    block_length: Length = _UNSET
    tokens_per_step: Length = 1
    # A name, a function or an object as given; a labelled `Rule` or `Schedule` once resolved.
    remasking: Any = _UNSET
    schedule: Any = _UNSET
    temperature: Scale = _UNSET
    top_p: Share = _UNSET
    top_k: Annotated[int, Interval(ge=1, le=2**31 - 1)] | None = None
    cfg_scale: Scale = 0.0
    end_tokens_last: bool = _UNSET
    tempered_confidence: bool = _UNSET
    order_temperature: Scale = 0.0
    confidence_dtype: Literal["float32", "bfloat16"] = "float32"
    stop_at_end: bool = True
    threshold: Share | None = None
    edit_threshold: Annotated[float, Interval(ge=0, le=1)] | None = None
    edit_steps: Annotated[int, Interval(ge=0, le=MAX_WINDOW)] = 16
    cache: Literal["prefix", "dual"] | None = None
    fp8: bool = False

    def __post_init__(self) -> None:
        vars(self).update({name: read_setting(name, value) for name, value in vars(self).items()})
        for part, whole in [("block_length", "window"), ("tokens_per_step", "block_length")]:
            size, total = getattr(self, part), getattr(self, whole)
            if size and total and total % size:
                raise DlmjaxError(f"{part} {size} does not divide {whole} {total}")

    def as_dict(self) -> dict[str, Any]:
        """Plain values, as a run stores them: a resolved rule or schedule is its label."""
        return {name: getattr(value, "label", value) for name, value in vars(self).items()}

    def with_defaults(self, defaults: Mapping[str, Any]) -> Sampler:
        """Fill the unset fields. A default block longer than the window shrinks to it."""
        filled = dict(vars(self))
        filled |= {name: value for name, value in defaults.items() if filled[name] is None}
        if self.block_length is None:
            filled["block_length"] = min(filled["block_length"] or math.inf, filled["window"])
        return Sampler(**filled)


SETTINGS = Sampler.fields()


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
    setting = SETTINGS[name]
    if setting.annotation is Any and (callable(value) or dataclasses.is_dataclass(value)):
        return value
    if (text := str(value).strip()).lower() == "none":
        return setting.default
    return validate(name, text, setting.annotation, from_text=True)
