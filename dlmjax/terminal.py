"""Progress bars and notices on standard error, tables that fit, and text made safe to print."""

import contextlib
import dataclasses
import datetime
import itertools
import os
import re
import shlex
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich import progress
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LOG_LINES, _COLUMNS = 20, 80


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def wrapped(text: str) -> str:
    """Printable text, broken at spaces to fit the screen. With no screen, lines stay whole."""
    if "COLUMNS" not in os.environ and not any(map(os.isatty, range(3))):
        return printable(text)
    width = Console().width
    return "\n".join(_fill(line, width) for line in printable(text).split("\n"))


def _fill(line: str, width: int) -> str:
    indent = line[: len(line) - len(line.lstrip(" "))]
    whole = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(line, width, subsequent_indent=indent, **whole)  # type: ignore[arg-type]


def shell_command(*words: object) -> str:
    """A dlmjax command that can be pasted: backslashes continue it past 80 columns."""
    lines = ["dlmjax"]
    for word in (shlex.quote(str(word)) for word in words):
        if cell_len(f"{lines[-1]} {word} \\") > _COLUMNS:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def notice(message: str) -> None:
    console.print(wrapped(message), soft_wrap=True)


@dataclasses.dataclass(frozen=True)
class TextTable:
    """Columns of text for `rich.print`. `keys` name the rows, and `figures` follow them.

    No entry is ever broken. If the table is too wide, its widest keys become subheadings.
    """

    keys: Mapping[str, Sequence[str]]
    figures: Mapping[str, Sequence[str]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        columns = {
            name: [printable(entry).replace("\n", "\\n").replace("\t", " ") for entry in entries]
            for name, entries in {**self.keys, **self.figures}.items()
        }
        words = {name: re.split("[ _]", printable(name)) for name in columns}
        widths = {name: max(map(cell_len, words[name] + columns[name])) for name in columns}
        lifted = []
        for name in sorted(self.keys, key=lambda name: -widths[name]):
            if sum(widths.values()) + len(widths) - 1 > options.max_width:
                lifted.append(name)
                del widths[name]
        gap = " " * (1 + (sum(widths.values()) + 2 * len(widths) - 2 <= options.max_width))

        def line(entries: Sequence[str]) -> Text:
            padded = []
            for (name, width), entry in zip(widths.items(), entries, strict=True):
                space = " " * (width - cell_len(entry))
                is_text = name in self.keys
                padded.append(entry + space if is_text else space + entry)
            return Text(gap.join(padded).rstrip())

        # Reversed, so that headings of different heights end on the same line.
        headings = [textwrap.wrap(" ".join(words[name]), widths[name])[::-1] for name in widths]
        for entries in reversed(list(itertools.zip_longest(*headings, fillvalue=""))):
            yield Text.assemble(line(entries), style="bold")
        yield line([("-" if options.ascii_only else "─") * width for width in widths.values()])
        groups: dict[str, list[Text]] = {}
        for entries in zip(*columns.values(), strict=True):
            row = dict(zip(columns, entries, strict=True))
            title = ", ".join(f"{name}={row[name]}" for name in self.keys if name in lifted)
            groups.setdefault(title, []).append(line([row[name] for name in widths]))
        for title, lines in groups.items():
            yield from [Text(title, "bold"), *lines] if title else lines


class _TimeLeft(progress.ProgressColumn):
    """From the pace since the start. Rows finish in bursts, so the recent pace misleads."""

    def render(self, task: progress.Task) -> Text:
        if not task.completed:
            return Text("-:--:--")
        seconds = (task.elapsed or 0) * max(task.remaining or 0, 0) / task.completed
        return Text(str(datetime.timedelta(seconds=round(seconds))), "progress.remaining")


@contextlib.contextmanager
def progress_bar(label: str, total: float, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, note="")` for a bar with the time left. A log gets a few lines."""
    live = console.is_terminal or console.is_jupyter
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=12),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("elapsed,"),
        _TimeLeft(),
        progress.TextColumn("left{task.fields[note]}", markup=False),
        console=console,
        disable=not (show and live),
        refresh_per_second=1,
    )
    task = bar.add_task(printable(label), total=total, note="")
    state = bar.tasks[0]

    def advance(amount: float, note: str = "") -> None:
        before = state.percentage * _LOG_LINES // 100
        bar.update(task, advance=amount, note=note and f", {note}")
        crossed = state.percentage * _LOG_LINES // 100 > before
        if show and not live and crossed and (state.elapsed or 0) > 10:
            console.print(bar.get_renderable())

    with bar if show and live else contextlib.nullcontext():
        yield advance
