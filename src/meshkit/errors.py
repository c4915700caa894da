"""Every error that meshkit raises."""

from __future__ import annotations

from collections.abc import Iterable


class MeshError(RuntimeError):
    """Base of meshkit's errors. `ranks` lists the ranks at fault, where known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class ConfigError(MeshError):
    """A setting, an argument or the launcher's environment is wrong."""


class JoinError(MeshError):
    """The job could not be formed, or the master refused this rank."""


class PayloadError(MeshError):
    """A value cannot be sent, rebuilt or reduced."""


class MismatchError(MeshError):
    """The ranks disagree about a call."""


class PeerLostError(MeshError):
    """A rank that this call needs has died, frozen, left or given up."""


class MeshTimeoutError(MeshError, TimeoutError):
    """A deadline set with `timeout` or `join_timeout` has passed."""
