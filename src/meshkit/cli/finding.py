"""Finds the masters that `status` and `trace` ask, and gets their jobs."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from meshkit import addresses, protocol
from meshkit import settings as parsers
from meshkit.access.tokens import Secret, secret_of
from meshkit.addresses import Address, Endpoint
from meshkit.cli.arguments import typed
from meshkit.errors import JoinError
from meshkit.settings import Settings
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

WHAT_IS_SEEN = "A job is seen once it calls meshkit or meshkit.watch()"


class FoundMaster(NamedTuple):
    """A master that has answered, with its jobs."""

    endpoint: Endpoint
    secret: Secret
    jobs: list[pb.JobStatus]
    # Empty if it serves no page.
    page_link: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say which master to ask."""
    parser.add_argument(
        "--master",
        type=typed(addresses.parse_address),
        metavar="HOST:PORT",
        help="default: MESHKIT_MASTER, or else this host's embedded masters",
    )
    parser.add_argument("--token-file", type=typed(parsers.token_file), metavar="FILE", help="the master's secret")


def settings_of(arguments: argparse.Namespace) -> Settings:
    return Settings.load({"master": arguments.master, "token_file": arguments.token_file})


def ask_for_jobs(settings: Settings, arguments: argparse.Namespace, with_stacks: bool, hint: str) -> list[FoundMaster]:
    """Asks the given master, or else this host's embedded ones, for their jobs or those that `--job` names.

    `hint` ends the error if there is no master.
    """
    from meshkit.client.queries import fetch_status

    def ask(endpoint: Endpoint, secret: Secret) -> FoundMaster:
        jobs, link = fetch_status(endpoint, settings, secret, with_stacks)
        jobs = [job for job in jobs if not arguments.job or protocol.is_called(job.job, arguments.job)]
        return FoundMaster(endpoint, secret, jobs, link)

    embedded = [] if settings.master else list(_embedded_masters(settings))
    if not embedded:
        advice = f"Name the master with --master HOST:PORT, or run this on the host of a job's rank 0. {hint}"
        address = settings.master or Address(addresses.loopback_host(), addresses.DEFAULT_PORT)
        return [ask(Endpoint((address,), settings.tls, advice), secret_of(settings))]
    found = []
    for endpoint, secret in embedded:
        try:
            found.append(ask(endpoint, secret))
        except JoinError as error:  # one job's master must not hide the others
            print(f"meshkit {arguments.name}: {error}", file=sys.stderr)
    return found


def called(job: str | None) -> str:
    """Returns " called 'NAME'" for a message, or "" without a name."""
    return f" called '{printable(job)}'" if job else ""


def _embedded_masters(settings: Settings) -> Iterator[tuple[Endpoint, Secret]]:
    """Yields this host's embedded masters.

    Each has an abstract socket, on which it tells its user its port and secret.
    """
    sockets = Path("/proc/net/unix")
    listed = sockets.read_text(errors="replace") if sockets.exists() else ""
    for name in sorted(set(re.findall(rf"@({protocol.BEACON_PREFIX}[\d-]+)$", listed, re.MULTILINE))):
        with contextlib.suppress(OSError, ValueError, KeyError), socket.socket(socket.AF_UNIX) as beacon:
            beacon.settimeout(1)
            beacon.connect(f"\0{name}")
            details = json.loads(beacon.recv(4096))
            local = addresses.is_loopback(details["host"])
            address = Address(details["host"] if local else addresses.loopback_host(), details["port"])
            endpoint = Endpoint((address,), settings.tls and not local, "Its job has just ended")
            yield endpoint, Secret(details["secret"], "the secret that the master has given")
