"""Shows a master's jobs, and who is waiting for whom."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshkit import addresses, protocol
from meshkit.addresses import Address, Endpoint
from meshkit.cli.arguments import token_in_file, typed
from meshkit.errors import JoinError
from meshkit.settings import Settings
from meshkit.text import name_ranks, printable, printable_lines, ranks_by

_TIMEOUT = 10.0
# A larger job is shown as groups of ranks that are alike.
_MOST_ROWS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--master",
        type=typed(addresses.parse_address),
        metavar="HOST:PORT",
        help="default: MESHKIT_MASTER, or else this host's embedded masters",
    )
    parser.add_argument("--token-file", type=typed(token_in_file), dest="token", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print every rank, as JSON")
    parser.add_argument("--stacks", action="store_true", help="add each rank's Python stack")


def main(arguments: argparse.Namespace) -> int:
    settings = Settings.load({"master": arguments.master, "token": arguments.token})
    cure = "Name the master with --master HOST:PORT, or run this on the host of a job's rank 0"
    address = settings.master or Address(addresses.loopback_host(), addresses.DEFAULT_PORT)
    named = Endpoint((address,), settings.token, settings.tls, cure)
    endpoints = [named] if settings.master else list(_embedded_masters(settings)) or [named]
    jobs = [job for endpoint in endpoints for job in _fetch(endpoint, settings, arguments.stacks)]
    print(json.dumps({"jobs": jobs}, indent=2) if arguments.json else "\n\n".join(map(_show, jobs)) or "no jobs")
    return 0


def _embedded_masters(settings: Settings) -> Iterator[Endpoint]:
    sockets = Path("/proc/net/unix")
    listed = sockets.read_text(errors="replace") if sockets.exists() else ""
    for name in sorted(set(re.findall(rf"@({protocol.BEACON_PREFIX}[\d-]+)$", listed, re.MULTILINE))):
        with contextlib.suppress(OSError, ValueError, KeyError), socket.socket(socket.AF_UNIX) as beacon:
            beacon.settimeout(1)
            beacon.connect(f"\0{name}")
            directions = json.loads(beacon.recv(4096))
            local = addresses.is_loopback(directions["host"])
            address = Address(directions["host"] if local else addresses.loopback_host(), directions["port"])
            yield Endpoint((address,), directions["token"], settings.tls and not local, "Its job has just ended")


def _fetch(endpoint: Endpoint, settings: Settings, with_stacks: bool) -> list[dict[str, Any]]:
    from meshkit.session.line import Channel, UnreachableError

    try:
        channel = Channel(endpoint, settings)
        with channel.grpc:
            parts = channel.status(with_stacks, _TIMEOUT)
    except UnreachableError as error:
        raise JoinError(str(error)) from None
    jobs: dict[tuple[str, int], dict[str, Any]] = {}
    for part in parts:
        head = {
            "job": part.job,
            "attempt": part.attempt,
            "world_size": part.world_size,
            "conclusions": [],
            "ranks": [],
        }
        job = jobs.setdefault((part.job, part.attempt), head)
        job["conclusions"] += part.conclusions
        job["ranks"] += [
            {
                "rank": r.rank,
                "host": r.host,
                "pid": r.pid,
                "state": r.state,
                "call": r.call,
                "stack": list(r.stack),
            }
            for r in part.ranks
        ]
    return list(jobs.values())


def _show(job: dict[str, Any]) -> str:
    ranks = job["ranks"]
    stage = f"attempt {job['attempt']}" if job["attempt"] else "joining"
    lines = [f"job '{printable(job['job'])}', {stage}, {job['world_size']} ranks"]
    lines += map(printable_lines, job["conclusions"] or ["no rank is waiting"])
    brief = len(ranks) > _MOST_ROWS
    alike = ranks_by(
        (index, (rank["state"], rank["call"], tuple(rank["stack"])) if brief else index)
        for index, rank in enumerate(ranks)
    )
    for indices in alike.values():
        first = ranks[indices[0]]
        process = f" ({first['host']}, pid {first['pid']})" if len(indices) == 1 else ""
        call = f", {'in' if first['state'] == 'waiting' else 'last call'} {first['call']}" if first["call"] else ""
        lines.append(printable(f"  {name_ranks(ranks[i]['rank'] for i in indices)}{process}: {first['state']}{call}"))
        lines += [f"      {printable(frame)}" for frame in first["stack"]]
    return "\n".join(lines)
