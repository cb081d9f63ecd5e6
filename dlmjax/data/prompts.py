"""Prompt templates, and rendering items as user turns."""

import functools
import os
import re
from pathlib import Path

import pandas as pd

from dlmjax.data.benchmark import ENGLISH
from dlmjax.data.catalog import BENCHMARKS, benchmark_names
from dlmjax.data.labels import Labels, find_labels, repeated_label
from dlmjax.data.options import MIN_OPTIONS, OPTIONS, option_counts, option_texts
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.files import read_text
from dlmjax.models.prompting import check_template

ALL_OPTIONS = "{options}"
PLACEHOLDERS = ["context", "question", "options", *OPTIONS]
Template = str | os.PathLike[str] | None

# A name in braces, unless the braces belong to a LaTeX command such as \boxed{N}.
_BRACES = re.compile(r"(\\(?:boxed|text[a-z]*|math[a-z]*) *)?\{( *[A-Za-z_]\w* *)\}")


def read_template(template: Template, items: pd.DataFrame) -> str:
    """The checked text of a template given as text or as a path, or the default for `items`."""
    if template is None:
        return default_template(items)
    if isinstance(template, str) and "{" in template:
        text = template
    elif os.path.exists(path := Path(template).expanduser()):  # noqa: PTH110  (takes any length)
        text = read_text(path).rstrip("\n")
    else:
        raise DlmjaxError(
            f"the prompt template {str(template)[:200]!r} has no placeholders, and is not a file"
        )
    check_template(text, "the prompt template")
    if "{{" in text:
        raise DlmjaxError("the prompt template has {{: write braces once, as in \\boxed{N}")
    found = _BRACES.findall(text)
    for command, name in found:
        if not command and name not in PLACEHOLDERS:
            raise unknown("prompt placeholder", name, PLACEHOLDERS)
    used = {name for _, name in found}
    listed = OPTIONS[: 0 if "options" in used else max(MIN_OPTIONS, _listed_count(text))]
    if absent := [name for name in ["context", "question", *listed] if name not in used]:
        raise DlmjaxError(f"the prompt template lacks {{{absent[0]}}}")
    if label := repeated_label(text, _placeholders(len(listed))):
        raise DlmjaxError(f"the prompt template labels two options {label}")
    return text


def render_prompts(items: pd.DataFrame, template: Template = None) -> list[str]:
    """A prompt per item.

    Without a template, an item keeps its finished prompt or else gets its benchmark's default.
    """
    if template is None:
        templates = [_default_for(name) for name in benchmark_names(items).tolist()]
    else:
        templates = [read_template(template, items)] * len(items)
    columns = (items[name].tolist() for name in ("prompt", "context", "question"))
    rows = zip(templates, option_texts(items), *columns, strict=True)
    return [
        finished
        if template is None and isinstance(finished, str)
        else _format_string(text, len(options)).format(context, question, *options)
        for text, options, finished, context, question in rows
    ]


def prompt_labels(items: pd.DataFrame, template: Template = None) -> list[Labels]:
    """The labels of each item's options in the prompts of `render_prompts`."""
    return template_labels(items, read_template(template, items), keep_finished=template is None)


def template_labels(items: pd.DataFrame, template: str, keep_finished: bool) -> list[Labels]:
    """Each item's labels under `template`, or in its finished prompt if `keep_finished`."""
    return [
        find_labels(finished, options)
        if keep_finished and isinstance(finished, str)
        else _labels(template, len(options))
        for finished, options in zip(items["prompt"].tolist(), option_texts(items), strict=True)
    ]


def default_template(items: pd.DataFrame) -> str:
    """The default for `items` as one text. Items of several languages give the English one."""
    texts = {_default_for(name) for name in benchmark_names(items).unique()}
    text = texts.pop() if len(texts) == 1 else _default_for(None)
    # Stored runs of three-option items have this form in their identity.
    return _for_count(text, 3) if (option_counts(items) == 3).all() else text


def _default_for(name: str | None) -> str:
    instruction = BENCHMARKS[name].instruction if name in BENCHMARKS else ENGLISH
    return f"{{context}}\n\n{{question}}\n{ALL_OPTIONS}\n\n{instruction}"


def _placeholders(count: int) -> list[str]:
    return [f"{{{name}}}" for name in OPTIONS[:count]]


def _listed_count(template: str) -> int:
    """One more than the number of the last option that has a placeholder of its own."""
    numbered = enumerate(_placeholders(len(OPTIONS)), 1)
    return max((count for count, each in numbered if each in template), default=0)


def _for_count(template: str, count: int) -> str:
    """`template` with a placeholder for each of `count` options."""
    lines = (f"({number}) {each}" for number, each in enumerate(_placeholders(count)))
    text = template.replace(ALL_OPTIONS, "\n".join(lines))
    if (listed := _listed_count(text)) != count:
        problem = (
            f"lacks {{{OPTIONS[listed]}}}" if listed < count else f"has {{{OPTIONS[listed - 1]}}}"
        )
        raise DlmjaxError(
            f"the prompt template {problem}, and an item has {count} options; "
            f"{ALL_OPTIONS} lists any number of them"
        )
    return text


@functools.lru_cache(maxsize=64)
def _format_string(template: str, count: int) -> str:
    literal = _for_count(template, count).replace("{", "{{").replace("}", "}}")
    for position, name in enumerate(["context", "question", *OPTIONS[:count]]):
        literal = literal.replace(f"{{{{{name}}}}}", f"{{{position}}}")
    return literal


@functools.lru_cache(maxsize=64)
def _labels(template: str, count: int) -> Labels:
    return find_labels(_for_count(template, count), _placeholders(count))
