"""The reductions that return new values. Structure and scalars are gathered; only arrays take the ring."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from meshkit.algorithms import reductions as rings
from meshkit.algorithms.windows import BufferPair
from meshkit.collectives.allgather import share_headers
from meshkit.collectives.opening import open_call
from meshkit.collectives.payloads import Incoming, Outgoing
from meshkit.collectives.team import OutOfStepError, Team
from meshkit.errors import ConfigError, PayloadError
from meshkit.text import printable
from meshkit.values import pytree, tensors
from meshkit.values.arithmetic import Arithmetic
from meshkit.values.blocks import Spec, allocate
from meshkit.values.memory import Array
from meshkit.values.nodes import NoSketchError
from meshkit.values.ops import Op, as_op
from meshkit.values.pytree import Parts


def check_rank(team: Team, name: str, rank: Any) -> int:
    if isinstance(rank, bool) or not isinstance(rank, (int, np.integer)) or not 0 <= rank < team.size:
        raise ConfigError(f"{name} must be a rank of this group, from 0 to {team.size - 1}, not {rank!r:.100}")
    return int(rank)


def mesh_reduce(team: Team, value: Any, op: Op) -> Any:
    return _Reduction(team, value, op, f"op={op.name}").to_all()


def all_reduce(team: Team, value: Any, op: Op | str) -> Any:
    op = as_op(op)
    reduction = _Reduction(team, value, op, f"op={op.name}")
    return reduction.on_own_devices(reduction.to_all())


def reduce(team: Team, value: Any, op: Op | str, root: int) -> Any:
    op, root = as_op(op), check_rank(team, "root", root)
    reduction = _Reduction(team, value, op, f"op={op.name}, root={root}")
    result = reduction.to_root(root)
    return reduction.on_own_devices(result) if team.rank == root else None


def reduce_scatter(team: Team, value: Any, op: Op | str) -> Any:
    op = as_op(op)
    check_divisible(value, "")
    reduction = _Reduction(team, value, op, f"op={op.name}")
    return reduction.on_own_devices(reduction.in_shares())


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


class _Reduction:
    def __init__(self, team: Team, value: Any, op: Op, terms: str) -> None:
        self._team, self._value, self._op = team, value, op
        self._shipment = Outgoing(team, value, team.inline_limit)
        self._envelopes = open_call(team, terms, self._shipment.envelope)
        self._parcels: list[Incoming] = []
        # In the order of rank 0's value, and so the same everywhere.
        self._jobs: dict[Arithmetic, list[_Job]] = collections.defaultdict(list)

    def to_all(self) -> Any:
        result = self._plan(lambda shape: shape)
        self._run(lambda shape: slice(None), lambda a, jobs: rings.all_reduce(self._team, a, _strands(jobs)))
        return result

    def to_root(self, root: int) -> Any:
        result = self._plan(lambda shape: shape if self._team.rank == root else None)
        self._run(lambda shape: slice(None), lambda a, jobs: rings.reduce(self._team, a, _strands(jobs), root))
        return result

    def in_shares(self) -> Any:
        team = self._team

        def own_rows(shape: tuple[int, ...]) -> slice:
            return share_of(shape[0], team.size, team.rank)

        def on_the_ring(arithmetic: Arithmetic, jobs: list[_Job]) -> None:
            shares = [
                [
                    BufferPair(source[share_of(len(source), team.size, rank)], result if rank == team.rank else None)
                    for _, source, result in jobs
                ]
                for rank in range(team.size)
            ]
            rings.reduce_scatter(team, arithmetic, shares)

        result = self._plan(lambda shape: (len(range(shape[0])[own_rows(shape)]), *shape[1:]))
        self._run(own_rows, on_the_ring)
        return result

    def _plan(self, result_shape: Callable[[tuple[int, ...]], tuple[int, ...] | None]) -> Any:
        """Checks that the values agree, and returns the result, whose arrays are not filled yet."""

        def on_arrays(slots: Parts, spec: Spec, arithmetic: Arithmetic, path: str) -> Any:
            shape = result_shape(spec.shape)
            result = None if shape is None else allocate(arithmetic.result_spec(spec.kind, shape))
            source = self._shipment.encoded.blocks[slots[self._team.rank].index].array
            self._jobs[arithmetic].append(_Job(slots, source, result.array if result else None))
            return result.origin if result else None

        values = self._envelopes
        if tuple in map(type, values):
            self._parcels = share_headers(self._team, self._shipment, values)
            values = list(map(self._sketch, self._parcels))
        return self._op.merge(dict(enumerate(values)), "", on_arrays)

    def _sketch(self, parcel: Incoming) -> Any:
        try:
            return parcel.open(sketch=True)
        except PayloadError as error:
            if isinstance(error.__cause__, NoSketchError):
                raise PayloadError(f"in the value of rank {parcel.sender}, {error.__cause__}", error.ranks) from None
            if self._is_inline():
                raise
            # Other ranks may have what this one lacks, such as a class, and be on the ring already.
            raise OutOfStepError(error) from None

    def _is_inline(self) -> bool:
        return all(parcel.blobs is not None for parcel in self._parcels)

    def _run(
        self,
        own_rows: Callable[[tuple[int, ...]], slice],
        on_the_ring: Callable[[Arithmetic, list[_Job]], None],
    ) -> None:
        inline = self._is_inline()
        with np.errstate(all="ignore"):  # a rank set to raise on overflow would leave the others mid-ring
            for arithmetic, jobs in self._jobs.items():
                if not inline and self._team.size > 1:
                    on_the_ring(arithmetic, jobs)
                    continue
                for slots, source, result in jobs:
                    if result is not None and result.size:
                        arrays = [self._inline_array(rank, slot.index, source) for rank, slot in slots.items()]
                        arithmetic.fold([array[own_rows(source.shape)] for array in arrays], result)

    def _inline_array(self, rank: int, index: int, own: Array) -> Array:
        blobs = self._parcels[rank].blobs
        return (
            own
            if blobs is None or rank == self._team.rank
            else np.frombuffer(blobs[index], own.dtype).reshape(own.shape)
        )

    def on_own_devices(self, result: Any) -> Any:
        return _to_devices_of(self._value, result) if self._shipment.encoded.from_device else result


def _strands(jobs: list[_Job]) -> list[BufferPair]:
    return [BufferPair(job.source, job.result) for job in jobs]


def _to_devices_of(model: Any, result: Any) -> Any:
    if tensors.is_tensor(model) and tensors.is_tensor(result):
        return result.to(model.device)
    if not pytree.is_container(result) or (isinstance(result, Mapping) and result.keys() != model.keys()):
        return result
    return pytree.descend({0: result, 1: model}, "", lambda pair, _: _to_devices_of(pair[1], pair[0]))
