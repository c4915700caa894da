"""The exceptions and checks with which a value, or a part that has been received, is refused."""

from __future__ import annotations

from typing import Any

MAX_NESTING = 100


class UnsupportedValueError(Exception):
    """A value that cannot travel without pickle. The message says what it is."""


class RefusalError(Exception):
    """Collects the path to the offending value on its way up."""

    def __init__(self, reason: str, pickle_helps: bool = True) -> None:
        self.reason, self.pickle_helps = reason, pickle_helps
        self.path: list[str] = []


class NoSkeletonError(ValueError):
    """A value that cannot be built around stand-ins for its memory. Every receiver finds the same."""


def exactly(kind: type, part: Any) -> Any:
    """Keeps a constructor from a received part that would make it allocate without bound, such as a huge range."""
    if type(part) is not kind:
        raise ValueError(f"expected {kind.__name__}, not {type(part).__name__}")
    return part
