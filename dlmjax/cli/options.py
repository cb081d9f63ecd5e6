"""Options that several commands share."""

import functools
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from dlmjax.sampling.sampler import SETTINGS
from dlmjax.settings import Setting
lazy from dlmjax.terminal import wrapped

_MANY_HOSTS = "Many hosts (known under srun and mpirun)"
_UNBROKEN_HYPHEN = "\u2011"


def flag(about: str, default: str = "", *, name: str = "", section: str | None = None) -> Any:
    """An option with its help. `default` describes a default that is decided later."""
    names = [name] if name else []
    return typer.Option(*names, help=about, show_default=default or True, rich_help_panel=section)


ModelName = Annotated[str, flag("A preset such as llada-8b, a hub id or a folder.")]
Adapter = Annotated[str | None, flag("A training folder or a PEFT adapter.")]
Dtype = Annotated[
    str | None, flag("bfloat16 or float32. By default float32 only on a CPU where it fits.")
]
Columns = Annotated[str | None, flag("A file's own column names, as ours=theirs,...")]
System = Annotated[str | None, flag("A system prompt.")]
Prompt = Annotated[str | None, flag("A prompt template, or a file of one.")]
Seed = Annotated[int | None, flag("Seed of every random draw.", "0")]
BatchSize = Annotated[int | None, flag("Rows in a batch.", "chosen from free memory")]
AsJson = Annotated[bool, flag("Print the result as JSON.", name="--json")]
Plan = Annotated[
    bool, flag("List the work with its time and memory, and run nothing.", name="--plan")
]
Tflops = Annotated[
    float | None, flag("Plan for GPUs of this matmul rate in all.", "these GPUs, or an H200")
]
Coordinator = Annotated[str | None, flag("Process 0's host:port.", section=_MANY_HOSTS)]
Processes = Annotated[int | None, flag("How many processes there are.", section=_MANY_HOSTS)]
ProcessId = Annotated[int | None, flag("This process's number, from 0.", section=_MANY_HOSTS)]


class GroupedHelp(typer.core.TyperCommand):
    """Plain help that keeps each `rich_help_panel` as a section, and breaks no word."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name}s"
            if record := parameter.get_help_record(ctx):
                # Lines would break at hyphens, in the middle of a flag or a preset's name.
                record = record[0], record[1].replace("-", _UNBROKEN_HYPHEN)
                sections.setdefault(title[0].upper() + title[1:], []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)
        formatter.buffer[:] = [text.replace(_UNBROKEN_HYPHEN, "-") for text in formatter.buffer]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # Typer prints a usage error on one line however long, and does not export its class.
            if hasattr(error, "format_message"):
                message = wrapped(f"Error: {error.format_message()}").removeprefix("Error: ")
                error.format_message = lambda: message
            raise


def setting_flags(sections: Mapping[str, Mapping[str, Setting]], as_text: bool = False) -> Any:
    """Give a command a flag for each setting, by section. Those given reach it in `settings`."""
    flags = []
    for title, fields in sections.items():
        for name, field in fields.items():
            metavars = {bool: "true|false", int: "N", float: "X", str: "|".join(field.choices)}
            option = typer.Option(
                help=field.about, metavar=metavars[field.kind] or "TEXT", rich_help_panel=title
            )
            annotation = Annotated[(str if as_text else field.kind) | None, option]  # type: ignore[valid-type]
            flags.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )

    def add_flags(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_settings(**arguments: Any) -> None:
            values = {flag.name: arguments.pop(flag.name) for flag in flags}
            command(**arguments, settings={k: v for k, v in values.items() if v is not None})

        own = [each for each in signature(command).parameters.values() if each.name != "settings"]
        # Typer reads both of these.
        with_settings.__signature__ = Signature(own + flags)  # type: ignore[attr-defined]
        with_settings.__annotations__ = {each.name: each.annotation for each in own + flags}
        return with_settings

    return add_flags


def sampler_flags(title: str) -> Any:
    return setting_flags({title: SETTINGS}, as_text=True)
