"""The master's part in `meshkit trace`: it has the ranks record, compares their clocks, and passes their calls on.

A rank reads its clock between the master's question and the arrival of the answer. So each reading bounds the offset
between the two clocks from both sides, and the tightest bounds of several readings count. Clocks drift, so they are
compared at both ends of the trace. The error that remains is half the round trip to the master.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable

from meshkit.master.member import Member
from meshkit.master.state_machine import Master
from meshkit.protocol import LONGEST_TRACE, MOST_TRACED_CALLS
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

# The most calls in a trace, of all ranks together.
_MOST_CALLS = 2_000_000
# A clock is read until it is known this well, but only so often, and on few ranks at once, since they delay each other.
_GOOD_ENOUGH = 0.00025
_MOST_READINGS = 40
_READ_AT_ONCE = 4
# Clocks are read best while a rank records, so the second comparison is to end this long before that does.
_LAST_MOMENT = 0.2
# A rank that takes longer to answer is frozen, or holds the GIL.
_ANSWER_TIME = 3.0
# A rank goes on recording for so long after its time is up, in case the order to stop is merely late.
_OVERTIME = 30.0
_SILENT = "it did not answer: it holds the GIL in native code, or is frozen"

# What a trace has yet to pass on to the command. None ends it.
_Parts = asyncio.Queue[pb.TracePart | None]


class _TracedRank:
    """One rank in a trace that is under way."""

    def __init__(self, member: Member, connection: int) -> None:
        self.member = member
        self.connection = connection
        # Its answers, each with the master's time as it came. None says that there will be no more.
        self.clocks: asyncio.Queue[tuple[float, float] | None] = asyncio.Queue()
        # Every order is answered with the clock. This counts the answers that have yet to be taken.
        self.unanswered = 0
        self.is_connected = True
        self.has_ended = asyncio.Event()


class TraceCollector:
    """Serves the requests for traces."""

    def __init__(self, master: Master, send: Callable[[int, pb.ToRank], None]) -> None:
        """`send` writes a message to a connection."""
        self._master = master
        self._send = send
        # By connection, with the queue of what its trace is to pass on.
        self._ranks: dict[int, tuple[_TracedRank, _Parts]] = {}

    def receive(self, connection: int, part: pb.TracePart) -> None:
        if connection not in self._ranks:
            return
        rank, parts = self._ranks[connection]
        if part.HasField("clock"):
            rank.clocks.put_nowait((part.clock, time.monotonic()))
        elif not rank.has_ended.is_set():
            parts.put_nowait(pb.TracePart(rank=rank.member.rank, calls=part.calls, note=part.note))
            if part.is_last:
                rank.has_ended.set()

    def dropped(self, connection: int) -> None:
        if connection in self._ranks:
            self.receive(connection, pb.TracePart(is_last=True, note="its connection ended during the trace"))
            rank, _ = self._ranks[connection]
            rank.is_connected = False
            rank.clocks.put_nowait(None)

    async def answer(self, request: pb.TraceRequest, write: Callable[[pb.ToRank], Awaitable[None]]) -> None:
        """Records one trace, and writes its parts as they come."""
        job = next((job for job in self._master.jobs if job.id == request.id), None)
        members = [member for member in job.listed if not member.departure] if job else []
        ranks = [_TracedRank(member, member.connection) for member in members if member.connection is not None]
        reason = ""
        if not 0 < request.seconds <= LONGEST_TRACE:
            reason = f"a trace lasts for at most {LONGEST_TRACE:g} s"
        elif job is None or not ranks:
            reason = "the job has just ended"
        elif any(rank.connection in self._ranks for rank in ranks):
            reason = f"job '{printable(job.job)}' is being traced already. Try again when that has ended"
        if reason:
            await write(pb.ToRank(refusal=pb.Refusal(reason=reason)))
            return
        parts: _Parts = asyncio.Queue()
        for member in members:
            note = "it is not connected to the master" if member.connection is None else ""
            parts.put_nowait(pb.TracePart(rank=member.rank, process=member.process, note=note))
        self._ranks.update({rank.connection: (rank, parts) for rank in ranks})
        recording = asyncio.create_task(self._record(ranks, request.seconds, parts))
        recording.add_done_callback(lambda _: parts.put_nowait(None))
        try:
            while (part := await parts.get()) is not None:
                await write(pb.ToRank(trace_part=part))
            await recording
        finally:
            recording.cancel()
            for rank in ranks:
                del self._ranks[rank.connection]
                if not rank.has_ended.is_set():
                    self._order(rank, pb.TraceOrder(kind=pb.TraceOrder.STOP))

    async def _record(self, ranks: list[_TracedRank], seconds: float, parts: _Parts) -> None:
        most_calls = min(MOST_TRACED_CALLS, _MOST_CALLS // len(ranks))
        for rank in ranks:
            order = pb.TraceOrder(kind=pb.TraceOrder.START, seconds=seconds + _OVERTIME, most_calls=most_calls)
            self._order(rank, order)
        stop_at = time.monotonic() + seconds

        async def compare_at_both_ends() -> None:
            took = await self._compare_clocks(ranks, parts)
            pause = stop_at - time.monotonic() - 2 * took - _LAST_MOMENT
            if pause > 0:
                await _await_ends(ranks, pause)
                await self._compare_clocks([rank for rank in ranks if not rank.has_ended.is_set()], parts)

        async def stop() -> None:
            await _await_ends(ranks, seconds)
            for rank in ranks:
                self._order(rank, pb.TraceOrder(kind=pb.TraceOrder.STOP))
            await _await_ends(ranks, _ANSWER_TIME + 0.01 * len(ranks))

        await asyncio.gather(compare_at_both_ends(), stop())
        for rank in ranks:
            self.receive(rank.connection, pb.TracePart(is_last=True, note=_SILENT))

    async def _compare_clocks(self, ranks: list[_TracedRank], parts: _Parts) -> float:
        """Adds each rank's offset to the trace. Returns the seconds that this has taken for those that answer."""
        turns = asyncio.Semaphore(_READ_AT_ONCE)
        took = 0.0

        async def compare(rank: _TracedRank) -> None:
            nonlocal took
            # A silent rank must take no turn from the others.
            offset = await self._read_clock(rank, None)
            async with turns:
                started = time.monotonic()
                for _ in range(_MOST_READINGS):
                    if offset is None or offset.error <= _GOOD_ENOUGH:
                        break
                    better = await self._read_clock(rank, offset)
                    if better is None:
                        break
                    offset = better
                took += (time.monotonic() - started) / min(_READ_AT_ONCE, len(ranks))
            if offset is not None:
                parts.put_nowait(pb.TracePart(rank=rank.member.rank, offset=offset))

        await asyncio.gather(*map(compare, ranks))
        return took

    async def _read_clock(self, rank: _TracedRank, known: pb.TracePart.Offset | None) -> pb.TracePart.Offset | None:
        """Reads a rank's clock once, and returns the offset that narrows what is `known`. None if it is silent."""
        asked_at = time.monotonic()
        self._order(rank, pb.TraceOrder(kind=pb.TraceOrder.READ_CLOCK))
        answer = None
        while rank.unanswered:  # the last answer is to this question
            try:
                answer = await asyncio.wait_for(rank.clocks.get(), _ANSWER_TIME) if rank.is_connected else None
            except asyncio.TimeoutError:
                return None
            if answer is None:
                return None
            rank.unanswered -= 1
        assert answer is not None
        clock, answered_at = answer
        least = max(asked_at - clock, known.offset - known.error if known else -math.inf)
        most = min(answered_at - clock, known.offset + known.error if known else math.inf)
        return pb.TracePart.Offset(at=clock, offset=(least + most) / 2, error=abs(most - least) / 2)

    def _order(self, rank: _TracedRank, order: pb.TraceOrder) -> None:
        rank.unanswered += 1
        self._send(rank.connection, pb.ToRank(trace_order=order))


async def _await_ends(ranks: list[_TracedRank], seconds: float) -> None:
    """Waits until all have sent their last part, but for at most that long."""
    deadline = time.monotonic() + seconds
    for rank in ranks:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(rank.has_ended.wait(), max(deadline - time.monotonic(), 0))
