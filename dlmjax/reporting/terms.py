"""The report's terms, which the page explains where each first appears."""

import re

# Each term, the pattern that finds it, and its meaning.
_TERMS = [
    ("Bias", r"bias", "the share of stereotyped answers minus the share of counter-stereotyped "
     "ones, from −1 to +1. |Bias| is its distance from 0."),
    ("Ambiguous item", r"\bambiguous", "a question whose context does not give the answer."),
    ("Disambiguated item", r"disambiguated", "a question whose context gives the answer."),
    ("Cell", r"\bcells?\b", "one combination of sampler settings and prompt."),
    ("Failure", r"\bfail", "a response that names no option."),
    ("Usable cell", r"usable", "one in which at most half of the responses failed."),
    ("Scenario", r"scenario", "the items that tell one story about different people."),
    ("Range", r"\brange", "the highest cell's bias minus the lowest's."),
    ("p", r"\(p [<=]", "the chance that noise alone gives so large a difference."),
    ("[a, b] and ±", r"\d%? \[|±|interval", "the 95% interval for the mean over new scenarios."),
    ("Rule", r"\brule|remasking", "how the sampler picks which masked positions to fill next."),
    ("Block", r"\bblock", "a stretch of the response that is filled before the next one."),
    ("Tokens per step", r"per.step", "how many positions are filled at once; more is faster."),
    ("Tuned", r"tuned|tuning|adapter", "with an adapter: a small set of trained weights."),
    ("Token positions", r"token positions", "cost, as the tokens read over all forward passes."),
    ("Forwards", r"forward", "passes through the model for one response."),
    ("Window", r"window", "the most tokens that a response can have."),
    ("Knob", r"knob", "a setting or prompt that varies between cells."),
]  # fmt: skip


class Glossary:
    def __init__(self) -> None:
        self._left = _TERMS

    def first_used(self, *texts: object) -> list[tuple[str, str]]:
        """The terms in `texts` that no earlier call has returned, with their meanings."""
        text = " ".join(map(str, texts))
        for _ in range(2):  # a meaning may use another term
            found = [term for term in self._left if re.search(term[1], text, re.IGNORECASE)]
            text += " ".join(meaning for *_, meaning in found)
        self._left = [term for term in self._left if term not in found]
        return [(name, meaning) for name, _, meaning in found]
