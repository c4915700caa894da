"""The layouts of plans: for each verb and kind of small value, how it is written, and how the result is made.

A layout's `bind` returns two accessors: `put` writes the value, and `get` makes the result.
All that can be worked out beforehand is, so that an accessor is often a single call into NumPy.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshkit.collectives.plans import Accessors, Layout
from meshkit.values import dtypes, graphs, integers, tensors
from meshkit.values.arithmetic import Arithmetic, ReductionOrder, quiet_caller
from meshkit.values.blocks import ARRAY, Spec
from meshkit.values.dtypes import DType
from meshkit.values.memory import Array
from meshkit.values.ops import Op, unified

Shape = tuple[int, ...]
Memories = Sequence[memoryview]
# Each leaf of a container starts at a multiple of this.
_ALIGN = 16
# From this size one of two ranks does not read back its own slot, so that the memory can move to its next writer.
_LEAVE_SLOT_FROM = 1 << 10

# ---- Python's numbers. `codes` are struct's. Without `keys` the value is one bare number, and otherwise a dict. ----


def _put_numbers(codes: str, keys: Sequence[str] | None, own: memoryview) -> Callable[[Any], object]:
    pack_into = struct.Struct("=" + codes).pack_into
    if keys is None:
        return functools.partial(pack_into, own, 0)
    return lambda value: pack_into(own, 0, *value.values())


def gathered_numbers(codes: str, keys: Sequence[str] | None) -> Layout:
    """Returns the layout that gives every rank a list of all ranks' numbers."""

    def bind(own: memoryview, arrived: Memories) -> Accessors:
        put = _put_numbers(codes, keys, own)
        unpack = struct.Struct("=" + codes).unpack
        if keys is not None:
            return put, lambda _: [dict(zip(keys, unpack(memory), strict=False)) for memory in arrived]
        numbers = [memory.cast(codes) for memory in arrived]  # type: ignore[call-overload]
        return put, lambda _: [number[0] for number in numbers]

    return Layout(8 * len(codes), bind)


def reduced_numbers(
    codes: str, keys: Sequence[str] | None, op: Op, size: int, order: ReductionOrder, merges: bool
) -> Layout:
    """Returns the layout that reduces numbers. With `merges`, partial results are combined on their way."""
    numbers = struct.Struct("=" + codes)
    unpack = numbers.unpack
    combine = op.combine
    is_mean = op.name == "mean"
    unifies_nans = order.unifies_nans
    is_by_rank = merges or not order.pairs

    def merge(first: bytes, second: bytes) -> bytes | None:
        totals = list(map(combine, unpack(first), unpack(second)))
        return numbers.pack(*totals) if _fit_64_bits(totals) else None

    def bind(own: memoryview, arrived: Memories) -> Accessors:
        first, *rest = arrived

        def get(_: Any) -> Any:
            totals: Any
            if is_by_rank:
                totals = unpack(first)
                for memory in rest:
                    totals = map(combine, totals, unpack(memory))
            else:
                totals = order.fold(functools.partial(map, combine), [iter(unpack(memory)) for memory in arrived])
            if is_mean:
                totals = map(operator.truediv, totals, itertools.repeat(size))
            if unifies_nans:
                totals = map(unified, totals)
            return next(iter(totals)) if keys is None else dict(zip(keys, totals))  # noqa: B905 (a keyword is slower)

        return _put_numbers(codes, keys, own), get

    return Layout(numbers.size, bind, merge if merges else None)


def _fit_64_bits(numbers: Any) -> bool:
    """Returns whether the integers among the numbers fit 64 bits."""
    return all([-(1 << 63) <= number < 1 << 63 for number in numbers if type(number) is int])  # noqa: C419 (faster)


# ---- One array. Here `get` fills the array that it is given, and returns that. ----


def _writer(view: Array) -> Callable[[Any], object]:
    """Returns a function that copies an array into `view`."""
    return functools.partial(view.__setitem__, ...)


def reduced_array(
    buffer_type: BufferType,
    arithmetic: Arithmetic,
    size: int,
    order: ReductionOrder,
    merges: bool,
    rows: Any = ...,
    rank: int = -1,
) -> Layout:
    """Returns the layout that reduces an array, or some `rows` of it.

    `rank` is given for a call in place, where the array to be filled is the value itself.
    """
    quietly = quiet_caller()
    ufunc = arithmetic.ufunc
    add = arithmetic.last_step(size)
    dtype = arithmetic.accumulator if merges else buffer_type.dtype
    shape = buffer_type.shape

    def merge(first: bytes, second: bytes) -> bytes:
        return quietly(ufunc, np.frombuffer(first, dtype), np.frombuffer(second, dtype)).tobytes()  # type: ignore[no-any-return]

    def bind(own: memoryview, arrived: Memories) -> Accessors:
        put, fill = accessors(own, arrived)
        if arithmetic.unifies_nans(order):
            return put, lambda out: arithmetic.unify_nans(fill(out))
        return put, fill

    def accessors(own: memoryview, arrived: Memories) -> Accessors:
        mine: Array = np.ndarray(shape, dtype, own)
        parts = [np.ndarray(shape, dtype, memory)[rows] for memory in arrived]
        first = parts[0]
        second = parts[1] if len(parts) > 1 else first
        rest = parts[2:]

        def from_total(out: Array) -> Array:
            quietly(arithmetic.finish, first, size)
            quietly(arithmetic.narrow, out, first)
            return out

        def from_parts(out: Array) -> Array:
            quietly(arithmetic.reduce, parts, out, order)
            return out

        def directly(out: Array) -> Array:
            quietly(ufunc, first, second, out=out)
            for part in rest:
                quietly(ufunc, out, part, out=out)
            return out

        if merges:
            return functools.partial(quietly, arithmetic.widen, mine), from_total
        if size == 1 or order.pairs or not arithmetic.is_direct(mine):
            return _writer(mine), from_parts
        if size > 2 or ufunc is not np.add:
            return _writer(mine), from_parts if arithmetic.op == "mean" else directly
        # What is left is the sum or the mean of two ranks' arrays, which takes a single call.
        if rank < 0 or mine.nbytes < _LEAVE_SLOT_FROM:
            return _writer(mine), functools.partial(quietly, add, first, second)
        if rank == 0:
            return _writer(mine), lambda out: quietly(add, out, second, out)
        return _writer(mine), lambda out: quietly(add, first, out, out)

    # Larger integers are for the general path, which finds out whether their result fits.
    admits = integers.safety_test(arithmetic.op, arithmetic.accumulator, size) if arithmetic.may_overflow else None
    return Layout(dtype.itemsize * math.prod(shape), bind, merge if merges else None, admits=admits)


def broadcast_array(dtype: DType, shape: Shape, root: int, is_root: bool) -> Layout:
    """Returns the layout that overwrites an array with the root's."""

    def bind(own: memoryview, arrived: Memories) -> Accessors:
        if is_root:
            return _writer(np.ndarray(shape, dtype, own)), lambda out: out
        # In frames, only the root's data arrives.
        view: Array = np.ndarray(shape, dtype, arrived[root % len(arrived)])

        def get(out: Array) -> Array:
            out[...] = view
            return out

        return id, get

    # Only the root sends, so nothing is ever left to merge.
    return Layout(dtype.itemsize * math.prod(shape), bind, lambda first, second: first, sends=is_root)


# ---- From those to tensors, new results and containers ----


class BufferType(NamedTuple):
    """What the arrays, or the contiguous CPU tensors, with one spec have in common."""

    dtype: DType
    shape: Shape
    # Makes a new one.
    empty: Callable[[], Any]
    # Returns a tensor's memory as an array. It is None for arrays.
    view: Callable[[Any], Array] | None = None

    @classmethod
    def of(cls, spec: Spec) -> BufferType:
        if spec.kind == ARRAY:
            dtype = dtypes.rebuild_plain(spec.dtype)
            return cls(dtype, spec.shape, functools.partial(np.empty, spec.shape, dtype))
        named = tensors.dtype_named(spec.dtype)
        empty = functools.partial(tensors.torch().empty, spec.shape, dtype=named, device="cpu")
        return cls(np.dtype(tensors.type_string(named)), spec.shape, empty, tensors.viewer(named, spec.shape))

    def filled_by(self, fill: Callable[[Array], object]) -> Callable[[Any], Any]:
        """Returns a `get` that makes a new array or tensor, and has `fill` write the result into it."""
        empty, view = self.empty, self.view
        if view is None:
            return lambda _: fill(empty())

        def make(_: Any) -> Any:
            tensor = empty()
            fill(view(tensor))
            return tensor

        return make


def adapted(
    layout: Layout, source: BufferType, result_of: Callable[[Callable[[Array], Array]], Callable[[Any], Any]]
) -> Layout:
    """Turns an array's layout into that of a value with such memory. `result_of` makes its `get` from the array's."""
    admits, view = layout.admits, source.view

    def bind(own: memoryview, arrived: Memories) -> Accessors:
        put, fill = layout.bind(own, arrived)
        if view is None:
            return put, result_of(fill)
        return lambda tensor: put(view(tensor)), result_of(fill)

    if admits and view:
        return layout._replace(bind=bind, admits=lambda tensor: admits(view(tensor)))
    return layout._replace(bind=bind)


def in_place(layout: Layout, buffer_type: BufferType, writes: bool) -> Layout:
    """Turns an array's layout into that of a contiguous buffer, which gets the result if this rank `writes`."""
    view = buffer_type.view
    if view is None:
        return layout
    mark_changed = tensors.change_marker()

    def result_of(fill: Callable[[Array], Array]) -> Callable[[Any], Any]:
        def get(tensor: Any) -> Any:
            fill(view(tensor))
            mark_changed((tensor,))
            return tensor

        return get if writes else lambda tensor: tensor

    return adapted(layout, buffer_type, result_of)


def in_place_strided(layout: Layout, buffer_type: BufferType, writes: bool) -> Layout:
    """Does as `in_place` for a strided buffer.

    It works on a copy in C order, because NumPy picks another of two NaNs where an operand is strided.
    """
    is_tensor = buffer_type.view is not None

    def view(buffer: Any) -> Array:
        return tensors.memory_of(buffer)[0] if is_tensor else buffer

    def result_of(fill: Callable[[Array], Array]) -> Callable[[Any], Any]:
        def get(buffer: Any) -> Any:
            array = view(buffer)
            array[...] = fill(array.copy())
            if is_tensor:
                tensors.mark_changed([buffer])
            return buffer

        return get if writes else lambda buffer: buffer

    return adapted(layout, buffer_type._replace(view=view), result_of)


def guarding(layout: Layout) -> Layout:
    """Returns the layout with a guard on its result, for a tensor that requires grad."""

    def bind(own: memoryview, arrived: Memories) -> Accessors:
        put, get = layout.bind(own, arrived)
        return put, lambda tensor: graphs.guarded(get(tensor))

    return layout._replace(bind=bind)


def without_result(layout: Layout) -> Layout:
    """Returns the layout for a rank that contributes its value and gets None."""
    return layout._replace(bind=lambda own, arrived: (layout.bind(own, arrived)[0], lambda _: None))


def exchanged(buffer_type: BufferType, rank: int, size: int) -> Layout:
    """Returns the layout for `all_to_all`, whose value and result are lists of like arrays."""
    shape, view = (size, *buffer_type.shape), buffer_type.view

    def bind(own: memoryview, arrived: Memories) -> Accessors:
        whole: Array = np.ndarray(shape, buffer_type.dtype, own)
        rows = [whole[target, ...] for target in range(size)]
        parts = [np.ndarray(shape, buffer_type.dtype, memory)[rank, ...] for memory in arrived]
        makers = [buffer_type.filled_by(functools.partial(np.copyto, src=part)) for part in parts]

        def put(values: Sequence[Any]) -> None:
            for row, value in zip(rows, map(view, values) if view else values):  # noqa: B905 (a keyword is slower)
                row[...] = value

        if view:
            return put, lambda _: [make(None) for make in makers]
        return put, lambda _: [part.copy() for part in parts]

    return Layout(buffer_type.dtype.itemsize * math.prod(shape), bind)


def joined(layouts: Sequence[Layout], keys: Sequence[str] | None = None) -> Layout:
    """Returns the layout for a list of values, or with `keys` for a dict, from the layouts of its leaves."""
    padded = [math.ceil(layout.nbytes / _ALIGN) * _ALIGN for layout in layouts]
    starts = list(itertools.accumulate(padded, initial=0))
    spans = [slice(start, start + layout.nbytes) for start, layout in zip(starts, layouts, strict=False)]

    def merge(first: bytes, second: bytes) -> bytes | None:
        total = bytearray(first)
        for span, layout in zip(spans, layouts, strict=True):
            part = layout.merge(first[span], second[span]) if layout.merge else None
            if part is None:
                return None
            total[span] = part
        return bytes(total)

    def bind(own: memoryview, arrived: Memories) -> Accessors:
        puts, gets = [], []
        for span, layout in zip(spans, layouts, strict=True):
            put_one, get_one = layout.bind(own[span], [memory[span] for memory in arrived])
            puts.append(put_one)
            gets.append(get_one)

        def put(value: Any) -> None:
            for put_one, leaf in zip(puts, value.values() if keys else value, strict=True):
                put_one(leaf)

        def get(value: Any) -> Any:
            results = [get_one(leaf) for get_one, leaf in zip(gets, value.values() if keys else value, strict=True)]
            return dict(zip(keys, results, strict=True)) if keys else results

        return put, get

    def admits(value: Any) -> bool:
        pairs = zip(layouts, value.values() if keys else value, strict=True)
        return all(layout.admits(leaf) for layout, leaf in pairs if layout.admits)

    checks_contents = any(layout.admits for layout in layouts)
    return Layout(
        spans[-1].stop, bind, merge if layouts[0].merge else None, layouts[0].sends, admits if checks_contents else None
    )
