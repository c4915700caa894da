"""Checks this host, and under a launcher the whole job: detection, names, the master, links and NCCL."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import secrets
import socket
import statistics
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

import meshkit
from meshkit import addresses, settings
from meshkit.access.tokens import secret_of
from meshkit.addresses import Address, Endpoint
from meshkit.cli.arguments import typed
from meshkit.errors import MeshError
from meshkit.launch.detect import check_alone, detect
from meshkit.launch.launch import Launch
from meshkit.settings import Settings
from meshkit.text import format_duration, format_size, name_ranks, printable, printable_lines, ranks_by

if TYPE_CHECKING:
    from meshkit.group import Group

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
# A finding's level, which is one of those three, and its text.
Line = tuple[str, str]

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "grpc_proxy", "GRPC_ADDRESS_HTTP_PROXY")
_PINGS = 50
_BULK = 16 << 20
_MAX_LINKS_SHOWN = 16


class _LinkSpeed(NamedTuple):
    """What the link from one rank to the next has shown."""

    sender: int
    transport: str
    latency: float
    bytes_per_second: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--master", type=typed(addresses.parse_address), metavar="HOST:PORT", help="a master to check")
    parser.add_argument(
        "--timeout",
        type=typed(settings.duration),
        default=60.0,
        metavar="TIME",
        help="for the other ranks (default: 60s)",
    )


def main(arguments: argparse.Namespace) -> int:
    from meshkit.transport.listener import check_network_settings

    lines: list[Line] = [(OK, f"meshkit {meshkit.__version__}, Python {sys.version.split()[0]}")]
    prints = True
    try:
        given = Settings.load({"master": arguments.master})
        lines += _check_variables(given)
        secret = secret_of(given)
        lines.append((OK if secret.key else NOTE, f"meshkit uses {secret.origin}"))
        check_network_settings(given)
        lines += _check_names(given)
        # A master alone is a thing to check, and no sign of a half-set launcher.
        alone = detect(dataclasses.replace(given, master=None)) if given.world_size is None else None
        launch = alone if alone and not alone.detected else detect(given)
        check_alone(launch, given)
        lines += _describe_launch(launch)
        if given.master:
            lines += _check_master(given)
        if launch.world_size == 1:
            if not _has_problem(lines):
                job = f"doctor-{secrets.token_hex(4)}"  # MESHKIT_JOB may name one that is running
                lines += meshkit.spawn(_try_a_link, (job, arguments.timeout), nprocs=2)[0]
            lines += _check_nccl(meshkit.connect(world_size=1))
        elif not _has_problem(lines):
            master = str(arguments.master) if arguments.master else None
            with meshkit.connect(master, join_timeout=arguments.timeout, timeout=arguments.timeout) as group:
                lines = _merge(group.all_gather(lines)) + _check_links(group) + _check_nccl(group)
                prints = group.rank() == 0
    except MeshError as error:
        lines.append((PROBLEM, str(error)))
    if prints:
        sys.stdout.write("".join(f"{level:8}{printable_lines(text)}\n" for level, text in lines))
    return 1 if _has_problem(lines) else 0


def _has_problem(lines: list[Line]) -> bool:
    return any(level == PROBLEM for level, _ in lines)


def _try_a_link(rank: int, job: str, timeout: float) -> list[Line]:
    """Runs as one of two ranks on this host, and checks their link. That shows what no look at the settings can."""
    with meshkit.connect(job=job, join_timeout=timeout, timeout=timeout) as group:
        return [(level, f"a trial job on this host: {text}") for level, text in _check_links(group)]


def _merge(reports: list[list[Line]]) -> list[Line]:
    """Merges the ranks' findings.

    What only some have found gets their names, and is kept if it matters or is rank 0's.
    """
    said: dict[Line, list[int]] = {}
    for rank, report in enumerate(reports):
        for line in report:
            said.setdefault(line, []).append(rank)
    lines = [
        (level, text if len(ranks) == len(reports) else f"{name_ranks(ranks)}: {text}")
        for (level, text), ranks in said.items()
        if level != OK or 0 in ranks
    ]
    return [*lines, (OK, f"all {len(reports)} ranks joined")]


def _check_variables(given: Settings) -> list[Line]:
    lines = []
    if set_here := [source for source in given.sources.values() if source.startswith("MESHKIT_")]:
        lines.append((OK, f"settings from {', '.join(set_here)}"))
    for name, meant in settings.unknown_variables().items():
        lines.append((PROBLEM, f"{name} is no setting: " + (f"did you mean {meant}?" if meant else "unset it")))
    # Their values may hold passwords.
    if proxies := ", ".join(name for name in _PROXY_VARIABLES if os.environ.get(name)):
        if given.use_proxy:
            hint = "unset MESHKIT_USE_PROXY unless that is the only way"
            lines.append((NOTE, f"a proxy is set in {proxies}, and meshkit reaches the master through it: {hint}"))
        else:
            lines.append((OK, f"a proxy is set in {proxies}, and meshkit bypasses it"))
    return lines


def _check_names(given: Settings) -> list[Line]:
    host = socket.gethostname()
    lines = [
        (OK, f"{host} has the addresses {', '.join(addresses.own_addresses(given.interface)) or '(loopback only)'}")
    ]
    hint = "meshkit does not mind, but Gloo does: set GLOO_SOCKET_IFNAME for a job on several hosts"
    try:
        if all(addresses.is_loopback(found.host) for found in addresses.resolve(Address(host, 0))):
            lines.append((NOTE, f"the name {host} resolves to loopback here. {hint}"))
    except (OSError, UnicodeError):
        lines.append((NOTE, f"the name {host} does not resolve. {hint}"))
    return lines


def _describe_launch(launch: Launch) -> list[Line]:
    if not launch.detected:
        return [
            (OK, "no launcher, so a world of one. To check several hosts, run `-m meshkit doctor` under your launcher")
        ]
    rank = "a rank that the master hands out" if launch.rank is None else f"rank {launch.rank}"
    lines = [
        (OK, f"{rank} of {launch.world_size}, from {launch.origin}"),
        (OK, f"the job is '{printable(launch.job)}'"),
    ]
    if launch.host and not launch.one_host:
        try:
            found = ", ".join(address.host for address in addresses.resolve(Address(launch.host, 0)))
            lines.append((OK, f"the master's host {launch.host} resolves to {found}"))
        except (OSError, UnicodeError):
            lines.append(
                (NOTE, f"the master's host {launch.host} does not resolve yet: if joining fails, give its IP address")
            )
    return lines


def _check_master(given: Settings) -> list[Line]:
    from meshkit.client.queries import fetch_status

    assert given.master is not None
    endpoint: Endpoint | None = addresses.served_at(given.master, given.tls)(retry=False, formed=False)
    assert endpoint is not None
    try:
        fetch_status(endpoint, given, secret_of(given), with_stacks=False)
    except MeshError as error:
        return [(PROBLEM, str(error))]
    return [(OK, f"a meshkit master answers at {given.master}")]


def _check_links(group: Group) -> list[Line]:
    """Measures the link from each rank to the next, and reports the slowest."""
    from meshkit.group import communicator_of

    links = [link for link in group.all_gather(_measure_ring(group)) if link]
    lines = []
    for link in sorted(links, key=lambda link: link.bytes_per_second)[:_MAX_LINKS_SHOWN]:
        speed = f"{format_duration(link.latency)}, {format_size(link.bytes_per_second)}/s"
        text = f"rank {link.sender} -> {(link.sender + 1) % group.world_size()}: {link.transport}, {speed}"
        if link.transport == "relay" and communicator_of(group).settings.transport != "relay":
            hint = "The ranks cannot reach each other: open some ports between them, and set MESHKIT_PORT_RANGE"
            lines.append((PROBLEM, f"{text}. {hint}"))
        else:
            lines.append((OK, text))
    if len(links) > _MAX_LINKS_SHOWN:
        by_transport = ranks_by((link.sender, link.transport) for link in links)
        counts = ", ".join(f"{len(senders)} {transport}" for transport, senders in by_transport.items())
        lines.append((OK, f"those are the slowest of {len(links)} links: {counts}"))
    return lines


def _measure_ring(group: Group) -> _LinkSpeed | None:
    """Takes part in measuring the links to both neighbours, and returns the speed of the one to the next rank."""
    rank, size = group.rank(), group.world_size()
    own = None
    for turn in range(3):
        if _turn_of(rank, size) == turn:
            own = _measure(group, (rank + 1) % size, leads=True)
        if _turn_of((rank - 1) % size, size) == turn:
            _measure(group, (rank - 1) % size, leads=False)
        group.barrier("doctor")
    return own


def _turn_of(sender: int, size: int) -> int | None:
    """Returns the turn in which a rank's link to the next is measured. No rank is in two pairs in one turn."""
    if size == 2 and sender == 1:
        return None  # the pair has had its turn
    if size % 2 and sender == size - 1:
        return 2
    return sender % 2


def _measure(group: Group, peer: int, leads: bool) -> _LinkSpeed:
    """Times round trips with a peer. The rank that `leads` sends the data, and only its times mean anything."""
    import numpy as np

    from meshkit.group import communicator_of

    def round_trip(value: object) -> float:
        started = time.perf_counter()
        if leads:
            group.send(value, peer)
        group.recv(peer)
        if not leads:
            group.send(None, peer)
        return time.perf_counter() - started

    latency = statistics.median(round_trip(None) for _ in range(_PINGS)) / 2
    bulk = np.ones(_BULK, np.uint8)
    seconds = min(round_trip(bulk) for _ in range(2))
    return _LinkSpeed(group.rank(), communicator_of(group).message_transport(peer), latency, _BULK / seconds)


def _check_nccl(group: Group) -> list[Line]:
    """Runs NCCL's preflight, if every rank has a GPU. A job in which only some have one has a problem."""
    from meshkit.nccl import preflight, rank_info
    from meshkit.nccl.binding import NcclError, torchs_library

    own: rank_info.RankInfo | str = "torch is not installed"
    if importlib.util.find_spec("torch"):
        import torch

        own = "torch sees no GPU"
        if torch.cuda.is_available():
            gpu = group.local_rank() % torch.cuda.device_count()
            try:
                own = rank_info.own_info(gpu, torch.cuda.get_device_properties(gpu), torchs_library().version())
            except NcclError as error:
                own = str(error)
    everyone = group.all_gather(own)
    without = ranks_by((rank, reason) for rank, reason in enumerate(everyone) if isinstance(reason, str))
    if without:
        level = OK if sum(map(len, without.values())) == len(everyone) else PROBLEM
        hint = "" if level == OK else ". Other ranks have NCCL: give all the same torch and a GPU"
        return [(level, f"no NCCL on {name_ranks(ranks)}: {reason}{hint}") for reason, ranks in without.items()]
    found = [(PROBLEM if finding.fatal else NOTE, finding.text) for finding in preflight.findings(everyone)]
    return found or [(OK, f"NCCL {'.'.join(map(str, everyone[0].nccl))} passes the preflight")]
