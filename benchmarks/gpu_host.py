"""The host's fixed cost for a repeated all_reduce_ of CUDA tensors.

It needs no GPU. NCCL is a library that does no work but to start a thread for each launch, as the real one does in its
non-blocking mode. Every event has already come, and the tensors are on the CPU but say otherwise. So the time that
CUDA's own calls take is left out.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

from contest import format_time

# The number of tensors, whether the calls are async and queued back to back, and how many make a round.
CASES = {"1": (1, False, 500), "300": (300, False, 10), "1, async": (1, True, 100), "300, async": (300, True, 10)}
JOBS, ROUNDS = 5, 7

_IDLE = "GetUniqueId CommFinalize CommDestroy CommAbort GetErrorString GetLastError"
_LAUNCHING = "AllReduce Reduce ReduceScatter Broadcast AllGather Send Recv"
IDLE_NCCL = """
#include <pthread.h>
enum { SUCCESS = 0, IN_PROGRESS = 7 };
static _Atomic int launching;
static __thread int in_group;
static void *finish(void *unused) { launching = 0; return 0; }
static int launch(void) {
  pthread_t thread;
  if (in_group) return SUCCESS;
  launching = 1;
  pthread_create(&thread, 0, finish, 0);
  pthread_detach(thread);
  return IN_PROGRESS;
}
int ncclGroupStart(void) { in_group = 1; return SUCCESS; }
int ncclGroupEnd(void) { in_group = 0; return launch(); }
int ncclGetVersion(int *version) { *version = 22809; return SUCCESS; }
int ncclCommInitRankConfig(void **comm) { *comm = comm; return SUCCESS; }
int ncclCommGetAsyncError(void *comm, int *state) { *state = launching ? IN_PROGRESS : SUCCESS; return SUCCESS; }
"""
IDLE_NCCL += "".join(f"int nccl{name}() {{ return SUCCESS; }}\n" for name in _IDLE.split())
IDLE_NCCL += "".join(f"int nccl{name}() {{ return launch(); }}\n" for name in _LAUNCHING.split())


def without_a_gpu(library: str):
    import torch

    ctypes.CDLL(library)
    event = types.SimpleNamespace(query=lambda: True)
    stream = types.SimpleNamespace(cuda_stream=1, record_event=lambda: event, wait_event=lambda event: None)
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = torch._C.TensorBase.is_cpu, torch._C.TensorBase.is_cuda
    torch._C._cuda_getCurrentRawStream = lambda gpu: 1
    vars(torch.cuda).update(
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        current_device=lambda: -1,
        set_device=lambda gpu: None,
        device=contextlib.nullcontext,
        stream=contextlib.nullcontext,
        Stream=lambda *_: stream,
        current_stream=lambda gpu: stream,
        get_device_properties=lambda gpu: types.SimpleNamespace(uuid=os.environ["RANK"]),
    )
    return torch


def measure(library: str) -> None:
    import meshkit

    torch, medians = without_a_gpu(library), {}
    group = meshkit.init(nccl="on")
    for name, (count, async_op, calls) in CASES.items():
        tensors, rounds = [torch.ones(16 + index, 8) for index in range(count)], []
        value = tensors if count > 1 else tensors[0]
        for _ in range(1 + ROUNDS):
            group.barrier()
            started = time.perf_counter()
            results = [group.all_reduce_(value, async_op=async_op) for _ in range(calls)]
            for future in results if async_op else ():
                future.result()
            rounds.append(group.all_reduce((time.perf_counter() - started) / calls, op="max"))
        assert tensors[0][0, 0] == 1, "the call went through the host"
        medians[name] = statistics.median(rounds[1:])
    if group.rank() == 0:
        print(json.dumps(medians))


def job(library: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "meshkit", "run", "-n", "2", __file__, str(library)]
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout
    return json.loads(output[output.index("{") :])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libnccl.so.2")
        flags = ["-shared", "-fPIC", "-pthread", "-O1", f"-Wl,-soname,{library.name}"]
        subprocess.run(["cc", *flags, "-x", "c", "-", "-o", library], input=IDLE_NCCL, text=True, check=True)
        jobs = [job(library) for _ in range(JOBS)]
    print("| Tensors | The host's time for a call | Lowest and highest |\n|---|---|---|")
    for name in CASES:
        times = [medians[name] for medians in jobs]
        median, lowest, highest = (format_time(pick(times)) for pick in (statistics.median, min, max))
        print(f"| {name} | {median} | {lowest} to {highest} |")


if __name__ == "__main__":
    sys.exit(measure(sys.argv[1]) if sys.argv[1:] else main())
