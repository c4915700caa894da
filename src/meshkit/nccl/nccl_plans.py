"""Turns a reduction or a broadcast of CUDA tensors into NCCL's operations, which mean what the verb means on the CPU.

A training loop repeats its calls. So all that follows from dtypes, shapes and strides is worked out once, as an
`NcclPlan`. The rules for dtypes, operations and overlap are the host's. A call that breaks one gets no plan, and the
host says why.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshkit.collectives.reducing import share_of
from meshkit.errors import PayloadError
from meshkit.nccl.binding import DataType, Operation, RedOp
from meshkit.nccl.nccl_communicator import NcclWork
from meshkit.process import interrupts
from meshkit.values import aliasing, integers, pytree, tensors
from meshkit.values.arithmetic import PLAIN_OPS, TRUNCATED_MEAN, arithmetic_for
from meshkit.values.tensors import is_on_gpu

# The verb, the operation's name or None, the root, this rank, and the number of ranks. A plain tuple is quick to make.
PlanRequest = tuple[str, str | None, int, int, int]

_PLANS_KEPT = 1024
_plans: dict[object, NcclPlan | None] = {}
_IN_PLACE = ("all_reduce_", "broadcast_")
_BYTE = int(DataType.uint8)
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def plan_for(request: PlanRequest, value: Any, limit: int) -> tuple[NcclPlan | None, Sequence[Any]]:
    """Returns the cached plan for a call, or None if the call is the host's; and the value's leaves.

    `limit` bounds the bytes of the leaves that are on the host.
    """
    torch = sys.modules["torch"]
    tensor = torch.Tensor
    paths: object
    if type(value) is tensor:
        paths, found = None, [value]
    elif type(value) is list and {tensor, torch.nn.Parameter}.issuperset(map(type, value)):
        paths, found = list, value.copy()
    else:
        leaves = pytree.leaves(value, limit)
        paths, found = tuple(leaves), list(leaves.values())
        if leaves.static:  # the host compares those
            return None, found
    try:
        if not (found and (found[0].is_cuda or any(map(is_on_gpu, found)))):
            return None, found
        key: tuple[object, ...] = (request, paths, *map(_layout_of, found))
    except (AttributeError, TypeError, RuntimeError) as error:  # not all are dense tensors
        interrupts.reraise_interrupt(error)
        plan = _plan(request, value) if any(map(is_on_gpu, found)) else None
        return plan, found
    try:
        return _plans[key], found
    except KeyError as error:
        interrupts.reraise_interrupt(error)
    if len(_plans) >= _PLANS_KEPT:
        _plans.clear()
    return _plans.setdefault(key, _plan(request, value)), found


def _layout_of(t: Any) -> tuple[object, ...]:
    """Returns all of a tensor that a plan depends on."""
    return type(t), t.device, t.layout, t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()


def _plan(request: PlanRequest, value: Any) -> NcclPlan | None:
    with interrupts.suppress(PayloadError):
        return NcclPlan(request, pytree.leaves(value))
    return None


class _TensorPlan(NamedTuple):
    """How one tensor of a call travels."""

    # The result's dtype, and the one in which NCCL works.
    dtype: Any
    wire: Any
    # Its axes by falling stride, if NCCL can work in its own memory. Otherwise it is copied, in C order.
    order: tuple[int, ...] | None


class BoundPlan(NamedTuple):
    """The part of a plan that depends on the tensors' addresses."""

    addresses: list[int]
    # A digest of all that the ranks must have alike to use NCCL.
    fingerprint: bytes
    # For the opening round: a digest of that and of the order of the elements in memory.
    arguments: str
    # The complete work, if it needs nothing of torch.
    work: NcclWork | None


class NcclPlan:
    """How a call on tensors of certain dtypes, shapes and strides runs on NCCL. It holds no tensor.

    Making one raises PayloadError for a call that the host would refuse.
    """

    def __init__(self, request: PlanRequest, leaves: dict[str, Any]) -> None:
        verb, self._op, root, rank, size = request
        # NCCL's own sum wraps round, and the adapters' operations differ from the plain ones only in their dtypes.
        op = PLAIN_OPS.get(self._op, self._op) if self._op else None
        self._request = verb, op, root, rank, size
        # By position, for the tensors of integers that could overflow: the bounds within which they cannot.
        self.safe_bounds: dict[int, integers.Bounds] = {}
        # Whether this rank's tensors are overwritten.
        self.writes = verb == "all_reduce_" or (verb == "broadcast_" and rank != root)
        on_gpus = list(filter(is_on_gpu, leaves.values()))
        self.gpu: int = on_gpus[0].get_device()
        self.nbytes = sum(tensor.numel() * tensor.element_size() for tensor in on_gpus)
        # Why NCCL cannot serve, if it cannot.
        self.obstacle: str | None = None
        parts = [self._plan_tensor(position, path, leaf) for position, (path, leaf) in enumerate(leaves.items())]
        self._tensor_plans = [part for part in parts if part]
        self._layout = ascii((verb, self._op, root, [(path, pytree.describe(leaf)) for path, leaf in leaves.items()]))
        self._last_bound: BoundPlan | None = None
        # If NCCL results_alone does it all: the index, count and data type of each tensor that is not empty.
        self._direct: list[tuple[int, int, int]] | None = None
        needs_torch = op == "mean" or any(
            part.order is None or self._needs_nan_mask(part) for part in self._tensor_plans
        )
        if verb in _IN_PLACE and size > 1 and not (self.obstacle or needs_torch):
            counts = [_count_and_type(tensor) if op else (tensor.nbytes, _BYTE) for tensor in on_gpus]
            self._direct = [(index, count, kind) for index, (count, kind) in enumerate(counts) if count]

    def _needs_nan_mask(self, part: _TensorPlan) -> bool:
        """Returns whether a mask of the NaNs is reduced too. NCCL's min and max ignore a NaN, and NumPy's do not."""
        return self._request[1] in ("min", "max") and part.wire.is_floating_point

    def _plan_tensor(self, position: int, path: str, leaf: Any) -> _TensorPlan | None:
        """Returns how a leaf travels. If NCCL cannot take it, this sets `obstacle`, and may return None."""
        verb, op, _, _, size = self._request
        spec = pytree.spec_of(leaf)
        if not (spec and is_on_gpu(leaf) and leaf.get_device() == self.gpu):
            hint = "pass it in a call of its own"
            self.obstacle = (
                self.obstacle or f"value{path} is not a dense tensor on GPU {self.gpu} like the rest: {hint}"
            )
            return None
        result = wire = spec.dtype
        if op and self._op:
            arithmetic = arithmetic_for(spec, self._op, path)
            result = wire = arithmetic.dtype
            is_truncated = arithmetic.op == TRUNCATED_MEAN
            if size > 1 and leaf.numel() and (arithmetic.may_overflow or is_truncated):
                # torch has few operations on unsigned integers, so they are checked and divided as signed ones.
                dtype = np.dtype(f"i{spec.itemsize}" if is_truncated else spec.dtype)
                low, high = integers.safe_bounds(op, dtype, size)
                self.safe_bounds[position] = (low if leaf.is_signed() else 0, high)
            # A sum of float16 may overflow where its mean would not. And 8 bits are too few to add in: NCCL's own
            # float8, from 2.24 and on Hopper or later, would round each step to them.
            is_too_short = op == "mean" and _data_type(wire) is DataType.float16
            if not is_truncated and (_data_type(wire) is None or is_too_short):
                wire = arithmetic.accumulator.name
            if size > 1 and (_data_type(wire) is None or (wire in _COMPLEX_PARTS and op == "prod")):
                hint = "convert them to a dtype that it has, such as float32"
                self.obstacle = self.obstacle or f"NCCL cannot take the {op} of {wire} tensors: {hint}"
        if self.writes and (result != spec.dtype or aliasing.overlaps_itself(leaf)):
            raise PayloadError("it cannot be written in place")
        order = _memory_order(leaf) if wire == spec.dtype and not (leaf.is_conj() or leaf.is_neg()) else None
        if verb not in _IN_PLACE and not leaf.is_contiguous():  # its result is to be in C order
            order = None
        return _TensorPlan(tensors.dtype_named(result), tensors.dtype_named(wire), order)

    def bind(self, found: Sequence[Any]) -> BoundPlan | None:
        """Returns the plan for these tensors' addresses, or None if the host would refuse them, as for an overlap."""
        if self.obstacle:
            return BoundPlan([], _digest(self._layout), "", None)
        addresses = [tensor.data_ptr() for tensor in found]
        known = self._last_bound
        if known and known.addresses == addresses:
            return known
        verb, op, root, _, _ = self._request
        ties = aliasing.ties(found) if verb in _IN_PLACE and len(found) > 1 else ()
        if (ties and op) or any(map(tensors.is_freed, found)):
            return None
        work = None
        if self._direct is not None:
            name, last = ("AllReduce", int(RedOp[op])) if op else ("Broadcast", root)
            work = NcclWork(
                [(name, (addresses[n], addresses[n], count, kind, last)) for n, count, kind in self._direct]
            )
        fingerprint, arguments = self._digests(ties) if ties else self._untied
        bound = BoundPlan(addresses, fingerprint, arguments, work)
        self._last_bound = bound
        return bound

    def _digests(self, ties: object) -> tuple[bytes, str]:
        """Returns the `fingerprint` and the `arguments` of a `BoundPlan` for tensors with these ties."""
        fingerprint = _digest(self._layout + ascii(ties))
        orders = [None if _is_c_order(part.order) else part.order for part in self._tensor_plans]
        return fingerprint, "nccl " + _digest(ascii((fingerprint, orders))).hex()

    @functools.cached_property
    def _untied(self) -> tuple[bytes, str]:
        return self._digests(())

    def results_alone(self, found: Sequence[Any]) -> list[Any]:
        """Returns the results of a verb that gives new tensors, in a world of one."""
        return [packed(tensor, part.dtype) for tensor, part in zip(found, self._tensor_plans, strict=True)]

    def work(self, found: Sequence[Any], keeps_order: bool = True) -> NcclWork:
        """Returns the work for these tensors, and queues any copies that NCCL needs of them.

        Unless it `keeps_order`, elements travel in C order. That is for ranks whose strides differ.
        """
        _, op, root, _, size = self._request
        operations: list[Operation] = []
        sources, results, masks = [], [], []
        for tensor, part in zip(found, self._tensor_plans, strict=True):
            is_direct = part.order is not None and (keeps_order or _is_c_order(part.order))
            source = tensor if is_direct else packed(tensor, part.wire)
            sources.append(source)
            if op is None:
                operations.append(("Broadcast", (source.data_ptr(), *as_bytes(source), root)))
                results.append(source)
                continue
            mask = None
            if self._needs_nan_mask(part):
                sources.append(_in_memory_order(source).isnan().view(source.shape))
                mask = self._reduce(operations, sources[-1], RedOp.max, may_overwrite=True)
            masks.append(mask)
            may_overwrite = self.writes or not is_direct
            results.append(self._reduce(operations, source, RedOp["sum" if op == "mean" else op], may_overwrite))

        def finish() -> list[Any]:
            """Divides a mean, puts NaNs back, and copies or converts the results."""
            if results[0] is None:
                return []
            with tensors.torch().inference_mode():  # whatever mode the tensors were made in, on whatever thread
                if op == "mean":
                    _divide(results, size)
                for result, mask in zip(results, masks, strict=False):
                    if mask is not None:
                        _in_memory_order(result).masked_fill_(mask.view(-1), float("nan"))
                for tensor, result in zip(found, results, strict=True):
                    if self.writes and result is not tensor:
                        tensor.copy_(result)
            if self._request[0] in _IN_PLACE:
                return []
            pairs = zip(results, self._tensor_plans, strict=True)
            return [result if part.wire is part.dtype else result.to(part.dtype) for result, part in pairs]

        # Every operation here has its count as its third argument.
        not_empty = [(name, arguments) for name, arguments in operations if arguments[2]]
        return NcclWork(not_empty, sources, finish)

    def _reduce(self, operations: list[Operation], source: Any, op: RedOp, may_overwrite: bool) -> Any:
        """Adds the operations that reduce one tensor. Returns the tensor for this rank's result, if it gets one."""
        verb, _, root, rank, size = self._request
        if verb == "reduce_scatter":
            rows = len(source)
            result = source.new_empty((len(range(rows)[share_of(rows, size, rank)]), *source.shape[1:]))
            if rows % size == 0:
                operations.append(
                    ("ReduceScatter", (source.data_ptr(), result.data_ptr(), *_count_and_type(result), op))
                )
                return result
            for owner in range(size):  # NCCL's own call wants equal shares
                share = source[share_of(rows, size, owner)]
                target = result if owner == rank else share
                operations.append(("Reduce", (share.data_ptr(), target.data_ptr(), *_count_and_type(share), op, owner)))
            return result
        has_result = verb != "reduce" or rank == root  # elsewhere NCCL writes nothing
        result = source.new_empty(source.shape) if has_result and not may_overwrite else source
        arguments = (source.data_ptr(), result.data_ptr(), *_count_and_type(source), op)
        operations.append(("Reduce", (*arguments, root)) if verb == "reduce" else ("AllReduce", arguments))
        return result if has_result else None


def packed(tensor: Any, dtype: Any = None) -> Any:
    """Returns a copy in C order, with any lazy conjugation or negation carried out."""
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor.detach())


def as_signed(tensor: Any) -> Any:
    return tensor.view(tensors.dtype_named(f"int{8 * tensor.element_size()}"))


def as_bytes(tensor: Any) -> tuple[int, int, int]:
    """Returns the address, count and data type of a tensor that is only moved, and not reduced."""
    return tensor.data_ptr(), tensor.nbytes, _BYTE


@functools.cache
def _data_type(name: str) -> DataType | None:
    """Returns NCCL's type for a torch dtype, or None. A complex number is a pair of floats, and a bool a byte."""
    return DataType.__members__.get("uint8" if name == "bool" else _COMPLEX_PARTS.get(name, name))


def _count_and_type(tensor: Any) -> tuple[int, int]:
    """Returns the count and the data type with which NCCL reduces a tensor."""
    name = tensors.name_of(tensor.dtype)
    return tensor.numel() * (2 if name in _COMPLEX_PARTS else 1), int(_data_type(name) or 0)


def _memory_order(tensor: Any) -> tuple[int, ...] | None:
    """Returns a tensor's axes by falling stride, if its elements fill one stretch of memory; and otherwise None.

    Those of a transposed or a channels-last tensor do.
    """
    strides = tensor.stride()
    axes = sorted((axis for axis, length in enumerate(tensor.shape) if length > 1), key=lambda axis: -strides[axis])
    extent = 1
    for axis in reversed(axes):
        if strides[axis] != extent:
            return None if tensor.numel() else ()
        extent *= tensor.shape[axis]
    return tuple(axes) if tensor.numel() else ()


def _is_c_order(order: tuple[int, ...] | None) -> bool:
    return order is None or list(order) == sorted(order)


def _in_memory_order(tensor: Any) -> Any:
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _divide(sums: Sequence[Any], count: int) -> None:
    """Divides sums by the number of ranks, in place, with the rounding that the host has."""
    torch, by_dtype = tensors.torch(), collections.defaultdict(list)
    for tensor in sums:
        if tensor.numel() and not (tensor.is_floating_point() or tensor.is_complex()):
            as_signed(tensor).div_(count, rounding_mode="trunc")
        elif tensor.numel():
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            by_dtype[real.dtype].append(real)
    for dtype, several in by_dtype.items():
        # On a GPU, torch divides by a number by multiplying with its reciprocal. That is exact for a power of two,
        # and 16-bit floats round its error away. By a tensor, it really divides.
        if count & (count - 1) == 0 or dtype.itemsize == 2:
            torch._foreach_div_(several, count)
        elif divide := getattr(torch.ops.aten._foreach_div_, "Tensor", None):
            divide(several, several[0].new_full((), count))
        else:
            divisor = several[0].new_full((), count)
            for tensor in several:
                tensor.div_(divisor)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]
