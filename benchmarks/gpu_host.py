"""The host's time for a repeated all_reduce_ of CUDA tensors, beside 0.1.0's. The target: a third of that.

It needs no GPU. NCCL is a library whose functions return at once, every event has already come, and the tensors are on
the CPU but say otherwise. That spares 0.1.0 its sleeps, and both releases the time that CUDA's own calls take.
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

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "144d092"
# The number of tensors, whether the calls are async and queued back to back, and how many make a round.
CASES = {"1": (1, False, 500), "300": (300, False, 10), "1, async": (1, True, 100), "300, async": (300, True, 10)}
JOBS, ROUNDS, TARGET = 5, 7, 1 / 3

_IDLE = "GetUniqueId CommFinalize CommDestroy CommAbort GroupStart GroupEnd GetErrorString GetLastError"
_IDLE += " AllReduce Reduce ReduceScatter Broadcast AllGather Send Recv"
IDLE_NCCL = "".join(f"int nccl{name}() {{ return 0; }}\n" for name in _IDLE.split())
IDLE_NCCL += """
int ncclGetVersion(int *version) { *version = 22809; return 0; }
int ncclCommInitRankConfig(void **comm) { *comm = comm; return 0; }
int ncclCommGetAsyncError(void *comm, int *state) { *state = 0; return 0; }
"""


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


def job(source: Path, library: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "meshkit", "run", "-n", "2", __file__, str(library)]
    variables = {**os.environ, "PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout
    return json.loads(output[output.index("{") :])


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", FIRST_RELEASE, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        library = Path(folder, "libnccl.so.2")
        build = ["cc", "-shared", "-fPIC", "-O1", f"-Wl,-soname,{library.name}", "-x", "c", "-", "-o", library]
        subprocess.run(build, input=IDLE_NCCL, text=True, check=True)
        pairs = [(job(Path(folder, "src"), library), job(ROOT / "src", library)) for _ in range(JOBS)]
    print("| Tensors | 0.1.0 | Now | Now over 0.1.0 | Lowest and highest |\n|---|---|---|---|---|")
    missed = False
    for name in CASES:
        before, now = (format_time(statistics.median(pair[side][name] for pair in pairs)) for side in (0, 1))
        ratios = [new[name] / old[name] for old, new in pairs]
        ratio = statistics.median(ratios)
        missed |= ratio > TARGET
        verdict = f"{'misses' if ratio > TARGET else 'target'} {TARGET:.2f}"
        print(f"| {name} | {before} | {now} | {ratio:.2f} ({verdict}) | {min(ratios):.2f} to {max(ratios):.2f} |")
    return missed


if __name__ == "__main__":
    sys.exit(measure(sys.argv[1]) if sys.argv[1:] else main())
