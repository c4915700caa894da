"""Writes a treespec from front to back, and stops as soon as the value has outgrown its limit."""

from __future__ import annotations

import collections
import itertools
import struct
from typing import Any

import msgpack

from meshkit.values.blocks import Block
from meshkit.values.codec.nodes import Node
from meshkit.values.codec.packing import packer
from meshkit.values.refusals import MAX_NESTING, RefusalError

_MARKERS = {node: msgpack.packb(msgpack.ExtType(int(node), b"")) for node in Node}
_ARRAY, _MAP, _TEXT, _BYTES, _EXTENSION, _FOUR_BYTE_EXTENSION = 0xDD, 0xDF, 0xDB, 0xC6, 0xC9, 0xD6
_pack_header = struct.Struct(">BI").pack
_pack_block = struct.Struct("<BBI").pack


class TooLargeError(Exception):
    def __init__(self, size: int) -> None:
        self.size = size  # at least


def block_node(index: int) -> bytes:
    return _pack_block(_FOUR_BYTE_EXTENSION, Node.BLOCK, index)


def check_depth(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise RefusalError(f"it is nested more than {MAX_NESTING} deep, or contains itself")


class Writer:
    def __init__(self, limit: int) -> None:
        self.out = bytearray()
        self.blocks: list[Block] = []
        self._limit = limit
        # What the blocks leave of the limit.
        self.room = limit
        self.pack = packer.pack_any_text
        # To look up a new string gives it the next number. The receiver numbers them in the order of writing.
        self.shared_texts: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self.seen_texts: set[str] = set()

    @property
    def size(self) -> int:
        return len(self.out) + self._limit - self.room

    def expect(self, size: int) -> None:
        """Comes before any work or memory in proportion to `size`."""
        if len(self.out) + size > self.room:
            raise TooLargeError(self.size + size)

    def start_list(self, length: int) -> None:
        self.out += bytes([0x90 + length]) if length < 16 else _header(_ARRAY, length)

    def start_dict(self, length: int) -> None:
        self.out += bytes([0x80 + length]) if length < 16 else _header(_MAP, length)

    def start(self, node: Node, parts: int) -> None:
        self.start_list(parts + 1)
        self.out += _MARKERS[node]

    def node(self, node: Node, *plain: Any, more: int = 0) -> None:
        """A node with some small plain parts. The caller writes `more` after them."""
        self.start(node, len(plain) + more)
        for part in plain:
            self.out += self.pack(part)

    def raw(self, data: bytes, is_text: bool = False) -> None:
        self.expect(len(data))
        self.out += _header(_TEXT if is_text else _BYTES, len(data))
        self.out += data

    def text(self, text: str) -> None:
        self.expect(len(text))
        self.raw(text.encode("utf-8", "surrogatepass"), is_text=True)

    def big_int(self, number: int) -> None:
        self.expect(size := number.bit_length() // 8 + 1)
        self.out += _header(_EXTENSION, size) + bytes([Node.BIG_INT]) + number.to_bytes(size, "little", signed=True)

    def add_block(self, block: Block) -> int:
        self.expect(block.array.nbytes)
        self.room -= block.array.nbytes
        self.blocks.append(block)
        return len(self.blocks) - 1

    def block(self, block: Block) -> None:
        self.out += block_node(self.add_block(block))


def _header(kind: int, length: int) -> bytes:
    if length >> 32:
        raise RefusalError("it is too long. Use arrays or bytes for so much data")
    return _pack_header(kind, length)
