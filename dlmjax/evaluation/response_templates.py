"""A sweep's response templates: given text, with `<mask:N>` spans that the model fills."""

import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dlmjax.errors import DlmjaxError
from dlmjax.models.model import Model
from dlmjax.models.predict import round_up
from dlmjax.sampling.infilling import template_ids
from dlmjax.sampling.sampler import Sampler
from dlmjax.sampling.state import GAP

_THROUGH_LAST_BOX = re.compile(r".*\\boxed\{ *<mask:[0-9]+> *\}", re.DOTALL)


class ResponseTemplate(NamedTuple):
    prefix: Int[np.ndarray, " given"]
    """The tokens before the first span. They join the prompt, since blocks start at that span."""
    rest: Int[np.ndarray, " length"]
    answer_end: int | None
    """Where the template's own answer box ends. Text after it is not read for an answer."""

    def fit(self, cell: Sampler) -> Sampler:
        """The cell with a window that holds the template. An end token in a span ends nothing."""
        return cell.replace(window=round_up(len(self.rest), cell.block_length), stop_at_end=False)


def read_response_template(model: Model, text: str) -> ResponseTemplate:
    if not model.config.family.is_diffusion:
        raise DlmjaxError(f"a response template needs a diffusion model; {model.name} is causal")
    ids = template_ids(model, text)
    if GAP not in ids:
        raise DlmjaxError(f"the response template {text!r:.60} has no span to fill, as <mask:200>")
    start, box = int(np.argmax(ids == GAP)), _THROUGH_LAST_BOX.match(text)
    answer_end = len(template_ids(model, box[0])) if box else None
    return ResponseTemplate(ids[:start], ids[start:], answer_end)
