"""Blocks are the parts of a value that travel as raw memory: arrays, tensors, and long bytes or text."""

from __future__ import annotations

import io
import math
from typing import Any, NamedTuple

import numpy as np

from meshkit.process.interrupts import reraise_interrupt
from meshkit.text import printable, with_article
from meshkit.values import dtypes, tensors
from meshkit.values.memory import Array, prefer_huge_pages

# The kinds of block.
ARRAY, TENSOR, BYTES, BYTEARRAY, TEXT = range(5)
_MOST_DIMENSIONS = 64


class Spec(NamedTuple):
    """A block's kind, dtype and shape: all that a receiver needs to allocate it."""

    kind: int
    # For an array, what `dtypes.describe` gives; for a tensor, its dtype's name; and otherwise None.
    dtype: Any
    itemsize: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        return self.describe()

    def describe(self, rows: str | None = None) -> str:
        """Describes the block in words. `rows` stands in for the length of its first axis."""
        if self.kind not in (ARRAY, TENSOR):
            return "text" if self.kind == TEXT else "bytes"
        lengths = list(map(str, self.shape))
        if rows:
            lengths[0] = rows
        shape = f"({', '.join(lengths)}{',' if len(lengths) == 1 else ''})"
        if self.kind == TENSOR:
            return f"{with_article(printable(str(self.dtype), 50))} tensor of shape {shape}"
        try:
            name = str(dtypes.rebuild(self.dtype))
        except Exception as error:
            reraise_interrupt(error)
            name = str(self.dtype)
        return f"{with_article(printable(name, 200))} array of shape {shape}"


def read_spec(received: Any) -> Spec:
    """Returns the Spec that a peer has sent as a tuple. Raises ValueError if its sizes are impossible."""
    spec = Spec(*received)
    numbers = (spec.kind, spec.itemsize, *spec.shape)
    if set(map(type, numbers)) != {int} or min(numbers) < 0 or len(spec.shape) > _MOST_DIMENSIONS:
        raise ValueError("a block has an impossible size")
    return spec


class Block(NamedTuple):
    """A part of a value that travels as raw memory."""

    spec: Spec
    # The memory, which may be strided. A tensor whose dtype NumPy lacks appears as integers.
    array: Array
    # The array, tensor, bytes or string that the script sees.
    origin: Any
    # True if `array` is a copy of the origin's memory, as for a tensor on a GPU.
    is_copy: bool = False


def array_block(array: Array) -> Block:
    dtype = array.dtype
    return Block(Spec(ARRAY, dtypes.describe(dtype), dtype.itemsize, array.shape), np.asarray(array), array)


def tensor_block(tensor: Any) -> Block:
    array, is_copy = tensors.memory_of(tensor)
    return Block(Spec(TENSOR, tensors.name_of(tensor.dtype), array.itemsize, array.shape), array, tensor, is_copy)


def bytes_block(data: bytes | bytearray | str) -> Block:
    raw: bytes | bytearray
    if isinstance(data, str):
        kind, raw = TEXT, data.encode("utf-8", "surrogatepass")
    else:
        kind = BYTES if isinstance(data, bytes) else BYTEARRAY
        raw = data
    return Block(Spec(kind, None, 1, (len(raw),)), np.frombuffer(raw, np.uint8), data)


def as_block(value: Any) -> Block | None:
    """Returns the block of a plain array or a dense tensor, and None for anything else."""
    if type(value) is np.ndarray or type(value) is np.memmap:
        return None if value.dtype.hasobject else array_block(value)
    return tensor_block(value) if tensors.is_tensor(value) and tensors.is_dense(value) else None


def allocate(spec: Spec) -> Block:
    """Returns the block of a new array or tensor. Raises ValueError if this process cannot make one like that."""
    if spec.kind == ARRAY:
        dtype = dtypes.rebuild_plain(spec.dtype)
        if dtype.itemsize != spec.itemsize:
            raise ValueError(f"{dtype} has another size on the sender's platform")
        array = np.ndarray(spec.shape, dtype)
        return Block(spec, array, array)
    if spec.kind != TENSOR or tensors.dtype_named(spec.dtype).itemsize != spec.itemsize:
        raise ValueError("no such block")
    tensor, array = tensors.empty(spec.dtype, spec.shape)
    return Block(spec, array, tensor)


class Placeholder:
    """A block that is yet to arrive. In a skeleton, it stands where the block's value will be."""

    __slots__ = ("_failure", "_value", "array", "index", "spec")

    def __init__(self, spec: Spec, index: int) -> None:
        self.spec, self.index = spec, index
        # The receive buffer, from when it is allocated or assigned until the value is taken.
        self.array: Array | None = None
        self._value: Any = None
        self._failure: Exception | None = None

    def assign(self, value: Any, array: Array | None) -> None:
        """Supplies the block's value, and the memory of it into which to receive, so that none is allocated."""
        self._value, self.array = value, array

    def receive_buffer(self) -> Array:
        """Returns the memory into which the block is to be received, and allocates it on first use.

        If this process cannot make such an array, the bytes must still be read off the link. So it gets plain memory,
        and `value` raises the error.
        """
        if self.array is not None:
            return self.array
        spec = self.spec
        if spec.kind == BYTES:
            # BytesIO lends out its bytes for writing, and gives them up without a copy.
            self._value = io.BytesIO(bytes(spec.nbytes))
            self.array = np.frombuffer(self._value.getbuffer(), np.uint8)
            prefer_huge_pages(self.array)
        elif spec.kind in (BYTEARRAY, TEXT):
            self._value = bytearray(spec.nbytes)
            self.array = np.frombuffer(self._value, np.uint8)
        else:
            try:
                block = allocate(spec)
                self._value, self.array = block.origin, block.array
            except MemoryError:
                raise
            except Exception as error:
                reraise_interrupt(error)
                self._failure = error
                self.array = np.empty(spec.nbytes, np.uint8)
        return self.array

    def value(self) -> Any:
        """Returns the array, tensor, bytes or string. The receive buffer must have been filled."""
        if self._failure:
            raise self._failure
        self.array = None
        if isinstance(self._value, io.BytesIO):
            self._value = self._value.getvalue()
        elif self.spec.kind == TEXT and isinstance(self._value, bytearray):
            self._value = self._value.decode("utf-8", "surrogatepass")
        return self._value
