"""`meshkit-master`."""

from __future__ import annotations

import argparse
import asyncio
import logging
import signal
import threading

from meshkit import addresses, protocol, settings
from meshkit.addresses import Address
from meshkit.cli.arguments import exit_code_of, token_in_file, typed
from meshkit.errors import ConfigError
from meshkit.settings import Settings
from meshkit.version import __version__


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
        type=typed(lambda text: addresses.parse_port(text, lowest=0)),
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
        type=typed(token_in_file),
        dest="token",
        metavar="FILE",
        help="ranks must show its content",
    )
    access.add_argument("--no-auth", action="store_true", help="let in whoever can reach the port")
    add("--tls-cert", type=typed(settings.readable_file), metavar="FILE", help="PEM certificate chain")
    add("--tls-key", type=typed(settings.readable_file), metavar="FILE", help="PEM private key")
    add("--state-dir", metavar="DIR", help="keep the stores' keys here, across restarts (default: in memory)")
    add(
        "--store-quota",
        type=typed(settings.size(1024, 900 << 20)),
        metavar="SIZE",
        help="for one store (default: 256MiB)",
    )
    add("--max-jobs", type=typed(settings.integer(1, 1 << 20)), metavar="N", help="at a time (default: 4096)")
    add("--version", action="version", version=f"meshkit {__version__}")
    return parser


def _serve(arguments: argparse.Namespace) -> int:
    names = ("max_message_size", "liveness_timeout", "token", "tls_cert", "tls_key")
    given = Settings.load({name: getattr(arguments, name) for name in names})
    host = arguments.host or addresses.loopback_host()
    if not (addresses.is_loopback(host) or given.token or arguments.no_auth):
        raise ConfigError(
            f"anyone who can reach {host} could join or disturb a job. "
            "Give --token-file FILE, or --no-auth if the network is trusted"
        )
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    with protocol.quiet_grpc():
        from meshkit.master.server import Config, Server

    config = Config(
        host,
        arguments.port,
        given.max_message_size,
        given.liveness_timeout,
        token=None if arguments.no_auth else given.token,
        tls_cert=given.tls_cert,
        tls_key=given.tls_key,
        **{name: value for name in ("state_dir", "store_quota", "max_jobs") if (value := getattr(arguments, name))},
    )

    def announce(address: Address) -> None:
        print(f"listening on {address}", flush=True)

    asyncio.run(Server(config).run(announce, stopping.is_set))
    return 0


def main() -> int:
    arguments = _parser().parse_args()
    return exit_code_of("meshkit-master", lambda: _serve(arguments))
