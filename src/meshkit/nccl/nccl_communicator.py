"""A call's course on NCCL, once the ranks have agreed to make it there: its turn, its launch, and its closing round.

Nothing here blocks inside NCCL. A call polls, under the watchdog like any other wait, and aborts the communicator if
it ends badly.

A kernel that has ended proves nothing. When one rank aborts, its kernels stop copying but go on signalling, so its
peers' kernels end with garbage, and NCCL reports no error. So a call ends with a *closing round* on the host, in which
each rank says that its kernels have ended and that it has not aborted. After that round no rank holds data that
another still needs, and each may exit at once.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from meshkit.algorithms.executor import garbled
from meshkit.algorithms.frames import exchange
from meshkit.collectives.opening import open_call
from meshkit.core.call import OPEN, Call, Scope, Steps
from meshkit.errors import MeshError
from meshkit.nccl.binding import NcclError, Operation
from meshkit.nccl.cuda_streams import current_stream, stream_of
from meshkit.nccl.handle import NcclHandle
from meshkit.nccl.launch_order import LaunchOrder
from meshkit.nccl.nccl_watchdog import NcclWatchdog
from meshkit.process import interrupts
from meshkit.text import printable
from meshkit.transport.link import Waitable
from meshkit.values import staging

# NCCL's own thread takes about this long to launch, which is less than a sleep does.
_LAUNCH_TIME = 200e-6
# A wait sleeps for this share of its length so far, within these bounds.
_OVERSLEEP, _SHORTEST_SLEEP, _LONGEST_SLEEP = 1 / 32, 20e-6, 0.002
# NCCL often sees a peer's death first, as an error of its own. The verdict names the real cause.
_VERDICT_TIME = 2.0
_CLOSING_FRAME = struct.Struct("<Q?")  # the call's number, and whether some rank has begun a later call


class NcclWork(NamedTuple):
    """What a call has NCCL do."""

    operations: Sequence[Operation]
    # The tensors that those read and write, which must live until the work is done.
    kept: Sequence[Any] = ()
    # Queues what is to follow them on the stream, and returns the call's results.
    finish: Callable[[], list[Any]] | None = None


class NcclCommunicator:
    def __init__(self, handle: NcclHandle, place: LaunchOrder, unique_id: bytes, closing: Scope) -> None:
        self.gpu, self.place, self._handle, self._closing = place.gpu, place, handle, closing
        self._unique_id: bytes | None = unique_id
        self._state = closing.queue.state
        self._watchdog = NcclWatchdog(handle, place, closing.queue)
        place.name = unique_id

    def close(self, wait: bool) -> None:
        self._watchdog.end(self._state.was_broken or bool(self._watchdog.calls), wait)

    def run(self, call: Call, stamps: Sequence[float], work: NcclWork | Callable[[], NcclWork]) -> Steps[list[Any]]:
        """Completes the call. `stamps` are the ranks' early proposals. A function may queue kernels of its own."""
        handle, place, state = self._handle, self.place, self._state
        opened = call.number
        try:
            self._watchdog.calls.append(call)
            state.move_to_launches(call)
            try:
                if not (stamps and all(stamps)):
                    stamps = yield from open_call(call, "order", place.propose())
                if not place.settle(max(stamps)):
                    yield from _wait(call, place.has_turn)
                if unique_id := self._unique_id:
                    self._unique_id = None
                    handle.start(unique_id, call.topology.rank, call.topology.size)
                    yield from _wait(call, handle.is_idle)

                stream = call.streams[self.gpu] if call.streams else current_stream(self.gpu)
                if not isinstance(work, NcclWork):
                    with stream_of(call):
                        work = work()
                place.follow(stream)
                # Until NCCL is idle its kernels may not be on the stream, and what follows would come before them.
                if work.operations and not handle.launch(work.operations, stream.cuda_stream):
                    until = time.perf_counter() + _LAUNCH_TIME
                    while not handle.is_idle():
                        if time.perf_counter() > until:
                            yield from _wait(call, handle.is_idle)
                        else:
                            os.sched_yield()  # that thread may need this core
                results = []
                if work.finish:
                    with stream_of(call):
                        results = work.finish()
                done = stream.record_event()
                place.pass_turn(stream, done)

                call.scope, call.in_flight = self._closing, True
                if call.may_overlap:
                    yield ()  # the worker goes on with it once the calls before it have closed
                if not staging.has_come(done):
                    yield from _wait(call, lambda: self._has_ended(done))
                # A rank that has launched a later call may abort that, and so spoil this one on a slower rank, after
                # it has said that all is well. A second round has each say so once all kernels have ended.
                is_overlapped = state.opened[state.collectives] > opened
                for _ in range(2):
                    handle.is_idle()
                    for target, source, _count in call.topology.doubling_steps:
                        own = _CLOSING_FRAME.pack(call.number, is_overlapped)
                        frame = exchange(call, target, own, source, len(own))
                        if not isinstance(frame, bytes):
                            frame = yield from frame
                        if frame != own:
                            if frame[:-1] != own[:-1]:
                                raise garbled(source, f"its frame does not close call {call.number}")
                            is_overlapped = True
                    if not is_overlapped:
                        break
            except NcclError as error:
                yield from self._fail(call, error)
            call.complete()
            return results
        except BaseException as error:
            if call.phase is OPEN:
                self._give_up(call, error)
            raise
        finally:
            if call in self._watchdog.calls:
                self._watchdog.calls.remove(call)

    def _has_ended(self, done: Any) -> bool:
        self._handle.is_idle()  # raises what NCCL has met meanwhile
        return staging.has_come(done)

    def _fail(self, call: Call, error: NcclError) -> Steps[None]:
        self._handle.condemn(error)
        self._watchdog.end(abort=True, wait=False)
        until = time.monotonic() + _VERDICT_TIME
        yield from _wait(call, lambda: time.monotonic() > until)
        raise explain(error, call.topology.rank) from None

    def _give_up(self, call: Call, error: BaseException) -> None:
        # The peers are told first, since an abort may wait for theirs.
        if not isinstance(error, GeneratorExit):
            (self._state.interrupt if interrupts.is_interrupt(error) else self._state.fail)(call, error)
        self.place.withdraw()
        self._watchdog.end(abort=True, wait=True)


class _Polled(Waitable):
    """A condition whose coming wakes nobody."""

    worth_polling = True

    def __init__(self, holds: Callable[[], bool], peer: int) -> None:
        super().__init__(peer)
        self._holds, self._since = holds, time.monotonic()

    def ready(self) -> bool:
        with interrupts.suppress(NcclError, RuntimeError):  # the call meets it again
            return self._holds()
        return True

    def before_sleep(self) -> float:
        return min(max(_SHORTEST_SLEEP, _OVERSLEEP * (time.monotonic() - self._since)), _LONGEST_SLEEP)


def _wait(call: Call, holds: Callable[[], bool]) -> Steps[None]:
    awaited = (_Polled(holds, call.scope.channel.members[call.topology.previous]),)
    while not holds():
        yield awaited


def explain(error: NcclError, rank: int) -> MeshError:
    return MeshError(
        f"NCCL failed on rank {rank}: {printable(str(error))}. "
        "NCCL_DEBUG=WARN makes it say more, and MESHKIT_NCCL=off does without it",
        [rank],
    )
