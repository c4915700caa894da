"""A GPU for a rank: a real one, or a stand-in made of CPU tensors, a fake `torch.cuda` and a fake libnccl."""

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import os
import subprocess
import threading
import types
from pathlib import Path

from harness import HERE

# Several ranks can share one real GPU only while NCCL takes them for different hosts.
ONE_REAL_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": 1,
    "NCCL_NVLS_ENABLE": 0,
    "NCCL_MNNVL_ENABLE": 0,
    "NCCL_RAS_ENABLE": 0,
    "NCCL_MAX_CTAS": 2,
}


def from_nvidias_wheel(name):
    return next(file.locate() for file in importlib.metadata.files("nvidia-nccl-cu13") if file.name == name)


def build_stand_in(directory):
    source, library = HERE / "nccl_stand_in", Path(directory) / "libnccl.so.2"
    includes = [f"-I{source}", f"-I{from_nvidias_wheel('nccl.h').parent}"]
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-Wl,-soname,libnccl.so.2"]
    subprocess.run(["cc", *flags, *includes, source / "nccl.c", "-lm", "-o", library], check=True)
    return library


def attach(own_gpu=True):
    """Gives this rank a GPU, and returns torch. Without `own_gpu`, NCCL sees that all ranks have the same one."""
    import torch

    if own_gpu:
        os.environ["NCCL_HOSTID"] = f"meshkit-test-{os.environ['RANK']}"
    if "STAND_IN_DIRECTORY" in os.environ:
        _install_stand_in(torch)
    torch.ones(1).to("cuda:0")
    return torch


def events():
    """What this process has asked of the stand-in library."""
    log = Path(os.environ["STAND_IN_DIRECTORY"], f"log-{os.getpid()}")
    return log.read_text().splitlines() if log.exists() else []


def fill_late(tensor, value):
    """Queues a fill on the current stream, which takes effect only after a while."""
    import torch

    if "STAND_IN_DIRECTORY" in os.environ:
        torch.cuda.current_stream().kernels.append(lambda: tensor.fill_(value))
    else:
        torch.cuda._sleep(200_000_000)
        tensor.fill_(value)


def _install_stand_in(torch):
    library = ctypes.CDLL(os.environ["STAND_IN_LIBRARY"]) if "STAND_IN_LIBRARY" in os.environ else None
    local, handles = threading.local(), itertools.count(1 << 40)

    class Stream:
        def __init__(self):
            self.cuda_stream, self.kernels = next(handles), []

        def query(self):
            while self.kernels:
                self.kernels.pop(0)()
            return library is None or bool(library.stand_in_work(ctypes.c_void_p(self.cuda_stream)))

        def record_event(self):
            return self

    default = Stream()

    def current_stream(device=None):
        return getattr(local, "stream", default)

    def gpu_of(tensor):
        return getattr(tensor.untyped_storage(), "gpu", None) if isinstance(tensor, torch.Tensor) else None

    class Devices(torch.overrides.TorchFunctionMode):
        """A tensor is on a GPU if its storage says so, and so is whatever is computed from it."""

        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            name = getattr(getattr(function, "__self__", None), "__name__", None) or function.__name__
            gpu = gpu_of(args[0]) if args else None
            if gpu is not None and name in ("is_cpu", "is_cuda", "device"):
                return {"is_cpu": False, "is_cuda": True, "device": torch.device("cuda", gpu)}[name]
            if name == "cpu" and gpu is not None:
                current_stream().query()
                return args[0].clone()
            if name == "to" and isinstance(args[1], (str, torch.device)):
                result, gpu = args[0].clone(), torch.device(args[1]).index
            else:
                result = function(*args, **kwargs or {})
            if gpu is not None and isinstance(result, torch.Tensor):
                result.untyped_storage().gpu = gpu
            return result

    @contextlib.contextmanager
    def on_stream(stream):
        before, local.stream = current_stream(), stream
        is_main = threading.current_thread() is threading.main_thread()
        with contextlib.nullcontext() if is_main else Devices():  # a mode holds for one thread
            yield
        local.stream = before

    vars(torch.cuda).update(
        is_initialized=functools.partial(bool, True),
        Stream=Stream,
        stream=on_stream,
        current_stream=current_stream,
        set_device=lambda gpu: None,
        device=lambda gpu: contextlib.nullcontext(),
        get_device_properties=lambda gpu: types.SimpleNamespace(uuid=f"GPU-{gpu}"),
    )
    Devices().__enter__()
