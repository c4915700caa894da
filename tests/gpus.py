"""A GPU for a rank: a real one, or the stand-ins for torch's CUDA and for libnccl."""

import ctypes
import importlib.metadata
import os
import subprocess
import time
from pathlib import Path

from harness import HERE

# Several ranks can share one real GPU only while NCCL takes them for different hosts.
_SHARED_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}
_CYCLES_A_SECOND = 2_000_000_000


def from_nvidias_wheel(name):
    return next(file.locate() for file in importlib.metadata.files("nvidia-nccl-cu13") if file.name == name)


def build_stand_in(directory, name="libnccl.so.2", *flags):
    source, library = HERE / "nccl_stand_in", Path(directory) / name
    includes = [f"-I{source}", f"-I{from_nvidias_wheel('nccl.h').parent}"]
    flags += ("-shared", "-fPIC", "-Wall", "-Werror", "-pthread", f"-Wl,-soname,{name}")
    subprocess.run(["cc", *flags, *includes, source / "nccl.c", "-lm", "-o", library], check=True)
    return library


def is_real():
    return "STAND_IN_DIRECTORY" not in os.environ


def _library():
    return ctypes.CDLL(os.environ["STAND_IN_LIBRARY"]) if "STAND_IN_LIBRARY" in os.environ else None


def attach(own_gpu=True):
    """Makes a GPU this rank's current one, and returns torch. Without `own_gpu`, NCCL sees that all have the same."""
    import torch

    if not is_real():
        import fake_cuda

        fake_cuda.install(_library())
    rank, size, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.cuda.device_count()
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if own_gpu and count < size:
        os.environ.update(_SHARED_GPU, NCCL_HOSTID=f"meshkit-test-{rank}")
    torch.cuda.set_device(count - 1 - rank % count if own_gpu else 0)  # GPU 0 last, so that a stray context shows
    torch.ones(1).cuda()
    return torch


def set_fault(name):
    """Has the stand-in library misbehave. nccl.c has the names."""
    _library().stand_in_set_fault(name.encode())


def kept_its_order():
    """Whether each launch could start only after the one before it. Only the stand-in can tell."""
    return is_real() or not _library().stand_in_unordered()


def events():
    """What this process has asked of the stand-in library: pairs of a word and a communicator."""
    log = Path(os.environ["STAND_IN_DIRECTORY"], f"log-{os.getpid()}")
    return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


def words():
    return [word for word, _ in events()]


def keep_busy(seconds):
    """Queues a kernel on the current stream that takes about so long."""
    import torch

    if is_real():
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))
    else:
        until = time.monotonic() + seconds
        torch.cuda.current_stream().queue(lambda: time.monotonic() > until)
