"""Everything that touches torch. It is imported only once a tensor has appeared."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

import numpy as np

from meshkit.codec.memory import Array, prefer_huge_pages
from meshkit.codec.nodes import UnsupportedError

_ALSO_IN_NUMPY = frozenset(
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
)
_SPARSE_PARTS = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


def torch() -> ModuleType:
    if "torch" not in sys.modules:
        try:
            __import__("torch")
        except ImportError:
            raise ValueError("it is a torch tensor, and torch is not installed here") from None
    return sys.modules["torch"]


def is_tensor(value: object) -> bool:
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind is not None and isinstance(value, kind)


def is_dense(tensor: Any) -> bool:
    """Whether it is one strided block of plain numbers. Subclasses such as DTensor mean more than their memory."""
    module = torch()
    plain = type(tensor) in (module.Tensor, module.nn.Parameter) and tensor.layout is module.strided
    return plain and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


@functools.cache
def name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def dtype_named(name: str) -> Any:
    dtype = vars(torch()).get(name)
    if not isinstance(dtype, torch().dtype) or name.startswith("q"):
        raise ValueError(f"this torch has no dtype {name}")
    return dtype


def numpy_dtype(name: str) -> np.dtype[Any] | None:
    return np.dtype(name) if name in _ALSO_IN_NUMPY else None


def memory_of(tensor: Any) -> tuple[Array, bool]:
    """A dense tensor as an array, and whether that is a copy. Dtypes that NumPy lacks appear as integers."""
    plain = tensor.detach() if tensor.requires_grad else tensor
    copied = not plain.is_cpu or plain.is_conj() or plain.is_neg()
    if copied:
        plain = plain.cpu().resolve_conj().resolve_neg()
    if name_of(plain.dtype) not in _ALSO_IN_NUMPY:
        plain = plain.view(dtype_named(f"int{8 * plain.element_size()}"))
    # Unlike numpy(), DLPack does not forbid the caller's tensor to be resized ever after.
    array: Array = np.from_dlpack(plain) if _dlpack_is_writable() else plain.numpy()
    return array, copied


@functools.cache
def _dlpack_is_writable() -> bool:
    try:
        return bool(np.from_dlpack(torch().zeros(1, dtype=torch().bool, device="cpu")).flags.writeable)
    except (RuntimeError, TypeError, BufferError):
        return False


def over(array: Array, dtype_name: str) -> Any:
    """The inverse of `memory_of`."""
    return torch().from_numpy(array).view(dtype_named(dtype_name))


def empty(dtype_name: str, shape: tuple[int, ...]) -> tuple[Any, Array]:
    tensor = torch().empty(shape, dtype=dtype_named(dtype_name), device="cpu")
    array, _ = memory_of(tensor)
    prefer_huge_pages(array)
    return tensor, array


def write_back(tensor: Any, array: Array) -> None:
    tensor.detach().copy_(over(array, name_of(tensor.dtype)))


def take_apart(value: Any) -> tuple[Any, ...] | None:
    """A name and parts for torch's values other than plain dense tensors; None for what is not torch's."""
    module = sys.modules.get("torch")
    if module is None:
        return None
    if isinstance(value, (module.dtype, module.layout)):
        return ("constant", name_of(value))
    if isinstance(value, module.device):
        return ("device", str(value))
    if isinstance(value, module.Size):
        return ("size", list(value))
    if not isinstance(value, module.Tensor):
        return None
    if type(value) is module.nn.Parameter:
        return ("parameter", value.data, value.requires_grad)
    if type(value) is not module.Tensor or value.is_nested or value.is_meta:
        raise UnsupportedError("a nested or meta tensor, or a tensor subclass")
    value, layout = value.detach(), name_of(value.layout)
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
    raise UnsupportedError(f"a {layout} tensor of {name_of(value.dtype)}")


def put_together(name: str, *parts: Any) -> Any:
    module = torch()
    match (name, *parts):
        case ("constant", constant) if isinstance(vars(module).get(constant), (module.dtype, module.layout)):
            return vars(module)[constant]
        case ("device", str(device)):
            return module.device(device)
        case ("size", list(sizes)):
            return module.Size(sizes)
        case ("parameter", data, requires_grad):
            # In a sketch there is no tensor yet, only its stand-in.
            return module.nn.Parameter(data, requires_grad) if is_tensor(data) else data
        case ("quantized", *rest):
            return module._make_per_tensor_quantized_tensor(*rest)
        case ("quantized_by_channel", *rest):
            return module._make_per_channel_quantized_tensor(*rest)
        case ("coo", indices, values, shape, coalesced):
            return module.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=coalesced)
        case ("compressed", *rest, layout):
            return module.sparse_compressed_tensor(*rest, layout=layout, check_invariants=True)
    raise ValueError("no such torch value")
