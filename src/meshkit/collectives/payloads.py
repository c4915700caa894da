"""A value in transit. Its *envelope* travels in a frame; what does not fit there follows as pieces.

An envelope is one of:
    a float, bool, None or 64-bit int    the value itself
    (treespec, specs, blobs)              all of a small value
    (treespec, specs, None)               the blocks follow
    (length, length)                     the treespec and the packed specs follow, and then the blocks
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import msgpack
import numpy as np

from meshkit.algorithms import pieces
from meshkit.algorithms.executor import Piece, garbled
from meshkit.core.call import COLLECTIVE, Call
from meshkit.errors import PayloadError
from meshkit.text import format_size
from meshkit.values import graphs
from meshkit.values.blocks import BYTES, TEXT, Placeholder, read_spec
from meshkit.values.codec.decode import Treespec, decode
from meshkit.values.codec.encode import Encoded, encode
from meshkit.values.codec.nodes import Encoding
from meshkit.values.codec.packing import packer
from meshkit.values.memory import Array, fill

_BARE = frozenset([float, bool, type(None)])
# A header may be this much longer than its value's payload, which does not count the specs.
_HEADER_SLACK = 64 << 20
# The collectives by which, as by a message, a value passes from one rank to others.
_HANDING_OVER = ("broadcast", "scatter")


def is_bare(value: Any) -> bool:
    return type(value) in _BARE or (type(value) is int and -(1 << 63) <= value < 1 << 64)


class Outgoing:
    """The sender's side."""

    def __init__(self, call: Call, value: Any, inline_limit: int | None = None, to_reduce: bool = False) -> None:
        """Without a limit, the envelope is for the opening round, in which every rank has one.

        Tensors on a GPU are copied to the host together if this is called through `staged`.
        """
        self._tuning = tuning = call.scope.tuning
        self.encoded = _NOTHING
        self.envelope = value
        self.header: list[Array] = []
        self.arrays: list[Array] = []  # those that follow
        if is_bare(value):
            return
        if inline_limit is None:
            inline_limit = tuning.inline_limit(call.topology.size)
        settings = call.scope.settings
        encoded = encode(value, settings.max_payload_size, settings.allow_pickle, to_reduce)
        self.encoded = encoded
        specs = tuple([block.spec for block in encoded.blocks])
        overhead = len(msgpack.packb(specs) if len(specs) > 1 else packer.pack(specs))
        if encoded.nbytes + overhead + 5 * len(specs) <= inline_limit:
            self.envelope = (
                bytes(encoded.treespec),
                specs,
                tuple([block.array.tobytes() for block in encoded.blocks]),
            )
            return
        self.arrays = [block.array for block in encoded.blocks]
        if len(encoded.treespec) + overhead <= inline_limit:
            self.envelope = (bytes(encoded.treespec), specs, None)
        else:
            packed_specs = msgpack.packb(specs)
            self.header = [np.frombuffer(part, np.uint8) for part in (encoded.treespec, packed_specs)]
            self.envelope = (len(encoded.treespec), len(packed_specs))

    @property
    def has_rest(self) -> bool:
        return type(self.envelope) is tuple and (len(self.envelope) == 2 or self.envelope[2] is None)

    def pieces(self) -> Iterator[memoryview]:
        yield from pieces.outgoing(self.header, self._tuning)
        yield from pieces.outgoing(self.arrays, self._tuning)


_NOTHING = Encoded(b"", [], 0)


class Incoming:
    """A receiver's side."""

    def __init__(self, call: Call, sender: int, envelope: Any) -> None:
        self._scope, self.sender = call.scope, sender
        self._bare = envelope
        hands_over = call.kind is not COLLECTIVE or call.verb in _HANDING_OVER
        self._on_graph = call.on_graph or (graphs.as_handed_over if hands_over else graphs.as_gathered)
        self.treespec: Treespec | None = None
        self.placeholders: list[Placeholder] = []
        self.blobs: Sequence[bytes] | None = ()
        # Room for a header that follows.
        self.header: list[Array] = []
        if type(envelope) is not tuple:
            return
        try:
            if len(envelope) == 2:
                self._check_size(envelope[0])
                self._check_size(envelope[1] - _HEADER_SLACK)
                self.header, self.blobs = [np.empty(length, np.uint8) for length in envelope], None
            else:
                treespec, specs, self.blobs = envelope
                self._read_header(treespec, specs)
        except (ValueError, TypeError):
            raise garbled(sender, "its envelope is malformed") from None

    @classmethod
    def own(cls, call: Call, own: Outgoing) -> Incoming:
        """The sender's private copy, which needs no header to arrive."""
        if not own.header:
            return cls(call, call.topology.rank, own.envelope)
        encoded = own.encoded
        return cls(call, call.topology.rank, (encoded.treespec, [block.spec for block in encoded.blocks], None))

    def _check_size(self, size: int) -> None:
        limit = self._scope.settings.max_payload_size
        if size > limit:
            message = (
                f"rank {self.sender} announces a value of {format_size(size)}, more than max_payload_size allows "
                f"on rank {self._scope.topology.rank} ({format_size(limit)}). Set the same limit on every rank"
            )
            raise PayloadError(message, [self.sender])

    def _read_header(self, treespec: Treespec, specs: Any) -> None:
        if not isinstance(treespec, (bytes, bytearray, memoryview)):
            raise TypeError
        self.treespec = treespec
        self.placeholders = [Placeholder(read_spec(spec), index) for index, spec in enumerate(specs)]
        sizes = [placeholder.spec.nbytes for placeholder in self.placeholders]
        self._check_size(sum(sizes))
        if self.blobs is not None and [len(blob) for blob in self.blobs] != sizes:
            raise ValueError

    def header_arrived(self) -> None:
        if self.header:
            treespec, specs = self.header
            self.header = []
            try:
                self._read_header(treespec.data, msgpack.unpackb(specs.data, use_list=False))
            except (ValueError, TypeError):
                raise garbled(self.sender, "its header is malformed") from None

    def make_room(self) -> list[Array]:
        """Returns the memory that is still to be filled. A value that came whole gets its own as it is opened."""
        return [placeholder.receive_buffer() for placeholder in self.placeholders] if self.blobs is None else []

    def make_room_for_copy(self, own: Outgoing) -> list[Array | None]:
        """As `make_room`, on the sender. What cannot be changed needs no copy."""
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
        for copy, array in zip(self.make_room_for_copy(own), own.arrays, strict=True):
            if copy is not None:
                copy[...] = array

    def pieces(self, forward: Sequence[int]) -> Iterator[Piece]:
        yield from pieces.incoming(self.header, self._scope.tuning, forward)
        self.header_arrived()
        yield from pieces.incoming(self.make_room(), self._scope.tuning, forward)

    @property
    def form(self) -> int:
        """Once the header has arrived."""
        return self.treespec[-1] if self.treespec else Encoding.PLAIN

    def open(self, skeleton: bool = False, to_reduce: bool = False) -> Any:
        if self.treespec is None:
            return self._bare
        if self.blobs and not skeleton:
            for placeholder, blob in zip(self.placeholders, self.blobs, strict=True):
                fill(placeholder.receive_buffer(), blob)
        try:
            return decode(
                self.treespec, self.placeholders, self._scope.settings.allow_pickle, skeleton, to_reduce, self._on_graph
            )
        except PayloadError as error:
            message = f"rank {self._scope.topology.rank} cannot rebuild the value from rank {self.sender}: {error}"
            raise PayloadError(message, [self.sender]) from error.__cause__


def copy_of(call: Call, own: Outgoing) -> Incoming:
    payload = Incoming.own(call, own)
    payload.copy_from(own)
    return payload
