"""Bulk data between network namespaces: over long links, and over links that cap each flow. It needs root.

Bare sockets carry the bytes that each verb ideally does round the same ring, on eight flows with a thread for each end.
"""

from __future__ import annotations

import functools
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

import meshkit

from contest import format_time, medians, use_test_harness, verdict

use_test_harness()
from harness import Lab, peak_memory  # noqa: E402
from network import Host, Network  # noqa: E402

SIZE, DELAY, FLOWS, PORT = 64 << 20, 0.02, 8, 7000
MOST_MEMORY = 128 << 20


def bare_ring(rank: int, size: int) -> Callable[[int, int], None]:
    """Returns a function that sends and receives so many bytes."""
    with socket.create_server((f"10.78.0.{rank + 1}", PORT)) as server:
        meshkit.barrier()
        ahead = [socket.create_connection((f"10.78.0.{(rank + 1) % size + 1}", PORT)) for _ in range(FLOWS)]
        behind = [server.accept()[0] for _ in range(FLOWS)]
    data, room = np.ones((2, 2 * SIZE // FLOWS), np.uint8)

    def move(sent: int, received: int) -> None:
        jobs = [functools.partial(flow.sendall, data[: sent // FLOWS]) for flow in ahead if sent]
        count = received // FLOWS
        jobs += [functools.partial(flow.recv_into, room, count, socket.MSG_WAITALL) for flow in behind if received]
        threads = [threading.Thread(target=job) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return move


def on_long_links(rank: int) -> tuple[dict[str, float], int]:
    """Also returns the further memory of an all-reduce that must stage all its data."""
    size = meshkit.init().world_size()
    strided = np.ones(SIZE, "f4")[::2]
    before = peak_memory()
    assert meshkit.all_reduce_(strided)[-1] == size
    memory = peak_memory() - before
    move, array, others = bare_ring(rank, size), np.zeros(SIZE // 4, "f4"), (size - 1) * SIZE // size
    return medians(
        {
            "all_reduce_": lambda: meshkit.all_reduce_(array),
            "bare all_reduce_": lambda: move(2 * others, 2 * others),
            "broadcast_": lambda: meshkit.broadcast_(array),
            "bare broadcast_": lambda: move(SIZE * (rank < size - 1), SIZE * (rank > 0)),
            "np.concatenate": lambda: meshkit.mesh_reduce("", array[: len(array) // size], np.concatenate),
            "bare np.concatenate": lambda: move(others, others),
        }
    ), memory


def on_capped_flows(rank: int) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    meshkit.init()
    dist.init_process_group("gloo")
    tensor = torch.zeros(SIZE // 4)
    times = medians({"meshkit": lambda: meshkit.all_reduce_(tensor), "gloo": lambda: dist.all_reduce(tensor)})
    dist.destroy_process_group()
    return times


def cap_flows(host: Host) -> None:
    """The link carries 1 Gbit/s. A flow falls into one of 32 classes by its port, and each has a quarter of that."""
    lines = ["qdisc add dev eth0 root handle 1: htb", "class add dev eth0 parent 1: classid 1:1 htb rate 1gbit"]
    for number in range(32):
        share = "rate 1mbit ceil 250mbit cburst 128k quantum 65536"
        lines.append(f"class add dev eth0 parent 1:1 classid 1:{0x100 + number:x} htb {share}")
        ports = f"match ip sport {2 * number} 0x3e"  # Linux gives even ports to those who connect
        lines.append(f"filter add dev eth0 parent 1: protocol ip u32 {ports} flowid 1:{0x100 + number:x}")
    host.run("tc", "-batch", "-", text="\n".join(lines) + "\n")


def main(lab: Lab, network: Network) -> bool:
    hosts, all_met = [network.host() for _ in range(4)], True
    prefixes = [host.prefix for host in hosts]
    print(
        f"| {DELAY * 1000:.0f} ms, 64 MiB | Hosts | meshkit | Eight bare flows | Bare / meshkit |\n" + "|---" * 5 + "|"
    )
    with network.delay(hosts, DELAY) as variables:
        memories = []
        for size in (2, 4):
            times, memory = lab.values(on_long_links, size, 300, prefixes=prefixes, **variables)[0]
            memories.append(memory)
            for verb in list(times)[::2]:
                ours, bare = times[verb], times[f"bare {verb}"]
                print(f"| {verb} | {size} | {format_time(ours)} | {format_time(bare)} | {verdict(bare / ours, 0.6)} |")
                all_met &= bare / ours >= 0.6
    print(f"\nAn all_reduce_ of a strided array of 128 MiB takes {max(memories) / 2**20:.0f} MiB of further memory.")
    for host in hosts[:2]:
        cap_flows(host)
    variables |= {"MESHKIT_INTERFACE": "eth0", "GLOO_SOCKET_IFNAME": "eth0"}
    ours, gloo = lab.values(on_capped_flows, 2, 300, prefixes=prefixes, **variables)[0].values()
    print(f"With capped flows it takes {format_time(ours)}, and Gloo {format_time(gloo)}: {verdict(gloo / ours, 3)}.")
    return all_met and max(memories) < MOST_MEMORY and gloo / ours >= 3


if __name__ == "__main__":
    if reason := Network.why_not():
        sys.exit(f"cannot run: {reason}")
    with tempfile.TemporaryDirectory() as directory, Network(Path(directory)) as network, Lab(Path(directory)) as lab:
        sys.exit(0 if main(lab, network) else 1)
