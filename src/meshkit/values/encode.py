"""Takes a value apart into a treespec and blocks."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgpack
import numpy as np

from meshkit.errors import PayloadError
from meshkit.text import describe_exception, format_size, printable
from meshkit.values import blocks, classes, dtypes, standard, tensors
from meshkit.values.blocks import Block
from meshkit.values.nodes import MAX_NESTING, Node, UnsupportedError

# Bytes and text from this length on are blocks.
_LONG = 4096
_PLAIN = frozenset([type(None), bool, int, float, str])
_MARKERS = {node: msgpack.ExtType(int(node), b"") for node in Node}
_FIRST_BLOCK = msgpack.ExtType(int(Node.BLOCK), bytes(4))
_ONE_BLOCK = msgpack.packb(_FIRST_BLOCK)
ARRAY_VIEWS = {kind.__name__: kind for kind in (np.matrix, np.recarray)}


class Encoded(NamedTuple):
    treespec: bytes
    blocks: list[Block]
    nbytes: int
    # Whether any tensor came from another device than the CPU.
    from_device: bool = False


def encode(value: Any, max_size: int, allow_pickle: bool, canonical: bool = False) -> Encoded:
    """A `canonical` treespec is only for comparing. The order within sets and dicts does not affect it."""
    if type(value) is np.ndarray and value.ndim and not value.dtype.hasobject and value.dtype.names is None:
        encoded = Encoded(_ONE_BLOCK, [blocks.array_block(value)], value.nbytes)
    else:
        encoded = (_CanonicalEncoder if canonical else _Encoder)(allow_pickle).encode(value)
    if encoded.nbytes > max_size:
        raise PayloadError(
            f"the value takes {format_size(encoded.nbytes)}, more than max_payload_size allows "
            f"({format_size(max_size)}). Send it in parts, or raise MESHKIT_MAX_PAYLOAD_SIZE on every rank"
        )
    return encoded


class _RefusalError(Exception):
    """Collects the path to the offending value on its way up."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str] = []


def _pack_big_int(number: object) -> Any:
    if type(number) is not int:
        raise TypeError(f"cannot pack {type(number).__name__}")
    return msgpack.ExtType(int(Node.BIG_INT), number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True))


def _packed(node: Any) -> bytes:
    return bytes(msgpack.packb(node, default=_pack_big_int, unicode_errors="surrogatepass"))


class _Encoder:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._blocks: list[Block] = []
        self._from_device = False

    def encode(self, value: Any) -> Encoded:
        try:
            tree = self._walk(value, 0)
            treespec = _packed(tree)
        except _RefusalError as refusal:
            path = printable("".join(reversed(refusal.path)), 200)
            raise PayloadError(f"cannot send value{path}: {refusal.reason}") from None
        except ValueError as error:
            raise PayloadError(f"cannot send the value: {error}. Use arrays or bytes for so much data") from None
        size = len(treespec) + sum(block.array.nbytes for block in self._blocks)
        return Encoded(treespec, self._blocks, size, self._from_device)

    def _walk(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str or kind is bytes:
            return value if len(value) < _LONG else self._add(blocks.bytes_block(value))
        if kind in _PLAIN:
            return value
        if kind is bytearray:
            return self._add(blocks.bytes_block(value))
        if kind is list:
            return self._items(value, depth)
        if kind is tuple:
            return [_MARKERS[Node.TUPLE], *self._items(value, depth)]
        if kind is dict:
            return self._dict(value, depth)
        try:
            return self._other(value, depth)
        except UnsupportedError as unsupported:
            return [_MARKERS[Node.PICKLE], self._walk(self._pickle(value, str(unsupported)), depth)]

    def _add(self, block: Block) -> Any:
        self._blocks.append(block)
        return msgpack.ExtType(int(Node.BLOCK), (len(self._blocks) - 1).to_bytes(4, "little"))

    def _items(self, items: Any, depth: int, keys: Iterable[Any] | None = None, step: str = "[{!r}]") -> Any:
        if depth >= MAX_NESTING:
            raise _RefusalError(f"it is nested more than {MAX_NESTING} deep, or contains itself")
        if _PLAIN.issuperset(map(type, items)):
            return items
        nodes = []
        try:
            for item in items:
                nodes.append(self._walk(item, depth + 1))
        except _RefusalError as refusal:
            refusal.path.append(step.format(len(nodes) if keys is None else list(keys)[len(nodes)]))
            raise
        return nodes

    def _dict(self, mapping: dict[Any, Any], depth: int, step: str = "[{!r}]") -> Any:
        values = mapping.values()
        nodes = self._items(values, depth, mapping, step)
        if _PLAIN.issuperset(map(type, mapping)):
            return mapping if nodes is values else dict(zip(mapping, nodes, strict=True))
        return [_MARKERS[Node.DICT], self._items(list(mapping), depth, step=".keys()[{}]"), list(nodes)]

    def _parts(self, parts: Iterable[Any], depth: int) -> list[Any]:
        """The parts of an object. A list or dict among them counts as the object's own level of nesting."""
        if depth > MAX_NESTING:
            raise _RefusalError(f"it is nested more than {MAX_NESTING} deep, or contains itself")
        return [self._walk(part, depth if type(part) in (list, dict) else depth + 1) for part in parts]

    def _other(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, (np.ndarray, np.generic, np.dtype)):
            return self._numpy(value, depth)
        if tensors.is_tensor(value) and kind.__name__ != "Parameter" and tensors.is_dense(value):
            block = blocks.tensor_block(value)
            self._from_device |= not value.is_cpu
            if block.array.ndim:
                return self._add(block)
            return [_MARKERS[Node.TENSOR_0D], block.spec.dtype, block.array.tobytes()]
        if (parts := tensors.take_apart(value)) is not None:
            return [_MARKERS[Node.TORCH], *self._parts(parts, depth)]
        if isinstance(value, type):
            return [_MARKERS[Node.CLASS], *classes.name_of(value)]
        # An OrderedDict may carry attributes, as the state_dict of a torch module does.
        if kind in standard.RECIPES and not (kind is collections.OrderedDict and vars(value)):
            return [
                _MARKERS[Node.STANDARD],
                kind.__name__,
                *self._parts(standard.RECIPES[kind].take_apart(value), depth),
            ]
        contents, attributes, mirrored = classes.take_apart(value, lossless=self._allow_pickle)
        return [
            _MARKERS[Node.INSTANCE],
            *classes.name_of(kind),
            *self._parts([contents], depth),
            self._dict(attributes, depth, ".{}"),
            mirrored,
        ]

    def _numpy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, np.dtype):
            return [_MARKERS[Node.NUMPY_DTYPE], dtypes.describe(value)]
        if isinstance(value, np.generic):
            if value.dtype.hasobject or not issubclass(value.dtype.type, kind):
                raise UnsupportedError(f"a {kind.__name__}")
            data = value.tobytes() if value.dtype.itemsize else b""
            return [_MARKERS[Node.NUMPY_SCALAR], dtypes.describe(value.dtype), data]
        if kind.__name__ == "MaskedArray" and kind is np.ma.MaskedArray:
            return [
                _MARKERS[Node.MASKED_ARRAY],
                *self._parts([value.data, value.mask, value.fill_value], depth),
            ]
        if kind in ARRAY_VIEWS.values():
            return [_MARKERS[Node.ARRAY_VIEW], kind.__name__, self._numpy(np.asarray(value), depth)]
        if kind is not np.ndarray and kind is not np.memmap:
            raise UnsupportedError(f"a {kind.__module__}.{kind.__qualname__}, which is a subclass of ndarray")
        described = dtypes.describe(value.dtype)
        if value.dtype.hasobject and value.dtype.names:
            columns = self._items([value[name] for name in value.dtype.names], depth, value.dtype.names)
            return [_MARKERS[Node.OBJECT_ARRAY], described, value.shape, columns]
        if value.dtype.hasobject:
            items = self._items(value.reshape(-1).tolist(), depth, step=".flat[{}]")
            return [_MARKERS[Node.OBJECT_ARRAY], described, value.shape, items]
        if value.ndim:
            return self._add(blocks.array_block(value))
        return [_MARKERS[Node.ARRAY_0D], described, value.tobytes()]

    def _pickle(self, value: Any, what: str) -> bytes:
        if not self._allow_pickle:
            raise _RefusalError(
                f"it is {printable(what, 200)}. Convert it to plain data, or set allow_pickle "
                "(MESHKIT_ALLOW_PICKLE=on) on every rank if the ranks trust each other"
            )
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(value))
        except Exception as error:
            raise _RefusalError(f"even pickle cannot take it ({describe_exception(error)})") from None


class _CanonicalEncoder(_Encoder):
    def _walk(self, value: Any, depth: int) -> Any:
        if type(value) in (set, frozenset):
            return [_MARKERS[Node.STANDARD], *sorted(map(_packed, self._items(list(value), depth)))]
        return super()._walk(value, depth)

    def _dict(self, mapping: dict[Any, Any], depth: int, step: str = "") -> Any:
        return [_MARKERS[Node.DICT], *sorted(map(_packed, self._items(list(mapping.items()), depth)))]


def is_one_block(treespec: object) -> bool:
    return bool(treespec == _ONE_BLOCK)
