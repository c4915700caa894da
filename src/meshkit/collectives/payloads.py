"""A value in transit, on the sender's side and on a receiver's.

The codec makes a value into a *treespec*, which is its structure, and *blocks*, which are the memory of its arrays.
The *envelope* announces the value, and travels in a frame. What does not fit there follows as bulk data.
An envelope is one of:

    a float, bool, None or 64-bit int    the value itself, which is called *bare*
    (treespec, specs, blobs)             all of a small value
    (treespec, specs, None)              the blocks follow
    (length, length)                     a header of the treespec and the packed specs follows, and then the blocks
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from meshkit.algorithms import pieces
from meshkit.algorithms.executor import Executor, Piece, protocol_error
from meshkit.algorithms.schedules import Round, Schedule
from meshkit.collectives.opening import ENTRY_OVERHEAD
from meshkit.core.call import Call, Steps
from meshkit.errors import PayloadError
from meshkit.text import format_size
from meshkit.values.blocks import BYTES, TEXT, Placeholder, read_spec
from meshkit.values.codec.decode import Treespec, decode
from meshkit.values.codec.encode import Encoded, encode
from meshkit.values.codec.nodes import Encoding
from meshkit.values.codec.packing import packer
from meshkit.values.memory import Array, fill

# Decides what becomes of a tensor that arrives and required grad, such as `graphs.as_gathered`.
OnGraph = Callable[[Any, bool], Any]

_BARE = frozenset([float, bool, type(None)])
_NOTHING = Encoded(b"", [], 0)
# A header may be this much longer than its value's payload, which does not count the specs.
_HEADER_SLACK = 64 << 20
# The most that msgpack puts ahead of a blob.
_BLOB_OVERHEAD = 5


def is_bare(value: Any) -> bool:
    """Returns whether the value is its own envelope."""
    return type(value) in _BARE or (type(value) is int and -(1 << 63) <= value < 1 << 64)


class Outgoing:
    """A value that has been encoded for sending."""

    def __init__(self, call: Call, value: Any, inline_limit: int | None = None, to_reduce: bool = False) -> None:
        """`inline_limit` bounds the envelope. By default it suits the opening round, in which every rank has one.

        Tensors on a GPU are copied to the host together if this is called through `staged`.
        """
        self._tuning = call.scope.tuning
        self.encoded = _NOTHING
        self.envelope = value
        # What follows the envelope.
        self.header: list[Array] = []
        self.arrays: list[Array] = []
        if is_bare(value):
            return
        if inline_limit is None:
            inline_limit = self._tuning.inline_limit(call.topology.size)
        settings = call.scope.settings
        self.encoded = encoded = encode(value, settings.max_payload_size, settings.allow_pickle, to_reduce)
        specs = tuple([block.spec for block in encoded.blocks])
        # The shared packer is faster, but would keep the memory that many specs have taken.
        specs_size = len(msgpack.packb(specs) if len(specs) > 1 else packer.pack(specs))
        if encoded.nbytes + specs_size + _BLOB_OVERHEAD * len(specs) <= inline_limit:
            blobs = tuple([block.array.tobytes() for block in encoded.blocks])
            self.envelope = (bytes(encoded.treespec), specs, blobs)
            return
        self.arrays = [block.array for block in encoded.blocks]
        if len(encoded.treespec) + specs_size <= inline_limit:
            self.envelope = (bytes(encoded.treespec), specs, None)
        else:
            packed_specs = msgpack.packb(specs)
            self.header = [np.frombuffer(part, np.uint8) for part in (encoded.treespec, packed_specs)]
            self.envelope = (len(encoded.treespec), len(packed_specs))

    @property
    def has_rest(self) -> bool:
        """Whether anything follows the envelope."""
        return type(self.envelope) is tuple and (len(self.envelope) == 2 or self.envelope[2] is None)

    def pieces(self) -> Iterator[memoryview]:
        """Yields what follows the envelope, for the executor."""
        yield from pieces.outgoing(self.header, self._tuning)
        yield from pieces.outgoing(self.arrays, self._tuning)


class Incoming:
    """A value whose envelope has arrived. It provides the buffers for the rest, and then rebuilds the value."""

    def __init__(self, call: Call, sender: int, envelope: Any, on_graph: OnGraph) -> None:
        self.sender = sender
        self._scope = call.scope
        self._bare = envelope
        self._on_graph = on_graph
        self.treespec: Treespec | None = None
        # One for each block.
        self.placeholders: list[Placeholder] = []
        # The blocks' bytes if they came in the envelope, and None if they follow.
        self.blobs: Sequence[bytes] | None = ()
        # The receive buffers for a header that follows.
        self.header: list[Array] = []
        if type(envelope) is not tuple:
            return
        try:
            if len(envelope) == 2:
                self._check_size(envelope[0])
                self._check_size(envelope[1] - _HEADER_SLACK)
                self.header = [np.empty(length, np.uint8) for length in envelope]
                self.blobs = None
            else:
                treespec, specs, self.blobs = envelope
                self._read_header(treespec, specs)
        except (ValueError, TypeError):
            raise protocol_error(sender, "its envelope is malformed") from None

    @classmethod
    def own(cls, call: Call, own: Outgoing, on_graph: OnGraph) -> Incoming:
        """Returns the sender's own side of receiving its value, for a private copy. No header has to arrive."""
        envelope = own.envelope
        if own.header:
            envelope = (own.encoded.treespec, [block.spec for block in own.encoded.blocks], None)
        return cls(call, call.topology.rank, envelope, on_graph)

    @property
    def encoding(self) -> int:
        """The value's `Encoding`. It is known once the header has arrived."""
        return self.treespec[-1] if self.treespec else Encoding.PLAIN

    def header_arrived(self) -> None:
        """Reads the header, once its receive buffers have been filled."""
        if self.header:
            treespec, specs = self.header
            self.header = []
            try:
                self._read_header(treespec.data, msgpack.unpackb(specs.data, use_list=False))
            except (ValueError, TypeError):
                raise protocol_error(self.sender, "its header is malformed") from None

    def receive_buffers(self) -> list[Array]:
        """Returns the memory for the blocks that follow. A value that came whole gets its own as it is opened."""
        return [placeholder.receive_buffer() for placeholder in self.placeholders] if self.blobs is None else []

    def copy_buffers(self, own: Outgoing) -> list[Array | None]:
        """Returns the memory for the sender's copy of its blocks. Bytes and strings need none, and get None."""
        if self.blobs is not None:
            return []
        copies: list[Array | None] = []
        for placeholder, block in zip(self.placeholders, own.encoded.blocks, strict=True):
            if block.spec.kind in (BYTES, TEXT):
                placeholder.assign(block.origin, None)
                copies.append(None)
            else:
                copies.append(placeholder.receive_buffer())
        return copies

    def copy_from(self, own: Outgoing) -> None:
        """Fills the sender's copy of its blocks."""
        for copy, array in zip(self.copy_buffers(own), own.arrays, strict=True):
            if copy is not None:
                copy[...] = array

    def pieces(self, forward: Sequence[int]) -> Iterator[Piece]:
        """Yields the memory for what follows the envelope, for the executor. It is passed on to the `forward` ranks."""
        yield from pieces.incoming(self.header, self._scope.tuning, forward)
        self.header_arrived()
        yield from pieces.incoming(self.receive_buffers(), self._scope.tuning, forward)

    def open(self, skeleton: bool = False, to_reduce: bool = False) -> Any:
        """Rebuilds the value. A `skeleton` has placeholders for its arrays, and so needs only the header."""
        if self.treespec is None:
            return self._bare
        if self.blobs and not skeleton:
            for placeholder, blob in zip(self.placeholders, self.blobs, strict=True):
                fill(placeholder.receive_buffer(), blob)
        allow_pickle = self._scope.settings.allow_pickle
        try:
            return decode(self.treespec, self.placeholders, allow_pickle, skeleton, to_reduce, self._on_graph)
        except PayloadError as error:
            message = f"rank {self._scope.topology.rank} cannot rebuild the value from rank {self.sender}: {error}"
            raise PayloadError(message, [self.sender]) from error.__cause__

    def _read_header(self, treespec: Treespec, specs: Any) -> None:
        if not isinstance(treespec, (bytes, bytearray, memoryview)):
            raise TypeError
        self.treespec = treespec
        self.placeholders = [Placeholder(read_spec(spec), index) for index, spec in enumerate(specs)]
        sizes = [placeholder.spec.nbytes for placeholder in self.placeholders]
        self._check_size(sum(sizes))
        if self.blobs is not None and [len(blob) for blob in self.blobs] != sizes:
            raise ValueError

    def _check_size(self, size: int) -> None:
        limit = self._scope.settings.max_payload_size
        if size > limit:
            message = (
                f"rank {self.sender} announces a value of {format_size(size)}, more than max_payload_size allows "
                f"on rank {self._scope.topology.rank} ({format_size(limit)}). Set the same limit on every rank"
            )
            raise PayloadError(message, [self.sender])


def copy_of(call: Call, own: Outgoing, on_graph: OnGraph) -> Incoming:
    """Returns a value that a rank sends to itself, as if it had arrived."""
    payload = Incoming.own(call, own, on_graph)
    payload.copy_from(own)
    return payload


# ---- A value for one rank: a frame with the call's number, a label and the envelope, and then the rest ----


def envelope_frame(call: Call, label: Any, payload: Outgoing) -> bytes:
    return packer.pack((call.number, label, payload.envelope))


def frame_limit(call: Call) -> int:
    """Returns an upper bound on the size of such a frame."""
    return call.scope.tuning.inline + ENTRY_OVERHEAD


def read_envelope_frame(call: Call, source: int, frame: bytes, on_graph: OnGraph) -> tuple[Any, Incoming]:
    """Returns the frame's label and its value."""
    try:
        number, label, envelope = msgpack.unpackb(frame, use_list=False)
    except (ValueError, TypeError):
        raise protocol_error(source, "its frame is malformed") from None
    if number != call.number:
        raise protocol_error(source, f"its frame is not that of call {call.number}")
    return label, Incoming(call, source, envelope, on_graph)


def move_rest(
    call: Call, schedule: Schedule, outgoing: Mapping[int, Outgoing], incoming: Mapping[int, Incoming]
) -> Steps[None]:
    """Sends and receives what did not fit the envelopes. Both mappings are by peer."""
    for round_ in schedule:
        large_sends = [step for step in round_.sends if outgoing[step.peer].has_rest]
        large_receives = [step for step in round_.receives if incoming[step.peer].blobs is None]
        if large_sends or large_receives:
            yield from Executor(call).run(
                (Round(large_sends, large_receives),),
                lambda steps: outgoing[steps[0].peer].pieces(),
                lambda steps: incoming[steps[0].peer].pieces(()),
            )
