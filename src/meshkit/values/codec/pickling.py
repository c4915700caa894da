"""Pickles and unpickles the values that need `allow_pickle`.

It differs from plain cloudpickle in two ways. Arrays and tensors travel as blocks. And the script's classes and
functions travel by name: cloudpickle would send copies, of which the receiver's own objects are no instances, and would
overwrite the sender's methods with their copies. A spare copy goes along for a receiver that has no such class.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from meshkit.process import interrupts
from meshkit.values import blocks, handles, libraries, tensors
from meshkit.values.blocks import Placeholder
from meshkit.values.codec import classes
from meshkit.values.codec.writer import TooLargeError, Writer
from meshkit.values.graphs import OnGraph, has_graph
from meshkit.values.refusals import RefusalError

# A smaller array stays in the pickle.
_SMALL_ARRAY = 4096
# A copy includes the globals that its code uses, which may be a whole model.
_LARGEST_SPARE_COPY = 1 << 20


def dump(value: Any, writer: Writer) -> None:
    """Pickles a value into a writer, and adds its arrays and tensors to that as blocks."""
    _BlockPickler(writer).dump(value)


def load(data: bytes | bytearray | memoryview, placeholders: Sequence[Placeholder], on_graph: OnGraph) -> Any:
    """Unpickles what `dump` has written, with the placeholders' values for its blocks."""

    def tensor_from(index: int, is_leaf: bool, was_recorded: bool) -> Any:
        return on_graph(placeholders[index].value().requires_grad_(is_leaf), was_recorded)

    class Unpickler(pickle.Unpickler):
        """Gives the pickle functions that know the blocks, instead of this module's stubs."""

        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _block.__name__):
                return lambda index: placeholders[index].value()
            if (module, name) == (__name__, _tensor_with_graph.__name__):
                return tensor_from
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


class _WriterFile:
    """A file that appends to a `Writer`, within its limit."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._writer.expect(len(view))
        self._writer.out += view


class _BlockPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle that sets blocks aside, refuses handles, and refers to the script's classes."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(_WriterFile(writer))
        self._writer = writer
        # The classes that have been found to need no special treatment.
        self._ordinary: set[type] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._ordinary:
            return NotImplemented
        if kind is np.ndarray and value.ndim and value.dtype.isbuiltin and not value.dtype.hasobject:
            if value.flags.f_contiguous and not value.flags.c_contiguous:
                return np.transpose, (value.T,)
            if value.nbytes >= _SMALL_ARRAY or not value.flags.writeable:
                return _block, (self._writer.add_block(blocks.array_block(value)),)
        elif handle := handles.describe(value):
            raise RefusalError(f"it is or holds {handle}", pickle_helps=False)
        elif tensors.is_tensor(value) and kind is not tensors.torch().nn.Parameter and tensors.is_dense(value):
            self._writer.expect(value.numel() * value.element_size())
            index = self._writer.add_block(blocks.tensor_block(value))
            state = vars(value)
            if value.requires_grad:
                return _tensor_with_graph, (index, value.is_leaf, has_graph(value)), state, None, None, _set_attributes
            return _block, (index,), state, None, None, _set_attributes
        elif libraries.of(value) == "datasets":  # its own pickle only names the files that hold its rows
            adapter = libraries.module("datasets")
            return adapter.put_together, adapter.take_apart(value)
        elif isinstance(value, type) and _needs_reference(value):
            return _find_class, (classes.reference_to(value), self._spare_copy(value))
        elif kind is types.FunctionType and classes.name_of(value)[0] == "__main__" and classes.is_named(value):
            return _find_function, (value.__qualname__, self._spare_copy(value))
        elif not (isinstance(value, (type, types.FunctionType, np.ndarray)) or hasattr(kind, "dtype")):
            self._ordinary.add(kind)
        return super().reducer_override(value)

    def _spare_copy(self, thing: Any) -> bytes | None:
        """Returns a class or a function pickled by value, or None if that fails or is too large."""
        writer = Writer(_LARGEST_SPARE_COPY if classes.is_named(thing) else self._writer.remaining)
        with interrupts.suppress(Exception, TooLargeError):
            cloudpickle.dump(thing, _WriterFile(writer))
            return bytes(writer.out)
        return None


def _needs_reference(kind: type) -> bool:
    """Returns whether a class is the script's, or another whose name may not be enough to identify it."""
    return classes.name_of(kind)[0] == "__main__" or not classes.is_named(kind) or hasattr(kind, "_fields")


# ---- Functions that the pickle calls. `load` replaces the first two. ----


def _block(index: int) -> Any:
    raise pickle.UnpicklingError("only meshkit can load this pickle, since it has the blocks")


def _tensor_with_graph(index: int, is_leaf: bool, was_recorded: bool) -> Any:
    return _block(index)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _find_class(reference: bytes, copy: bytes | None) -> Any:
    try:
        return classes.find(reference, may_import=True, exact=copy is not None)
    except ValueError as error:
        interrupts.reraise_interrupt(error)
        if copy is None:
            raise
        kind = pickle.loads(copy)
        # The copy of a class of an importable module is only its name, which leads to the class that does not fit.
        if classes.is_named(kind):
            raise
        return kind


def _find_function(name: str, copy: bytes | None) -> Any:
    if function := classes.named("__main__", name):
        return function
    if copy is None:
        raise ValueError(f"the function {name} is not defined here: define it on every rank")
    return pickle.loads(copy)
