"""SIGTERM and Ctrl-C: drop the step in progress, and leave the loop time to save."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


class _AbandonedError(BaseException):
    pass


class Stop:
    def __init__(self) -> None:
        self.signal = 0
        self._abandons = False

    def unless_asked(self, work: Callable[[], T]) -> T | None:
        """Run `work`, which must change no state, or give it up as soon as a signal comes.

        A dOPSD step can outlast the half minute that a scheduler allows.
        """
        try:
            self._abandons = True
            result = None if self.signal else work()
            self._abandons = False
            return result
        except _AbandonedError:
            return None
        finally:
            self._abandons = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGTERM, signal.SIGINT] if in_main_thread else []
        before = {number: signal.signal(number, self._ask) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _ask(self, number: int, frame: object) -> None:
        self.signal = number
        if self._abandons:
            self._abandons = False
            raise _AbandonedError


def as_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
