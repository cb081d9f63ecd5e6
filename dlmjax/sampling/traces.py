"""A finished response, and ways to see the order in which it was written."""

import dataclasses
import html
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text
lazy import matplotlib

from dlmjax.sampling.state import GIVEN
from dlmjax.terminal import printable

_MASK = "░"
_REPLAY_SECONDS, _LONGEST_FRAME_SECONDS = 6.0, 0.15


@dataclasses.dataclass(frozen=True)
class Generation:
    """One response, as `generate` and `infill` return it.

    Attributes:
        text: The response, without end tokens.
        tokens: With `stop_at_end`, these end with the first end token.
        commit_step: The step that last wrote each token, from 0 across blocks; -1 if it was given.
        forwards: The forward passes that it took.
        pieces: The text of each token.

    Example:
        >>> [response] = dlmjax.generate("demo", "Who was late?")
        >>> order = sorted(zip(response.commit_step, response.pieces))
    """

    text: str
    tokens: list[int]
    commit_step: list[int]
    forwards: int
    pieces: list[str] = dataclasses.field(repr=False)

    def frames(self) -> Iterator[tuple[int, Text]]:
        """The response after each step that committed something, with the new tokens marked."""
        for now in sorted(set(self.commit_step) - {GIVEN}):
            frame = Text()
            for piece, step in zip(self.pieces, self.commit_step, strict=True):
                style = "reverse" if step == now else "dim" if step > now else ""
                frame.append(printable(piece) if step <= now else _MASK, style)
            yield now, frame

    def replay(self, console: Console) -> None:
        """Show the text filling in: in place at a terminal, and a line for each step elsewhere."""
        if not console.is_terminal:
            for step, frame in self.frames():
                console.print(f"{step:>4} " + frame.plain.replace("\n", "\\n"), soft_wrap=True)
            return
        pause = min(_REPLAY_SECONDS / len(set(self.commit_step)), _LONGEST_FRAME_SECONDS)
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for step, frame in self.frames():
                live.update(Text.assemble((f"step {step}\n", "bold"), frame), refresh=True)
                time.sleep(pause)

    def _repr_html_(self) -> str:
        last = max(*self.commit_step, 1)

        def span(text: str, step: int) -> str:
            if step == GIVEN:
                return html.escape(text)
            colour = matplotlib.colors.to_hex(matplotlib.colormaps["viridis_r"](step / last))
            ink = "#000" if step / last < 0.55 else "#fff"
            style = f"background:{colour};color:{ink};padding:2px 0"
            return f'<span title="step {step}" style="{style}">{html.escape(text)}</span>'

        key = "".join(span(f" {step} ", step) for step in sorted({last * n // 4 for n in range(5)}))
        return (
            '<div class="tex2jax_ignore mathjax_ignore" '
            'style="font-family:monospace;white-space:pre-wrap;line-height:1.7">'
            f"{''.join(map(span, self.pieces, self.commit_step, strict=True))}\n"
            f"<small>committed at step {key}, in {self.forwards} forwards</small></div>"
        )
