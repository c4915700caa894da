"""A ctypes binding for the few functions of libnccl that meshkit calls."""

from __future__ import annotations

import ctypes
import enum
import functools
import os
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from meshkit.process import interrupts

# Two values of ncclResult_t. Any other is an error.
SUCCESS, IN_PROGRESS = 0, 7
# From NCCL_CONFIG_INITIALIZER: the value of a field that is not set, the magic number, and the release 2.17.0.
_UNSET = -(1 << 31)
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21700
# Where torch keeps NCCL, for CUDA and for ROCm: as a library of its own, or inside torch's.
_SHARED = ("libnccl.so.2", "librccl.so.1")
_TORCHS_OWN = ("libtorch_cuda.so", "libtorch_hip.so")

# A function's name, and its arguments but for the last two: the communicator and the stream.
Operation = tuple[str, tuple[int, ...]]


class DataType(enum.IntEnum):
    """ncclDataType_t, with torch's names for the dtypes."""

    int8 = 0
    uint8 = 1
    int32 = 2
    uint32 = 3
    int64 = 4
    uint64 = 5
    float16 = 6
    float32 = 7
    float64 = 8
    bfloat16 = 9


class RedOp(enum.IntEnum):
    """ncclRedOp_t, with meshkit's names. NCCL's own average is left out: it multiplies by a rounded 1/n first."""

    sum = 0
    prod = 1
    max = 2
    min = 3


class _UniqueId(ctypes.Structure):
    """ncclUniqueId."""

    _fields_ = [("internal", ctypes.c_ubyte * 128)]  # not c_char: it contains NULs


class _NcclConfig(ctypes.Structure):
    """ncclConfig_t as of NCCL 2.17. Later releases take it, and give their further fields their defaults."""

    _fields_ = [
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cga_cluster_size", c_int),
        ("min_ctas", c_int),
        ("max_ctas", c_int),
        ("net_name", c_char_p),
    ]


_BUFFERS = [c_void_p, c_void_p, c_size_t, c_int]  # send, receive, count, data type
_MESSAGE = [c_void_p, c_size_t, c_int, c_int]  # buffer, count, data type, peer
_WHERE = [c_void_p, c_void_p]  # communicator, stream
_SIGNATURES: dict[str, list[Any]] = {
    "GetVersion": [POINTER(c_int)],
    "GetUniqueId": [POINTER(_UniqueId)],
    "CommInitRankConfig": [POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_NcclConfig)],
    "CommGetAsyncError": [c_void_p, POINTER(c_int)],
    "CommFinalize": [c_void_p],
    "CommDestroy": [c_void_p],
    "CommAbort": [c_void_p],
    "GroupStart": [],
    "GroupEnd": [],
    "AllReduce": [*_BUFFERS, c_int, *_WHERE],
    "Reduce": [*_BUFFERS, c_int, c_int, *_WHERE],
    "ReduceScatter": [*_BUFFERS, c_int, *_WHERE],
    "Broadcast": [*_BUFFERS, c_int, *_WHERE],
    "AllGather": [*_BUFFERS, *_WHERE],
    "Send": [*_MESSAGE, *_WHERE],
    "Recv": [*_MESSAGE, *_WHERE],
    "GetErrorString": [c_int],
    "GetLastError": [c_void_p],
}


class NcclError(Exception):
    """Raised when libnccl cannot be used, or reports an error."""


class Library:
    """A loaded libnccl. Functions are named without their prefix `nccl`."""

    def __init__(self, handle: ctypes.CDLL) -> None:
        try:
            self._functions = {name: handle[f"nccl{name}"] for name in _SIGNATURES}
        except AttributeError as error:
            raise NcclError(f"torch's NCCL is too old ({error})") from None
        for name, function in self._functions.items():
            function.argtypes = _SIGNATURES[name]
            function.restype = c_char_p if name in ("GetErrorString", "GetLastError") else c_int

    def call(self, name: str, *arguments: Any) -> int:
        """Calls a function. Returns SUCCESS or IN_PROGRESS, and raises NcclError for any other result."""
        return self._checked(name, self._functions[name](*arguments))

    def _checked(self, name: str, result: int) -> int:
        if result in (SUCCESS, IN_PROGRESS):
            return result
        kind = self._functions["GetErrorString"](result)
        last = self._functions["GetLastError"](None)
        said = f". NCCL's last message: {last.decode(errors='replace').strip()}" if last else ""
        raise NcclError(f"nccl{name} reports: {kind.decode(errors='replace')}{said}")

    def version(self) -> tuple[int, int, int]:
        code = c_int()
        self.call("GetVersion", byref(code))
        return code.value // 10000, code.value // 100 % 100, code.value % 100

    def unique_id(self) -> bytes:
        unique = _UniqueId()
        self.call("GetUniqueId", byref(unique))
        return bytes(unique)

    def start_communicator(self, unique_id: bytes, rank: int, size: int, blocking: bool = False) -> c_void_p:
        """Returns a new ncclComm_t. Unless it is `blocking`, it is ready only once it `is_idle`."""
        handle = c_void_p()
        config_size = ctypes.sizeof(_NcclConfig)
        config = _NcclConfig(config_size, _CONFIG_MAGIC, _CONFIG_VERSION, blocking, _UNSET, _UNSET, _UNSET, None)
        self.call("CommInitRankConfig", byref(handle), size, _UniqueId.from_buffer_copy(unique_id), rank, byref(config))
        return handle

    def launch(self, handle: c_void_p, operations: Sequence[Operation], stream: int) -> bool:
        """Launches operations as one NCCL group.

        Returns whether their kernels are on the stream. Otherwise they are once the communicator `is_idle`.
        """
        functions = self._functions
        if len(operations) == 1:
            name, arguments = operations[0]
            result = functions[name](*arguments, handle, stream)
            return result == SUCCESS or self._checked(name, result) == SUCCESS
        where = (handle, c_void_p(stream))
        try:  # a group that an interrupt left open would swallow this thread's later calls, torch's too
            self.call("GroupStart")
            for name, arguments in operations:
                result = functions[name](*arguments, *where)
                if result != SUCCESS:
                    self._checked(name, result)
        except BaseException:
            functions["GroupEnd"]()
            raise
        return self.call("GroupEnd") == SUCCESS

    def is_idle(self, handle: c_void_p) -> bool:
        """Returns whether NCCL has finished its part of the last call. Raises what has gone wrong in the background."""
        state = c_int()
        result = self._functions["CommGetAsyncError"](handle, state)
        if result == SUCCESS:
            result = state.value
        return result == SUCCESS or self._checked("CommGetAsyncError", result) == SUCCESS


def _opened(name: str, only_if_loaded: bool = True) -> ctypes.CDLL | None:
    with interrupts.suppress(OSError):
        return ctypes.CDLL(name, mode=os.RTLD_NOW | (os.RTLD_NOLOAD if only_if_loaded else os.RTLD_LOCAL))
    return None


@functools.cache
def torchs_library() -> Library:
    """Returns the NCCL that torch has loaded, since a second copy would clash with it.

    If torch's copy exports no symbols it clashes with none, and a separate one is loaded.
    """
    for name in (*_SHARED, *_TORCHS_OWN):
        loaded = _opened(name)
        if loaded and hasattr(loaded, "ncclGetVersion"):
            return Library(loaded)
    for name, torchs in zip(_SHARED, _TORCHS_OWN, strict=True):
        if _opened(torchs):
            separate = _opened(name, only_if_loaded=False)
            if separate is None:
                raise NcclError(f"this torch has no NCCL that others can call: put a {name} on LD_LIBRARY_PATH")
            return Library(separate)
    raise NcclError("torch has loaded no libnccl.so.2: install a CUDA build of torch for Linux from PyPI")
