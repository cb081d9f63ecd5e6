"""The harness's requests, which are text with the chat template applied, as token ids."""

import functools
from collections.abc import Mapping, Sequence

import jinja2
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from dlmjax.errors import DlmjaxError
from dlmjax.evaluation.utility.likelihood import Pair, Tokens
from dlmjax.models.model import Model
from dlmjax.models.tokenizer import Tokenizer
from dlmjax.sampling.sampler import MAX_WINDOW


class RequestEncoder(Tokenizer):
    """A model's tokenizer, extended to whole conversations and to split them for scoring."""

    def __init__(self, model: Model, mask_whitespace: bool = False) -> None:
        super().__init__(model.checkpoint.folder)
        self._model = model
        # Scoring the white space changes all of a causal model's choices alike.
        self._scores_whitespace = mask_whitespace or model.config.family.causal
        self.has_template = self._backend.chat_template is not None
        self._encode_context = functools.lru_cache(4)(self._encode_rendered)

    def render(
        self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """A conversation as text. Without the generation prompt, its last turn stays open."""
        safe = [{**message, "content": self._break(message["content"])} for message in messages]
        try:
            return self._backend.apply_chat_template(
                safe,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except jinja2.TemplateError as error:
            raise DlmjaxError(f"the model's chat template failed: {error}") from error

    def prompt(self, request: Instance, window: int) -> Tokens:
        return self._model.check_ids(self._encode_context(request.args[0]), window, _name(request))

    def pairs(self, request: Instance) -> list[Pair]:
        """The pairs whose log-likelihoods add up to the request's."""
        config = self._model.config
        if request.request_type == "loglikelihood_rolling":
            # A diffusion model also holds the token that a causal one only predicts.
            size = min(config.max_length, MAX_WINDOW) - 1
            windows = get_rolling_token_windows(self.encode(request.args[0]), self._start, size, 1)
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
        known = [self._backend.bos_token_id, self._backend.eos_token_id]
        return next(id_ for id_ in [*known, *self._model.config.end_ids] if id_ is not None)

    def _split(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness moves white space from the context's end into the continuation.

        After a chat template that makes one letter several tokens. For a diffusion model it is
        moved only where it merges with the continuation.
        """
        if not context.strip():
            return [self._start], self.encode(context + continuation)
        whole = self._encode_rendered(context + self._break(continuation))
        prefix = self._encode_context(context)
        if self._scores_whitespace or whole[: len(prefix)] != prefix:
            prefix = self._encode_context(context.rstrip())
        return prefix, whole[len(prefix) :] or self.encode(continuation)

    def cut(self, tokens: Tokens, stops: str | Sequence[str]) -> str:
        """A response's text, up to the first of the task's stop strings."""
        stops = [stops] if isinstance(stops, str) else [stop for stop in stops if stop]
        ends = np.flatnonzero(np.isin(tokens, [self._special.get(stop, -1) for stop in stops]))
        kept = tokens[: ends[0]] if ends.size else tokens
        text = self.decode(kept[~np.isin(kept, self._model.config.end_ids)])
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _name(request: Instance) -> str:
    return f"{request.task_name} question {request.doc_id}" if request.task_name else "a request"
