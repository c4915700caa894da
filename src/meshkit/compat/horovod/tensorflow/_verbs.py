"""The collectives, each with its gradient.

Tensors travel through host memory, so `device_dense` and `device_sparse` have no effect. Nor has `ignore_name_scope`,
since a name never includes the scope.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from meshkit.compat.horovod._arguments import Average, ReduceOp, ScaledOp, gradient_of, reduction_of
from meshkit.compat.horovod._basics import rank
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.tensorflow._bridge import Array, collective, on_arrays, untraced
from meshkit.compat.horovod.tensorflow._compression import Compression

Tensor = Any
Transform = Callable[[list[Tensor]], list[Tensor]]


def _differentiable(
    forward: Transform, backward: Transform, values: Iterable[Any], compression: Any = Compression.none
) -> list[Tensor]:
    """Returns `forward(values)`, with `backward` as its gradient and with the compression around it."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def operation(*inputs: Tensor) -> Any:
        outputs = forward(list(inputs))

        def gradient(*given: Any) -> list[Tensor]:
            pairs = zip(given, outputs, strict=True)
            return backward([tf.zeros_like(y) if each is None else tf.convert_to_tensor(each) for each, y in pairs])

        return outputs, gradient

    compressed = [compression.compress(tf.convert_to_tensor(value)) for value in values]
    results = operation(*(tensor for tensor, _ in compressed)) if compressed else []
    return [compression.decompress(result, context) for result, (_, context) in zip(results, compressed, strict=True)]


def _dtypes(tensors: list[Tensor]) -> list[Any]:
    return [tensor.dtype for tensor in tensors]


def _shaped_like(results: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    return [tf.ensure_shape(result, tensor.shape) for result, tensor in zip(results, tensors, strict=True)]


def _rows_like(result: Tensor, tensor: Tensor) -> Tensor:
    return tf.ensure_shape(result, None if tensor.shape.rank is None else [None, *tensor.shape[1:]])


def reduce(
    values: Mapping[Any, Any], reduction: ScaledOp, compression: Any, name: str | None, process_set: ProcessSet
) -> dict[Any, Any]:
    """All-reduces tensors by key.

    The keys must agree between the ranks, and name them in errors. Dense ones share a call.
    """
    keys = [key for key, value in values.items() if not isinstance(value, tf.IndexedSlices)]

    def run(*arrays: Array) -> list[Array]:
        return collective("allreduce", name, process_set).reduce_([array.copy() for array in arrays], reduction, keys)

    def forward(tensors: list[Tensor]) -> list[Tensor]:
        return _shaped_like(on_arrays(run, tensors, _dtypes(tensors)), tensors)

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        reduction.check_differentiable()
        named = dict(zip(keys, gradients, strict=True))
        return list(reduce(named, reduction, Compression.none, gradient_of(name), process_set).values())

    dense = dict(zip(keys, _differentiable(forward, backward, map(values.get, keys), compression), strict=True))
    return {
        key: dense[key] if key in dense else _reduce_slices(value, reduction, f"{name or ''}[{key}]", process_set)
        for key, value in values.items()
    }


def _reduce_slices(slices: Any, reduction: ScaledOp, name: str, process_set: ProcessSet) -> Any:
    """All-reduces `IndexedSlices` by gathering them. The values are differentiable, as those of `allgather` are."""
    factor = reduction.sparse_factor(len(process_set.ranks))
    indices, values = grouped_allgather([slices.indices, slices.values], name, process_set=process_set)
    if factor != 1:
        exact = tf.cast(values, tf.float64) if values.dtype.is_integer else values
        values = tf.cast(exact * factor, values.dtype)
    return tf.IndexedSlices(values, indices, slices.dense_shape)


@untraced
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Does `allreduce` on several tensors in one call."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)
    return list(reduce(dict(enumerate(tensors)), reduction, compression, name, process_set).values())


@untraced
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Returns the average over all ranks, or the reduction that `op` names. `IndexedSlices` stay sparse."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)
    return reduce({0: tensor}, reduction, compression, name, process_set)[0]


@untraced
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Does `allgather` on several tensors."""
    own_rows: list[tuple[Tensor, Tensor]] = []  # the first one, and the input's shape

    def run(*arrays: Array) -> list[Any]:
        call = collective("allgather", name, process_set)
        gathered = call.gather(list(arrays))
        return [*(whole for whole, _ in gathered), [sum(lengths[: call.rank]) for _, lengths in gathered]]

    def forward(inputs: list[Tensor]) -> list[Tensor]:
        *wholes, starts = on_arrays(run, inputs, [*_dtypes(inputs), tf.int64])
        own_rows.extend((starts[n], tf.shape(tensor, tf.int64)) for n, tensor in enumerate(inputs))
        return list(map(_rows_like, wholes, inputs))

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        averages = grouped_allreduce(gradients, name=gradient_of(name), process_set=process_set)
        return [
            tf.reshape(average[start : start + tf.reduce_prod(shape[:1])], shape)  # a scalar is one row
            for average, (start, shape) in zip(averages, own_rows, strict=True)
        ]

    return _differentiable(forward, backward, tensors)


@untraced
def allgather(
    tensor: Any, name: str | None = None, ignore_name_scope: bool = False, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Joins every rank's tensor on the first axis, whose length may differ."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


def _broadcast(tensors: list[Tensor], root_rank: int, name: str | None, process_set: ProcessSet) -> list[Tensor]:
    def run(*arrays: Array) -> list[Array]:
        return collective("broadcast", name, process_set).broadcast_([array.copy() for array in arrays], root_rank)

    return _shaped_like(on_arrays(run, tensors, _dtypes(tensors)), tensors)


@untraced
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the root's tensor. Every rank gives one of the same shape and dtype."""

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        average = allreduce(gradients[0], name=gradient_of(name), process_set=process_set)
        with tf.control_dependencies([average]):  # or a graph would leave the call out, on all ranks but the root
            return [average if rank() == root_rank else tf.identity(tf.zeros_like(average))]

    return _differentiable(lambda inputs: _broadcast(inputs, root_rank, name, process_set), backward, [tensor])[0]


@untraced
def broadcast_(
    variables: Iterable[Any], root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Overwrites the variables with the root's, and returns them."""
    variables = list(variables)
    values = _broadcast(list(map(tf.convert_to_tensor, variables)), root_rank, name, process_set) if variables else []
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return variables


@untraced
def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set, inplace: bool = False
) -> None:
    """Overwrites the variables with the root's. `inplace` has no effect."""
    broadcast_(variables, root_rank, "variables", process_set)


@untraced
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank r, or equal shares, and joins what arrives.

    With `splits`, it returns that tensor and the number of rows from each rank.
    """
    given = [] if splits is None else [tf.convert_to_tensor(splits)]
    received = []

    def run(array: Array, lengths: Array = None) -> tuple[Array, list[int]]:
        return collective("alltoall", name, process_set).exchange(array, lengths)

    def forward(inputs: list[Tensor]) -> list[Tensor]:
        whole, lengths = on_arrays(run, inputs + given, [inputs[0].dtype, tf.int32])
        received.append(tf.ensure_shape(lengths, [None]))
        return [_rows_like(whole, inputs[0])]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        return [alltoall(gradients[0], received[0], gradient_of(name), process_set=process_set)[0]]

    [result] = _differentiable(forward, backward, [tensor])
    return result if splits is None else (result, received[0])


def _reduce_scatter(
    tensors: Sequence[Any], reduction: ScaledOp, compression: Any, name: str | None, process_set: ProcessSet
) -> list[Tensor]:
    def run(*arrays: Array) -> list[Array]:
        return collective("reducescatter", name, process_set).reduce_scatter(list(arrays), reduction)

    def forward(inputs: list[Tensor]) -> list[Tensor]:
        return list(map(_rows_like, on_arrays(run, inputs, _dtypes(inputs)), inputs))

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        factor = reduction.scatter_gradient_factor(len(process_set.ranks))
        return grouped_allgather([each * factor for each in gradients], gradient_of(name), process_set=process_set)

    return _differentiable(forward, backward, tensors, compression)


@untraced
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Does `reducescatter` on several tensors in one call."""
    reduction = reduction_of(None, op, prescale_factor, postscale_factor)
    return _reduce_scatter(tensors, reduction, compression, None, process_set)


@untraced
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: ReduceOp = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this rank's rows of the average, or of the reduction that `op` names. Low ranks get the odd rows."""
    reduction = reduction_of(None, op, prescale_factor, postscale_factor)
    return _reduce_scatter([tensor], reduction, compression, name, process_set)[0]
