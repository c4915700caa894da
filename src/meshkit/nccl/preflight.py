"""Compares the ranks' GPUs, versions and settings before NCCL starts, and names what would make it fail.

Most of what NCCL calls "invalid usage" can be seen here.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from meshkit.nccl.rank_info import RankInfo
from meshkit.text import format_size, name_ranks, printable, ranks_by

# The first release that takes our configuration and can be aborted, and the first in which that rarely hangs.
_OLDEST, _OLDEST_SOUND = (2, 18, 0), (2, 26, 0)
# Before it, the non-blocking mode hangs at times, and keeps its state with the thread, where torch's NCCL meets it.
_NON_BLOCKING_FROM = (2, 27, 0)
# Before it, NCCL tells GPUs apart by their address on the bus, and two ranks can never share one.
_SHARES_A_GPU_FROM = (2, 30, 0)
_SHARED_MEMORY_WANTED = 256 << 20
# Ranks hang or fail if they differ in one of these; or in one of the next, if they share a host.
_MUST_AGREE = (
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_BUFFSIZE"),
    *("NCCL_IB_DISABLE", "NCCL_RUNTIME_CONNECT", "NCCL_NVLS_ENABLE"),
)
_MUST_AGREE_ON_A_HOST = ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE")
_MAY_DIFFER = ("NCCL_HOSTID", "NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_TOPO_", "NCCL_CONF_FILE")
# To set these is the same as not to.
_DEFAULTS = {
    "NCCL_IB_DISABLE": "0",
    "NCCL_P2P_DISABLE": "0",
    "NCCL_SHM_DISABLE": "0",
    "NCCL_RUNTIME_CONNECT": "1",
    "NCCL_NVLS_ENABLE": "2",
    "NCCL_BUFFSIZE": "4194304",
}
_CHOICES = {
    "NCCL_ALGO": ("tree", "ring", "collnet", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat"),
    "NCCL_PROTO": ("ll", "ll128", "simple"),
}


class Finding(NamedTuple):
    """Something that is wrong with the ranks' setup. After a `fatal` one, NCCL is not started."""

    fatal: bool
    ranks: list[int]
    # What is wrong, and then what to do about it.
    text: str


def must_block(own: RankInfo) -> bool:
    """Returns whether this rank's communicators are to be in NCCL's blocking mode."""
    return own.nccl < _NON_BLOCKING_FROM or own.settings.get("NCCL_COMM_BLOCKING") == "1"


def findings(infos: Sequence[RankInfo]) -> list[Finding]:
    """Returns what is wrong, with the fatal findings first. Every rank gets the same from all ranks' infos."""
    checks = (
        _shared_gpus,
        _versions,
        _interfaces,
        _blocking_mode,
        _differing_settings,
        _unknown_choices,
        _shared_memory,
    )
    return sorted((finding for check in checks for finding in check(infos)), key=lambda finding: not finding.fatal)


def _differences(values: Iterable[tuple[int, str]]) -> tuple[list[int], str]:
    """Takes each rank with its value. Returns the ranks outside the largest group, and a text of who has what."""
    groups = list(ranks_by(values).items())
    odd = [rank for _, ranks in groups[1:] for rank in ranks]
    return odd, "; ".join(f"{printable(value, 100)} on {name_ranks(ranks)}" for value, ranks in groups[:4])


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def _ranks_by_machine(infos: Sequence[RankInfo]) -> list[list[int]]:
    return list(ranks_by((rank, own.machine) for rank, own in enumerate(infos)).values())


def _shared_gpus(infos: Sequence[RankInfo]) -> Iterator[Finding]:
    """Yields a finding for each GPU that several ranks use."""

    def identity(own: RankInfo) -> str:
        """Returns that by which this NCCL tells GPUs apart, or the next best."""
        if own.nccl >= _SHARES_A_GPU_FROM:
            return own.gpu_uuid or own.gpu_bus
        return own.gpu_bus or own.gpu_uuid

    for ranks in ranks_by((rank, (own.machine, identity(own) or rank)) for rank, own in enumerate(infos)).values():
        own = infos[ranks[0]]
        allowed = own.nccl >= _SHARES_A_GPU_FROM and own.settings.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        if len(ranks) > 1 and not allowed:
            who = f"ranks {ranks[0]} and {ranks[1]} both" if len(ranks) == 2 else f"{name_ranks(ranks)} all"
            what = f"GPU {own.gpu}"
            hint = "call torch.cuda.set_device(meshkit.local_rank())"
            if len({infos[rank].gpu_uuid for rank in ranks}) == len(ranks):
                what = f"MIG slices of the GPU at {printable(own.gpu_bus, 50)}"
                hint = f"NCCL {_dotted(own.nccl)} takes them for one, so give each rank a whole GPU"
            yield Finding(True, ranks, f"{who} use {what} on {printable(own.host, 255)}: {hint}")


def _versions(infos: Sequence[RankInfo]) -> Iterator[Finding]:
    odd, who = _differences(enumerate(_dotted(own.nccl) for own in infos))
    version = infos[0].nccl
    if odd:
        yield Finding(True, odd, f"NCCL's version differs ({who}): install the same torch on every host")
    elif version < _OLDEST_SOUND:
        trouble = "cannot be aborted" if version < _OLDEST else "may hang when it is aborted"
        hint = f"install a torch with NCCL {_dotted(_OLDEST_SOUND[:2])} or later"
        yield Finding(version < _OLDEST, [], f"NCCL {_dotted(version)} {trouble}: {hint}")
    odd, who = _differences(enumerate(f"CUDA {own.driver // 1000}.{own.driver % 1000 // 10}" for own in infos))
    if odd:
        yield Finding(False, odd, f"the GPU drivers differ ({who}): if NCCL fails, install the same one everywhere")


def usable_interfaces(names: Sequence[str], wanted: str) -> list[str]:
    """Returns the interfaces that a value of NCCL_SOCKET_IFNAME allows.

    It lists prefixes, whose ports are ignored. A leading ^ excludes them instead, and = asks for whole names.
    """
    excludes = wanted.startswith("^")
    is_exact = wanted.removeprefix("^").startswith("=")
    entries = [entry.partition(":")[0] for entry in wanted.lstrip("^=").split(",")]
    listed = tuple(filter(None, entries))

    def matches(name: str) -> bool:
        return not listed or (name in listed if is_exact else name.startswith(listed))

    return [name for name in names if matches(name) != excludes]


def _interfaces(infos: Sequence[RankInfo]) -> Iterator[Finding]:
    """Yields a finding for the ranks on which NCCL would find no network interface that serves."""
    several_hosts = len({own.host for own in infos}) > 1
    troubles = []
    for rank, own in enumerate(infos):
        wanted = own.settings.get("NCCL_SOCKET_IFNAME", "")
        usable = usable_interfaces(own.interfaces, wanted)
        if not usable or (several_hosts and usable == ["lo"]):
            what = f"NCCL_SOCKET_IFNAME={wanted} leaves" if wanted else "there is"
            kind = "no interface that reaches other hosts" if usable else "no interface"
            family = own.settings.get("NCCL_SOCKET_FAMILY")
            running = "those that are running" + (f" and have NCCL_SOCKET_FAMILY={family}" if family else "")
            troubles.append((rank, printable(f"{what} {kind} among {running} ({', '.join(own.interfaces)})", 300)))
    for trouble, ranks in ranks_by(troubles).items():
        yield Finding(
            True, ranks, f"on {name_ranks(ranks)}, {trouble}: set NCCL_SOCKET_IFNAME to one that exists there"
        )


def _blocking_mode(infos: Sequence[RankInfo]) -> Iterator[Finding]:
    ranks = [
        rank for rank, own in enumerate(infos) if must_block(own) and own.settings.get("NCCL_COMM_BLOCKING") == "0"
    ]
    if ranks:
        trouble = f"NCCL_COMM_BLOCKING=0 on {name_ranks(ranks)} can hang NCCL before {_dotted(_NON_BLOCKING_FROM[:2])}"
        yield Finding(True, ranks, f"{trouble}: unset it")


def _differing_settings(infos: Sequence[RankInfo]) -> Iterator[Finding]:
    hosts = _ranks_by_machine(infos)
    everyone = list(range(len(infos)))
    for name in sorted({name for own in infos for name in own.settings if not name.startswith(_MAY_DIFFER)}):
        given = [own.settings.get(name, "unset") for own in infos]
        values = ["unset" if value == _DEFAULTS.get(name) else value for value in given]
        groups = hosts if name in _MUST_AGREE_ON_A_HOST else [everyone]
        for ranks in groups:
            odd, who = _differences((rank, values[rank]) for rank in ranks)
            if odd:
                is_fatal = name in _MUST_AGREE or name in _MUST_AGREE_ON_A_HOST
                yield Finding(is_fatal, odd, f"{printable(name, 100)} differs ({who}): set it alike on every rank")


def _unknown_choices(infos: Sequence[RankInfo]) -> Iterator[Finding]:
    for name, choices in _CHOICES.items():
        # A value reads "ring,tree" or "^ll128", or for each collective "allreduce:ring;broadcast:tree".
        words = re.split(r"[,;^]", re.sub(r"\w+:", "", infos[0].settings.get(name, "").lower()))
        for word in {word.strip() for word in words} - {"", *choices}:
            # It is not fatal, since a later NCCL may know more words.
            yield Finding(False, [], f"{name} names '{printable(word, 50)}': if NCCL fails, use {', '.join(choices)}")


def _shared_memory(infos: Sequence[RankInfo]) -> Iterator[Finding]:
    for ranks in _ranks_by_machine(infos):
        own = min((infos[rank] for rank in ranks), key=lambda own: own.free_shared_memory)
        in_use = len(ranks) > 1 and own.settings.get("NCCL_SHM_DISABLE") != "1"
        if in_use and own.free_shared_memory < _SHARED_MEMORY_WANTED:
            trouble = f"/dev/shm has {format_size(own.free_shared_memory)} free on {printable(own.host, 255)}"
            hint = "if NCCL fails, enlarge it (docker run --shm-size=1g) or set NCCL_SHM_DISABLE=1"
            yield Finding(False, ranks, f"{trouble}, for {name_ranks(ranks)}: {hint}")
