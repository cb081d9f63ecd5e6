"""A model for lm-evaluation-harness, on dlmjax's engine."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from dlmjax.arguments import checked
from dlmjax.evaluation.utility.encoding import RequestEncoder
from dlmjax.evaluation.utility.likelihood import MASK_SAMPLES, Likelihood, Pair, likelihoods
from dlmjax.models.model import Model
from dlmjax.sampling.engine import Engine
from dlmjax.sampling.generation import numbered, resolve_for
from dlmjax.sampling.sampler import Sampler
from dlmjax.settings import Count


class RequestResult(NamedTuple):
    request: int
    cell: int
    value: Any
    """What the harness expects for the request's type."""
    forwards: int
    tokens_run: int


class HarnessModel(LM):
    """Give this to `lm_eval.evaluate` as its model.

    The sampler replaces a task's own length and temperature; its stop strings apply. `samples`
    is the most masks behind one likelihood bound. With `mask_whitespace`, the bound also covers
    the white space that ends a context.

    Example:
        >>> import lm_eval
        >>> from dlmjax.evaluation.utility.backend import HarnessModel
        >>> backend = HarnessModel(dlmjax.load("demo"), dlmjax.Sampler(tokens_per_step=4))
        >>> scores = lm_eval.simple_evaluate(backend, tasks=["gsm8k"], limit=8)  # doctest: +SKIP
    """

    @checked
    def __init__(
        self,
        model: Model,
        sampler: Sampler | None = None,
        *,
        seed: int = 0,
        samples: Count = MASK_SAMPLES,
        mask_whitespace: bool = False,
        batch_size: Count | None = None,
    ) -> None:
        super().__init__()
        self.model, self.sampler = model, resolve_for(model, sampler)
        self.seed, self.samples, self.batch_size = seed, samples, batch_size
        self.encoder = RequestEncoder(model, mask_whitespace)

    @property
    def tokenizer_name(self) -> str:
        return self.model.tokenizer.fingerprint

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.model.tokenizer.render(chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Instance]) -> list[Any]:
        return _in_order(self.score(requests, [self.encoder.pairs(each) for each in requests]))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[Any]:
        return self.loglikelihood(requests)

    def generate_until(self, requests: list[Instance]) -> list[Any]:
        prompts = [self.encoder.prompt(request, self.sampler.window) for request in requests]
        return _in_order(self.generate(requests, prompts, [self.sampler]))

    def score(
        self, requests: Sequence[Instance], pairs: Sequence[Sequence[Pair]]
    ) -> Iterator[RequestResult]:
        """Yield the likelihood of each request, given as its `pairs`, as it finishes."""
        owners = [index for index, own in enumerate(pairs) for _ in own]
        flat = [pair for own in pairs for pair in own]
        found: dict[int, list[Likelihood]] = collections.defaultdict(list)
        for place, part in likelihoods(self.model, flat, self.samples, self.seed, self.batch_size):
            index = owners[place]
            found[index].append(part)
            if len(found[index]) == len(pairs[index]):
                parts = found.pop(index)
                total = sum(part.log_probability for part in parts)
                is_rolling = requests[index].request_type == "loglikelihood_rolling"
                value = total if is_rolling else (total, part.is_greedy)
                cost = np.sum([(part.forwards, part.tokens_run) for part in parts], axis=0)
                yield RequestResult(index, 0, value, *cost.tolist())

    def generate(
        self,
        requests: Sequence[Instance],
        prompts: Sequence[np.ndarray],
        cells: Sequence[Sampler],
        wanted: np.ndarray | None = None,
    ) -> Iterator[RequestResult]:
        """Yield each `wanted` request's text in each cell, as it finishes."""
        names = numbered(f"{each.task_name} {each.doc_id} {each.idx}" for each in requests)
        for response in self._engine.run(prompts, cells, names, self.seed, wanted):
            stops = requests[response.prompt].args[1].get("until") or []
            text = self.encoder.cut(response.tokens, stops)
            cost = response.forwards, response.tokens_run
            yield RequestResult(response.prompt, response.cell, text, *cost)

    @functools.cached_property
    def _engine(self) -> Engine:
        return Engine(self.model.network, self.model.mesh, self.batch_size)


def _in_order(answers: Iterator[RequestResult]) -> list[Any]:
    return [answer.value for answer in sorted(answers, key=lambda answer: answer.request)]
