"""What a call's steps may know of their group: its links, its layout, its limits and its state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from meshkit.core.topology import Exchange, Topology
from meshkit.core.waiting import WaitPolicy
from meshkit.settings import Settings
from meshkit.transport.channel import Channel
from meshkit.transport.slots import SharedSlots
from meshkit.values.arithmetic import RANK_ORDER, ReductionOrder

if TYPE_CHECKING:
    from meshkit.algorithms.tuning import Tuning
    from meshkit.core.call import Call
    from meshkit.core.group_state import GroupState


class Turns(Protocol):
    """Hands out the turn on a group's links. It is behind `Call.try_open` and `Call.complete`."""

    def begin(self, call: Call) -> bool: ...
    def complete(self, call: Call) -> None: ...


class Rounds:
    """What a group's opening rounds keep from call to call."""

    def __init__(self, topology: Topology, exchanges: Sequence[Exchange], slots: Channel | None) -> None:
        """With a channel for `slots`, the group's first collective tries to set up shared slots."""
        self.exchanges = exchanges
        # The channel, until that has been tried.
        self.slots = slots
        self.wants_slots = slots is not None
        self.shared_slots: SharedSlots | None = None
        # The order of every small reduction, whatever its path: the one in which a round can combine the parts.
        self.order = RANK_ORDER
        if not self.wants_slots and topology.size > 1:
            is_by_rank = topology.merge_order == RANK_ORDER.pairs_of(topology.size)
            self.order = ReductionOrder(() if is_by_rank else topology.merge_order, unifies_nans=True)
        # The longest round trip of the group's links, once the ranks have had a reason to compare theirs.
        self.round_trip: float | None = None
        # These two belong to `collectives/plans.py`: its plans, and the memory in which they find a round's data.
        self.plans: dict[Hashable, Any] = {}
        self.scratch = memoryview(bytearray())

    def forget(self) -> None:
        """Lets go of the shared memory, and of the plans that have views of it."""
        self.shared_slots = None
        self.plans.clear()


@dataclasses.dataclass(frozen=True, slots=True)
class Scope:
    """What the calls on one channel of a group share."""

    turns: Turns
    state: GroupState
    policy: WaitPolicy
    topology: Topology
    tuning: Tuning
    settings: Settings
    channel: Channel
    rounds: Rounds
    # An upper bound on the size of a frame of the opening round.
    largest_frame: int
    # Is given the others' proposals to use NCCL, in a call in which this rank made none.
    on_proposals: Callable[[Call, Sequence[Any]], None]
