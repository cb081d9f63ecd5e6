"""A sweep's time limit: when to stop, and how much work to start so that it finishes."""

import bisect
import datetime
import itertools
import re
from collections.abc import Iterator, Sequence
from time import monotonic

from dlmjax.errors import DlmjaxError

Duration = str | datetime.timedelta

_UNITS = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
_PART = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(_UNITS)}) ?")
# A round is sized from the pace of the last one, which may have had unusually short responses.
_MOST_GROWTH, _SHARE_OF_TIME_LEFT = 8, 0.8
# What may follow a check, compiling included: one more step, and forcing the failures' choices.
_STEPS_TO_STOP = 2


class TimeLimit:
    """Counts from when it is made."""

    def __init__(self, duration: Duration) -> None:
        self.seconds = read_duration(duration)
        self._started = self._checked = monotonic()
        self._longest_step = self._reserved = 0.0
        self._is_over = False

    @property
    def share_used(self) -> float:
        return (monotonic() - self._started) / self.seconds

    def reserve(self, seconds: float) -> None:
        """Keep this much for what follows the last response."""
        self._reserved = seconds

    def is_over(self) -> bool:
        """Whether to start nothing more. Ask before each step: the longest so far sets a margin."""
        now = monotonic()
        self._longest_step = max(self._longest_step, now - self._checked)
        self._checked = now
        self._is_over |= self._seconds_left() <= 0
        return self._is_over

    def rounds(self, costs: Sequence[float]) -> Iterator[slice]:
        """Consecutive slices of `costs`, each expected to finish. Run one before taking the next.

        The first has one entry, to measure the pace. They grow, and shrink as time runs out.
        """
        totals = [0, *itertools.accumulate(costs)]
        start, budget = 0, 0.0
        self._checked = monotonic()  # loading is not a step
        while start < len(costs) and not self.is_over():
            stop = max(bisect.bisect_right(totals, totals[start] + budget) - 1, start + 1)
            began = monotonic()
            yield slice(start, stop)
            pace = (totals[stop] - totals[start]) / max(monotonic() - began, 1e-9)
            fitting = pace * _SHARE_OF_TIME_LEFT * self._seconds_left()
            start, budget = stop, min(fitting, _MOST_GROWTH * totals[stop])

    def _seconds_left(self) -> float:
        margin = self._reserved + _STEPS_TO_STOP * self._longest_step
        return self._started + self.seconds - margin - monotonic()


def read_duration(duration: Duration) -> float:
    """Seconds. A bare number is refused, since Slurm would mean minutes by it and `sleep` not."""
    if isinstance(duration, datetime.timedelta):
        seconds = duration.total_seconds()
    else:
        text = duration.strip().lower()
        parts = [] if _PART.sub("", text) else _PART.findall(text)
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if seconds <= 0:
        raise DlmjaxError(
            f"time must be a duration such as 90s, 45m or 1h30m, not {duration!r:.60}"
        )
    return seconds
