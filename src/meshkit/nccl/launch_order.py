"""Gives the NCCL calls of all groups on a GPU one launch order, which all ranks share. It does no I/O.

NCCL's kernels wait for their peers, so two ranks that launch two calls in opposite orders deadlock. The order in which
a rank submits its calls cannot serve, since calls of different groups may come in any order. So the ranks agree on a
timestamp, or *stamp*, for each call, by Skeen's algorithm:

1. Once all ranks are in a call, each *proposes* a stamp above every stamp that has been settled on its GPU.
2. The call *settles* on the highest proposed stamp.
3. It is launched when no other call on the GPU has a lower stamp, proposed or settled.

A proposed stamp holds up later calls, so it must not wait for a rank that has yet to come. But a group that has the GPU
to itself holds up nobody. It proposes *early*, in the opening round, which saves a round. A second group joins only
while no early stamp stands.

Threads share this without a lock: each group writes only its own `LaunchOrder`, and does so before it reads the
others'.
"""

from __future__ import annotations

import contextlib
from typing import Any


class _GpuLaunches:
    """What the groups on one GPU share."""

    def __init__(self) -> None:
        self.groups: list[LaunchOrder] = []
        # The stream of the last launch, and the event that follows it there.
        self.last: tuple[int, Any] | None = None


_gpus: dict[int, _GpuLaunches] = {}


class LaunchOrder:
    """One group's part in a GPU's launch order. One call of the group at a time is on its way to a launch."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self._shared = _gpus.setdefault(gpu, _GpuLaunches())
        # Decides between equal stamps. It must be the same on all ranks.
        self.name = b""
        # That of the call that is on its way, if there is one.
        self._stamp: float | None = None
        self._settled = 0.0
        self._is_early = False
        self._shared.groups.append(self)

    def may_join(self) -> bool:
        """Returns whether a new group may begin to use the GPU."""
        return not any(group._is_early for group in self._shared.groups.copy())

    def propose_early(self) -> float:
        """Returns a stamp for the opening round, or zero if the group does not have the GPU to itself."""
        self._is_early = True
        if len(self._shared.groups) > 1:
            self._is_early = False
            return 0.0
        self._stamp = self._settled + 1
        return self._stamp

    def propose(self) -> float:
        """Returns a stamp for a call that all ranks are in."""
        self._stamp = 0.0  # holds up the others while the settled stamps are read
        self._is_early = False
        self._stamp = max([group._settled for group in self._shared.groups.copy()], default=0.0) + 1
        return self._stamp

    def settle(self, stamp: float) -> bool:
        """Gives the call its final stamp, and returns whether it may be launched at once."""
        self._stamp = self._settled = stamp
        self._is_early = False
        return len(self._shared.groups) == 1 or self.has_turn()

    def has_turn(self) -> bool:
        """Returns whether the settled call may be launched."""
        for group in self._shared.groups.copy():
            stamp = group._stamp  # read once, since another thread writes it
            if stamp is not None and (stamp, group.name) < (self._settled, self.name):
                return False
        return True

    def follow(self, stream: Any) -> None:
        """Makes a stream wait for the GPU's last launch. A GPU keeps the order of launches only within a stream."""
        last = self._shared.last
        if last is None:
            return
        last_stream, done = last
        if last_stream != stream.cuda_stream and not done.query():
            stream.wait_event(done)

    def pass_turn(self, stream: Any, done: Any) -> None:
        """Lets the next call be launched. `done` is the event that follows this one's kernels."""
        self._shared.last = (stream.cuda_stream, done)
        self._stamp = None

    def withdraw(self) -> None:
        """Takes back the stamp of a call that will not be launched."""
        self._stamp = None
        self._is_early = False

    def leave(self) -> None:
        self.withdraw()
        with contextlib.suppress(ValueError):
            self._shared.groups.remove(self)
