"""Tells torch's tensors apart, gives their memory to NumPy, and takes torch's other values apart for the codec.

It imports torch only when a peer has sent a tensor. Otherwise it uses the torch that the script has imported, if any.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from meshkit.process.interrupts import reraise_interrupt
from meshkit.values import staging
from meshkit.values.memory import Array, prefer_huge_pages
from meshkit.values.refusals import NoSkeletonError, UnsupportedValueError

_ALSO_IN_NUMPY = {
    dtype.name: dtype
    for dtype in map(np.dtype, "? u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 c8 c16".split())  # noqa: SIM905
}
_SPARSE_PARTS = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


def torch() -> ModuleType:
    """Returns the torch module, and imports it if need be. Raises ValueError if it is not installed."""
    if "torch" not in sys.modules:
        try:
            __import__("torch")
        except ImportError:
            raise ValueError("it is a torch tensor, and torch is not installed here") from None
    return sys.modules["torch"]


def is_loaded() -> bool:
    """Returns whether the script has imported torch."""
    return hasattr(sys.modules.get("torch"), "from_numpy")


def is_tensor(value: object) -> bool:
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind is not None and isinstance(value, kind)


def is_on_gpu(value: Any) -> bool:
    """Returns whether a value is a CUDA tensor."""
    return is_tensor(value) and value.is_cuda


def is_sparse(value: Any) -> bool:
    """Returns whether a value is a tensor of any layout but the strided one."""
    return is_tensor(value) and value.layout is not sys.modules["torch"].strided


def is_dense(tensor: Any) -> bool:
    """Returns whether a tensor is one strided block of plain numbers. A subclass such as DTensor is more than that."""
    module = sys.modules["torch"]
    plain = type(tensor) is module.Tensor or type(tensor) is module.nn.Parameter or hasattr(type(tensor), "is_guarded")
    return plain and tensor.layout is module.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


@functools.cache
def name_of(constant: object) -> str:
    """Returns the name of a dtype or a layout, such as "float32"."""
    return str(constant).removeprefix("torch.")


def dtype_named(name: str) -> Any:
    """Returns the torch dtype of a name that may have come from a peer. Raises ValueError if there is none."""
    dtype = vars(torch()).get(name)
    if not isinstance(dtype, torch().dtype) or name.startswith("q"):
        raise ValueError(f"this torch has no dtype {name}")
    return dtype


def numpy_dtype(name: str) -> np.dtype[Any] | None:
    """Returns NumPy's dtype for the name of a torch dtype, or None if it has none, as for bfloat16."""
    return _ALSO_IN_NUMPY.get(name)


class _Loan:
    """Lends a tensor's memory to NumPy. `Tensor.numpy()` would forbid the tensor to be resized ever after."""

    __slots__ = ("__array_interface__", "tensor")
    __array_interface__: dict[str, Any]
    tensor: Any


@functools.cache
def type_string(dtype: Any) -> str:
    """Returns the NumPy type string under which a torch dtype's memory appears: an integer's, if NumPy lacks it."""
    return _ALSO_IN_NUMPY.get(name_of(dtype), np.dtype(f"i{min(dtype.itemsize, 8)}")).str


def is_freed(tensor: Any) -> bool:
    """Returns whether a tensor has a shape but no memory, as FSDP leaves a parameter."""
    if not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
        return False
    return tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size())


def _check_allocated(tensor: Any) -> None:
    if is_freed(tensor):
        raise UnsupportedValueError("a tensor whose memory has been freed")


def memory_of(tensor: Any) -> tuple[Array, bool]:
    """Returns a dense tensor's memory as an array, and whether that is a copy, as it is for a tensor on a GPU."""
    copied = not tensor.is_cpu or tensor.is_conj() or tensor.is_neg()
    if copied:
        _check_allocated(tensor)
        tensor = (tensor.detach() if tensor.is_cpu else staging.on_host(tensor)).resolve_conj().resolve_neg()
    address = tensor.data_ptr()
    typestr = type_string(tensor.dtype)
    if not address or address == tensor.storage_offset() * tensor.element_size():  # there is no storage under it
        _check_allocated(tensor)
        return np.empty(tensor.shape, typestr), copied
    strides = None if tensor.is_contiguous() else tuple([step * tensor.element_size() for step in tensor.stride()])
    loan = _Loan()
    loan.tensor = tensor
    loan.__array_interface__ = {
        "data": (address, False),
        "shape": tensor.shape,
        "typestr": typestr,
        "strides": strides,
        "version": 3,
    }
    return np.asarray(loan), copied


def viewer(dtype: Any, shape: tuple[int, ...]) -> Callable[[Any], Array]:
    """Returns a fast `memory_of` for contiguous CPU tensors of one dtype and shape.

    It remembers the array for the last address. Its arrays do not keep their tensors alive.
    """
    seen_as = np.dtype(type_string(dtype))
    memory_at: Any = (ctypes.c_char * (seen_as.itemsize * math.prod(shape))).from_address
    last: tuple[int, Any] = (-1, None)

    def view(tensor: Any) -> Array:
        nonlocal last
        address, array = last  # read once, since several threads may be here
        if address != tensor.data_ptr():
            address = tensor.data_ptr()
            array = np.ndarray(shape, seen_as, memory_at(address))
            last = (address, array)
        return array  # type: ignore[no-any-return]

    return view


def is_flat(tensor: Any) -> bool:
    """Returns whether a `viewer` can serve a Tensor or a Parameter."""
    try:
        return bool(
            tensor.is_cpu
            and tensor.is_contiguous()
            and tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize
            and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        )
    except RuntimeError as error:  # it has no memory of the usual kind
        reraise_interrupt(error)
        return False


def over(array: Array, dtype_name: str) -> Any:
    """Returns a tensor of the named dtype over an array's memory. It is the inverse of `memory_of`."""
    return torch().from_numpy(array).view(dtype_named(dtype_name))


def empty(dtype_name: str, shape: tuple[int, ...]) -> tuple[Any, Array]:
    """Returns a new CPU tensor, and its memory as an array."""
    tensor = torch().empty(shape, dtype=dtype_named(dtype_name), device="cpu")
    array, _ = memory_of(tensor)
    prefer_huge_pages(array)
    return tensor, array


def write_back(pairs: Sequence[tuple[Any, Array]]) -> None:
    """Overwrites each tensor with its array. It is for those for which `memory_of` has made a copy."""
    staging.write_back([(tensor, over(array, name_of(tensor.dtype))) for tensor, array in pairs])


def mark_changed(changed: Sequence[Any]) -> None:
    """Raises the tensors' version counters, so that autograd refuses a backward pass that needs the old values."""
    increment_version = sys.modules["torch"].autograd.graph.increment_version
    if is_at_least("2.5"):
        increment_version(changed)
    else:
        for tensor in changed:
            if not tensor.is_inference():
                increment_version(tensor)


def change_marker() -> Callable[[Sequence[Any]], None]:
    """Returns the fastest function that does what `mark_changed` does on this torch."""
    return sys.modules["torch"]._C._increment_version if is_at_least("2.5") else mark_changed


@functools.cache
def is_at_least(release: str) -> bool:
    return bool(torch().__version__ >= release)


def take_apart(value: Any) -> tuple[Any, ...] | None:
    """Returns a name and parts for any of torch's values but a plain dense tensor, and None for what is not torch's."""
    module = sys.modules.get("torch")
    if module is None:
        return None
    if isinstance(value, (module.dtype, module.layout)):
        return ("constant", name_of(value))
    if isinstance(value, module.device):
        return ("device", str(value))
    if isinstance(value, module.Size):
        return ("size", list(value))
    if type(value).__module__ == "torch.return_types":
        return ("returned", type(value).__name__, list(value))
    if not isinstance(value, module.Tensor):
        return None
    if type(value) is module.nn.Parameter:
        return ("parameter", value.data, value.requires_grad)
    if type(value) is not module.Tensor:
        raise UnsupportedValueError(f"a tensor subclass, {type(value).__name__}")
    if value.is_nested or value.is_meta:
        raise UnsupportedValueError("a nested or meta tensor")
    value = value.detach()
    layout = name_of(value.layout)
    if value.is_quantized and name_of(value.dtype) in ("qint8", "quint8", "qint32"):
        if value.qscheme() == module.per_tensor_affine:
            return ("quantized", value.int_repr(), value.q_scale(), value.q_zero_point())
        scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
        return ("quantized_by_channel", value.int_repr(), scales, zeros, value.q_per_channel_axis())
    if layout == "sparse_coo":
        return ("coo", value._indices(), value._values(), list(value.shape), value.is_coalesced())
    if layout in _SPARSE_PARTS:
        indices = [getattr(value, part)() for part in _SPARSE_PARTS[layout]]
        return ("compressed", *indices, value.values(), list(value.shape), value.layout)
    raise UnsupportedValueError(f"a {layout} tensor of {name_of(value.dtype)}")


def put_together(name: str, *parts: Any) -> Any:
    """Returns the value that `take_apart` has taken apart. The parts may have come from a peer."""
    module = torch()
    match (name, *parts):
        case ("constant", constant) if isinstance(vars(module).get(constant), (module.dtype, module.layout)):
            return vars(module)[constant]
        case ("device", str(device)):
            return module.device(device)
        case ("size", list(sizes)):
            return module.Size(sizes)
        case ("returned", str(kind), list(items)) if hasattr(vars(module.return_types).get(kind), "n_fields"):
            return vars(module.return_types)[kind](items)
        case ("parameter", data, requires_grad):
            # In a skeleton there is no tensor yet, only its placeholder.
            return module.nn.Parameter(data, requires_grad) if is_tensor(data) else data
        case ("quantized" | "quantized_by_channel" | "coo" | "compressed", first, *_) if not is_tensor(first):
            raise NoSkeletonError("sparse and quantized tensors cannot be reduced: use to_dense() or dequantize()")
        case ("quantized", *rest):
            return module._make_per_tensor_quantized_tensor(*rest)
        case ("quantized_by_channel", *rest):
            return module._make_per_channel_quantized_tensor(*rest)
        case ("coo", indices, values, shape, coalesced):
            return module.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=coalesced)
        case ("compressed", *rest, layout):
            return module.sparse_compressed_tensor(*rest, layout=layout, check_invariants=True)
    raise ValueError("no such torch value")
