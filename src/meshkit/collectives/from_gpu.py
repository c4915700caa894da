"""Waits for a GPU as for a peer: under the call's deadline and the watchdog.

A copy to the host comes after all kernels that were queued before it, and one of those may wait for a dead rank.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from meshkit.collectives.opening import begin
from meshkit.core.call import COLLECTIVE, PREPARING, Call, Steps
from meshkit.transport.link import LinkPath, Until
from meshkit.values import staging, tensors

T = TypeVar("T")

# In seconds. A CUDA event wakes nobody, so it is polled.
_POLL_INTERVAL = 0.0005


def staged(call: Call, function: Callable[..., T], *arguments: Any, reads: bool = True) -> Steps[T]:
    """Returns `function(*arguments)`, with the GPU tensors that it takes copied to the host in one `DownloadBatch`.

    The function is run twice: once to find the tensors, and again once the copies are there. Without `reads` they are
    only to be overwritten, and their contents are not copied.
    """
    if not staging.cuda_in_use():
        return function(*arguments)
    batch = staging.DownloadBatch()
    result = batch.run(function, *arguments)
    if not batch.wanted:
        return result
    yield from _await_events(call, batch.start_copies(reads))
    return batch.run(function, *arguments)


def await_current_stream(call: Call) -> Steps[None]:
    """Waits for the kernels queued so far, for a call that goes on to copy its tensors one at a time."""
    if not staging.cuda_in_use():
        return
    cuda = tensors.torch().cuda
    # To ask a GPU that the script has not used would make a context on it.
    if tensors.torch()._C._cuda_hasPrimaryContext(cuda.current_device()) and not cuda.is_current_stream_capturing():
        yield from _await_events(call, [cuda.current_stream().record_event()])


def _await_events(call: Call, events: Sequence[Any]) -> Steps[None]:
    def have_happened() -> bool:
        return all(map(staging.has_come, events))

    if have_happened():
        return
    # Only a call that is open has a number, by which the watchdog knows it.
    if call.kind is COLLECTIVE:
        yield from begin(call)
    while call.phase is PREPARING and not call.try_open():
        yield ()
    peer = call.peers[0] if call.peers else call.topology.previous
    awaited = (Until(have_happened, call.scope.channel.members[peer], LinkPath.DIRECT, _POLL_INTERVAL),)
    while not have_happened():
        yield awaited
