"""Wraps an ncclComm_t in methods that do not block, in whichever mode NCCL runs."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import c_void_p

from meshkit.nccl.binding import Library, NcclError, Operation
from meshkit.values import staging, tensors

_PAUSE = 0.001
# So long a thread that is inside NCCL has to come out, before the communicator is freed under it.
_WAIT_FOR_USER = 0.5


class NcclHandle:
    """An ncclComm_t in NCCL's non-blocking mode.

    The thread that drives the group's calls uses it. Any thread may `mark_failed`, and then one may `free` it.
    """

    def __init__(self, library: Library, gpu: int) -> None:
        self._library = library
        self._gpu = gpu
        self._cuda = tensors.torch().cuda
        self._pointer: c_void_p | None = None
        self._is_in_use = False
        # Set before an abort. So a kernel that is seen to have ended while this is None has done its work.
        self.failure: NcclError | None = None

    def start(self, unique_id: bytes, rank: int, size: int) -> None:
        """Begins to make the communicator, which is ready once it `is_idle`."""
        with self._cuda.device(self._gpu):
            self._run(self._start, unique_id, rank, size, False)

    def _start(self, unique_id: bytes, rank: int, size: int, blocking: bool) -> None:
        self._pointer = self._library.start_communicator(unique_id, rank, size, blocking)

    def launch(self, operations: Sequence[Operation], stream: int) -> bool:
        """Launches operations. Returns whether their kernels are on the stream, as they are once it `is_idle`."""
        if self._cuda.current_device() == self._gpu:
            return bool(self._run(self._library.launch, self._pointer, operations, stream))
        with self._cuda.device(self._gpu):
            return bool(self._run(self._library.launch, self._pointer, operations, stream))

    def is_idle(self) -> bool:
        """Returns whether NCCL has finished its part of the last call. Raises NcclError if anything has failed."""
        return bool(self._run(self._library.is_idle, self._pointer))

    def _run(self, function: Callable[..., object], *arguments: object) -> object:
        # This flag and `failure` are set and read in opposite orders here and in `free`, so one side sees the other.
        try:
            self._is_in_use = True
            if self.failure:
                raise NcclError(*self.failure.args)
            return function(*arguments)
        finally:
            self._is_in_use = False

    def mark_failed(self, failure: NcclError) -> None:
        """Makes every later use raise. The first failure stands."""
        self.failure = self.failure or failure

    def free(self, abort: bool) -> None:
        """Aborts the communicator, or destroys it once NCCL has sent what it still holds. This may block for ever."""
        assert self.failure
        self._wait_until_unused()
        self._free_now(abort)

    def _wait_until_unused(self) -> bool:
        """Returns whether no thread is inside NCCL, after a short wait for that."""
        give_up = time.monotonic() + _WAIT_FOR_USER
        while self._is_in_use and time.monotonic() < give_up:
            time.sleep(_PAUSE)
        return not self._is_in_use

    def _free_now(self, abort: bool) -> None:
        pointer, self._pointer = self._pointer, None
        if pointer is None:
            return
        if not abort:
            try:
                self._library.call("CommFinalize", pointer)
                while not self._library.is_idle(pointer):
                    time.sleep(_PAUSE)
            except NcclError:
                abort = True
        self._library.call("CommAbort" if abort else "CommDestroy", pointer)


class BlockingNcclHandle(NcclHandle):
    """An ncclComm_t in NCCL's blocking mode. A thread of its own makes the calls, and can be left behind in one."""

    def __init__(self, library: Library, gpu: int) -> None:
        super().__init__(library, gpu)
        self._jobs: queue.SimpleQueue[tuple[Callable[..., object], tuple[object, ...]] | None] = queue.SimpleQueue()
        self._is_busy = False

    def start(self, unique_id: bytes, rank: int, size: int) -> None:
        threading.Thread(target=self._serve, name="meshkit-nccl-launch", daemon=True).start()
        self._submit(self._start, unique_id, rank, size, True)

    def launch(self, operations: Sequence[Operation], stream: int) -> bool:
        self._submit(self._library.launch, self._pointer, operations, stream)
        return False

    def is_idle(self) -> bool:
        if self._is_busy and not self.failure:
            return False
        return super().is_idle()

    def _submit(self, function: Callable[..., object], *arguments: object) -> None:
        self._is_busy = True
        self._jobs.put((function, arguments))

    def _serve(self) -> None:
        self._cuda.set_device(self._gpu)
        staging.allow_captures()
        for function, arguments in iter(self._jobs.get, None):
            try:
                self._run(function, *arguments)
            except NcclError as error:
                self.mark_failed(error)
            self._is_busy = False
        self._free_now(abort=True)  # if this thread was inside NCCL until now

    def _run(self, function: Callable[..., object], *arguments: object) -> object:
        if self.failure:  # without touching `_is_in_use`, which the other thread may have set
            raise NcclError(*self.failure.args)
        return super()._run(function, *arguments)

    def free(self, abort: bool) -> None:
        """Frees the communicator, or leaves that to the thread that is inside NCCL, for when it comes out.

        NCCL forbids an abort beside a call that blocks.
        """
        try:
            if self._wait_until_unused():
                self._free_now(abort)
        finally:
            self._jobs.put(None)
