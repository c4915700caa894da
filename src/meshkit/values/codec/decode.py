"""Rebuilds a value from its treespec and blocks. The treespec has been received, and may be any bytes at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from meshkit.errors import PayloadError
from meshkit.text import describe_exception, printable
from meshkit.values import instances, libraries, registries, tensors
from meshkit.values.blocks import TENSOR, TEXT, Placeholder, Spec, allocate
from meshkit.values.codec import arrays, classes, column_builders
from meshkit.values.codec.arrays import bounded
from meshkit.values.codec.encode import is_one_block
from meshkit.values.codec.nodes import Encoding, NodeType
from meshkit.values.graphs import OnGraph, as_handed_over
from meshkit.values.libraries import standard
from meshkit.values.memory import fill
from meshkit.values.refusals import NoSkeletonError, exactly

Treespec = bytes | bytearray | memoryview


def decode(
    treespec: Treespec,
    placeholders: Sequence[Placeholder],
    allow_pickle: bool,
    skeleton: bool = False,
    to_reduce: bool = False,
    on_graph: OnGraph = as_handed_over,
) -> Any:
    """Returns the value that a treespec describes. Raises PayloadError if it cannot be rebuilt here.

    A `skeleton` has the placeholders themselves instead of their values, so it can be built before they have arrived.
    In a skeleton, and in a value `to_reduce`, registered pytrees stay flattened.
    """
    try:
        if len(placeholders) == 1 and type(treespec) is bytes and is_one_block(treespec):
            return placeholders[0] if skeleton else placeholders[0].value()
        if treespec[-1] == Encoding.PICKLE:
            return _unpickle(treespec, placeholders, allow_pickle, skeleton, on_graph)
        decoder = _Decoder(placeholders, allow_pickle, skeleton, to_reduce, on_graph)
        return msgpack.unpackb(
            memoryview(treespec)[:-1],
            ext_hook=decoder.on_extension,
            list_hook=decoder.on_list,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except MemoryError:
        raise
    except Exception as error:
        is_ours = type(error) in (ValueError, NoSkeletonError)
        raise PayloadError(printable(str(error), 1000) if is_ours else describe_exception(error)) from error


def _unpickle(
    treespec: Treespec, placeholders: Sequence[Placeholder], allow_pickle: bool, skeleton: bool, on_graph: OnGraph
) -> Any:
    if not allow_pickle:
        raise ValueError("it holds a pickle, and allow_pickle is off on this rank")
    if skeleton:
        raise NoSkeletonError("it is a pickle")
    from meshkit.values.codec import pickling  # only now, since cloudpickle is slow to import

    return pickling.load(treespec, placeholders, on_graph)


class _Marker:
    """What msgpack gives for the marker at the start of a node: the function that builds that node's value."""

    def __init__(self, build: Callable[..., Any], is_method: bool = False) -> None:
        self.build = build
        # Whether it takes the `_Decoder` as its first argument.
        self.is_method = is_method


class _Decoder:
    """The hooks with which msgpack unpacks one treespec. It calls them from the leaves up."""

    def __init__(
        self, placeholders: Sequence[Placeholder], may_import: bool, skeleton: bool, to_reduce: bool, on_graph: OnGraph
    ) -> None:
        self._on_graph = on_graph
        self._placeholders = placeholders
        self._may_import = may_import
        self._skeleton = skeleton
        self._to_reduce = to_reduce
        # The indices of the blocks that have been used.
        self._taken: set[int] = set()
        self._texts: list[str] = []
        self._classes: dict[bytes, type] = {}

    def on_extension(self, code: int, data: bytes) -> Any:
        """Returns what a msgpack extension stands for: a marker, a big integer or a block."""
        if marker := _MARKERS.get(code):
            return marker
        if code == NodeType.BIG_INT:
            return int.from_bytes(data, "little", signed=True)
        placeholder = self._placeholders[int.from_bytes(data, "little")]
        # Only text is shared, and no builder copies text. So a value is never far larger than its payload.
        if code != NodeType.BLOCK or (placeholder.index in self._taken and placeholder.spec.kind != TEXT):
            raise ValueError("no such block")
        self._taken.add(placeholder.index)
        return placeholder if self._skeleton else placeholder.value()

    def on_list(self, items: list[Any]) -> Any:
        """Returns the value of a list that is a node, and any other list as it is."""
        if not items or type(marker := items[0]) is not _Marker:
            return items
        if marker is _CHAIN:
            return column_builders.chain(items)
        return marker.build(self, *items[1:]) if marker.is_method else marker.build(*items[1:])

    def shared_text(self, text_or_index: str | int) -> str:
        """Returns the shared string with this index, or adds a new one to the table and returns that."""
        if isinstance(text_or_index, int):
            return self._texts[text_or_index]
        self._texts.append(exactly(str, text_or_index))
        return text_or_index

    def shared_texts(self, width: int, codes: bytes, new: list[str]) -> list[str]:
        """Adds the `new` strings to the table, and returns the string for each code."""
        if set(map(type, exactly(list, new))) - {str}:
            raise ValueError("only text may be shared")
        self._texts += new
        return list(map(self._texts.__getitem__, column_builders.codes_in(width, codes).tolist()))

    def find_class(self, reference: bytes) -> type:
        if exactly(bytes, reference) not in self._classes:
            self._classes[reference] = classes.find(reference, self._may_import)
        return self._classes[reference]

    def of_library(self, library: str, *parts: Any) -> Any:
        # Once a block has been used, the parts may hold a placeholder.
        if self._skeleton and self._taken and not self._to_reduce:
            return libraries.UNBUILT
        return libraries.module(library, self._may_import).put_together(*parts)

    def required_grad(self, was_recorded: bool, tensor: Any) -> Any:
        return self._on_graph(tensor, exactly(bool, was_recorded)) if tensors.is_tensor(tensor) else tensor

    def registered(self, registry: str, steps: list[str], kind: type, static: list[Any], children: list[Any]) -> Any:
        flattened = registries.Flattened(registry, kind, static[0], exactly(list, children), exactly(list, steps))
        return flattened if self._skeleton or self._to_reduce else flattened.unflatten()


def _tensor_0d(dtype: str, data: bytes) -> Any:
    block = allocate(Spec(TENSOR, dtype, len(exactly(bytes, data)), ()))
    fill(block.array, data)
    return block.origin


def _with_attributes(tensor: Any, attributes: dict[str, Any]) -> Any:
    if tensors.is_tensor(tensor):
        vars(tensor).update(exactly(dict, attributes))
    return tensor


_BUILDERS: dict[NodeType, Callable[..., Any]] = {
    NodeType.TUPLE: lambda items: tuple(exactly(list, items)),
    NodeType.DICT: lambda keys, values: dict(zip(exactly(list, keys), exactly(list, values), strict=True)),
    NodeType.STANDARD: lambda name, *parts: standard.BY_NAME[name].rebuild(*parts),
    NodeType.INSTANCE: instances.rebuild,
    NodeType.TENSOR_0D: _tensor_0d,
    NodeType.TORCH: lambda *parts: tensors.put_together(*map(bounded, parts)),
    NodeType.WITH_ATTRIBUTES: _with_attributes,
    **arrays.BUILDERS,
    **column_builders.BUILDERS,
}
_CHAIN = _Marker(column_builders.chain)
_MARKERS: dict[int, _Marker] = {
    **{node: _Marker(build) for node, build in _BUILDERS.items()},
    NodeType.CHAIN: _CHAIN,
    NodeType.SHARED_TEXT: _Marker(_Decoder.shared_text, is_method=True),
    NodeType.SHARED_TEXTS: _Marker(_Decoder.shared_texts, is_method=True),
    NodeType.CLASS: _Marker(_Decoder.find_class, is_method=True),
    NodeType.LIBRARY: _Marker(_Decoder.of_library, is_method=True),
    NodeType.REQUIRES_GRAD: _Marker(_Decoder.required_grad, is_method=True),
    NodeType.PYTREE: _Marker(_Decoder.registered, is_method=True),
}
