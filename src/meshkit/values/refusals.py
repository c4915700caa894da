"""The exceptions and checks with which a value, or a part that has been received, is refused."""

from __future__ import annotations

from typing import Any

MAX_NESTING = 100


class UnsupportedValueError(Exception):
    """Raised for a value that cannot travel without pickle. The message says what it is, as in "a generator"."""


class RefusalError(Exception):
    """Raised for a part of a value that cannot be sent. Each container that it passes adds its step to `path`."""

    def __init__(self, reason: str, pickle_helps: bool = True) -> None:
        self.reason, self.pickle_helps = reason, pickle_helps
        self.path: list[str] = []


class NoSkeletonError(ValueError):
    """Raised for a value that cannot be built around placeholders. Every receiver finds the same."""


def exactly(kind: type, part: Any) -> Any:
    """Returns a received part if it has exactly this type, and otherwise raises ValueError.

    That keeps a constructor from a part that would make it allocate without bound, such as a huge range.
    """
    if type(part) is not kind:
        raise ValueError(f"expected {kind.__name__}, not {type(part).__name__}")
    return part
