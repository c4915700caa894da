"""Each function returns or raises the way its name says, and `clean_up` must have foreseen which."""

import contextlib

import pytest

from meshkit.process.unwinding import failure_under_way


def handled(clean_up):
    try:
        raise KeyError
    except KeyError as error:
        for _ in error.args or [0]:
            clean_up()


def handled_unless(clean_up, strict=False):
    try:
        raise KeyError
    except KeyError:
        clean_up()
        if strict:
            raise


def handled_before_a_finally(clean_up):
    try:
        raise KeyError
    except KeyError:
        pass
    finally:
        clean_up()


def raised_again(clean_up):
    try:
        raise KeyError
    except KeyError:
        clean_up()
        raise


def through_a_finally(clean_up):
    try:
        raise KeyError
    finally:
        for attempt in range(1):
            try:
                clean_up() if attempt == 0 else None
            except OSError:
                break


def through_an_exit_stack(clean_up):
    with contextlib.ExitStack() as stack:
        stack.callback(clean_up)
        raise KeyError


def through_a_generators_finally(clean_up):
    @contextlib.contextmanager
    def job():
        try:
            yield
        finally:
            clean_up()

    with job():
        raise KeyError


@pytest.mark.parametrize(
    "function",
    [
        handled,
        handled_unless,
        handled_before_a_finally,
        raised_again,
        through_a_finally,
        through_an_exit_stack,
        through_a_generators_finally,
    ],
)
def test_a_failure_is_under_way_exactly_if_it_goes_on(function):
    foreseen, raised = [], None
    try:
        function(lambda: foreseen.append(failure_under_way()))
    except KeyError as error:
        raised = error
    assert foreseen == [raised]
