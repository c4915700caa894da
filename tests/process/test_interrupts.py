"""Which exceptions count as a signal handler's."""

import functools
import signal
import sys

import pytest

from meshkit.process import interrupts


@pytest.fixture(autouse=True)
def no_handler_is_left(monkeypatch):
    monkeypatch.setattr(interrupts, "_handlers_code", {})
    monkeypatch.setattr(interrupts, "_last_handlers", [])
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


def raised_by(function, *arguments):
    with pytest.raises(TimeoutError) as raised:
        function(*arguments)
    return raised.value


def time_out(*_):
    raise TimeoutError


class Watchdog:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError

    def bark(self, *_):
        raise TimeoutError


@pytest.mark.parametrize("handler", [time_out, functools.partial(time_out, 1), Watchdog(), Watchdog().bark])
def test_any_kind_of_handler_is_known(handler):
    signal.signal(signal.SIGUSR1, handler)
    assert interrupts.is_interrupt(raised_by(signal.raise_signal, signal.SIGUSR1))


def test_a_handler_that_removes_itself_is_known_once_it_has_been_seen():
    def once(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        raise TimeoutError

    signal.signal(signal.SIGUSR1, once)
    interrupts.remember_handlers()
    assert interrupts.is_interrupt(raised_by(signal.raise_signal, signal.SIGUSR1))


def test_a_function_that_is_given_its_callers_frame_is_no_handler():
    assert not interrupts.is_interrupt(raised_by(lambda: time_out(signal.SIGUSR1, sys._getframe())))
