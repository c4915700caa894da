"""Runs a call on NCCL, once the ranks have agreed to: waits for its turn, launches it, and holds its closing round.

Nothing here blocks inside NCCL. A call polls, under the client's watchdog like any other wait, and aborts the
communicator if it ends badly.

A kernel that has ended proves nothing. When one rank aborts, its kernels stop copying but go on signalling, so its
peers' kernels end with garbage, and NCCL reports no error. So a call ends with a *closing round* on the host, in which
each rank says that its kernels have ended and that it has not aborted. After that round no rank holds data that another
still needs, and each may exit at once.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from meshkit.algorithms.executor import protocol_error
from meshkit.algorithms.frames import exchange
from meshkit.collectives.opening import open_call
from meshkit.core.call import OPEN, Call, Steps
from meshkit.core.driver import WaitReporter
from meshkit.core.scope import Scope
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
# NCCL often sees a peer's death first, as an error of its own. The call waits so long for the master to name the cause.
_WAIT_FOR_CAUSE = 2.0
_CLOSING_FRAME = struct.Struct("<Q?")  # the call's number, and whether some rank has begun a later call


class NcclWork(NamedTuple):
    """What NCCL is to do for one call."""

    operations: Sequence[Operation]
    # The tensors that those read and write, which must live until the work is done.
    kept: Sequence[Any] = ()
    # Queues what is to follow them on the stream, and returns the call's results.
    finish: Callable[[], list[Any]] | None = None


class NcclCommunicator:
    """One group's communicator. NCCL's own is started when the first call has its turn."""

    def __init__(
        self, handle: NcclHandle, order: LaunchOrder, unique_id: bytes, closing: Scope, reporter: WaitReporter
    ) -> None:
        self.gpu = order.gpu
        self.order = order
        self._handle = handle
        # The scope of a call once it has been launched. It has links of its own, for the closing round.
        self._closing = closing
        # None once NCCL's communicator has been started.
        self._unique_id: bytes | None = unique_id
        self._state = closing.state
        self._watchdog = NcclWatchdog(handle, order, closing.state, reporter)
        order.name = unique_id

    def close(self, wait: bool) -> None:
        self._watchdog.end(abort=self._state.was_broken or bool(self._watchdog.calls), wait=wait)

    def run(self, call: Call, stamps: Sequence[float], work: NcclWork | Callable[[], NcclWork]) -> Steps[list[Any]]:
        """Runs a call to its completion, and returns its results.

        `stamps` are the ranks' early timestamps, if any. `work` is NCCL's operations, or a function that returns them.
        That is called at the call's turn and on its stream, so it may launch kernels of its own.
        """
        opened = call.number
        try:
            self._watchdog.calls.append(call)
            self._state.move_to_launches(call)
            try:
                yield from self._await_turn(call, stamps)
                stream = call.gpu.streams[self.gpu] if call.gpu.streams else current_stream(self.gpu)
                # This frame holds the work to the end, since its tensors must outlive the kernels, or an abort.
                if not isinstance(work, NcclWork):
                    with stream_of(call):
                        work = work()
                results, done = yield from self._launch(call, work, stream)
                call.scope = self._closing
                call.gpu = call.gpu._replace(in_flight=True)
                if call.gpu.may_overlap:
                    yield ()  # the worker goes on with it once the calls before it have closed
                if not staging.has_come(done):
                    yield from _wait(call, lambda: self._has_ended(done))
                yield from self._close_call(call, opened)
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

    def _await_turn(self, call: Call, stamps: Sequence[float]) -> Steps[None]:
        """Waits until the call is next in its GPU's launch order, and NCCL's communicator is ready."""
        if not (stamps and all(stamps)):
            stamps = yield from open_call(call, "order", self.order.propose())
        if not self.order.settle(max(stamps)):
            yield from _wait(call, self.order.has_turn)
        if self._unique_id:
            unique_id, self._unique_id = self._unique_id, None
            self._handle.start(unique_id, call.topology.rank, call.topology.size)
            yield from _wait(call, self._handle.is_idle)

    def _launch(self, call: Call, work: NcclWork, stream: Any) -> Steps[tuple[list[Any], Any]]:
        """Puts the call's kernels on a stream. Returns its results, and the CUDA event that follows the kernels."""
        self.order.follow(stream)
        # Until NCCL is idle its kernels may not be on the stream, and what follows would come before them.
        if work.operations and not self._handle.launch(work.operations, stream.cuda_stream):
            spin_until = time.perf_counter() + _LAUNCH_TIME
            while not self._handle.is_idle():
                if time.perf_counter() > spin_until:
                    yield from _wait(call, self._handle.is_idle)
                else:
                    os.sched_yield()  # NCCL's thread may need this core
        results = []
        if work.finish:
            with stream_of(call):
                results = work.finish()
        done = stream.record_event()
        self.order.pass_turn(stream, done)
        return results, done

    def _close_call(self, call: Call, opened: int) -> Steps[None]:
        """Holds the closing round. `opened` is the number that the call had among the group's collectives."""
        # A rank that has launched a later call may abort that, and so spoil this one on a slower rank, after it has
        # said that all is well. If any rank has, a second round has each say so once all kernels have ended.
        is_overlapped = self._state.opened[self._state.collectives] > opened
        for _ in range(2):
            self._handle.is_idle()  # raises if this rank has aborted
            for target, source, _count in call.topology.doubling_steps:
                own = _CLOSING_FRAME.pack(call.number, is_overlapped)
                frame = exchange(call, target, own, source, len(own))
                if not isinstance(frame, bytes):
                    frame = yield from frame
                if frame != own:
                    if frame[:-1] != own[:-1]:
                        raise protocol_error(source, f"its frame does not close call {call.number}")
                    is_overlapped = True
            if not is_overlapped:
                break

    def _has_ended(self, done: Any) -> bool:
        self._handle.is_idle()  # raises what NCCL has met meanwhile
        return staging.has_come(done)

    def _fail(self, call: Call, error: NcclError) -> Steps[None]:
        """Aborts the communicator after an error of NCCL's, and raises that unless a better cause is known in time."""
        self._handle.mark_failed(error)
        self._watchdog.end(abort=True, wait=False)
        until = time.monotonic() + _WAIT_FOR_CAUSE
        yield from _wait(call, lambda: time.monotonic() > until)
        raise explain(error, call.topology.rank) from None

    def _give_up(self, call: Call, error: BaseException) -> None:
        """Breaks the group and aborts the communicator, for a call that has raised while it was open."""
        # The peers are told first, since an abort may wait for theirs.
        if not isinstance(error, GeneratorExit):
            break_group = self._state.interrupt if interrupts.is_interrupt(error) else self._state.fail
            break_group(call, error)
        self.order.withdraw()
        self._watchdog.end(abort=True, wait=True)


class _PolledCondition(Waitable):
    """A condition that must be polled, since nothing wakes the caller when it comes true."""

    worth_polling = True

    def __init__(self, holds: Callable[[], bool], peer: int) -> None:
        super().__init__(peer)
        self._holds = holds
        self._since = time.monotonic()

    def ready(self) -> bool:
        with interrupts.suppress(NcclError, RuntimeError):  # the call meets it again
            return self._holds()
        return True

    def before_sleep(self) -> float:
        return min(max(_SHORTEST_SLEEP, _OVERSLEEP * (time.monotonic() - self._since)), _LONGEST_SLEEP)


def _wait(call: Call, holds: Callable[[], bool]) -> Steps[None]:
    """Waits until a condition holds."""
    awaited = (_PolledCondition(holds, call.scope.channel.members[call.topology.previous]),)
    while not holds():
        yield awaited


def explain(error: NcclError, rank: int) -> MeshError:
    """Returns the error that the script gets for one of NCCL's."""
    return MeshError(
        f"NCCL failed on rank {rank}: {printable(str(error))}. "
        "NCCL_DEBUG=WARN makes it say more, and MESHKIT_NCCL=off does without it",
        [rank],
    )
