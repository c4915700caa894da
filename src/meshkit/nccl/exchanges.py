"""Turns an all-gather or an all-to-all of CUDA tensors into NCCL's operations.

The tensors travel as bytes, so their shapes and dtypes may differ.
"""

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


def _contiguous(tensor: Any) -> Any:
    """Returns a tensor whose memory has its elements in C order: itself, or else a copy."""
    return tensor if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) else packed(tensor)


def all_gather(topology: Topology, tensor: Any, specs: Sequence[TensorSpec]) -> NcclWork:
    """Returns the work of an all-gather. `specs` are those of every rank's tensor."""
    source = _contiguous(tensor)
    if specs.count(specs[0]) < len(specs):
        return all_to_all(topology, [source] * topology.size, specs)
    whole = source.new_empty((topology.size, *source.shape))
    address, count, data_type = as_bytes(source)
    operations = [("AllGather", (address, whole.data_ptr(), count, data_type))] if count else []
    # Each gets a version counter of its own from `.data`. Otherwise a change to one would count as a change to all.
    return NcclWork(operations, [source], lambda: [row.data for row in whole.unbind()])


def all_to_all(topology: Topology, pieces: Sequence[Any], specs: Sequence[TensorSpec]) -> NcclWork:
    """Returns the work of an all-to-all. `specs` are those of what each rank sends to this one."""
    operations: list[Operation] = []
    sources, results = [], []
    for peer, (piece, (dtype, shape)) in enumerate(zip(pieces, specs, strict=True)):
        if peer == topology.rank:
            results.append(packed(piece))
            continue
        sources.append(_contiguous(piece))
        results.append(piece.new_empty(shape, dtype=tensors.dtype_named(dtype)))
        for name, tensor in (("Send", sources[-1]), ("Recv", results[-1])):
            if tensor.nbytes:
                operations.append((name, (*as_bytes(tensor), peer)))
    return NcclWork(operations, sources, lambda: results)
