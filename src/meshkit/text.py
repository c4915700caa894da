"""Wording shared by errors, warnings and status. Users' text passes through `printable`."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable
from typing import TypeVar

from meshkit.process.interrupts import reraise_interrupt

Key = TypeVar("Key", bound=Hashable)

_MOST_RUNS = 8
_MOST_LINES = 8


def printable(text: str, limit: int = 1000) -> str:
    """One bounded line in which no character can steer a terminal or forge a log entry."""
    if len(text) > limit:
        text = text[:limit] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """For meshkit's own reports and errors, in which the line breaks of users' text have already been escaped."""
    return "\n".join(printable(line, 4000) for line in text.split("\n"))


def describe_exception(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception as failure:
        reraise_interrupt(failure)
        message = ""
    return printable(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def describe_ending(error: BaseException) -> str:
    """Completes a sentence about the rank that the exception has ended."""
    if isinstance(error, SystemExit):
        return f"exited with {printable(repr(error.code))}"
    return f"raised {describe_exception(error)}"


def describe_call(verb: str, tag: object) -> str:
    verb = printable(verb, 40)
    return f"{verb}('{printable(tag, 100)}')" if tag and isinstance(tag, str) else f"{verb}()"


def runs(ranks: Iterable[int]) -> list[range]:
    found: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if found and found[-1][1] == rank:
            found[-1][1] += 1
        else:
            found.append([rank, rank + 1])
    return [range(*bounds) for bounds in found]


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3' or 'ranks 0-5, 7', cut short where the list is long."""
    found = runs(ranks)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in found[:_MOST_RUNS]]
    more = sum(map(len, found[_MOST_RUNS:]))
    noun = "rank" if sum(map(len, found)) == 1 else "ranks"
    return f"{noun} {', '.join(parts)}" + (f" and {more} more" if more else "")


def ranks_by(pairs: Iterable[tuple[int, Key]]) -> dict[Key, list[int]]:
    """Groups ranks with equal keys. The largest group comes first; on a tie, the earliest."""
    groups: dict[Key, list[int]] = {}
    for rank, key in pairs:
        groups.setdefault(key, []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def odd_ones(groups: list[list[int]]) -> list[int]:
    """The ranks outside the largest group, which comes first. If no group is largest, all of them."""
    tie = len(groups) > 1 and len(groups[0]) == len(groups[1])
    return [rank for ranks in groups[0 if tie else 1 :] for rank in ranks]


def indented(lines: list[str]) -> str:
    """The lines below a heading, cut short where there are many."""
    more = len(lines) - _MOST_LINES
    shown = lines[:_MOST_LINES] + ([f"and {more} more"] if more > 0 else [])
    return "".join(f"\n  {line}" for line in shown)


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def format_duration(seconds: float) -> str:
    if seconds < 0.0095:
        return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
    if seconds < 0.0995:
        return f"{seconds * 1e3:.0f} ms"
    if seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def warn(message: str) -> None:
    logging.getLogger("meshkit").warning("meshkit: %s", message)


def with_article(noun: str) -> str:
    """For the names of types, in which a U is sounded as in uint8."""
    return f"{'an' if noun.lower().startswith(tuple('aeio')) else 'a'} {noun}"
