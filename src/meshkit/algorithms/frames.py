"""Frames: small messages whose length the receiver does not know. They open calls, and announce values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from meshkit.algorithms.executor import Piece, protocol_error, transfer
from meshkit.core.call import Call, Steps
from meshkit.transport.link import ALIGN, FRAME_HEADER, LinkClosedError, ReceiveLink

# A larger body is sent from where it lies, behind a first piece with the header and the body's start.
_COPIED, _BODY_AT_START = 128 << 10, ALIGN - FRAME_HEADER.size


def exchange(call: Call, target: int | None, body: bytes, source: int | None, limit: int) -> bytes | Steps[bytes]:
    """Sends one frame and receives one, of at most `limit` bytes. Either end may be None.

    Returns the frame if that takes no waiting, as it mostly does, and otherwise the steps that do.
    """
    scope = call.scope
    channel = scope.channel
    sender = None if target is None else channel.senders.get(target) or channel.sender(target)
    if sender and not sender.put(body):
        if len(body) > _COPIED:
            start = FRAME_HEADER.pack(len(body)) + body[:_BODY_AT_START]
            return _in_pieces(call, target, [memoryview(start), memoryview(body)[_BODY_AT_START:]], source, limit)
        frame = memoryview((FRAME_HEADER.pack(len(body)) + body).ljust(ALIGN, b"\0"))
        try:  # noqa: SIM105
            frame = frame[sender.write(frame) :]
        except LinkClosedError:  # the transfer meets it again
            pass
        if frame or not sender.flushed():
            return _in_pieces(call, target, [frame] if frame else [], source, limit)
    if source is None:
        return b""
    receiver = channel.receivers.get(source) or channel.receiver(source)
    return receiver.take(scope.policy.spins if call.inline else 0) or _await_frame(call, receiver, source, limit)


def exchanged(call: Call, target: int | None, body: bytes, source: int | None, limit: int) -> Steps[bytes]:
    """Does what `exchange` does, always as steps."""
    frame = exchange(call, target, body, source, limit)
    return frame if isinstance(frame, bytes) else (yield from frame)


def _await_frame(call: Call, receiver: ReceiveLink, source: int, limit: int) -> Steps[bytes]:
    yield (receiver,)
    return receiver.take(0) or (yield from _in_pieces(call, None, [], source, limit))


def _in_pieces(call: Call, target: int | None, rest: list[memoryview], source: int | None, limit: int) -> Steps[bytes]:
    frames: list[bytes] = []
    yield from transfer(call, target, rest, source, iter(()) if source is None else _read_frame(frames, source, limit))
    return frames[0] if frames else b""


def _read_frame(frames: list[bytes], source: int, limit: int) -> Iterator[Piece]:
    """Yields the pieces of one frame: its start with the length, and then the rest. Its body goes into `frames`."""
    frame = bytearray(ALIGN)
    yield memoryview(frame), None, ()
    (size,) = FRAME_HEADER.unpack_from(frame)
    if not 0 < size <= limit:
        raise protocol_error(source, f"it announced a frame of {size:,} bytes, where at most {limit:,} can be")
    body = bytearray(size)
    body[:_BODY_AT_START] = frame[FRAME_HEADER.size : FRAME_HEADER.size + size]
    if size > _BODY_AT_START:
        yield memoryview(body)[_BODY_AT_START:], None, ()
    frames.append(cast(bytes, body))
