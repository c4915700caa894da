"""Between network namespaces on rate-limited links: meshkit beside a bare socket. It needs root."""

from __future__ import annotations

import functools
import itertools
import socket
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import meshkit

from contest import use_test_harness

use_test_harness()
from harness import Lab  # noqa: E402
from network import Network  # noqa: E402

SIZE, RATE, ROUNDS, PORT = 64 << 20, "1gbit", 3, 5000


def race(rank: int, addresses: list[str], dtype: str) -> dict[str, float]:
    """The bare sockets form the same ring, and carry the bytes that the ring ideally does."""
    size, array = len(addresses), np.zeros(SIZE, np.uint8).view(dtype)
    with socket.create_server((addresses[rank], PORT)) as listener:
        meshkit.barrier()
        ahead, behind = socket.create_connection((addresses[(rank + 1) % size], PORT)), listener.accept()[0]
    ideal = np.ones(2 * (size - 1) * SIZE // size, np.uint8)

    def bare() -> None:
        sender = threading.Thread(target=ahead.sendall, args=(ideal,))
        sender.start()
        behind.recv_into(ideal, len(ideal), socket.MSG_WAITALL)
        sender.join()

    def sent() -> int:
        return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())

    rounds: dict[str, list[tuple[float, int]]] = {"bare": [], "meshkit": []}
    for name, call in [("bare", bare), ("meshkit", lambda: meshkit.all_reduce_(array))] * ROUNDS:
        meshkit.barrier()
        started, before = time.perf_counter(), sent()
        call()
        meshkit.barrier()
        rounds[name].append((time.perf_counter() - started, sent() - before))
    seconds = {name: statistics.median(t for t, _ in results) for name, results in rounds.items()}
    return {**seconds, "bytes": max(count for _, count in rounds["meshkit"]) / len(ideal)}


def main(lab: Lab, network: Network) -> bool:
    print(
        "| Hosts | Dtype | Bare socket | all_reduce_ | Share of its speed | Bytes over 2(P-1)/P |\n" + "|---" * 6 + "|"
    )
    hosts, met = [network.host() for _ in range(4)], True
    for host in hosts:
        host.run("tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", RATE, "burst", "256kb", "latency", "20ms")
    for size, dtype in itertools.product((2, 4), ("float32", "float16")):
        addresses, prefixes = [host.address for host in hosts[:size]], [host.prefix for host in hosts]
        work = functools.partial(race, addresses=addresses, dtype=dtype)
        result = lab.values(work, size, prefixes=prefixes, MASTER_ADDR=addresses[0])[0]
        share = result["bare"] / result["meshkit"]
        times = f"{result['bare']:.3f} s | {result['meshkit']:.3f} s"
        print(f"| {size} | {dtype} | {times} | {share:.1%} | {result['bytes']:.3f} |")
        met &= (share >= 0.9 or dtype == "float16") and result["bytes"] <= 1.05
    return met


if __name__ == "__main__":
    if reason := Network.why_not():
        sys.exit(f"cannot run: {reason}")
    with tempfile.TemporaryDirectory() as directory, Network(Path(directory)) as network, Lab(Path(directory)) as lab:
        sys.exit(0 if main(lab, network) else 1)
