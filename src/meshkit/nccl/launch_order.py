"""One order for the NCCL work of all groups on a GPU, which all ranks share. It does no I/O.

NCCL's kernels wait for their peers, so two ranks that launch two calls in opposite orders deadlock. The order in
which a rank submits its calls cannot serve, since calls of different groups may come in any order. Instead
(Skeen's algorithm):

1. Once all ranks are in a call, each *proposes* a stamp above every stamp that has been settled on its GPU.
2. The call *settles* on the highest proposal.
3. It is launched when no other call on the GPU has a lower stamp, proposed or settled.

A proposal holds up later calls, so it must not wait for a rank that has yet to come. But a group that has the GPU to
itself holds up nobody. It proposes *early*, in the opening round, which saves a round. A second group joins only
while no early proposal stands.

Threads share this without a lock: each group writes only its own `LaunchOrder`, before it reads the others'.
"""

from __future__ import annotations

import contextlib
from typing import Any


class _Gpu:
    def __init__(self) -> None:
        self.places: list[LaunchOrder] = []
        # The stream of the last launch, and the event that follows it there.
        self.last: tuple[int, Any] | None = None


_gpus: dict[int, _Gpu] = {}


class LaunchOrder:
    """A group's place in a GPU's order. One call of the group at a time is on its way to a launch."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self._shared = gpu, _gpus.setdefault(gpu, _Gpu())
        # Decides between equal stamps. It must be the same on all ranks.
        self.name = b""
        self._stamp: float | None = None
        self._settled = 0.0
        self._is_early = False
        self._shared.places.append(self)

    def may_join(self) -> bool:
        return not any(place._is_early for place in self._shared.places.copy())

    def propose_early(self) -> float:
        """Zero is no proposal."""
        self._is_early = True
        if len(self._shared.places) > 1:
            self._is_early = False
            return 0.0
        self._stamp = self._settled + 1
        return self._stamp

    def propose(self) -> float:
        self._stamp = 0.0  # holds up the others while the settled stamps are read
        self._is_early = False
        self._stamp = max([place._settled for place in self._shared.places.copy()], default=0.0) + 1
        return self._stamp

    def settle(self, stamp: float) -> bool:
        """Returns whether it is the call's turn."""
        self._stamp = self._settled = stamp
        self._is_early = False
        return len(self._shared.places) == 1 or self.has_turn()

    def has_turn(self) -> bool:
        for place in self._shared.places.copy():
            if (stamp := place._stamp) is not None and (stamp, place.name) < (self._settled, self.name):
                return False
        return True

    def follow(self, stream: Any) -> None:
        """A GPU keeps the order of launches only within a stream."""
        if (last := self._shared.last) and last[0] != stream.cuda_stream and not last[1].query():
            stream.wait_event(last[1])

    def pass_turn(self, stream: Any, done: Any) -> None:
        self._shared.last = (stream.cuda_stream, done)
        self._stamp = None

    def withdraw(self) -> None:
        self._stamp, self._is_early = None, False

    def leave(self) -> None:
        self.withdraw()
        with contextlib.suppress(ValueError):
            self._shared.places.remove(self)
