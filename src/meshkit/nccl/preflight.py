"""What the ranks compare before NCCL starts. Most of what NCCL calls "invalid usage" can be seen here."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import ifaddr

from meshkit.text import format_size, name_ranks, printable, ranks_by

# The first release that can abort a communicator without blocking, and the first in which that rarely hangs.
_OLDEST, _OLDEST_SOUND = (2, 18, 0), (2, 26, 0)
_SHARES_A_GPU_FROM = (2, 30, 0)
_SHARED_MEMORY_WANTED = 256 << 20
# Ranks that differ in one of these hang or fail. In the next, hosts or ranks may well differ.
_MUST_AGREE = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_BUFFSIZE", "NCCL_IB_DISABLE", "NCCL_RUNTIME_CONNECT")
_MAY_DIFFER = ("NCCL_HOSTID", "NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_TOPO_", "NCCL_CONF_FILE")
_CHOICES = {
    "NCCL_ALGO": ("tree", "ring", "collnet", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat"),
    "NCCL_PROTO": ("ll", "ll128", "simple"),
}


class Facts(NamedTuple):
    """What one rank knows of itself."""

    host: str
    # Equal where NCCL takes two ranks to share a host.
    machine: str
    gpu: int
    gpu_uuid: str
    nccl: tuple[int, int, int]
    driver: int
    interfaces: list[str]
    free_shared_memory: int
    settings: dict[str, str]


class Finding(NamedTuple):
    fatal: bool
    ranks: list[int]
    # The trouble, and then the cure.
    text: str


def own_facts(gpu: int, gpu_uuid: str, nccl: tuple[int, int, int]) -> Facts:
    settings, host = _nccl_settings(), socket.gethostname()
    machine = settings.get("NCCL_HOSTID") or host + _read("/proc/sys/kernel/random/boot_id")
    interfaces = sorted({adapter.nice_name for adapter in ifaddr.get_adapters() if adapter.ips})
    writable = os.access("/dev/shm", os.W_OK)
    free = shutil.disk_usage("/dev/shm").free if writable else 0
    return Facts(host, machine, gpu, gpu_uuid, nccl, _driver_version(), interfaces, free, settings)


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).expanduser().read_text(errors="replace")
    return ""


def _nccl_settings() -> dict[str, str]:
    """The environment beats the user's file, which beats the system's."""
    files = _read("/etc/nccl.conf") + "\n" + _read(os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf")
    from_files = dict(re.findall(r"^(NCCL_\w+)=(.*?)\s*$", files, re.MULTILINE))
    return from_files | {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


def _driver_version() -> int:
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def findings(facts: Sequence[Facts]) -> list[Finding]:
    """The same on every rank, from every rank's facts. The fatal ones come first."""
    checks = (_shared_gpus, _versions, _interfaces, _settings, _shared_memory)
    return sorted((finding for check in checks for finding in check(facts)), key=lambda finding: not finding.fatal)


def _differences(values: Sequence[str]) -> tuple[list[int], str]:
    """The ranks outside the largest group, and who has what."""
    groups = ranks_by(enumerate(values))
    odd = [rank for ranks in list(groups.values())[1:] for rank in ranks]
    return odd, "; ".join(
        f"{printable(value, 100)} on {name_ranks(ranks)}" for value, ranks in list(groups.items())[:4]
    )


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def _shared_gpus(facts: Sequence[Facts]) -> Iterator[Finding]:
    for ranks in ranks_by((rank, (own.machine, own.gpu_uuid)) for rank, own in enumerate(facts)).values():
        own = facts[ranks[0]]
        allowed = own.nccl >= _SHARES_A_GPU_FROM and own.settings.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        if len(ranks) > 1 and not allowed:
            who = f"ranks {ranks[0]} and {ranks[1]} both" if len(ranks) == 2 else f"{name_ranks(ranks)} all"
            cure = "call torch.cuda.set_device(meshkit.local_rank())"
            yield Finding(True, ranks, f"{who} use GPU {own.gpu} on {printable(own.host, 255)}: {cure}")


def _versions(facts: Sequence[Facts]) -> Iterator[Finding]:
    odd, who = _differences([_dotted(own.nccl) for own in facts])
    if odd:
        yield Finding(True, odd, f"NCCL's version differs ({who}): install the same torch on every host")
    elif (version := facts[0].nccl) < _OLDEST_SOUND:
        trouble = "cannot be aborted" if version < _OLDEST else "may hang when it is aborted"
        cure = f"install a torch with NCCL {_dotted(_OLDEST_SOUND[:2])} or later"
        yield Finding(version < _OLDEST, [], f"NCCL {_dotted(version)} {trouble}: {cure}")
    odd, who = _differences([f"CUDA {own.driver // 1000}.{own.driver % 1000 // 10}" for own in facts])
    if odd:
        yield Finding(False, odd, f"the GPU drivers differ ({who}): if NCCL fails, install the same one everywhere")


def usable_interfaces(names: Sequence[str], wanted: str) -> list[str]:
    """NCCL_SOCKET_IFNAME lists prefixes. A leading ^ turns it round, and a leading = asks for whole names."""
    exclude, exact = wanted.startswith("^"), wanted.removeprefix("^").startswith("=")
    listed = tuple(wanted.lstrip("^=").split(","))
    return [name for name in names if not wanted or (name in listed if exact else name.startswith(listed)) != exclude]


def _interfaces(facts: Sequence[Facts]) -> Iterator[Finding]:
    several_hosts = len({own.host for own in facts}) > 1
    troubles = []
    for rank, own in enumerate(facts):
        wanted = own.settings.get("NCCL_SOCKET_IFNAME", "")
        usable = usable_interfaces(own.interfaces, wanted)
        if not usable or (several_hosts and usable == ["lo"]):
            what = f"NCCL_SOCKET_IFNAME={wanted} leaves" if wanted else "there is"
            kind = "no interface that reaches other hosts" if usable else "no interface"
            troubles.append((rank, printable(f"{what} {kind} among {', '.join(own.interfaces)}", 300)))
    for trouble, ranks in ranks_by(troubles).items():
        yield Finding(
            True, ranks, f"on {name_ranks(ranks)}, {trouble}: set NCCL_SOCKET_IFNAME to one that exists there"
        )


def _settings(facts: Sequence[Facts]) -> Iterator[Finding]:
    if ranks := [rank for rank, own in enumerate(facts) if own.settings.get("NCCL_COMM_BLOCKING") == "1"]:
        yield Finding(
            True, ranks, f"NCCL_COMM_BLOCKING=1 on {name_ranks(ranks)} would let NCCL hang for ever: unset it"
        )
    for name in sorted({name for own in facts for name in own.settings if not name.startswith(_MAY_DIFFER)}):
        odd, who = _differences([own.settings.get(name, "unset") for own in facts])
        if odd:
            yield Finding(
                name in _MUST_AGREE, odd, f"{printable(name, 100)} differs ({who}): set it alike on every rank"
            )
    for name, choices in _CHOICES.items():
        # The form is "ring,tree" or "^ll128", and for each collective "allreduce:ring;broadcast:tree".
        words = re.split(r"[,;^]", re.sub(r"\w+:", "", facts[0].settings.get(name, "").lower()))
        for word in {word.strip() for word in words} - {"", *choices}:
            # A later NCCL may know more words.
            yield Finding(False, [], f"{name} names '{printable(word, 50)}': if NCCL fails, use {', '.join(choices)}")


def _shared_memory(facts: Sequence[Facts]) -> Iterator[Finding]:
    for ranks in ranks_by((rank, own.machine) for rank, own in enumerate(facts)).values():
        own = min((facts[rank] for rank in ranks), key=lambda own: own.free_shared_memory)
        in_use = len(ranks) > 1 and own.settings.get("NCCL_SHM_DISABLE") != "1"
        if in_use and own.free_shared_memory < _SHARED_MEMORY_WANTED:
            trouble = f"/dev/shm has {format_size(own.free_shared_memory)} free on {printable(own.host, 255)}"
            cure = "if NCCL fails, enlarge it (docker run --shm-size=1g) or set NCCL_SHM_DISABLE=1"
            yield Finding(False, ranks, f"{trouble}, for {name_ranks(ranks)}: {cure}")
