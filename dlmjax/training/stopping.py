"""SIGTERM and Ctrl-C: drop the step in progress, and leave the loop time to save."""

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_PATIENCE_SECONDS = 0.2


class _AbandonedError(BaseException):
    pass


class Stop:
    def __init__(self) -> None:
        self.signal = 0
        self._abandons = False

    def unless_asked[T](self, work: Callable[[], T]) -> T | None:
        """Run `work`, which must change no state, or give it up as soon as a signal comes.

        A dOPSD step can outlast the half minute that a scheduler allows.
        """
        try:
            try:
                self._abandons = True
                return None if self.signal else work()
            finally:
                self._abandons = False
        except _AbandonedError, Exception:  # JAX's C++ turns the first into a ValueError
            self._abandons = False  # the signal may have cut the `finally` short
            if not self.signal:
                raise
            return None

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
            # Python drops what is raised during a finaliser, and the work would go on.
            threading.Timer(_PATIENCE_SECONDS, self._ask_again).start()
            raise _AbandonedError

    def _ask_again(self) -> None:
        if self._abandons:
            _thread.interrupt_main(signal.Signals(self.signal))


def as_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
