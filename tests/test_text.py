"""The schedule of repeated warnings."""

import math

import pytest

from meshkit import MismatchError
from meshkit.text import WarningSchedule, describe_exception


@pytest.mark.parametrize(
    ("arguments", "times"),
    [((30,), [30, 60, 120]), ((30, 2), [2, 30, 60, 120]), ((40, 50), [40, 80, 160]), ((math.inf,), [])],
)
def test_warnings_come_at_doubling_times(arguments, times):
    schedule = WarningSchedule(*arguments)
    assert [waited for waited in range(200) if schedule.is_due(waited)] == times


def test_a_process_that_was_frozen_makes_up_for_no_warning():
    schedule = WarningSchedule(1)
    assert [schedule.is_due(waited) for waited in (100, 101, 200)] == [True, False, True]


def test_an_exception_takes_one_line_and_only_a_users_line_breaks_are_shown():
    assert describe_exception(MismatchError("they differ:\n  rank 0: a")) == "MismatchError: they differ: rank 0: a"
    assert describe_exception(ValueError("a\nb")) == "ValueError: a\\nb"
