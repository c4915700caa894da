"""All-gather and all-to-all of bare CUDA tensors, whose shapes and dtypes may differ. They travel as bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshkit.core.topology import Topology
from meshkit.nccl.binding import Operation
from meshkit.nccl.communicator import Work
from meshkit.nccl.planning import as_bytes, packed
from meshkit.values import tensors

Form = tuple[str, tuple[int, ...]]  # dtype and shape


def form_of(tensor: Any) -> Form:
    return tensors.name_of(tensor.dtype), tuple(tensor.shape)


def _plain(tensor: Any) -> Any:
    return tensor if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) else packed(tensor)


def all_gather(topology: Topology, tensor: Any, forms: Sequence[Form]) -> Work:
    source = _plain(tensor)
    if forms.count(forms[0]) < len(forms):
        return all_to_all(topology, [source] * topology.size, forms)
    whole = source.new_empty((topology.size, *source.shape))
    address, count, data_type = as_bytes(source)
    operations = [("AllGather", (address, whole.data_ptr(), count, data_type))] if count else []
    # To autograd, a change to one view would be a change to all.
    return Work(operations, [source], lambda: [row.data for row in whole.unbind()])


def all_to_all(topology: Topology, pieces: Sequence[Any], forms: Sequence[Form]) -> Work:
    """`forms` are those of what each rank sends here."""
    operations: list[Operation] = []
    sources, results = [], []
    for peer, (piece, (dtype, shape)) in enumerate(zip(pieces, forms, strict=True)):
        if peer == topology.rank:
            results.append(packed(piece))
            continue
        sources.append(_plain(piece))
        results.append(piece.new_empty(shape, dtype=tensors.dtype_named(dtype)))
        for name, tensor in (("Send", sources[-1]), ("Recv", results[-1])):
            if tensor.nbytes:
                operations.append((name, (*as_bytes(tensor), peer)))
    return Work(operations, sources, lambda: results)
