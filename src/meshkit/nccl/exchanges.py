"""All-gather and all-to-all of bare CUDA tensors, whose shapes and dtypes may differ. They travel as bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshkit.core.topology import Topology
from meshkit.nccl.binding import Operation
from meshkit.nccl.nccl_communicator import NcclWork
from meshkit.nccl.nccl_plans import as_bytes, packed
from meshkit.values import tensors

TensorSpec = tuple[str, tuple[int, ...]]  # dtype and shape


def spec_of(tensor: Any) -> TensorSpec:
    return tensors.name_of(tensor.dtype), tuple(tensor.shape)


def _plain(tensor: Any) -> Any:
    return tensor if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) else packed(tensor)


def all_gather(topology: Topology, tensor: Any, specs: Sequence[TensorSpec]) -> NcclWork:
    source = _plain(tensor)
    if specs.count(specs[0]) < len(specs):
        return all_to_all(topology, [source] * topology.size, specs)
    whole = source.new_empty((topology.size, *source.shape))
    address, count, data_type = as_bytes(source)
    operations = [("AllGather", (address, whole.data_ptr(), count, data_type))] if count else []
    # To autograd, a change to one view would be a change to all.
    return NcclWork(operations, [source], lambda: [row.data for row in whole.unbind()])


def all_to_all(topology: Topology, pieces: Sequence[Any], specs: Sequence[TensorSpec]) -> NcclWork:
    """`specs` are those of what each rank sends here."""
    operations: list[Operation] = []
    sources, results = [], []
    for peer, (piece, (dtype, shape)) in enumerate(zip(pieces, specs, strict=True)):
        if peer == topology.rank:
            results.append(packed(piece))
            continue
        sources.append(_plain(piece))
        results.append(piece.new_empty(shape, dtype=tensors.dtype_named(dtype)))
        for name, tensor in (("Send", sources[-1]), ("Recv", results[-1])):
            if tensor.nbytes:
                operations.append((name, (*as_bytes(tensor), peer)))
    return NcclWork(operations, sources, lambda: results)
