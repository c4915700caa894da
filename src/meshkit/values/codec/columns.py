"""Writes a long list by column, so that the loops over its items run in C.

Items of one type make a column. A column of containers is written as the columns of their contents: 100,000 pairs
become two columns of numbers. `column_builders` has the inverse of each node. Every item costs at least a byte at each
level, which bounds both the sender's work before a refusal and the receiver's memory.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Iterable
from itertools import chain, compress, islice, repeat
from operator import attrgetter, countOf, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from meshkit.process import interrupts
from meshkit.values import dtypes, instances, libraries, registries
from meshkit.values.codec.nodes import NodeType
from meshkit.values.codec.writer import check_depth

if TYPE_CHECKING:
    from meshkit.values.codec.encode import Encoder

# A shorter list is written item by item.
SHORTEST = 32
# Items are taken a chunk at a time. That bounds the scratch memory, and finds a cycle before it has fanned out.
CHUNK = 1 << 14
_WIDEST_ROW = 16
_MOST_TYPES = 16
# So many items at the start of a chunk show whether it is worth a search for repeats.
_SAMPLE = 256
# Average sizes in bytes, above which items are better written one by one.
_SMALL_ARRAY = 1024
_SHORT_TEXT = 128
_POSITIONS = np.arange(CHUNK)

# Writes a chunk of items at some depth as one node. Returns False, having written nothing, if it cannot.
ColumnWriter = Callable[["Encoder", list[Any], int], bool]


def write(encoder: Encoder, items: Iterable[Any], count: int, depth: int) -> None:
    """Writes a node that stands for the list of the items, which are at this depth."""
    encoder.expect(count)
    starts = range(0, count, CHUNK)
    source = iter(items)
    if len(starts) != 1:
        encoder.start(NodeType.CHAIN, len(starts))
    for start in starts:
        chunk = items[start : start + CHUNK] if type(items) is list else list(islice(source, CHUNK))
        is_written = len(chunk) >= SHORTEST and (_repeats(encoder, chunk, depth) or _by_type(encoder, chunk, depth))
        if not is_written:
            _one_by_one(encoder, chunk, depth)
        encoder.expect(0)


def _one_by_one(encoder: Encoder, items: list[Any], depth: int) -> None:
    encoder.start_list(len(items))
    for item in items:
        encoder.write(item, depth)


def _column(encoder: Encoder, items: list[Any], depth: int) -> None:
    write(encoder, items, len(items), depth)


def _by_type(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes items of one type by that type's writer, and items of several types as a column for each."""
    types = list(map(type, items))
    kind = types[0]
    if types[-1] is kind and types.count(kind) == len(types):
        writer = _WRITERS.get(kind) or (_numpy_scalars if issubclass(kind, np.generic) else _instances)
        return writer(encoder, items, depth)
    kinds = {kind: code for code, kind in enumerate(dict.fromkeys(types))}
    if len(kinds) > _MOST_TYPES:
        return False
    if kinds.keys() <= {type(None), bool, int, float}:
        return _mixed_numbers(encoder, items, depth)
    codes = bytes(map(kinds.__getitem__, types))
    encoder.node(NodeType.MIXED, codes, more=len(kinds))
    for code in kinds.values():
        is_chosen = (np.frombuffer(codes, np.uint8) == code).tobytes()
        _column(encoder, list(compress(items, is_chosen)), depth)
    return True


# ---- Leaves ----


def can_be_shared(kind: type) -> bool:
    """Returns whether a receiver may use one object of this type for many items, as it may if that is immutable."""
    return kind is str or kind is type(None) or issubclass(kind, enum.Enum)


def _repeats(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes a few objects that each occur many times, such as class labels, as those objects and a code per item.

    The items are told apart by their addresses, in a hash table that NumPy fills, so that none of them is touched.
    """
    if len(items) < 2 * _SAMPLE or not can_be_shared(type(items[0])):
        return False
    if len(set(map(id, items[:_SAMPLE]))) > _SAMPLE - 8:
        return False
    positions = _POSITIONS[: len(items)]
    objects = np.fromiter(items, object, len(items))
    addresses = np.frombuffer(objects.tobytes(), np.intp)
    # Each item is represented by the last in its bucket, if that is the same object, and otherwise by itself.
    buckets = (addresses >> 4) & 0xFFFF
    table = np.empty(1 << 16, np.intp)
    table[buckets] = positions
    representatives = table.take(buckets)
    np.copyto(representatives, positions, where=addresses.take(representatives) != addresses)
    (kept,) = (representatives == positions).nonzero()
    distinct = objects.take(kept).tolist()
    if len(kept) > len(items) // 2 or not all(map(can_be_shared, set(map(type, distinct)))):
        return False
    codes = np.empty(len(items), "u1" if len(kept) <= 256 else "<u2")
    codes[kept] = positions[: len(kept)]
    encoder.node(NodeType.REPEATS, codes.itemsize, codes.take(representatives).tobytes(), more=1)
    _column(encoder, distinct, depth)
    return True


def _floats(encoder: Encoder, items: list[Any], depth: int) -> bool:
    encoder.node(NodeType.NUMBERS, "<f8", struct.pack(f"<{len(items)}d", *items))
    return True


def _ints(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes integers in the narrowest dtype that holds them all, unless one needs more than 64 bits."""
    try:
        numbers = np.frombuffer(struct.pack(f"<{len(items)}q", *items), "<i8")
    except struct.error:
        return False
    bits = max(int(numbers.max()), ~int(numbers.min())).bit_length()
    dtype = next(f"<i{size}" for size in (1, 2, 4, 8) if bits < 8 * size)
    encoder.node(NodeType.NUMBERS, dtype, numbers.astype(dtype).tobytes())
    return True


def _mixed_numbers(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes numbers, bools and None as msgpack does, unless an integer needs more than 64 bits."""
    try:
        encoder.out += encoder.pack(items)
    except OverflowError:
        return False
    return True


def _texts(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes strings. If many have come before, they go into the shared table, so none is written more than twice."""
    seen = encoder.seen_texts
    seen_before = len(seen)
    seen.update(items)
    repeated = len(items) - (len(seen) - seen_before)
    length = sum(map(len, items))
    if not repeated or (repeated < len(items) // 8 and length < _SHORT_TEXT * len(items)):
        _each_text(encoder, items, length)
        return True
    table = encoder.shared_texts
    shared_before = len(table)
    codes = np.fromiter(map(table.__getitem__, items), "<u4", len(items))  # which adds the new ones to the table
    new = list(islice(reversed(table), len(table) - shared_before))[::-1]
    codes = codes.astype("u1" if len(table) <= 1 << 8 else "<u2" if len(table) <= 1 << 16 else "<u4")
    encoder.node(NodeType.SHARED_TEXTS, codes.itemsize, codes.tobytes(), more=1)
    _each_text(encoder, new, sum(map(len, new)))
    return True


def _each_text(encoder: Encoder, items: list[str], length: int) -> None:
    """Writes strings of this total length in full: joined by NULs if they are short and hold none, else one by one."""
    encoder.expect(length)
    if length < 4 * _SHORT_TEXT * len(items):
        joined = "\0".join(items)
        if joined.count("\0") == len(items) - 1:
            encoder.start(NodeType.TEXTS, 1)
            encoder.raw(joined.encode("utf-8", "surrogatepass"))
            return
    encoder.start_list(len(items))
    for item in items:
        encoder.text(item)


def _short_bytes(encoder: Encoder, items: list[Any], depth: int) -> bool:
    if sum(map(len, items)) > _SHORT_TEXT * len(items):
        return False
    encoder.out += encoder.pack(items)
    return True


def _numpy_scalars(encoder: Encoder, items: list[Any], depth: int) -> bool:
    dtype = items[0].dtype
    if dtype.kind not in "biufc" or dtype.type is not type(items[0]):
        return False
    encoder.node(NodeType.NUMPY_SCALARS, dtypes.describe(dtype), np.array(items, dtype).tobytes())
    return True


def _small_arrays(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes small arrays of one dtype as a column of shapes, and their bytes end to end."""
    dtype = items[0].dtype
    size = sum(map(attrgetter("nbytes"), items))
    if encoder.to_reduce or size > _SMALL_ARRAY * len(items) or dtype.kind not in "biufc":
        return False
    each = list(map(attrgetter("dtype"), items))
    if each.count(dtype) < len(items) or countOf(map(attrgetter("metadata"), each), None) < len(items):
        return False
    encoder.expect(size)
    encoder.node(NodeType.ARRAYS, dtypes.describe(dtype), more=2)
    _column(encoder, list(map(attrgetter("shape"), items)), 0)
    encoder.raw(b"".join(map(np.ndarray.tobytes, items)))
    return True


# ---- Containers ----


def _lengths(items: list[Any], depth: int) -> bytes | None:
    """Returns each container's length as a byte, or None if one has 256 items or more, and so is a column itself."""
    check_depth(depth)
    try:
        return bytes(map(len, items))
    except ValueError:
        return None


def _sequences(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes lists or tuples: a column for each index if they are short and of one length, else one for all items."""
    lengths = _lengths(items, depth)
    if lengths is None:
        return False
    are_tuples = type(items[0]) is tuple
    width = lengths[0]
    if 0 < width <= _WIDEST_ROW and lengths.count(width) == len(items):
        encoder.node(NodeType.ROWS, are_tuples, lengths, more=width)
        for index in range(width):
            _column(encoder, list(map(itemgetter(index), items)), depth + 1)
    else:
        encoder.node(NodeType.RAGGED, are_tuples, lengths, more=1)
        write(encoder, chain.from_iterable(items), sum(lengths), depth + 1)
    return True


def _dicts(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes dicts: a column for each key if all have the same, else one for all keys and one for all values."""
    lengths = _lengths(items, depth)
    if lengths is None:
        return False
    keys = list(items[0])
    if keys and lengths.count(len(keys)) == len(items) and _have_keys(items, keys):
        encoder.node(NodeType.RECORDS, lengths, more=1 + len(keys))
        _one_by_one(encoder, keys, depth + 1)
        for key in keys:
            _column(encoder, list(map(itemgetter(key), items)), depth + 1)
    else:
        encoder.node(NodeType.DICTS, lengths, more=2)
        known = len(encoder.blocks)
        write(encoder, chain.from_iterable(items), sum(lengths), depth + 1)
        encoder.check_no_arrays_since(known, "its keys")
        write(encoder, chain.from_iterable(map(dict.values, items)), sum(lengths), depth + 1)
    return True


def _have_keys(items: list[Any], keys: list[Any]) -> bool:
    """Returns whether all the dicts have these keys in this order. The keys must be strings, since 1 equals True."""
    step = max(1, CHUNK // len(keys))
    for start in range(0, len(items), step):
        theirs = list(chain.from_iterable(items[start : start + step]))
        if list(map(type, theirs)).count(str) < len(theirs) or theirs != keys * (len(theirs) // len(keys)):
            return False
    return True


def _instances(encoder: Encoder, items: list[Any], depth: int) -> bool:
    """Writes instances of one dataclass or named tuple as columns of their items, `__dict__`s and slots."""
    kind = type(items[0])
    base = instances.base_of(kind)
    if base not in (object, tuple) or libraries.of(items[0]) or (encoder.to_reduce and registries.flatten(items[0])):
        return False
    check_depth(depth)
    slots = None
    with interrupts.suppress(AttributeError):  # some instance has a slot that is not set
        slots = {name: list(map(slot.__get__, items)) for name, slot in instances.slots_of(kind).items()}
    if slots is None:
        return False
    encoder.node(NodeType.INSTANCES, bytes(len(items)), list(slots), more=3 + len(slots))
    encoder.reference(kind)
    contents = list(map(tuple.__getitem__, items, repeat(slice(None)))) if base is tuple else []
    _column(encoder, contents, depth)
    _column(encoder, list(map(vars, items)) if kind.__dictoffset__ else [], depth)
    for values in slots.values():
        _column(encoder, values, depth + 1)
    return True


_WRITERS: dict[type, ColumnWriter] = {
    float: _floats,
    int: _ints,
    bool: _mixed_numbers,
    type(None): _mixed_numbers,
    str: _texts,
    bytes: _short_bytes,
    np.ndarray: _small_arrays,
    list: _sequences,
    tuple: _sequences,
    dict: _dicts,
}
