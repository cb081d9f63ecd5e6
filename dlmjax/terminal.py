"""Progress bars and notices on standard error, and text made safe to print."""

import contextlib
import datetime
import re
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LOG_LINES = 20


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def notice(message: str) -> None:
    console.print(printable(message), soft_wrap=True)


class _TimeLeft(progress.ProgressColumn):
    """From the pace since the start. Rows finish in bursts, so the recent pace misleads."""

    def render(self, task: progress.Task) -> Text:
        if not task.completed:
            return Text("-:--:--")
        seconds = (task.elapsed or 0) * max(task.remaining or 0, 0) / task.completed
        return Text(str(datetime.timedelta(seconds=round(seconds))), "progress.remaining")


@contextlib.contextmanager
def progress_bar(label: str, total: float, show: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar with the time left. A log file gets a few lines."""
    live = console.is_terminal or console.is_jupyter
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("elapsed,"),
        _TimeLeft(),
        progress.TextColumn("left"),
        console=console,
        disable=not (show and live),
        refresh_per_second=1,
    )
    task = bar.add_task(printable(label), total=total)
    state = bar.tasks[0]

    def advance(amount: float) -> None:
        before = state.percentage * _LOG_LINES // 100
        bar.advance(task, amount)
        crossed = state.percentage * _LOG_LINES // 100 > before
        if show and not live and crossed and (state.elapsed or 0) > 10:
            console.print(bar.get_renderable())

    with bar if show and live else contextlib.nullcontext():
        yield advance
