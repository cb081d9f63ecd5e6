"""Ctrl-C ends a command wherever it lands, and leaves it time to save."""

import contextlib
import os
import signal
import sys
import time
import weakref

import pytest

from dlmjax.cli.interrupts import exit_on_interrupt


@pytest.fixture(autouse=True)
def as_in_a_command(monkeypatch):
    monkeypatch.setattr(os, "_exit", sys.exit)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def caught_by_a_library():
    with contextlib.suppress(BaseException):
        press()


def turned_into_another_error():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None


def inside_a_finaliser():
    weakref.finalize(set(), press)


@pytest.mark.parametrize(
    "lands", [press, caught_by_a_library, turned_into_another_error, inside_a_finaliser]
)
def test_the_command_stops_and_saves(lands):
    events = []
    with pytest.raises(SystemExit, match="130"), exit_on_interrupt():
        try:
            lands()
            for _ in range(6000):
                time.sleep(0.01)
            events.append("went on")
        finally:
            time.sleep(0.45)
            events.append("saved")
    assert events == ["saved"]


def test_without_ctrl_c_errors_and_the_handler_are_left_alone():
    with pytest.raises(ZeroDivisionError), exit_on_interrupt():
        _ = 1 / 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
