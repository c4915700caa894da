"""Moves the pieces of every algorithm: one stream out and one stream in, at the same time."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np

from meshkit.collectives.team import garbled
from meshkit.transport.channel import Lane
from meshkit.transport.link import ALIGN, FRAME_HEADER, LinkClosedError, ReceiveLink
from meshkit.values.memory import Array

# A piece to receive: its memory, how to fold it, and whether to pass it on afterwards.
# To fold is to compute `ufunc(mine, arrived, out=out)` straight from the link, where `out` is that memory.
Fold = tuple[Callable[..., Any], Array, Array]
Piece = tuple[memoryview, Fold | None, bool]


def pump(
    lane: Lane,
    target: int | None,
    outgoing: Iterable[memoryview],
    source: int | None,
    incoming: Iterable[Piece],
) -> None:
    """Sends `outgoing`, then the pieces to be passed on, while it receives `incoming`. No piece is empty.

    Both iterables are advanced only when their last piece is done, and `incoming` before that piece is
    passed on. So a generator may reuse memory, or finish a piece off, after each `yield`.
    """
    own, expected = iter(outgoing), iter(incoming)
    passing: collections.deque[memoryview] = collections.deque()
    outlet = None if target is None else lane.outlet(target)
    sending, piece = next(own, None), next(expected, None)
    inlet = None if source is None or piece is None else lane.inlet(source)
    filled = 0
    try:
        while True:
            moved = 0
            if sending is not None:
                assert outlet is not None
                moved = outlet.write(sending)
                if moved == len(sending):
                    sending = next(own, None) or (passing.popleft() if passing else None)
                elif moved:
                    sending = sending[moved:]
            if piece is not None:
                assert inlet is not None
                memory, fold, pass_on = piece
                if fold is None:
                    count = inlet.read_into(memory[filled:] if filled else memory)
                else:
                    count = _fold(inlet, fold, filled, len(memory))
                filled += count
                moved += count
                if filled == len(memory):
                    piece, filled = next(expected, None), 0
                    if pass_on and sending is None:
                        sending = memory
                    elif pass_on:
                        passing.append(memory)
            if moved:
                if lane.meter:
                    lane.meter(moved)
                continue
            busy_outlet = outlet if outlet and (sending is not None or not outlet.flushed()) else None
            if piece is not None:
                assert inlet is not None
                lane.wait(inlet, busy_outlet)
            elif busy_outlet:
                lane.wait(busy_outlet)
            else:
                return
    except LinkClosedError as closed:
        peer = closed.peer
    lane.await_verdict(peer)


def _fold(inlet: ReceiveLink, fold: Fold, filled: int, size: int) -> int:
    arrived = inlet.peek(size - filled)
    if arrived is None:
        return 0
    ufunc, mine, out = fold
    count = len(arrived)
    if count != size:
        part = slice(filled // out.itemsize, (filled + count) // out.itemsize)
        mine, out = mine[part], out[part]
    ufunc(mine, np.frombuffer(arrived, out.dtype), out=out)
    inlet.advance(count)
    return count


def exchange(lane: Lane, target: int | None, body: bytes, source: int | None, limit: int) -> bytes:
    """Sends one frame and receives one, of at most `limit` bytes. Either end may be None."""
    if target is not None and not (lane.outlets.get(target) or lane.outlet(target)).put(body):
        frame = memoryview((FRAME_HEADER.pack(len(body)) + body).ljust(ALIGN, b"\0"))
        with contextlib.suppress(LinkClosedError):  # the pump meets it again
            frame = frame[lane.outlets[target].write(frame) :]
        if frame or not lane.outlets[target].flushed():
            return _exchange_in_pieces(lane, target, [frame] if frame else [], source, limit)
    if source is None:
        return b""
    inlet = lane.inlets.get(source) or lane.inlet(source)
    received = inlet.take(lane.spins)
    if received is None:
        lane.wait_for_frame(inlet)
        received = inlet.take(0)
    return _exchange_in_pieces(lane, None, [], source, limit) if received is None else received


def _exchange_in_pieces(
    lane: Lane, target: int | None, rest: list[memoryview], source: int | None, limit: int
) -> bytes:
    frames: list[bytes] = []
    pump(lane, target, rest, source, () if source is None else _read_frame(frames, source, limit))
    return frames[0] if frames else b""


def _read_frame(frames: list[bytes], source: int, limit: int) -> Generator[Piece, None, None]:
    frame = bytearray(ALIGN)
    yield memoryview(frame), None, False
    (size,) = FRAME_HEADER.unpack_from(frame)
    if size > limit:
        raise garbled(source, f"it announced a frame of {size:,} bytes, where at most {limit:,} can be")
    end = FRAME_HEADER.size + size
    if end > ALIGN:
        frame = frame + bytes(end - ALIGN)
        yield memoryview(frame)[ALIGN:], None, False
    frames.append(bytes(frame[FRAME_HEADER.size : end]))
