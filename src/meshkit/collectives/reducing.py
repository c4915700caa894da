"""The reductions that return new values. Structure and scalars are gathered; only arrays take the ring."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np

from meshkit import interrupts
from meshkit.algorithms.executor import Executor
from meshkit.algorithms.reductions import Reducer, quietly
from meshkit.algorithms.windows import BufferPair
from meshkit.collectives.allgather import share_blocks, share_headers
from meshkit.collectives.opening import everywhere, open_call, vote
from meshkit.collectives.payloads import Incoming, Outgoing
from meshkit.collectives.plans import agree
from meshkit.collectives.rooted import check_rank
from meshkit.core.call import Call, Steps
from meshkit.errors import PayloadError
from meshkit.text import printable
from meshkit.values import libraries, pytree, tensors
from meshkit.values.arithmetic import Arithmetic, arithmetic_for
from meshkit.values.blocks import ARRAY, TENSOR, Slot, Spec, allocate
from meshkit.values.encode import is_one_block
from meshkit.values.memory import Array
from meshkit.values.nodes import Form, NoSketchError
from meshkit.values.ops import Op, as_op, reduce_here
from meshkit.values.pytree import Parts
from meshkit.values.registries import Flattened
from meshkit.values.staging import Uploads


def mesh_reduce(call: Call, value: Any, op: Op) -> Steps[Any]:
    return _Reduction(call, value, op, on_cpu=True).to_all()


def all_reduce(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    return (yield from _Reduction(call, value, as_op(op)).to_all())


def reduce(call: Call, value: Any, op: Op | str, root: int) -> Steps[Any]:
    op, root = as_op(op), check_rank(call.topology.size, "root", root)
    return (yield from _Reduction(call, value, op).to_root(root))


def reduce_scatter(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    op = as_op(op)
    check_divisible(value, "")
    return (yield from _Reduction(call, value, op).in_shares())


def check_divisible(node: Any, path: str) -> None:
    if pytree.is_container(node):
        pytree.descend({0: node}, path, lambda child, at: check_divisible(child[0], at))
    elif node is not None and not getattr(node, "shape", ()):
        raise PayloadError(f"cannot split value{printable(path, 200)} along axis 0: it is {pytree.describe(node)}")


def share_of(rows: int, size: int, rank: int) -> slice:
    """As np.array_split: the first ranks get the odd rows."""
    each, extra = divmod(rows, size)
    return slice(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


class _Job(NamedTuple):
    slots: Parts
    source: Array
    result: Array | None


Shape = tuple[int, ...]


class _Reduction:
    def __init__(self, call: Call, value: Any, op: Op, on_cpu: bool = False) -> None:
        self._call, self._value, self._op, self._on_cpu = call, value, op, on_cpu
        self._payloads: list[Incoming] = []
        # In the order of rank 0's value, and so the same everywhere.
        self._jobs: dict[Arithmetic, list[_Job]] = collections.defaultdict(list)

    def to_all(self) -> Steps[Any]:
        steps = self._run("", lambda shape: slice(None), lambda reducer, jobs: reducer.all_reduce(_pairs(jobs)))
        return self._restored((yield from steps))

    def to_root(self, root: int) -> Steps[Any]:
        rows = slice(None) if self._call.topology.rank == root else None
        steps = self._run(
            f", root={root}", lambda shape: rows, lambda reducer, jobs: reducer.reduce(_pairs(jobs), root)
        )
        result = yield from steps
        return self._restored(result) if rows else None

    def in_shares(self) -> Steps[Any]:
        own, size = self._call.topology.rank, self._call.topology.size

        def move(reducer: Reducer, jobs: list[_Job]) -> Steps[None]:
            return reducer.reduce_scatter(
                [
                    [
                        BufferPair(source[share_of(len(source), size, rank)], result if rank == own else None)
                        for _, source, result in jobs
                    ]
                    for rank in range(size)
                ]
            )

        return self._restored((yield from self._run("", lambda shape: share_of(shape[0], size, own), move)))

    def _run(
        self,
        terms: str,
        own_rows: Callable[[Shape], slice | None],
        move: Callable[[Reducer, list[_Job]], Steps[None]],
    ) -> Steps[Any]:
        """`own_rows` gives the part of an array's result that this rank is to have."""
        call = self._call
        self._own = Outgoing(call, self._value, to_reduce=True)
        terms, executor = f"op={self._op.name}{terms}", Executor(call)
        # Ranks that all hold the same kind of large, bare array have nothing to differ in.
        arithmetic = self._arithmetic_of_one_array() if call.topology.size > 1 else None
        if arithmetic and (yield from agree(call, (terms, spec := self._own.encoded.blocks[0].spec))):
            result = self._plan_array(own_rows, {call.topology.rank: Slot(spec, 0)}, spec, arithmetic, "")
        else:
            envelopes = yield from open_call(call, terms, self._own.envelope)
            if tuple not in map(type, envelopes):
                call.complete()
                return self._plan(envelopes, own_rows)
            self._payloads = yield from share_headers(call, executor, self._own, envelopes)
            form = max([payload.form for payload in self._payloads])
            if form == Form.PICKLE:
                return (yield from self._gather_and_reduce(executor, own_rows))
            if call.topology.size == 1 or None not in [payload.blobs for payload in self._payloads]:
                if form == Form.NAMING:
                    sketches = yield from everywhere(call, lambda: list(map(_sketch, self._payloads)))
                else:
                    call.complete()
                    sketches = list(map(_sketch, self._payloads))
                result = self._plan(sketches, own_rows)
                self._reduce_here(own_rows)
                return result
            result = yield from self._agree_on_plan(own_rows)
        for arithmetic, jobs in self._jobs.items():
            yield from quietly(move(Reducer(call, executor, arithmetic), jobs))
        call.complete()
        return result

    def _gather_and_reduce(self, executor: Executor, own_rows: Callable[[Shape], slice | None]) -> Steps[Any]:
        """A pickle shows its arrays only once it is whole."""

        def on_arrays(parts: Parts, spec: Spec, arithmetic: Arithmetic, path: str) -> Any:
            return reduce_here(parts, spec, arithmetic, path)[own_rows(spec.shape) or slice(None)]

        yield from share_blocks(self._call, executor, self._own, self._payloads)
        values = yield from everywhere(self._call, lambda: [each.open(to_reduce=True) for each in self._payloads])
        return self._op.merge(dict(enumerate(values)), "", on_arrays)

    def _agree_on_plan(self, own_rows: Callable[[Shape], slice | None]) -> Steps[Any]:
        """A plan depends on more than the envelopes: on a rank's classes, their methods, and its libraries."""
        result = failure = None
        try:
            result = self._plan(list(map(_sketch, self._payloads)), own_rows)
        except Exception as error:
            interrupts.reraise_interrupt(error)
            failure = error
        blocks = [[(slots[0].index, slots[0].spec) for slots, _, _ in jobs] for jobs in self._jobs.values()]
        yield from vote(self._call, hashlib.sha256(msgpack.packb(blocks)).digest(), failure)
        return result

    def _arithmetic_of_one_array(self) -> Arithmetic | None:
        treespec, blocks, _, _ = self._own.encoded
        if (
            not (self._own.arrays and is_one_block(treespec))
            or self._own.header
            or blocks[0].spec.kind not in (ARRAY, TENSOR)
        ):
            return None
        try:
            return arithmetic_for(blocks[0].spec, self._op.name, "")
        except PayloadError as error:  # the vote then finds that all have failed
            interrupts.reraise_interrupt(error)
            return None

    def _plan(self, values: list[Any], own_rows: Callable[[Shape], slice | None]) -> Any:
        """Checks that the values agree, and returns the result, whose arrays are not filled yet."""
        return self._op.merge(dict(enumerate(values)), "", functools.partial(self._plan_array, own_rows))

    def _plan_array(
        self, own_rows: Callable[[Shape], slice | None], slots: Parts, spec: Spec, arithmetic: Arithmetic, path: str
    ) -> Any:
        result, rows = None, own_rows(spec.shape)
        if rows is not None:
            result = allocate(arithmetic.result_spec(spec.kind, (len(range(spec.shape[0])[rows]), *spec.shape[1:])))
        source = self._own.encoded.blocks[slots[self._call.topology.rank].index].array
        self._jobs[arithmetic].append(_Job(slots, source, result.array if result else None))
        return result.origin if result else None

    def _reduce_here(self, own_rows: Callable[[Shape], slice | None]) -> None:
        with np.errstate(all="ignore"):
            for arithmetic, jobs in self._jobs.items():
                for slots, source, result in jobs:
                    if result is not None and result.size:
                        arrays = [self._inline_array(rank, slot.index, source) for rank, slot in slots.items()]
                        arithmetic.reduce([array[own_rows(source.shape)] for array in arrays], result)

    def _inline_array(self, rank: int, index: int, own: Array) -> Array:
        blobs = self._payloads[rank].blobs
        return (
            own
            if blobs is None or rank == self._call.topology.rank
            else np.frombuffer(blobs[index], own.dtype).reshape(own.shape)
        )

    def _restored(self, result: Any) -> Any:
        if not self._own.encoded.needs_restoring:
            return result
        with Uploads() as upload:
            return self._like(self._value, result, upload)

    def _like(self, model: Any, result: Any, upload: Uploads) -> Any:
        """Puts a filled result on the devices of this rank's own value, and into its registered classes."""
        if tensors.is_tensor(model) and tensors.is_tensor(result):
            return result if self._on_cpu else upload(result, model.device)
        if libraries.is_jax_array(model) and not tensors.is_tensor(result):
            return libraries.module("jax").like(model, result)
        if not pytree.is_container(result):
            return result
        restored = pytree.descend({0: result, 1: model}, "", lambda pair, _: self._like(pair[1], pair[0], upload))
        return restored.unflatten() if type(restored) is Flattened else restored


def _sketch(payload: Incoming) -> Any:
    try:
        return payload.open(sketch=True, to_reduce=True)
    except PayloadError as error:
        if isinstance(error.__cause__, NoSketchError):
            raise PayloadError(f"in the value of rank {payload.sender}, {error.__cause__}", error.ranks) from None
        raise


def _pairs(jobs: list[_Job]) -> list[BufferPair]:
    return [BufferPair(job.source, job.result) for job in jobs]
