"""The reductions that return new values: `all_reduce`, `reduce`, `reduce_scatter`, and `mesh_reduce` with an operation.

The rules:

1. The structure and the scalars of a value are all-gathered, and every rank combines them for itself. So are small
   arrays, which come with the opening round. Only large arrays are reduced on their way (`reduce_arrays`).
2. Before any bulk data moves, the ranks know that they have found the same arrays. For one bare array a fast round
   shows that. For containers it takes a vote, since each rank matches them up with its own classes.
3. Small arrays are combined in the group's one order, which plans follow too. So their bits depend neither on the path
   that a call takes nor on the container that they are in. For large arrays the algorithm sets the order.
4. Integers are added with wrapping, which is exact whenever the result fits. If it does not, all ranks raise.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from meshkit.algorithms.executor import Executor
from meshkit.algorithms.reductions import ArrayReducer, quietly
from meshkit.algorithms.windows import BufferPair
from meshkit.collectives.allgather import share_blocks, share_headers
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import open_call, rebuild_on_all, vote
from meshkit.collectives.payloads import Incoming, Outgoing
from meshkit.collectives.plans import agree, is_small
from meshkit.collectives.rooted import check_rank
from meshkit.core.call import Call, Steps
from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.text import printable
from meshkit.values import graphs, integers, libraries, pytree, tensors
from meshkit.values.arithmetic import Arithmetic, arithmetic_for
from meshkit.values.blocks import ARRAY, TENSOR, Placeholder, Spec, allocate, as_block
from meshkit.values.codec.encode import is_one_block
from meshkit.values.codec.nodes import Encoding
from meshkit.values.memory import Array, boxes
from meshkit.values.ops import Op, as_op
from meshkit.values.pytree import Parts
from meshkit.values.refusals import NoSkeletonError
from meshkit.values.registries import Flattened
from meshkit.values.staging import Uploads

# The number of elements that are checked for overflow at a time.
_CHECKED_AT_ONCE = 1 << 19
_FLOAT64 = np.dtype(np.float64)


class Operand(NamedTuple):
    """One array of the value that is reduced."""

    path: str
    spec: Spec
    source: Array
    # The memory for this rank's part of the result, if it gets one. In place, that is `source`.
    result: Array | None
    # The rows of the whole result that this rank gets, unless it gets all.
    rows: slice | None = None


# Runs a verb's algorithm for large arrays.
Algorithm = Callable[[ArrayReducer, Sequence[Operand]], Steps[None]]


# ---- The verbs ----


def mesh_reduce(call: Call, value: Any, op: Op) -> Steps[Any]:
    return _ValueReduction(call, value, op, on_cpu=True).to_all()


def all_reduce(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    return (yield from _ValueReduction(call, value, as_op(op)).to_all())


def reduce(call: Call, value: Any, op: Op | str, root: int) -> Steps[Any]:
    op = as_op(op)
    root = check_rank(call.topology.size, "root", root)
    return (yield from _ValueReduction(call, value, op).to_root(root))


def reduce_scatter(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    op = as_op(op)
    check_divisible(value, "")
    return (yield from _ValueReduction(call, value, op).in_shares())


def check_divisible(node: Any, path: str) -> None:
    """Raises unless every leaf has an axis 0, along which `reduce_scatter` can split it."""
    if pytree.is_container(node):
        pytree.descend({0: node}, path, lambda child, at: check_divisible(child[0], at))
    elif node is not None and not getattr(node, "shape", ()):
        raise PayloadError(f"cannot split value{printable(path, 200)} along axis 0: it is {pytree.describe(node)}")


def share_of(rows: int, size: int, rank: int) -> slice:
    """Returns a rank's share of so many rows. As in `np.array_split`, the first ranks get the odd ones."""
    each, extra = divmod(rows, size)
    return slice(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


# ---- From values to their arrays, and back ----


class _ValueReduction:
    """One rank's side of one reduction of any value. With `on_cpu`, the result's tensors stay on the CPU."""

    def __init__(self, call: Call, value: Any, op: Op, on_cpu: bool = False) -> None:
        self._call = call
        self._value = value
        self._op = op
        self._on_cpu = on_cpu
        self._payloads: list[Incoming] = []
        # Whether this rank gets a result, and whether that is only its share of each array.
        self._has_result = True
        self._in_shares = False
        # The arrays, in the order of rank 0's value, and so in the same order everywhere.
        self._operands: dict[Arithmetic, list[Operand]] = collections.defaultdict(list)
        # For each of those, every rank's array or its placeholder.
        self._parts: dict[Arithmetic, list[Parts]] = collections.defaultdict(list)

    def to_all(self) -> Steps[Any]:
        result = yield from self._run("", _all_reduce)
        return self._restored(result)

    def to_root(self, root: int) -> Steps[Any]:
        self._has_result = self._call.topology.rank == root
        result = yield from self._run(f", root={root}", lambda reducer, arrays: reducer.reduce(_pairs(arrays), root))
        return self._restored(result) if self._has_result else None

    def in_shares(self) -> Steps[Any]:
        own, size = self._call.topology.rank, self._call.topology.size
        self._in_shares = True

        def pair_for(rank: int, operand: Operand) -> BufferPair:
            rows = share_of(len(operand.source), size, rank)
            return BufferPair(operand.source[rows], operand.result if rank == own else None)

        def scatter(reducer: ArrayReducer, operands: Sequence[Operand]) -> Steps[None]:
            return reducer.reduce_scatter([[pair_for(rank, operand) for operand in operands] for rank in range(size)])

        result = yield from self._run("", scatter)
        return self._restored(result)

    def _run(self, more_arguments: str, algorithm: Algorithm) -> Steps[Any]:
        call = self._call
        arguments = f"op={self._op.name}{more_arguments}"
        self._own = yield from staged(call, lambda: Outgoing(call, self._value, to_reduce=True))

        # Ranks that all hold the same kind of large, bare array have nothing to differ in.
        arithmetic = self._arithmetic_of_one_array() if call.topology.size > 1 else None
        if arithmetic:
            spec = self._own.encoded.blocks[0].spec
            if (yield from agree(call, (arguments, spec))):
                result = self._add_operand({call.topology.rank: Placeholder(spec, 0)}, spec, arithmetic, "")
                yield from reduce_arrays(call, self._operands, algorithm)
                call.complete()
                return result

        envelopes = yield from open_call(call, arguments, self._own.envelope)
        if tuple not in map(type, envelopes):  # all values are bare
            call.complete()
            return self._combine(envelopes)
        executor = Executor(call)
        self._payloads = yield from share_headers(call, executor, self._own, envelopes)
        encoding = max([payload.encoding for payload in self._payloads])
        if encoding == Encoding.PICKLE:  # a pickle shows its arrays only once it is whole
            yield from share_blocks(call, executor, self._own, self._payloads)
            values = yield from rebuild_on_all(call, self._values, last=False)
            result = yield from self._combine_and_vote(lambda: values)
        elif call.topology.size == 1 or None not in [payload.blobs for payload in self._payloads]:
            return (yield from self._finish_without_bulk_data(encoding))
        else:
            result = yield from self._combine_and_vote(self._skeletons)
        if call.topology.size == 1:
            self._reduce_here()
        else:
            yield from reduce_arrays(call, self._operands, algorithm)
        call.complete()
        return result

    def _finish_without_bulk_data(self, encoding: int) -> Steps[Any]:
        """Completes a call whose values have all come with the opening round, and returns the result."""
        if encoding == Encoding.NAMING:
            skeletons = yield from rebuild_on_all(self._call, self._skeletons)
        else:
            self._call.complete()
            skeletons = self._skeletons()
        result = self._combine(skeletons)
        self._reduce_here()
        return result

    def _values(self) -> list[Any]:
        return [payload.open(to_reduce=True) for payload in self._payloads]

    def _skeletons(self) -> list[Any]:
        return list(map(_skeleton_of, self._payloads))

    def _arithmetic_of_one_array(self) -> Arithmetic | None:
        """Returns the value's arithmetic if it is one large array or tensor that can be reduced, and otherwise None."""
        encoded = self._own.encoded
        if not self._own.arrays or self._own.header or not is_one_block(encoded.treespec):
            return None
        spec = encoded.blocks[0].spec
        if spec.kind not in (ARRAY, TENSOR):
            return None
        try:
            return arithmetic_for(spec, self._op.name, "")
        except PayloadError as error:  # the vote then finds that all have failed
            interrupts.reraise_interrupt(error)
            return None

    def _combine(self, values: list[Any]) -> Any:
        """Checks that the ranks' values match, and returns the result, whose arrays are not filled yet."""
        return self._op.merge(dict(enumerate(values)), "", self._add_operand, self._call.scope.rounds.order)

    def _combine_and_vote(self, values: Callable[[], list[Any]]) -> Steps[Any]:
        """Does as `_combine`, and raises on all ranks unless all have found the same arrays.

        That depends on more than the envelopes: on a rank's classes, their methods, and its libraries.
        """
        result = failure = None
        try:
            result = self._combine(values())
        except Exception as error:
            interrupts.reraise_interrupt(error)
            failure = error
        firsts = [parts[0] for group in self._parts.values() for parts in group]
        indices = [first.index for first in firsts if type(first) is Placeholder]
        specs = [[operand.spec for operand in operands] for operands in self._operands.values()]
        yield from vote(self._call, hashlib.sha256(msgpack.packb((indices, specs))).digest(), failure)
        return result

    def _add_operand(self, parts: Parts, spec: Spec, arithmetic: Arithmetic, path: str) -> Any:
        """Records one array that is to be reduced, and returns the array or tensor that will hold its result."""
        topology = self._call.topology
        rows = share_of(spec.shape[0], topology.size, topology.rank) if self._in_shares else None
        shape = (rows.stop - rows.start, *spec.shape[1:]) if rows else spec.shape
        result = allocate(arithmetic.result_spec(spec.kind, shape)) if self._has_result else None
        own = parts[topology.rank]
        block = self._own.encoded.blocks[own.index] if type(own) is Placeholder else as_block(own)
        assert block is not None
        self._operands[arithmetic].append(Operand(path, spec, block.array, result.array if result else None, rows))
        self._parts[arithmetic].append(parts)
        return result.origin if result else None

    def _reduce_here(self) -> None:
        """Fills the results from arrays that this rank has all of."""
        order = self._call.scope.rounds.order
        with np.errstate(all="ignore"):
            for arithmetic, operands in self._operands.items():
                for (path, _, source, result, rows), parts in zip(operands, self._parts[arithmetic], strict=True):
                    arrays = [self._array_from_envelope(rank, part, source) for rank, part in parts.items()]
                    if arithmetic.may_overflow:
                        integers.check(arithmetic.op, arithmetic.accumulator, arrays, path)
                    if result is None or not result.size:
                        continue
                    arithmetic.reduce([array[rows] for array in arrays] if rows else arrays, result, order)
                    if arithmetic.unifies_nans(order):
                        arithmetic.unify_nans(result)

    def _array_from_envelope(self, rank: int, part: Any, own: Array) -> Array:
        """Returns a rank's array as it came with the opening round.

        This rank's is read from there too, because NumPy picks another of two NaNs where an operand is strided.
        """
        blobs = self._payloads[rank].blobs
        if blobs is None or type(part) is not Placeholder:  # in a world of one
            return own
        return np.frombuffer(blobs[part.index], own.dtype).reshape(own.shape)

    def _restored(self, result: Any) -> Any:
        """Gives a filled result the devices and the registered classes of this rank's own value, and its guards."""
        if not self._own.encoded.needs_restoring:
            return result
        with Uploads() as upload:
            return self._like(self._value, result, upload)

    def _like(self, model: Any, result: Any, upload: Uploads) -> Any:
        if tensors.is_tensor(model) and tensors.is_tensor(result):
            tensor = result if self._on_cpu else upload(result, model.device)
            return graphs.guarded(tensor) if graphs.has_graph(model) else tensor
        if libraries.is_jax_array(model) and not tensors.is_tensor(result):
            return libraries.module("jax").like(model, result)
        if not pytree.is_container(result):
            return result
        restored = pytree.descend({0: result, 1: model}, "", lambda pair, _: self._like(pair[1], pair[0], upload))
        return restored.unflatten() if type(restored) is Flattened else restored


def _skeleton_of(payload: Incoming) -> Any:
    try:
        return payload.open(skeleton=True, to_reduce=True)
    except PayloadError as error:
        if isinstance(error.__cause__, NoSkeletonError):
            raise PayloadError(f"in the value of rank {payload.sender}, {error.__cause__}", error.ranks) from None
        raise


# ---- The arrays of an open call, on whose dtypes and shapes the ranks agree ----


def _pairs(operands: Sequence[Operand]) -> list[BufferPair]:
    return [BufferPair(operand.source, operand.result) for operand in operands]


def _all_reduce(reducer: ArrayReducer, operands: Sequence[Operand]) -> Steps[None]:
    return reducer.all_reduce(_pairs(operands))


def reduce_arrays(
    call: Call, groups: Mapping[Arithmetic, Sequence[Operand]], algorithm: Algorithm = _all_reduce
) -> Steps[None]:
    """Fills the results. If an integer result does not fit its dtype, all ranks raise, and no result has changed."""
    executor = Executor(call)
    for arithmetic, operands in groups.items():
        if arithmetic.may_overflow:
            yield from _refuse_overflow(call, executor, arithmetic, operands)
    small = is_small(call.scope, sum([operand.source.nbytes for operands in groups.values() for operand in operands]))
    for arithmetic, operands in groups.items():
        reducer = ArrayReducer(call, executor, arithmetic)
        if small and call.topology.size > 2:  # two parts have only one order
            yield from quietly(_reduce_in_order(call, reducer, arithmetic, operands))
        else:
            yield from quietly(algorithm(reducer, operands))
        if small and arithmetic.unifies_nans(call.scope.rounds.order):
            for operand in operands:
                if operand.result is not None:
                    arithmetic.unify_nans(operand.result)


def _reduce_in_order(
    call: Call, reducer: ArrayReducer, arithmetic: Arithmetic, operands: Sequence[Operand]
) -> Steps[None]:
    """Reduces small arrays in the group's one order. Every rank gets the whole result, and keeps its part."""
    wholes = []
    for _, spec, _, result, rows in operands:
        is_whole = result is not None and rows is None
        wholes.append(result if is_whole else allocate(arithmetic.result_spec(spec.kind, spec.shape)).array)
    pairs = [BufferPair(operand.source, whole) for operand, whole in zip(operands, wholes, strict=True)]
    yield from reducer.all_reduce_in_order(pairs, call.scope.rounds.order)
    for operand, whole in zip(operands, wholes, strict=True):
        if operand.result is not None and operand.rows is not None and whole is not None:
            operand.result[...] = whole[operand.rows]


def _refuse_overflow(
    call: Call, executor: Executor, arithmetic: Arithmetic, operands: Sequence[Operand]
) -> Steps[None]:
    """Raises on all ranks if an integer result would not fit.

    The ranks' extremes mostly settle that. Otherwise copies are reduced a piece at a time, both as integers and as
    floats, and an element that has wrapped round shows as a difference between the two.
    """
    op, dtype = arithmetic.op, arithmetic.accumulator
    bounds = yield from open_call(call, "bounds", integers.bounds_of(operand.source for operand in operands))
    if integers.surely_fits(op, dtype, bounds):
        return
    as_integers = ArrayReducer(call, executor, arithmetic)
    as_floats = ArrayReducer(call, executor, Arithmetic(op, _FLOAT64, _FLOAT64.str, _FLOAT64.itemsize, None))
    for path, _, source, _, _ in operands:
        for start in range(0, source.size, _CHECKED_AT_ONCE):
            pieces = list(boxes(source, start, min(start + _CHECKED_AT_ONCE, source.size)))
            wrapped = np.concatenate(pieces, axis=None, dtype=dtype)
            estimate = wrapped.astype(_FLOAT64)
            yield from quietly(as_integers.all_reduce([BufferPair(wrapped, wrapped)]))
            yield from quietly(as_floats.all_reduce([BufferPair(estimate, estimate)]))
            if error := integers.overflow(op, wrapped, estimate, path):
                call.complete()
                raise error
