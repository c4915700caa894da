"""One fault at a time, on rank 1 of three, under meshkit, Gloo and Open MPI: what does rank 0 learn, and when?

All three run with their defaults, but for meshkit's liveness timeout and stall warning, which are scaled down
so that a hang can be called after a short wait. Gloo's default timeout is 30 minutes, and Open MPI has none.
"""

from __future__ import annotations

import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from contest import mpiexec, use_test_harness

use_test_harness()
from harness import Flags, Lab, free_port  # noqa: E402

HANG = 10
FAULTS = [
    "is killed",
    "raises",
    "exits early",
    "freezes",
    "is absent",
    "has another shape",
    "has another dtype",
    "calls another verb",
]


def be_a_rank(library: str, fault: str, flags: Flags) -> None:
    if library == "meshkit":
        import meshkit

        rank, reduce, broadcast = meshkit.init().rank(), meshkit.all_reduce_, meshkit.broadcast_
    elif library == "Gloo":
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        reduce, broadcast = (
            (lambda a: dist.all_reduce(torch.from_numpy(a))),
            (lambda a: dist.broadcast(torch.from_numpy(a), 0)),
        )
    else:
        from mpi4py import MPI

        rank, broadcast = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.Bcast
        reduce = lambda a: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, a)  # noqa: E731
    array = np.ones((200, 300), np.float32)
    reduce(array.copy())
    if rank == 1:
        time.sleep(0.2)
        flags.set("fault")
        match fault:
            case "is killed" | "freezes":
                os.kill(os.getpid(), signal.SIGKILL if fault == "is killed" else signal.SIGSTOP)
            case "raises":
                sys.excepthook = lambda *_: None  # only what the others and the launcher say counts
                raise ValueError("bad batch")
            case "exits early":
                return
            case "is absent":
                time.sleep(2 * HANG)
        array = array.reshape(300, 200) if "shape" in fault else array.astype("i4") if "dtype" in fault else array
        reduce = broadcast if "verb" in fault else reduce
    try:
        reduce(array)
    except Exception as error:
        if rank == 0:
            print(error, file=sys.stderr, flush=True)
            flags.set("error")
    else:
        if rank == 0:
            flags.set("no error")


def observe(library: str, fault: str) -> str:
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        command, flags = [sys.executable, __file__, library, fault, directory], lab.flags
        if library == "Open MPI":
            launcher, variables = mpiexec(3, "shm")
            processes = [lab.start([*launcher, *command[1:]], **variables)]
        else:
            shared = {
                "WORLD_SIZE": 3,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": free_port(),
                "GLOO_SOCKET_IFNAME": "lo",
            }
            shared |= {"MESHKIT_LIVENESS_TIMEOUT": 3, "MESHKIT_STALL_WARNING": 5}
            processes = [lab.start(command, RANK=rank, **shared) for rank in range(3)]
        started = flags.wait("fault")
        while processes[0].running and time.monotonic() < started + HANG:
            if flags.is_set("error") or flags.is_set("no error"):
                break
            time.sleep(0.005)
        seconds = time.monotonic() - started
        said = "".join(process.stderr for process in processes[::2])
        named = "named" if re.search(r"\brank 1\b", said) else "not named"
        if flags.is_set("no error"):
            return "**no error**"
        if seconds >= HANG:
            return "waits, warns, named" if named == "named" else "**hangs**"
        return f"{'error' if flags.is_set('error') else 'job aborted'}, {seconds:.2f} s, {named}"


if __name__ == "__main__":
    if len(sys.argv) > 1:
        be_a_rank(sys.argv[1], sys.argv[2], Flags(Path(sys.argv[3])))
    else:
        print("| Rank 1 | meshkit | Gloo | Open MPI |\n|---|---|---|---|")
        for fault in FAULTS:
            print(
                f"| {fault} |", *(f"{observe(name, fault)} |" for name in ("meshkit", "Gloo", "Open MPI")), flush=True
            )
