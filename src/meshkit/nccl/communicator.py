"""One NCCL communicator, and the watchdog over every wait for it.

Nothing here blocks inside NCCL or CUDA. A call polls, under the watchdog like any other
wait, and aborts the communicator if the wait ends badly. A call returns only once its work is done on the
GPU: were it to return earlier, an abort would leave garbage in a tensor that the script already trusts.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any, NamedTuple

from meshkit import interrupts
from meshkit.core.call import Call, Steps
from meshkit.errors import MeshError
from meshkit.nccl.binding import Library, NcclError
from meshkit.text import printable, warn
from meshkit.transport.link import Path, Until
from meshkit.values import tensors

# A short wait is polled closely. A longer one is not worth a core.
_CLOSE_POLLING, _CLOSE_INTERVAL, _WATCHED_INTERVAL = 0.25, 20e-6, 0.002
# NCCL often sees a peer's death first, as an error of its own. The verdict names the real cause.
_VERDICT_TIME = 2.0
_ABORT_TIME = 5.0


class Operation(NamedTuple):
    """One NCCL call. The tensors are contiguous, and stay alive until it is done."""

    name: str
    send: Any
    receive: Any
    # Count and data type, then the reduction and the root where the call has them.
    arguments: tuple[int, ...]


class NcclCommunicator:
    def __init__(self, library: Library, gpu: int) -> None:
        self.gpu, self._library = gpu, library
        self.close: Callable[[], object] = lambda: None

    def start(self, call: Call, unique_id: bytes) -> Steps[None]:
        def steps() -> Steps[None]:
            library, topology = self._library, call.topology
            with tensors.torch().cuda.device(self.gpu):
                self._handle = library.start_communicator(unique_id, topology.rank, topology.size)
                self.close = finalizer = weakref.finalize(self, _abort, library, self._handle)
                finalizer.atexit = False
            yield from _wait(call, lambda: library.is_idle(self._handle))

        return self._guarded(call, steps())

    def run(self, call: Call, operations: Sequence[Operation]) -> Steps[None]:
        """Runs the operations as one NCCL group, on torch's current stream, and waits for them."""

        def steps() -> Steps[None]:
            library, handle, cuda = self._library, self._handle, tensors.torch().cuda
            with cuda.device(self.gpu):
                stream = cuda.current_stream(self.gpu)
                library.call("GroupStart")
                try:
                    for name, send, receive, arguments in operations:
                        library.call(name, send.data_ptr(), receive.data_ptr(), *arguments, handle, stream.cuda_stream)
                finally:
                    library.call("GroupEnd")
            # Until NCCL is idle its kernels may not be on the stream yet, and the event would come before them.
            yield from _wait(call, lambda: library.is_idle(handle))
            done = stream.record_event()
            yield from _wait(call, lambda: library.is_idle(handle) and done.query())

        return self._guarded(call, steps())

    def _guarded(self, call: Call, steps: Steps[None]) -> Steps[None]:
        try:
            yield from steps
            return
        except NcclError as error:
            self.close()
            failure = explain(error, call.topology.rank)
        except BaseException:
            self.close()
            raise
        until = time.monotonic() + _VERDICT_TIME
        yield from _wait(call, lambda: time.monotonic() > until)
        raise failure


def _wait(call: Call, done: Callable[[], bool]) -> Steps[None]:
    def has_news(until: float) -> bool:
        with interrupts.suppress(NcclError):  # the loop below meets it again
            return done() or time.monotonic() > until
        return True

    peer = call.scope.channel.members[call.topology.previous]
    until, interval = time.monotonic() + _CLOSE_POLLING, _CLOSE_INTERVAL
    while not done():
        yield (Until(functools.partial(has_news, until), peer, Path.DIRECT, interval),)
        until, interval = math.inf, _WATCHED_INTERVAL


def explain(error: NcclError, rank: int) -> MeshError:
    return MeshError(
        f"NCCL failed on rank {rank}: {printable(str(error))}. "
        "NCCL_DEBUG=WARN makes it say more, and MESHKIT_NCCL=off does without it",
        [rank],
    )


def _abort(library: Library, handle: c_void_p) -> None:
    """Ends NCCL's kernels and frees it. That can itself hang, so it gets a thread that may be left behind."""

    def abort() -> None:
        with contextlib.suppress(NcclError):
            library.call("CommAbort", handle)

    thread = threading.Thread(target=abort, name="meshkit-nccl-abort", daemon=True)
    thread.start()
    thread.join(_ABORT_TIME)
    if thread.is_alive():
        warn("NCCL does not finish aborting, so this GPU may stay busy: restart the process if later calls stall")
