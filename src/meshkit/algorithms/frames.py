"""Frames: small messages whose length the receiver does not know. They open calls, and announce values."""

from __future__ import annotations

import time
from collections.abc import Iterator

from meshkit.algorithms.executor import Piece, garbled, transfer
from meshkit.core.call import COLLECTIVE, Call, Steps
from meshkit.transport.link import ALIGN, FRAME_HEADER, LinkClosedError


def exchange(call: Call, target: int | None, body: bytes, source: int | None, limit: int) -> Steps[bytes]:
    """Sends one frame and receives one, of at most `limit` bytes. Either end may be None."""
    channel, rest = call.scope.channel, {}
    if target is not None and not (sender := channel.senders.get(target) or channel.sender(target)).put(body):
        frame = memoryview((FRAME_HEADER.pack(len(body)) + body).ljust(ALIGN, b"\0"))
        try:  # noqa: SIM105
            frame = frame[sender.write(frame) :]
        except LinkClosedError:  # the transfer meets it again
            pass
        if frame or not sender.flushed():
            rest = {target: [frame] if frame else []}
    if not rest:
        if source is None:
            return b""
        receiver = channel.receivers.get(source) or channel.receiver(source)
        received = receiver.take(call.spins)
        if received is None:
            # Frames open calls, so this is the time by which others came later. Only a wait pays for the clock.
            started = time.perf_counter()
            yield (receiver,)
            if call.kind is COLLECTIVE:
                call.scope.queue.state.waited += time.perf_counter() - started
            received = receiver.take(0)
        if received is not None:
            return received
    frames: list[bytes] = []
    yield from transfer(call, rest, {} if source is None else {source: _read_frame(frames, source, limit)})
    return frames[0] if frames else b""


def _read_frame(frames: list[bytes], source: int, limit: int) -> Iterator[Piece]:
    frame = bytearray(ALIGN)
    yield memoryview(frame), None, ()
    (size,) = FRAME_HEADER.unpack_from(frame)
    if size > limit:
        raise garbled(source, f"it announced a frame of {size:,} bytes, where at most {limit:,} can be")
    end = FRAME_HEADER.size + size
    if end > ALIGN:
        frame = frame + bytes(end - ALIGN)
        yield memoryview(frame)[ALIGN:], None, ()
    frames.append(bytes(frame[FRAME_HEADER.size : end]))
