"""Ctrl-C that always ends the command.

Python drops a KeyboardInterrupt raised in a finaliser or a garbage collector's callback, and
libraries catch it or turn it into another error while they import.
"""

import _thread
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

_REPEAT_SECONDS = 0.2


@contextlib.contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """After Ctrl-C, raise it again until the block is left, and then exit with status 130."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # such as in a background job, which ignores Ctrl-C
        return
    pressed = is_repeat = leaving = False
    left = threading.Event()

    def repeat() -> None:
        nonlocal is_repeat
        while not left.wait(_REPEAT_SECONDS):
            is_repeat = True
            _thread.interrupt_main()

    def interrupt(number: int, frame: object) -> None:
        nonlocal pressed, is_repeat
        if not pressed:
            pressed = True
            sys.unraisablehook = lambda _: None  # each dropped one would print a traceback
            threading.Thread(target=repeat, daemon=True).start()
        was_repeat, is_repeat = is_repeat, False
        # A repeat must not cut short the saving that the first one started.
        if not leaving and not (was_repeat and _is_unwinding()):
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        leaving = True
        left.set()
        if pressed:
            _exit_now()
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _exit_now() -> None:
    """Skips Python's shutdown, which crashes if XLA is still compiling in another thread."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(128 + signal.SIGINT)


def _is_unwinding() -> bool:
    """Whether the main thread is in an `except`, `finally` or `__exit__` that Ctrl-C led to."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt | GeneratorExit):
        error = error.__context__
    return error is not None
