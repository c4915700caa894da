"""Writes a treespec from front to back, and stops as soon as the value has outgrown its limit."""

from __future__ import annotations

import collections
import itertools
import struct
from typing import Any

import msgpack

from meshkit.values.blocks import Block
from meshkit.values.codec.nodes import NodeType
from meshkit.values.codec.packing import packer
from meshkit.values.refusals import MAX_NESTING, RefusalError

_MARKERS = {node: msgpack.packb(msgpack.ExtType(int(node), b"")) for node in NodeType}
# msgpack's type bytes: array 32, map 32, str 32, bin 32, ext 32 and fixext 4.
_ARRAY, _MAP, _TEXT, _BYTES, _EXTENSION, _FOUR_BYTE_EXTENSION = 0xDD, 0xDF, 0xDB, 0xC6, 0xC9, 0xD6
_pack_header = struct.Struct(">BI").pack
_pack_block = struct.Struct("<BBI").pack


class TooLargeError(Exception):
    """Raised as soon as a value is known to take at least `size` bytes, and that is past the limit."""

    def __init__(self, size: int) -> None:
        self.size = size


def block_node(index: int) -> bytes:
    """Returns the bytes that stand for a block in a treespec."""
    return _pack_block(_FOUR_BYTE_EXTENSION, NodeType.BLOCK, index)


def check_depth(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise RefusalError(f"it is nested more than {MAX_NESTING} deep, or contains itself")


class Writer:
    """Collects a treespec in `out`, and the blocks that it refers to. Together they may take `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.out = bytearray()
        self.blocks: list[Block] = []
        self._limit = limit
        # The bytes that the blocks leave of the limit.
        self.remaining = limit
        self.pack = packer.pack_any_text
        # To look up a new string gives it the next number. The receiver numbers them in the order of writing.
        self.shared_texts: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        # The strings that have been in a column, whether or not they are shared.
        self.seen_texts: set[str] = set()

    @property
    def size(self) -> int:
        return len(self.out) + self._limit - self.remaining

    def expect(self, size: int) -> None:
        """Raises TooLargeError unless `size` more bytes fit. Call it before any work in proportion to that size."""
        if len(self.out) + size > self.remaining:
            raise TooLargeError(self.size + size)

    def start_list(self, length: int) -> None:
        self.out += bytes([0x90 + length]) if length < 16 else _header(_ARRAY, length)

    def start_dict(self, length: int) -> None:
        self.out += bytes([0x80 + length]) if length < 16 else _header(_MAP, length)

    def start(self, node: NodeType, parts: int) -> None:
        """Begins a node. The caller then writes this many parts."""
        self.start_list(parts + 1)
        self.out += _MARKERS[node]

    def node(self, node: NodeType, *plain: Any, more: int = 0) -> None:
        """Begins a node, and writes some small plain parts of it. The caller then writes `more` parts."""
        self.start(node, len(plain) + more)
        for part in plain:
            self.out += self.pack(part)

    def raw(self, data: bytes, is_text: bool = False) -> None:
        """Writes bytes, or encoded text, into the treespec itself."""
        self.expect(len(data))
        self.out += _header(_TEXT if is_text else _BYTES, len(data))
        self.out += data

    def text(self, text: str) -> None:
        self.expect(len(text))
        self.raw(text.encode("utf-8", "surrogatepass"), is_text=True)

    def big_int(self, number: int) -> None:
        size = number.bit_length() // 8 + 1
        self.expect(size)
        self.out += _header(_EXTENSION, size) + bytes([NodeType.BIG_INT]) + number.to_bytes(size, "little", signed=True)

    def add_block(self, block: Block) -> int:
        """Adds a block without writing a reference to it, and returns its index."""
        self.expect(block.array.nbytes)
        self.remaining -= block.array.nbytes
        self.blocks.append(block)
        return len(self.blocks) - 1

    def block(self, block: Block) -> None:
        """Adds a block, and writes a reference to it."""
        self.out += block_node(self.add_block(block))


def _header(kind: int, length: int) -> bytes:
    if length >> 32:
        raise RefusalError("it is too long. Use arrays or bytes for so much data")
    return _pack_header(kind, length)
