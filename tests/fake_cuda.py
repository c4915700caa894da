"""A stand-in for torch's CUDA, for machines without a GPU. A tensor is on a GPU if its storage says so.

It is as unkind as the real thing. An operation only queues a kernel on the thread's current stream, and its result
holds garbage until that has run. Streams know nothing of each other but through events. A new thread is on GPU 0, and
to select a GPU makes a context there. Division by a number multiplies by its reciprocal. While any thread captures a
graph, another spoils that by querying an event, unless it has left the global capture mode.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import threading
import time
import types
import weakref

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

GPUS = 16
aten, _Base = torch.ops.aten, torch._C.TensorBase
_DIVISIONS = {
    aten.div_.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.mul.Tensor,
    aten._foreach_div_.Scalar: aten._foreach_mul_.Scalar,
}
_ALLOCATIONS = (aten.new_empty.default, aten.empty_like.default, aten.new_empty_strided.default)

# How often a thread has recorded an event to wait for, and copied to or from memory that is not pinned.
counts = collections.Counter()
pinned_sizes = []
# While this is set, a thread that queues a kernel waits for all others to end, as when CUDA first loads a kernel.
loading = threading.Event()
# The kernels that are queued while this is set take a while. Others end as soon as it is their turn.
slow = threading.Event()
_contexts, _streams, _handles = set(), {}, itertools.count(1 << 40)
_pinned = weakref.WeakValueDictionary()  # by address
_captures = []
_lock, _nccl = threading.RLock(), None


class _Thread(threading.local):
    device, capturing, capture_mode = 0, False, 0

    def __init__(self):
        self.streams = {}


_thread = _Thread()


# ---- Devices, streams and events ----


def _index(device):
    index = torch.device(device).index if isinstance(device, (str, torch.device)) else device
    return _thread.device if index is None else index


def _select(gpu):
    _thread.device = gpu
    if _nccl:
        _nccl.stand_in_set_device(gpu)


def set_device(device):
    _select(_index(device))
    _contexts.add(_thread.device)


@contextlib.contextmanager
def device(chosen):
    before = _thread.device
    set_device(chosen)
    try:
        yield
    finally:
        _select(before)  # torch's guard takes care to make no context here


class Event:
    has_come = False

    def query(self):
        if _captures and _thread.capture_mode == 0:
            counts["spoilt captures"] += 1
        _advance()
        return self.has_come

    def _come(self):
        self.has_come = True
        return True


class Stream:
    def __init__(self, device=None, priority=0):
        self.gpu, self.cuda_stream, self.kernels = _index(device), next(_handles), collections.deque()
        _streams[self.cuda_stream] = self
        _contexts.add(self.gpu)

    def queue(self, kernel):
        """A kernel returns whether it has ended."""
        if _thread.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        with _lock:
            _claim_launches()
            self.kernels.append(kernel)

    def record_event(self):
        counts["waits"] += 1
        event = Event()
        self.queue(event._come)
        return event

    def wait_event(self, event):
        self.queue(lambda: event.has_come)

    def query(self):
        _advance()
        return not self.kernels

    def synchronize(self):
        _wait(self.record_event().query)


_default_stream = functools.cache(Stream)


def current_stream(device=None):
    return _thread.streams.get(gpu := _index(device)) or _default_stream(gpu)


def _set_stream(chosen):
    set_device(chosen.gpu)
    _thread.streams[chosen.gpu] = chosen


@contextlib.contextmanager
def stream(chosen):
    before = [current_stream(chosen.gpu), current_stream()]
    _set_stream(chosen)
    try:
        yield
    finally:
        for each in before:
            _set_stream(each)


@contextlib.contextmanager
def graph(_):
    _thread.capturing = True
    _captures.append(None)
    try:
        yield
    finally:
        _thread.capturing = False
        _captures.pop()


class _Driver:
    """libcuda. It knows no GPU."""

    def cuThreadExchangeStreamCaptureMode(self, mode):
        _thread.capture_mode, mode._obj.value = mode._obj.value, _thread.capture_mode
        return 0

    def __getattr__(self, name):
        return lambda *_: 100


def _open_library(real, name, *arguments, **keywords):
    return _Driver() if name == "libcuda.so.1" else real(name, *arguments, **keywords)


def synchronize():
    for each in list(_streams.values()):
        each.synchronize()


def _wait(condition):
    while not condition():
        time.sleep(0.0002)


def _claim_launches():
    handle = ctypes.c_void_p()
    while _nccl and (launch := _nccl.stand_in_claim(ctypes.byref(handle))):
        _streams[handle.value].kernels.append(functools.partial(_nccl.stand_in_run, ctypes.c_void_p(launch)))


def _advance():
    with _lock:
        _claim_launches()
        moved = True
        while moved:
            moved = False
            for each in list(_streams.values()):
                while each.kernels and each.kernels[0]():
                    each.kernels.popleft()
                    moved = True


def _run_the_gpu():
    while True:
        time.sleep(0.005)
        _advance()


# ---- Tensors ----


def _gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None) if tensor.layout is torch.strided else None


def _tensors_in(*values):
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def _on_the_gpu():
    """As a kernel sees tensors: as memory, of which autograd knows nothing."""
    with torch.inference_mode(), torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def _make(tensor, gpu):
    tensor.untyped_storage().gpu = gpu
    with _on_the_gpu():
        tensor.untyped_storage().fill_(0x55)
    return tensor


def _queue(gpu, function, arguments, keywords, results=()):
    if loading.is_set():
        _wait(lambda: all(each.query() for each in list(_streams.values())))
    with _on_the_gpu():  # a kernel knows addresses, whatever the tensors are later made to point at
        arguments, keywords, results = pytree.tree_map_only(torch.Tensor, _pinned_down, (arguments, keywords, results))

    def kernel():
        with _on_the_gpu():
            for result, computed in zip(results, _tensors_in(function(*arguments, **keywords)), strict=False):
                result.copy_(computed)
        return True

    if slow.is_set():
        end = functools.cache(lambda: time.monotonic() + 0.03)  # from when it first runs
        current_stream(gpu).queue(lambda: time.monotonic() > end())
    current_stream(gpu).queue(kernel)


def _pinned_down(tensor):
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


class _Kernels(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch would import its compiler

    def __torch_dispatch__(self, function, kinds, arguments=(), keywords=None):
        keywords, given = keywords or {}, _tensors_in(arguments, keywords)
        gpu = next((gpu for gpu in map(_gpu_of, given) if gpu is not None), None)
        if gpu is None or torch.Tag.inplace_view in function.tags or function.overloadpacket is aten.set_:
            return function(*arguments, **keywords)
        on_host = [
            tensor for tensor in given if _gpu_of(tensor) is None and (tensor.ndim or function is aten.copy_.default)
        ]
        if on_host and function is not aten.copy_.default:
            raise RuntimeError(f"{function} expected all tensors to be on the same device")
        if function in _DIVISIONS and not isinstance(arguments[1], torch.Tensor):
            function, arguments = _DIVISIONS[function], (arguments[0], 1 / arguments[1])
        if function._schema.is_mutable:
            _queue(gpu, function, arguments, keywords)
            if on_host:
                is_pinned = on_host[0].untyped_storage().data_ptr() in _pinned
                counts["unpinned copies"] += not is_pinned
                if not (is_pinned and arguments[2:] == (True,)):
                    current_stream(gpu).synchronize()
            return arguments[0] if function._schema.returns else None
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            current_stream(gpu).synchronize()
        with _lock:
            result = function(*arguments, **keywords)
        fresh = [_make(tensor, gpu) for tensor in _tensors_in(result) if _gpu_of(tensor) is None]
        if fresh and function not in _ALLOCATIONS:
            _queue(gpu, function, arguments, keywords, fresh)
        return result


def _to(tensor, *arguments, non_blocking=False, **keywords):
    if not (arguments and isinstance(arguments[0], (str, torch.device))):
        return _Base.to(tensor, *arguments, **keywords)
    gpu = _index(arguments[0]) if torch.device(arguments[0]).type == "cuda" else None
    if gpu == _gpu_of(tensor):
        return tensor
    with torch._C._DisableTorchDispatch():
        moved = torch.empty_like(tensor)
    if gpu is not None:
        _contexts.add(gpu)
        _make(moved, gpu)
    return moved.copy_(tensor, non_blocking)


def _empty(empty, *arguments, pin_memory=False, **keywords):
    if (place := keywords.get("device")) is not None and torch.device(place).type == "cuda":
        return _to(empty(*arguments, **{**keywords, "device": "cpu"}), place)
    tensor = empty(*arguments, **keywords)
    if pin_memory:
        pinned_sizes.append(1 << (tensor.nbytes - 1).bit_length())  # as torch rounds each block up
        _pinned[tensor.data_ptr()] = _make(tensor, None).untyped_storage()
    return tensor


def install(nccl):
    global _nccl
    if _nccl := nccl:
        nccl.stand_in_claim.restype = ctypes.c_void_p
    on_tensors = {
        "is_cuda": property(lambda tensor: _gpu_of(tensor) is not None),
        "is_cpu": property(lambda tensor: _gpu_of(tensor) is None and _Base.is_cpu.__get__(tensor)),
        "device": property(lambda t: torch.device("cuda", _gpu_of(t)) if t.is_cuda else _Base.device.__get__(t)),
        "get_device": lambda tensor: _gpu_of(tensor) if tensor.is_cuda else -1,
        "to": _to,
        "cpu": lambda tensor: _to(tensor, "cpu"),
        "cuda": lambda tensor: _to(tensor, "cuda"),
        "tolist": lambda tensor: _Base.tolist(tensor.cpu()),
        "pin_memory": lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor),
        "record_stream": lambda tensor, stream: None,
    }
    for name, replacement in on_tensors.items():
        setattr(torch.Tensor, name, replacement)
    ctypes.CDLL = functools.partial(_open_library, ctypes.CDLL)
    torch.empty = functools.partial(_empty, torch.empty)
    torch._C._cuda_getCurrentRawStream = lambda gpu: current_stream(gpu).cuda_stream
    torch._C._cuda_hasPrimaryContext = lambda gpu: (
        gpu in _contexts or bool(nccl and nccl.stand_in_contexts() >> gpu & 1)
    )
    vars(torch.cuda).update(
        {each.__name__: each for each in (Stream, current_stream, device, graph, set_device, stream, synchronize)},
        CUDAGraph=object,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: GPUS,
        current_device=lambda: _thread.device,
        is_current_stream_capturing=lambda: _thread.capturing,
        get_device_properties=lambda gpu: types.SimpleNamespace(uuid=f"GPU-{gpu}"),
    )
    threading.Thread(target=_run_the_gpu, name="the stand-in's GPU", daemon=True).start()
    _Kernels().__enter__()
    run = threading.Thread.run

    def run_with_kernels(thread):  # a mode holds for one thread
        if thread.name != "meshkit-worker":
            return run(thread)
        with _Kernels():
            return run(thread)

    threading.Thread.run = run_with_kernels
