"""Takes a value apart into a treespec and blocks."""

from __future__ import annotations

import array
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.text import describe_exception, printable
from meshkit.values import blocks, containers, graphs, handles, instances, libraries, pytree, registries, tensors
from meshkit.values.blocks import Block
from meshkit.values.codec import arrays, classes, columns
from meshkit.values.codec.nodes import Encoding, NodeType
from meshkit.values.codec.writer import TooLargeError, Writer, block_node, check_depth
from meshkit.values.libraries import standard
from meshkit.values.refusals import RefusalError, UnsupportedValueError

# Bytes and text from this length on are blocks.
_LONG = 4096
# Text from this length on is written only once.
_WORTH_SHARING = 64
# Pickle is faster than a walk through more containers than this, and takes shared ones only once.
_LONGEST_WALK = 1 << 20
_NUMBERS = frozenset([type(None), bool, int, float])
_ONLY_TEXT = frozenset([str])
# The treespec of a value that is just one array or tensor.
_ONE_BLOCK = block_node(0) + bytes([Encoding.PLAIN])
_PICKLE_HINT = (
    "Convert it to plain data, or set allow_pickle (MESHKIT_ALLOW_PICKLE=on) on every rank "
    "if the ranks trust each other"
)


class UnsendableError(PayloadError):
    """Raised when a part of a value cannot be sent."""

    # The steps from the value to the part.
    path: list[str]
    reason: str

    @classmethod
    def at(cls, path: list[str], reason: str) -> UnsendableError:
        error = cls(f"cannot send value{printable(''.join(path), 200)}: {reason}")
        error.path, error.reason = path, reason
        return error


class Encoded(NamedTuple):
    """A serialized value."""

    treespec: bytes | bytearray
    blocks: list[Block]
    # Of the treespec and the blocks together.
    nbytes: int
    # Whether a reduction's result needs a last pass, to guard it, or put it on a device or into registered classes.
    needs_restoring: bool = False


def encode(value: Any, max_size: int, allow_pickle: bool, to_reduce: bool = False) -> Encoded:
    """Serializes a value. Raises PayloadError if it is larger than `max_size`, or has a part that cannot be sent.

    In a value `to_reduce`, the blocks are exactly its arrays and tensors, without their attributes or graphs.
    """
    try:
        if type(value) is np.ndarray and value.ndim and value.dtype.isbuiltin and not value.dtype.hasobject:
            if value.nbytes > max_size:
                raise TooLargeError(value.nbytes)
            return Encoded(_ONE_BLOCK, [blocks.array_block(value)], value.nbytes)
        try:
            return _walk(value, max_size, allow_pickle, to_reduce)
        except (RefusalError, TooLargeError) as refusal:
            if not allow_pickle or (isinstance(refusal, RefusalError) and not refusal.pickle_helps):
                raise
        return _pickle(value, max_size)
    except RefusalError as refusal:
        hint = f". {_PICKLE_HINT}" if refusal.pickle_helps and not allow_pickle else ""
        raise UnsendableError.at(refusal.path[::-1], refusal.reason + hint) from None
    except TooLargeError as error:
        raise pytree.too_large(error.size, max_size) from None


def _walk(value: Any, max_size: int, allow_pickle: bool, to_reduce: bool) -> Encoded:
    """Encodes a value without pickle."""
    encoder = Encoder(max_size, allow_pickle, to_reduce)
    try:
        return encoder.encode(value)
    except RefusalError:
        if not encoder.has_columns:
            raise
    # An item that is refused in a column has no path. So the value is written again, item by item.
    encoder = Encoder(max_size, allow_pickle, to_reduce)
    encoder.may_use_columns = False
    return encoder.encode(value)


def _pickle(value: Any, max_size: int) -> Encoded:
    """Pickles the whole value, and not just what was refused, since any part of it may refer to any other."""
    from meshkit.values.codec import pickling  # only now, since cloudpickle is slow to import

    writer = Writer(max_size)
    try:
        pickling.dump(value, writer)
    except (TooLargeError, MemoryError):
        raise
    except RefusalError:
        _PickleFailureFinder(max_size, allow_pickle=True, to_reduce=False).find_in(value)  # for its path
        raise
    except Exception as error:
        interrupts.reraise_interrupt(error)
        _PickleFailureFinder(max_size, allow_pickle=True, to_reduce=False).find_in(value)
        raise RefusalError(f"even pickle cannot take it ({describe_exception(error)})") from None
    return _finish(writer, Encoding.PICKLE, needs_restoring=True)


def _finish(writer: Writer, encoding: Encoding, needs_restoring: bool) -> Encoded:
    writer.expect(0)
    writer.out.append(encoding)
    treespec = bytes(writer.out) if len(writer.out) < _LONG else writer.out
    return Encoded(treespec, writer.blocks, writer.size, needs_restoring)


class Encoder(Writer):
    """Writes one value, by choosing a node for each of its parts. `depth` is always the nesting of the part."""

    # Defaults on the class, so that an encoder for a small value is quick to make.
    encoding = Encoding.PLAIN
    may_use_columns = True
    has_columns = False
    _needs_restoring = False
    _containers = 0

    def __init__(self, limit: int, allow_pickle: bool, to_reduce: bool) -> None:
        super().__init__(limit)
        self.allow_pickle = allow_pickle
        self.to_reduce = to_reduce
        # By the id of a long string, the index of its block. The block keeps the string alive.
        self._long_texts: dict[int, int] = {}
        self._references: dict[type, bytes] = {}

    def encode(self, value: Any) -> Encoded:
        self.write(value, 0)
        return _finish(self, self.encoding, self._needs_restoring)

    def write(self, value: Any, depth: int) -> None:
        """Writes any value. The most common types are tested first."""
        kind = type(value)
        if kind is str:
            self._string(value)
        elif kind in _NUMBERS:
            try:
                self.out += self.pack(value)
            except OverflowError:
                self.big_int(value)
        elif kind is dict:
            self._dict(value, depth)
        elif kind is list:
            self.sequence(value, depth)
        elif kind is tuple:
            self.start(NodeType.TUPLE, 1)
            self.sequence(value, depth)
        elif kind is bytes and (len(value) < _LONG or self.to_reduce):
            self.raw(value)
        elif kind is bytes or kind is bytearray:
            self.block(blocks.bytes_block(value))
        else:
            try:
                self._other(value, depth)
            except UnsupportedValueError as unsupported:
                self._refuse(value, str(unsupported))

    def _refuse(self, value: Any, what: str) -> None:
        if handle := handles.describe(value):
            raise RefusalError(f"it is {handle}", pickle_helps=False) from None
        raise RefusalError(f"it is {printable(what, 300)}") from None

    def _string(self, text: str) -> None:
        """Writes a string: a short one in full, a longer one only once, and a very long one as a block."""
        if len(text) < _WORTH_SHARING:
            self.out += self.pack(text)
        elif len(text) < _LONG or self.to_reduce:
            self.start(NodeType.SHARED_TEXT, 1)
            known = len(self.shared_texts)
            index = self.shared_texts[text]  # which adds a new string to the table
            if index < known:
                self.out += self.pack(index)
            else:
                self.text(text)
        else:
            if id(text) not in self._long_texts:
                self.expect(len(text))
                self._long_texts[id(text)] = self.add_block(blocks.bytes_block(text))
            self.out += block_node(self._long_texts[id(text)])

    def _enter(self, length: int, depth: int) -> None:
        """Checks the limits before a container of this length is written."""
        check_depth(depth)
        self.expect(length)
        self._containers += 1
        if self._containers > _LONGEST_WALK and self.allow_pickle:
            self.has_columns = False  # so that `_walk` does not try again
            raise RefusalError("it has very many parts")

    def sequence(
        self, items: Collection[Any], depth: int, keys: Iterable[Any] | None = None, step: str = "[{!r}]"
    ) -> None:
        """Writes items as a list. The path to one that is refused is `step`, formatted with its key or index."""
        self._enter(len(items), depth)
        if len(items) >= columns.SHORTEST and self.may_use_columns:
            self.has_columns = True
            columns.write(self, items, len(items), depth + 1)
            return
        self.start_list(len(items))
        index = 0
        try:
            for index, item in enumerate(items):  # noqa: B007
                self.write(item, depth + 1)
        except RefusalError as refusal:
            refusal.path.append(step.format(index if keys is None else list(keys)[index]))
            raise

    def _dict(self, mapping: dict[Any, Any], depth: int, step: str = "[{!r}]") -> None:
        """Writes a dict: as a msgpack map if it has a few short strings as keys, else as its keys and its values."""
        is_small = len(mapping) < columns.SHORTEST and _ONLY_TEXT.issuperset(map(type, mapping))
        if not is_small or sum(map(len, mapping)) > _WORTH_SHARING * len(mapping):
            self.start(NodeType.DICT, 2)
            known = len(self.blocks)
            self.sequence(mapping, depth, step=".keys()[{}]")
            self.check_no_arrays_since(known, "its keys")
            self.sequence(mapping.values(), depth, mapping, step)
            return
        self._enter(len(mapping), depth)
        if _NUMBERS.issuperset(map(type, mapping.values())):
            try:
                self.out += self.pack(mapping)
                return
            except OverflowError:
                pass
        self.start_dict(len(mapping))
        for key, item in mapping.items():
            self.out += self.pack(key)
            try:
                self.write(item, depth + 1)
            except RefusalError as refusal:
                refusal.path.append(step.format(key))
                raise

    def check_no_arrays_since(self, known: int, what: str) -> None:
        """Refuses a value to reduce if `what` has added blocks to the first `known` ones."""
        if self.to_reduce and len(self.blocks) > known:
            raise RefusalError(f"{what} hold arrays, which ranks cannot match. Use tuples or bytes", pickle_helps=False)

    def parts(self, node: NodeType, parts: Collection[Any], depth: int, *names: str) -> None:
        """Writes a node for an object with these parts. A list or dict among them adds no level of nesting."""
        check_depth(depth - 1)
        self.node(node, *names, more=len(parts))
        for part in parts:
            self.write(part, depth if type(part) in (list, dict) else depth + 1)

    def reference(self, kind: type) -> None:
        """Writes a reference to a class."""
        if kind not in self._references:
            self._references[kind] = classes.reference_to(kind)
            self.encoding = Encoding.NAMING
        self.node(NodeType.CLASS, self._references[kind])

    def _other(self, value: Any, depth: int) -> None:
        """Writes a value that is of none of the basic built-in types."""
        kind = type(value)
        if isinstance(value, (np.ndarray, np.generic, np.dtype)):
            arrays.write(self, value, depth)
        elif tensors.is_tensor(value):
            self._tensor(value, depth)
        elif recipe := standard.recipe_for(value):
            if kind is memoryview or kind is array.array:
                self.expect(memoryview(value).nbytes)
            self.parts(NodeType.STANDARD, recipe.take_apart(value), depth, kind.__name__)
        elif isinstance(value, type):
            self.reference(value)
        elif (torch_parts := tensors.take_apart(value)) is not None:
            self.parts(NodeType.TORCH, torch_parts, depth)
        elif library := libraries.of(value):
            self._of_library(library, value, depth)
        elif flattened := containers.registered(value, as_stored=not self.to_reduce):
            self._registered(flattened, depth)
        else:
            contents, attributes, mirrored = instances.take_apart(value, lossless=self.allow_pickle)
            self.start(NodeType.INSTANCE, 4)
            self.reference(kind)
            self.write(contents, depth)
            self._dict(attributes, depth, ".{}")
            self.write(mirrored, 0)

    def _tensor(self, tensor: Any, depth: int) -> None:
        """Writes a tensor, inside nodes for its attributes and for `requires_grad` if it has those."""
        attributes = {} if self.to_reduce else vars(tensor)
        if attributes:
            self.start(NodeType.WITH_ATTRIBUTES, 2)
        if tensor.requires_grad and self.to_reduce:
            self._needs_restoring = True
        elif tensor.requires_grad:
            self.node(NodeType.REQUIRES_GRAD, graphs.has_graph(tensor), more=1)
        if type(tensor).__name__ == "Parameter" or not tensors.is_dense(tensor):
            self.parts(NodeType.TORCH, tensors.take_apart(tensor) or (), depth)
        else:
            if not tensor.is_cpu:
                self.expect(tensor.numel() * tensor.element_size())
                self._needs_restoring = True
            block = blocks.tensor_block(tensor)
            if block.array.ndim:
                self.block(block)
            else:
                self.node(NodeType.TENSOR_0D, block.spec.dtype, block.array.tobytes())
        if attributes:
            try:
                self._dict(attributes, depth, ".{}")
            except RefusalError as refusal:
                refusal.reason += ". A tensor's detach() leaves its attributes behind"
                raise

    def _of_library(self, library: str, value: Any, depth: int) -> None:
        self.expect(libraries.least_size(value))
        if self.to_reduce and libraries.is_jax_array(value):
            self._needs_restoring = True
            self.write(libraries.module(library).to_numpy(value), depth)
            return
        if self.to_reduce and hasattr(value, "shape"):
            alternative = (
                "join the ranks' rows with CONCAT" if libraries.with_rows(value) else "use a function of your own"
            )
            hint = f"Pass an array of its numbers, or {alternative}"
            raise RefusalError(f"a {type(value).__name__} cannot be reduced elementwise. {hint}", pickle_helps=False)
        self.encoding = Encoding.NAMING
        self.parts(NodeType.LIBRARY, libraries.module(library).take_apart(value), depth, library)

    def _registered(self, flattened: registries.Flattened, depth: int) -> None:
        self._needs_restoring = True
        self.node(NodeType.PYTREE, flattened.registry, flattened.steps, more=3)
        self.reference(flattened.kind)
        known = len(self.blocks)
        self.sequence([flattened.static], depth, ["its static part"], " ({})")
        self.check_no_arrays_since(known, "its static fields")
        self.sequence(flattened.children, depth, flattened.steps, "{}")


class _PickleFailureFinder(Encoder):
    """An encoder that only looks for the part that pickle has failed on, so that the error has a path."""

    may_use_columns = False

    def find_in(self, value: Any) -> None:
        """Raises RefusalError for the first part that neither the codec nor pickle can take."""
        try:
            self.write(value, 0)
        except RefusalError as refusal:
            if not refusal.pickle_helps:
                raise

    def _refuse(self, value: Any, what: str) -> None:
        from meshkit.values.codec import pickling

        try:
            pickling.dump(value, Writer(self.remaining))
        except RefusalError:
            raise
        except Exception as error:
            interrupts.reraise_interrupt(error)
            reason = f"even pickle cannot take it ({describe_exception(error)})"
            raise RefusalError(reason, pickle_helps=False) from None


def is_one_block(treespec: object) -> bool:
    """Returns whether a treespec is that of a value that is just one block."""
    return bool(treespec == _ONE_BLOCK)
