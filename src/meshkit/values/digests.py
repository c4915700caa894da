"""Computes a digest for each leaf of a value, which is the same in any process that holds the same bits.

A hash of the codec's output would not do. That keeps the order of dicts and sets, and which strings are one object.
"""

from __future__ import annotations

import copyreg
import enum
import hashlib
import marshal
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any, NamedTuple

import numpy as np

from meshkit.errors import PayloadError
from meshkit.process.interrupts import reraise_interrupt
from meshkit.text import describe_exception, printable
from meshkit.values import containers, handles, libraries, tensors
from meshkit.values.blocks import as_block, bytes_block
from meshkit.values.containers import ATOMS
from meshkit.values.libraries import standard
from meshkit.values.memory import Array, boxes, bytes_of
from meshkit.values.refusals import MAX_NESTING, UnsupportedValueError

# Memory gets a CRC-32 for each piece, and SHA-256 takes those in order, since by itself it does under 2 GB/s. A CRC
# always notices a flipped bit or two swapped float32s, and misses any other change to its piece once in 2**32 times.
_PIECE = 256 << 10
# A longer list of atoms is one leaf.
_LONGEST_WALKED = 64
# Later versions of marshal record which objects occur twice, and that may differ between processes.
_MARSHAL_VERSION = 2
_X87_MANTISSA, _X87_BYTES = 63, 10


class LeafDigest(NamedTuple):
    """The digest of one part of a value."""

    # A description for error messages, such as "a float32 array of shape (3,)". It reveals none of the content.
    kind: str
    digest: bytes


def digest_leaves(value: Any) -> dict[str, LeafDigest]:
    """Returns the digest of each part of a value by path, in the value's own order.

    A container has an entry too, which holds only its kind.
    """
    found: dict[str, LeafDigest] = {}
    _visit(value, "", 0, found)
    return found


def digest_of(leaves: Mapping[str, LeafDigest]) -> bytes:
    """Returns one digest for a whole value, which does not depend on the order of its parts."""
    return _hash_plain(sorted((path, *leaf) for path, leaf in leaves.items()))


def _hash_plain(value: Any) -> bytes:
    return hashlib.sha256(marshal.dumps(value, _MARSHAL_VERSION)).digest()


def _hash_memory(array: Array) -> bytes:
    """Returns a hash of an array's bytes in C order, whatever its strides."""
    checksums = []
    if array.nbytes:
        step = max(_PIECE // array.itemsize, 1)
        for start in range(0, array.size, step):
            checksum = 0
            for box in boxes(array, start, min(start + step, array.size)):
                checksum = zlib.crc32(bytes_of(np.ascontiguousarray(box)), checksum)
            checksums.append(checksum)
    return _hash_plain((array.nbytes, checksums))


def _visit(node: Any, path: str, depth: int, found: dict[str, LeafDigest]) -> None:
    """Adds the digests of a node and of all its parts to `found`."""
    if depth > MAX_NESTING:
        raise _refusal(path, f"it is nested more than {MAX_NESTING} deep, or contains itself")
    if path in found:
        raise _refusal(path, "two keys print alike, so the ranks cannot match them")
    try:
        found[path], children = _digest_node(node, path, depth)
    except PayloadError:
        raise
    except Exception as error:
        reraise_interrupt(error)
        if isinstance(error, UnsupportedValueError):
            raise _refusal(path, f"it is {handles.describe(node) or error}") from None
        raise _refusal(path, describe_exception(error)) from None
    for step, child in children:
        _visit(child, path + step, depth + 1, found)


def _digest_node(node: Any, path: str, depth: int) -> tuple[LeafDigest, list[tuple[str, Any]]]:
    """Returns a node's own digest, and the children that are still to be visited, each with its step of a path."""
    kind = "a mapping" if isinstance(node, Mapping) else f"a value of type {type(node).__name__}"
    if memory := _memory_of(node):
        description, array = memory
        return LeafDigest(description, b"".join(map(_hash_memory, _without_padding(array)))), []
    if type(node) in ATOMS:
        return LeafDigest(kind, _hash_plain(node)), []
    if _is_long_list_of_atoms(node):
        return LeafDigest(f"a {type(node).__name__} of {len(node):,} items", _hash_plain(node)), []
    if isinstance(node, Set):
        items: list[dict[str, LeafDigest]] = [{} for _ in node]
        for item, leaves in zip(node, items, strict=True):
            _visit(item, path, depth + 1, leaves)
        return LeafDigest(kind, _hash_plain(sorted(map(digest_of, items)))), []
    return LeafDigest(kind, b""), list(_children(node))


def _refusal(path: str, reason: str) -> PayloadError:
    return PayloadError(f"cannot compare value{printable(path, 200)}: {printable(reason, 300)}")


def _memory_of(node: Any) -> tuple[str, Array] | None:
    """Returns a description and the memory of bytes, an array or a tensor, and None for anything else."""
    if isinstance(node, (bytes, bytearray)):
        return "bytes", bytes_block(node).array
    block = as_block(np.asarray(node) if isinstance(node, np.generic) else node)
    return (str(block.spec), block.array) if block else None


def _without_padding(array: Array) -> list[Array]:
    """Returns views of an array that leave out its padding, which holds whatever was there before.

    There is padding between a record's fields, and at the end of an x87 long double.
    """
    if array.dtype.names:
        return [part for name in array.dtype.names for part in _without_padding(array[name])]
    if array.dtype.type is np.clongdouble:
        return [*_without_padding(array.real), *_without_padding(array.imag)]
    if array.dtype.type is np.longdouble and np.finfo(np.longdouble).nmant == _X87_MANTISSA:
        return [np.asarray(array, np.longdouble)[..., None].view(np.uint8)[..., :_X87_BYTES]]
    return [array]


def _is_long_list_of_atoms(node: Any) -> bool:
    return type(node) in (list, tuple) and len(node) > _LONGEST_WALKED and ATOMS.issuperset(map(type, node))


def _children(node: Any) -> Iterable[tuple[str, Any]]:
    """Returns the parts by which an object is compared, each with its step of a path."""
    if containers.has_state_dict(node):
        return [(".state_dict()", node.state_dict())]
    if container := containers.open_container(node, as_stored=True):
        return _contents(container)
    if isinstance(node, ValuesView):
        return _children(list(node))
    if isinstance(node, types.GeneratorType):
        raise UnsupportedValueError("a generator, which comparing would use up. Pass list(...) of it")
    if isinstance(node, types.ModuleType):
        return [(".__name__", node.__name__)]
    if isinstance(node, (type, types.FunctionType, types.BuiltinFunctionType)):
        return [(".__qualname__", node.__qualname__)]
    if isinstance(node, enum.Enum):
        return [(".value", node.value)]
    if isinstance(node, np.ma.MaskedArray):
        return [(".data", node.data), (".mask", np.ma.getmaskarray(node))]
    if isinstance(node, np.ndarray):
        plain = np.asarray(node)
        return [(".shape", node.shape), (".flat", plain.ravel().tolist() if node.dtype.hasobject else plain)]
    if library := libraries.of(node):
        adapter = libraries.module(library)
        comparable = adapter.comparable(node) if library in ("pandas", "pyarrow", "datasets") else None
        return comparable.items() if comparable else _parts(adapter.take_apart(node))
    if (parts := tensors.take_apart(node)) is not None:
        return _parts(parts)
    if recipe := standard.recipe_for(node):
        return _parts(recipe.take_apart(node))
    return _as_pickle_sees(node)


def _contents(container: containers.Container) -> Iterator[tuple[str, Any]]:
    """Yields a container's children and extras, except for a mapping's private attributes."""
    for key, child in container.children.items():
        yield container.step(key), child
    for name, extra in container.extras.items():
        if not (container.family == containers.MAPPING and name.startswith("_")):
            yield f".{name}", extra
    if container.flattened:
        yield " (its static part)", container.flattened.static


def _parts(parts: Iterable[Any]) -> Iterable[tuple[str, Any]]:
    return ((f" (part {index})", part) for index, part in enumerate(parts))


def _as_pickle_sees(node: Any) -> Iterable[tuple[str, Any]]:
    """Returns the parts that pickle would store. No pickle is made or loaded, so this needs no `allow_pickle`."""
    if handle := handles.describe(node):
        raise UnsupportedValueError(handle)
    registered = copyreg.dispatch_table.get(type(node))
    reduced = registered(node) if registered else node.__reduce_ex__(4)
    if isinstance(reduced, str):
        return _parts([reduced])
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    rest = [arguments, list(items or ()), dict(pairs or ())]
    if type(state) is dict:
        return [*((f".{name}", child) for name, child in state.items()), *_parts(rest)]
    return _parts([*rest, state])
