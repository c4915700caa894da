"""Errors that are both of meshkit's classes and of Horovod's, so that a script can catch them as either."""

from __future__ import annotations

from collections.abc import Sequence
from types import TracebackType

import meshkit
from meshkit import internal

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt"]


class HorovodInternalError(meshkit.MeshError):
    """A collective has failed, and not for a bad argument."""


class HostsUpdatedInterrupt(RuntimeError):
    """The members have changed. `hvd.elastic.run` catches it, and calls its function again."""


class MismatchError(meshkit.MismatchError, HorovodInternalError):
    pass


class PeerLostError(meshkit.PeerLostError, HorovodInternalError):
    pass


class PayloadError(meshkit.PayloadError, HorovodInternalError):
    pass


class MeshTimeoutError(meshkit.MeshTimeoutError, HorovodInternalError):
    pass


class UsageError(meshkit.ConfigError, ValueError):
    """A bad argument."""


class OrderError(UsageError, AssertionError):
    """An optimizer's methods are called in the wrong order."""


class UnsupportedError(UsageError, NotImplementedError):
    """A use that is left out."""


class SplitsError(meshkit.PayloadError, ValueError):
    """Some rank's rows cannot be divided as it asks."""


_COUNTERPARTS: dict[object, type[meshkit.MeshError]] = {
    meshkit.MeshError: HorovodInternalError,
    meshkit.MismatchError: MismatchError,
    meshkit.PeerLostError: PeerLostError,
    meshkit.PayloadError: PayloadError,
    meshkit.MeshTimeoutError: MeshTimeoutError,
    meshkit.ConfigError: UsageError,
}


class HorovodErrors:
    """A context manager for every call into the core.

    It gives errors Horovod's classes, and the line at which it was made. A traceback lacks that line if the call was
    async, or part of a graph.
    """

    def __init__(self) -> None:
        self._site = internal.call_site()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if kind in _COUNTERPARTS:
            assert isinstance(error, meshkit.MeshError)
            raise self.located(_COUNTERPARTS[kind], str(error), error.ranks) from error.__cause__

    def located(self, kind: type[meshkit.MeshError], message: str, ranks: Sequence[int]) -> meshkit.MeshError:
        """Returns an error of the given class that names the call's line."""
        return kind(f"{message}\nThis rank's call is at {self._site}", ranks)
