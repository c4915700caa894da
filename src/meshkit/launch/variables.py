"""Reads launchers' variables, and finds out how far up the tree of processes they were set."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from meshkit import settings as parsers
from meshkit.process import procfs

T = TypeVar("T")


def variable(name: str, parse: Callable[[str], T]) -> T | None:
    """Returns a variable's parsed value, or None if it is unset or blank. A bad value raises ConfigError."""
    value = os.environ.get(name)
    return parsers.read(name, value, parse) if parsers.tidy(value) else None


def text(*names: str) -> str | None:
    """Returns the value of the first of these variables that is set."""
    return next(filter(None, (variable(name, str) for name in names)), None)


def rank_in(name: str) -> int | None:
    """Returns the rank that a variable holds, if it holds one."""
    number = variable(name, parsers.integer(-1, parsers.MAX_WORLD_SIZE))
    return None if number == -1 else number  # many scripts write -1 for "not distributed"


def count_in(name: str) -> int | None:
    """Returns the number of ranks that a variable holds, if it is set."""
    return variable(name, parsers.rank_count)


def generations(names: Iterable[str]) -> int:
    """Returns how many processes in a row, from this one up, were started with these variables as they are now.

    An inner launcher's have been through fewer than an outer one's, and the script's own through none.
    """
    values = {name: os.environ[name] for name in names if name in os.environ}
    environments = procfs.initial_environments()
    return len(list(itertools.takewhile(lambda started: values.items() <= started.items(), environments)))
