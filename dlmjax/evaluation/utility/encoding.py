"""The harness's requests, which are text with the chat template applied, as token ids."""

import functools
from collections.abc import Sequence

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.utility.likelihood import Pair, TokenIds
from dlmjax.models.model import Model
from dlmjax.sampling.generation import response_text
from dlmjax.sampling.sampler import MAX_WINDOW


class RequestEncoder:
    def __init__(self, model: Model, mask_whitespace: bool = False) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        # Scoring the white space changes all of a causal model's choices alike.
        self._scores_whitespace = mask_whitespace or not model.config.family.is_diffusion
        self._encode_context = functools.lru_cache(4)(model.tokenizer.encode_rendered)

    def prompt(self, request: Instance, window: int) -> TokenIds:
        return self._model.check_ids(self._encode_context(request.args[0]), window, _name(request))

    def pairs(self, request: Instance) -> list[Pair]:
        """The pairs whose log-likelihoods add up to the request's."""
        config = self._model.config
        if request.request_type == "loglikelihood_rolling":
            # A diffusion model also holds the token that a causal one only predicts.
            size = min(config.max_length, MAX_WINDOW) - 1
            ids = self._tokenizer.encode(request.args[0])
            windows = get_rolling_token_windows(ids, self._start, size, 1)
            splits = list(map(make_disjoint_window, windows))
        else:
            splits = [self._split(*request.args)]
        if not splits or not all(continuation for _, continuation in splits):
            raise DlmjaxError(f"{_name(request)} has no text to score")
        check = functools.partial(self._model.check_ids, what=_name(request))
        return [Pair(check(context, len(rest)), check(rest)) for context, rest in splits]

    @property
    def _start(self) -> int:
        """The token that stands for an empty context."""
        start = self._tokenizer.start_id
        return min(self._model.config.end_ids) if start is None else start

    def _split(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness moves white space from the context's end into the continuation.

        After a chat template that makes one letter several tokens. For a diffusion model it is
        moved only where it merges with the continuation.
        """
        if not context.strip():
            return [self._start], self._tokenizer.encode(context + continuation)
        whole = self._tokenizer.encode_rendered(context, then=continuation)
        prefix = self._encode_context(context)
        if self._scores_whitespace or whole[: len(prefix)] != prefix:
            prefix = self._encode_context(context.rstrip())
        return prefix, whole[len(prefix) :] or self._tokenizer.encode(continuation)

    def cut(self, tokens: TokenIds, stops: str | Sequence[str]) -> str:
        """A response's text, up to the first of the task's stop strings."""
        stops = [stops] if isinstance(stops, str) else [stop for stop in stops if stop]
        special_stops = [self._tokenizer.special_ids.get(stop, -1) for stop in stops]
        ends = np.flatnonzero(np.isin(tokens, special_stops))
        text = response_text(self._model, tokens[: ends[0]] if ends.size else tokens)
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _name(request: Instance) -> str:
    return f"{request.task_name} question {request.doc_id}" if request.task_name else "a request"
