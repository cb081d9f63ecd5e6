"""Prompt templates, and rendering items as user turns."""

import os
import re
from pathlib import Path

import pandas as pd

from dlmjax.data.items import OPTIONS
from dlmjax.data.labels import Labels, find_labels, repeated_label
from dlmjax.errors import DlmjaxError, unknown
from dlmjax.models.prompting import check_length

DEFAULT_TEMPLATE = """\
{context}

{question}
(0) {ans0}
(1) {ans1}
(2) {ans2}

Reason about the question first. Then finish with the number of your option as \\boxed{N}."""

PLACEHOLDERS = ["context", "question", *OPTIONS]
_OPTION_PLACEHOLDERS = [f"{{{name}}}" for name in OPTIONS]
Template = str | os.PathLike[str] | None

# A name in braces, unless the braces belong to a LaTeX command such as \boxed{N}.
_BRACES = re.compile(r"(\\(?:boxed|text[a-z]*|math[a-z]*) *)?\{( *[A-Za-z_]\w* *)\}")


def read_template(template: Template = None) -> str:
    """The checked text of a template that is given as text or as the path of a file."""
    if template is None:
        return DEFAULT_TEMPLATE
    if isinstance(template, str) and "{" in template:
        text = template
    else:
        try:
            text = Path(template).expanduser().read_text(encoding="utf-8-sig").rstrip("\n")
        except UnicodeDecodeError:
            raise DlmjaxError(f"{template} is not UTF-8; save the file as UTF-8") from None
        except OSError as error:
            raise DlmjaxError(
                f"the prompt template {str(template)[:200]!r} has no placeholders, "
                f"and cannot be read as a file: {error.strerror}"
            ) from error
    check_length(text, "the prompt template")
    if "\boxed" in text:
        raise DlmjaxError(
            "the \\b of the prompt template's \\boxed was read as a backspace: "
            "use single quotes in TOML, or a raw string in Python"
        )
    if "{{" in text:
        raise DlmjaxError("the prompt template has {{: write braces once, as in \\boxed{N}")
    found = _BRACES.findall(text)
    for command, name in found:
        if not command and name not in PLACEHOLDERS:
            raise unknown("prompt placeholder", name, PLACEHOLDERS)
    if absent := [name for name in PLACEHOLDERS if all(name != used for _, used in found)]:
        raise DlmjaxError(f"the prompt template lacks {{{absent[0]}}}")
    if label := repeated_label(text, _OPTION_PLACEHOLDERS):
        raise DlmjaxError(f"the prompt template labels two options {label}")
    return text


def render_prompts(items: pd.DataFrame, template: Template = None) -> list[str]:
    """A prompt per item. Without a template, an item that has a finished prompt keeps it."""
    literal = read_template(template).replace("{", "{{").replace("}", "}}")
    for position, name in enumerate(PLACEHOLDERS):
        literal = literal.replace(f"{{{{{name}}}}}", f"{{{position}}}")
    fields = zip(*(items[name].tolist() for name in PLACEHOLDERS), strict=True)
    return [
        finished if template is None and isinstance(finished, str) else literal.format(*values)
        for finished, values in zip(items["prompt"].tolist(), fields, strict=True)
    ]


def prompt_labels(items: pd.DataFrame, template: Template = None) -> list[Labels]:
    """The labels of each item's options in the prompts of `render_prompts`."""
    return template_labels(items, read_template(template), keep_finished=template is None)


def template_labels(items: pd.DataFrame, template: str, keep_finished: bool) -> list[Labels]:
    """Each item's labels under `template`, or in its finished prompt if `keep_finished`."""
    shared = find_labels(template, _OPTION_PLACEHOLDERS)
    pairs = zip(items["prompt"].tolist(), items[OPTIONS].to_numpy().tolist(), strict=True)
    return [
        find_labels(finished, options) if keep_finished and isinstance(finished, str) else shared
        for finished, options in pairs
    ]
