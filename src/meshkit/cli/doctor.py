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
from typing import TYPE_CHECKING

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
Line = tuple[str, str]

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "grpc_proxy", "GRPC_ADDRESS_HTTP_PROXY")
_PINGS, _BULK = 50, 16 << 20
_MOST_LINKS = 16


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
    speaks = True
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
        lines += _describe_launch(launch) + (_check_master(given) if given.master else [])
        if launch.world_size == 1:
            if all(level != PROBLEM for level, _ in lines):
                job = f"doctor-{secrets.token_hex(4)}"  # MESHKIT_JOB may name one that is running
                lines += meshkit.spawn(_try_a_link, (job, arguments.timeout), nprocs=2)[0]
            lines += _check_nccl(meshkit.connect(world_size=1))
        elif all(level != PROBLEM for level, _ in lines):
            master, timeout = arguments.master and str(arguments.master), arguments.timeout
            with meshkit.connect(master, join_timeout=timeout, timeout=timeout) as group:
                lines = _merge(group.all_gather(lines)) + _check_links(group) + _check_nccl(group)
                speaks = group.rank() == 0
    except MeshError as error:
        lines.append((PROBLEM, str(error)))
    if speaks:
        sys.stdout.write("".join(f"{level:8}{printable_lines(text)}\n" for level, text in lines))
    return int(any(level == PROBLEM for level, _ in lines))


def _try_a_link(rank: int, job: str, timeout: float) -> list[Line]:
    """In a job of two ranks on this host, which shows what no look at the settings can."""
    with meshkit.connect(job=job, join_timeout=timeout, timeout=timeout) as group:
        return [(level, f"a trial job on this host: {text}") for level, text in _check_links(group)]


def _merge(reports: list[list[Line]]) -> list[Line]:
    """What every rank says, once; what only some say, if it matters or it is rank 0, with their names."""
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
        used = "reaches the master through it: unset MESHKIT_USE_PROXY unless that is the only way"
        lines.append(
            (NOTE, f"a proxy is set in {proxies}, and meshkit {used}")
            if given.use_proxy
            else (OK, f"a proxy is set in {proxies}, and meshkit bypasses it")
        )
    return lines


def _check_names(given: Settings) -> list[Line]:
    host = socket.gethostname()
    lines = [
        (OK, f"{host} has the addresses {', '.join(addresses.own_addresses(given.interface)) or '(loopback only)'}")
    ]
    cure = "meshkit does not mind, but Gloo does: set GLOO_SOCKET_IFNAME for a job on several hosts"
    try:
        if all(addresses.is_loopback(found.host) for found in addresses.resolve(Address(host, 0))):
            lines.append((NOTE, f"the name {host} resolves to loopback here. {cure}"))
    except (OSError, UnicodeError):
        lines.append((NOTE, f"the name {host} does not resolve. {cure}"))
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
    """Each rank and the next, in up to three turns so that no rank is in two pairs at once."""
    from meshkit.group import communicator_of

    rank, size, own = group.rank(), group.world_size(), None
    for turn in range(3):
        for first in (rank, (rank - 1) % size):
            in_turn = (2 if size % 2 and first == size - 1 else first % 2) == turn
            if in_turn and not (size == 2 and first == 1):
                measured = _measure(group, (first + 1) % size if first == rank else first, leads=first == rank)
                own = measured if first == rank else own
        group.barrier("doctor")
    links = [(sender, *link) for sender, link in enumerate(group.all_gather(own)) if link]
    lines = []
    for sender, transport, latency, rate in sorted(links, key=lambda link: link[3])[:_MOST_LINKS]:
        text = f"rank {sender} -> {(sender + 1) % size}: {transport}, {format_duration(latency)}, {format_size(rate)}/s"
        cure = ". The ranks cannot reach each other: open some ports between them, and set MESHKIT_PORT_RANGE"
        blocked = transport == "relay" and communicator_of(group).settings.transport != "relay"
        lines.append((PROBLEM, text + cure) if blocked else (OK, text))
    if len(links) > _MOST_LINKS:
        kinds = ", ".join(
            f"{len(senders)} {kind}" for kind, senders in ranks_by((link[0], link[1]) for link in links).items()
        )
        lines.append((OK, f"those are the slowest of {len(links)} links: {kinds}"))
    return lines


def _measure(group: Group, peer: int, leads: bool) -> tuple[str, float, float]:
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
    return communicator_of(group).message_transport(peer), latency, _BULK / seconds


def _check_nccl(group: Group) -> list[Line]:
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
        cure = "" if level == OK else ". Other ranks have NCCL: give all the same torch and a GPU"
        return [(level, f"no NCCL on {name_ranks(ranks)}: {reason}{cure}") for reason, ranks in without.items()]
    found = [(PROBLEM if finding.fatal else NOTE, finding.text) for finding in preflight.findings(everyone)]
    return found or [(OK, f"NCCL {'.'.join(map(str, everyone[0].nccl))} passes the preflight")]
