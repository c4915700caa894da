"""Every error that meshkit raises. Code decides by an error's class and fields, and never by its message."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TypeVar

E = TypeVar("E", bound="MeshError")


class MeshError(RuntimeError):
    """The base of meshkit's errors. `ranks` lists the ranks at fault, where known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)

    def reworded(self: E, message: str) -> E:
        """Returns a new error with this one's class and fields."""
        twin = copy.copy(self)
        twin.args = (message,)
        return twin


class ConfigError(MeshError):
    """A setting, an argument or the launcher's environment is wrong."""


class JoinError(MeshError):
    """The job could not be formed, or the master refused this rank."""


class PayloadError(MeshError):
    """A value cannot be sent, rebuilt or reduced."""


class OutOfDataError(PayloadError):
    """A rank in Horovod's `join()` has no value for the call. Its peers then describe the call to it."""


class MismatchError(MeshError):
    """The ranks disagree about a call."""


class PeerLostError(MeshError):
    """A rank that this call needs has died, frozen, left or given up."""

    # Whether the peer had closed the group or ended in good order, so that nothing failed before this call.
    peer_has_finished = False


class MeshTimeoutError(MeshError, TimeoutError):
    """A deadline set with `timeout` or `join_timeout` has passed."""
