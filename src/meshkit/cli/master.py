"""The command `meshkit-master`, which runs a standalone master."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import logging
import signal
import sys
import threading
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from meshkit import addresses, settings
from meshkit.access.tokens import secret_of
from meshkit.addresses import Address
from meshkit.cli.arguments import exit_code_of, typed
from meshkit.errors import ConfigError
from meshkit.process import grpc_setup
from meshkit.settings import Settings
from meshkit.version import __version__

if TYPE_CHECKING:
    from meshkit.master.server import Server


def _port(text: str) -> int:
    return addresses.parse_port(text, lowest=0)


class _JsonLines(logging.Formatter):
    """Formats each record of the log as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **{name: vars(record)[name] for name in ("event", "job") if name in vars(record)},
            "message": super().format(record),
        }
        return json.dumps(entry)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="meshkit-master",
        description="Introduces the ranks of any number of jobs to each other, and watches them. "
        "Ranks find it through MESHKIT_MASTER=HOST:PORT.",
    )
    add = parser.add_argument
    add("--host", type=typed(addresses.parse_host), help="name or address to listen on (default: loopback)")
    add(
        "--port",
        type=typed(_port),
        default=addresses.DEFAULT_PORT,
        help="0 picks a free one (default: %(default)s)",
    )
    add("--max-message-size", type=typed(settings.message_size), metavar="SIZE", help="default: 64MiB")
    add(
        "--liveness-timeout",
        type=typed(settings.liveness),
        metavar="TIME",
        help="how long a rank may be silent (default: 60s)",
    )
    access = parser.add_mutually_exclusive_group()
    access.add_argument(
        "--token-file",
        type=typed(settings.token_file),
        metavar="FILE",
        help="the secret that ranks must know (default: MESHKIT_TOKEN, or else this user's own)",
    )
    access.add_argument(
        "--no-auth", dest="auth", action="store_const", const=False, help="let in whoever has MESHKIT_AUTH=off"
    )
    add("--tls-cert", type=typed(settings.readable_file), metavar="FILE", help="PEM certificate chain")
    add("--tls-key", type=typed(settings.readable_file), metavar="FILE", help="PEM private key")
    add("--state-dir", metavar="DIR", help="keep the stores' keys here, across restarts (default: in memory)")
    add(
        "--report-dir",
        type=typed(settings.folder_or_none),
        metavar="DIR",
        help="for the reports of failed jobs, or 'none' (default: ~/.local/state/meshkit)",
    )
    add(
        "--store-quota",
        type=typed(settings.size(1024, 900 << 20)),
        metavar="SIZE",
        help="for one store (default: 256MiB)",
    )
    add("--max-jobs", type=typed(settings.integer(1, 1 << 20)), metavar="N", help="at a time (default: 4096)")
    add("--max-connections", type=typed(settings.integer(1, 1 << 24)), metavar="N", help="default: 65536")
    add("--http-port", type=typed(_port), metavar="PORT", help="serve the status page and /metrics (default: off)")
    add("--http-host", type=typed(addresses.parse_host), metavar="HOST", help="for the page (default: loopback)")
    add("--log-format", choices=["text", "json"], default="text", help="of the log on stderr (default: text)")
    add("--version", action="version", version=f"meshkit {__version__}")
    return parser


def _serve(arguments: argparse.Namespace) -> int:
    names = ("max_message_size", "liveness_timeout", "token_file", "auth", "tls_cert", "tls_key", "report_dir")
    given = Settings.load({name: getattr(arguments, name) for name in names})
    page = None
    if arguments.http_port is not None:
        page = Address(arguments.http_host or addresses.loopback_host(), arguments.http_port)
    secret = secret_of(given)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    _start_log(arguments.log_format)
    with grpc_setup.quiet_grpc():
        from meshkit.master.listening import MasterConfig
        from meshkit.master.server import Server

    config = MasterConfig(
        arguments.host or addresses.loopback_host(),
        arguments.port,
        given.max_message_size,
        given.liveness_timeout,
        secret.key,
        tls_cert=given.tls_cert,
        tls_key=given.tls_key,
        report_dir=given.report_dir,
        **_given_flags(arguments, "state_dir", "store_quota", "max_jobs", "max_connections"),
    )
    asyncio.run(_run(Server(config), page, stopping))
    return 0


def _start_log(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if log_format == "json" else logging.Formatter("%(asctime)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def _given_flags(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns those of the named flags that the user has given. The others keep the server's defaults."""
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name)}


async def _run(server: Server, page: Address | None, stopping: threading.Event) -> None:
    """Runs the server, and the status page if it has an address, until `stopping` is set."""
    async with contextlib.AsyncExitStack() as services:
        page_line = ""
        if page:
            try:
                from meshkit.master.services import web
            except ImportError as error:
                raise ConfigError(f"--http-port needs {error.name}: install meshkit with its [service] extra") from None
            runner, url = await web.serve(server, page)
            services.push_async_callback(runner.cleanup)
            page_line = f"\nstatus page on {url}"

        def announce(address: Address) -> None:
            sys.stdout.write(f"listening on {address}{page_line}\n")
            sys.stdout.flush()

        await server.run(announce, stopping.is_set, _add_health_service)


def _add_health_service(server: Any) -> None:
    """Adds gRPC's standard health service, if the `service` extra is installed. It always reports health."""
    with contextlib.suppress(ImportError):
        from grpc_health.v1 import health, health_pb2_grpc

        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)


def main() -> int:
    arguments = _parser().parse_args()
    return exit_code_of("meshkit-master", lambda: _serve(arguments))
