"""Wherever in a step a signal lands, the loop gets control back and so can save."""

import signal
import time
import weakref

import pytest

from dlmjax.training.stopping import Stop


def terminate():
    signal.raise_signal(signal.SIGTERM)


def inside_a_library_that_wraps_errors():
    try:
        terminate()
    except BaseException:
        raise ValueError("Equality of global cache key led to an exception") from None


def inside_a_finaliser():
    weakref.finalize(Stop(), terminate)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("ask", [terminate, inside_a_library_that_wraps_errors, inside_a_finaliser])
def test_the_work_is_given_up(ask):
    def work():
        ask()
        for _ in range(6000):
            time.sleep(0.01)
        pytest.fail("the work went on")

    stop = Stop()
    with stop.listening():
        assert stop.unless_asked(work) is None
        terminate()  # a second signal must not cut the save short
    assert stop.signal == signal.SIGTERM


def test_an_error_without_a_signal_is_raised():
    with pytest.raises(ZeroDivisionError):
        Stop().unless_asked(lambda: 1 / 0)
