"""The wording that errors, warnings and status share, and the schedule of repeated warnings.

Any text that comes from a user or from another process passes through `printable`.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable, Iterable
from typing import TypeVar

from meshkit.errors import MeshError
from meshkit.process.interrupts import reraise_interrupt

Key = TypeVar("Key", bound=Hashable)

_MOST_RUNS = 8
_MOST_LINES = 8


def printable(text: str, limit: int = 1000) -> str:
    """Returns the text as one bounded line, in which no character can steer a terminal or forge a log entry."""
    if len(text) > limit:
        text = text[:limit] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """As `printable`, but keeps line breaks. It is for meshkit's own texts, whose parts are already escaped."""
    return "\n".join(printable(line, 4000) for line in text.split("\n"))


def describe_exception(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception as failure:
        reraise_interrupt(failure)
        message = ""
    if isinstance(error, MeshError):  # the line breaks in these are meshkit's own, and no text to be shown
        message = " ".join(map(str.strip, message.split("\n")))
    return printable(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def describe_ending(error: BaseException) -> str:
    """Returns a phrase such as "raised ValueError", to follow the name of the rank that the exception has ended."""
    if isinstance(error, SystemExit):
        return f"exited with {printable(repr(error.code))}"
    return f"raised {describe_exception(error)}"


def describe_call(verb: str, tag: object) -> str:
    """Returns a call as messages show it, such as `all_reduce('loss')`."""
    verb = printable(verb, 40)
    return f"{verb}('{printable(tag, 100)}')" if tag and isinstance(tag, str) else f"{verb}()"


def runs(ranks: Iterable[int]) -> list[range]:
    """Returns the ranks as sorted ranges of consecutive numbers."""
    found: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if found and found[-1][1] == rank:
            found[-1][1] += 1
        else:
            found.append([rank, rank + 1])
    return [range(*bounds) for bounds in found]


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns 'rank 3' or 'ranks 0-5, 7', cut short where the list is long."""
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
    """Returns the ranks outside the largest group, which must come first. If no group is largest, returns all."""
    tie = len(groups) > 1 and len(groups[0]) == len(groups[1])
    return [rank for ranks in groups[0 if tie else 1 :] for rank in ranks]


def indented(lines: list[str]) -> str:
    """Returns the lines indented, to follow a heading, and cut short where there are many."""
    more = len(lines) - _MOST_LINES
    shown = lines[:_MOST_LINES]
    if more > 0:
        shown.append(f"and {more} more")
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


def next_warning_after(waited: float, interval: float = 0.0) -> float:
    """Returns the age at which a wait is warned of next, if the last warning came when it was `waited` seconds old."""
    return max(2 * waited, interval)


class WarningSchedule:
    """The times at which to warn of one wait: after `interval` seconds, and then each time that its age has doubled."""

    def __init__(self, interval: float, first: float = math.inf) -> None:
        """`first` adds one warning at that age, if it is earlier than `interval`."""
        self._interval = interval
        self.next_at = min(first, interval)

    def is_due(self, waited: float) -> bool:
        """Whether to warn now, of a wait of that age. If so, the schedule moves on to the next warning."""
        if waited < self.next_at:
            return False
        self.next_at = next_warning_after(waited, self._interval)
        return True


def with_article(noun: str) -> str:
    """Returns a type's name behind "a" or "an". A leading U is taken to sound as in uint8."""
    return f"{'an' if noun.lower().startswith(tuple('aeio')) else 'a'} {noun}"
