"""One NCCL communicator, and the watchdog over every wait for it.

Nothing here blocks inside NCCL or CUDA. The calling thread polls, under the group's watch like any other
wait, and aborts the communicator if the wait ends badly. A call returns only once its work is done on the
GPU: were it to return earlier, an abort would leave garbage in a tensor that the script already trusts.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_void_p
from typing import Any, NamedTuple

from meshkit.collectives.team import OutOfStepError, Team
from meshkit.errors import MeshError
from meshkit.nccl.binding import Library, NcclError
from meshkit.text import printable, warn
from meshkit.values import tensors

# A short wait is polled closely. A longer one goes under the watch, which can report it and end it.
_CLOSE_POLLING, _CLOSE_INTERVAL, _WATCHED_INTERVAL = 0.25, 20e-6, 0.002
# NCCL often sees a peer's death first, as an error of its own. The verdict names the real cause.
_VERDICT_TIME = 2.0
_ABORT_TIME = 5.0


class Step(NamedTuple):
    """One NCCL call. The tensors are contiguous, and stay alive until it is done."""

    name: str
    send: Any
    receive: Any
    # Count and data type, then the reduction and the root where the call has them.
    arguments: tuple[int, ...]


class Communicator:
    def __init__(self, team: Team, library: Library, gpu: int, unique_id: bytes) -> None:
        self.gpu = gpu
        self._team, self._library = team, library
        self.close: Callable[[], object] = lambda: None
        with self._guarded():
            self._handle = library.start_communicator(unique_id, team.rank, team.size)
            self.close = finalizer = weakref.finalize(self, _abort, library, self._handle)
            finalizer.atexit = False
            self._wait(lambda: library.is_idle(self._handle))

    def run(self, steps: Sequence[Step]) -> None:
        """Runs the steps as one NCCL group, on torch's current stream, and waits for them."""
        library, handle, cuda = self._library, self._handle, tensors.torch().cuda
        with self._guarded():
            stream = cuda.current_stream(self.gpu)
            library.call("GroupStart")
            try:
                for name, send, receive, arguments in steps:
                    library.call(name, send.data_ptr(), receive.data_ptr(), *arguments, handle, stream.cuda_stream)
            finally:
                library.call("GroupEnd")
            # Until NCCL is idle its kernels may not be on the stream yet, and the event would come before them.
            self._wait(lambda: library.is_idle(handle))
            done = stream.record_event()
            self._wait(lambda: library.is_idle(handle) and done.query())

    def _wait(self, done: Callable[[], bool]) -> None:
        until = time.monotonic() + _CLOSE_POLLING
        while not done():
            if time.monotonic() > until:
                self._team.lane.poll_until(done, self._team.previous, _WATCHED_INTERVAL)
                return
            time.sleep(_CLOSE_INTERVAL)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with tensors.torch().cuda.device(self.gpu):
                yield
        except NcclError as error:
            self.close()
            until = time.monotonic() + _VERDICT_TIME
            self._team.lane.poll_until(lambda: time.monotonic() > until, self._team.previous, 0.1)
            raise OutOfStepError(explain(error, self._team.rank)) from None
        except BaseException:
            self.close()
            raise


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
