"""A master's configuration, and how it opens its port."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from pathlib import Path

import grpc

from meshkit import addresses
from meshkit.addresses import Address
from meshkit.errors import ConfigError
from meshkit.master.state_machine import DEFAULT_MAX_JOBS
from meshkit.process import grpc_setup

DEFAULT_STORE_QUOTA = 256 << 20
_MOST_PENDING_STREAMS = 1 << 20


@dataclasses.dataclass(frozen=True)
class MasterConfig:
    """All that a master is told when it starts."""

    host: str
    port: int
    max_message_size: int
    liveness_timeout: float
    # Empty to let in whoever can reach the port.
    secret: str = dataclasses.field(repr=False)
    # For an embedded master: what else admits the ranks of its launch, and the job and the launch that it serves.
    ticket: str = dataclasses.field(default="", repr=False)
    only_job: str | None = None
    only_launch: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    state_dir: str | None = None
    report_dir: str | None = None
    store_quota: int = DEFAULT_STORE_QUOTA
    max_jobs: int = DEFAULT_MAX_JOBS
    max_connections: int = 65536
    # An embedded master has no stores, and so also runs on a Python that was built without SQLite.
    has_stores: bool = True


def server_options(config: MasterConfig) -> list[tuple[str, int | str]]:
    return [
        *grpc_setup.grpc_options(config.max_message_size, config.liveness_timeout),
        # By default a second server shares the port in silence, and gets half the ranks.
        ("grpc.so_reuseport", 0),
        # A connection with no call on it is nobody's.
        ("grpc.max_connection_idle_ms", 60_000),
        # Ranks choose their own ping interval.
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.server.max_pending_requests", _MOST_PENDING_STREAMS),
        ("grpc.server.max_pending_requests_hard_limit", _MOST_PENDING_STREAMS),
    ]


def bind(server: grpc.aio.Server, config: MasterConfig) -> int:
    """Binds every address of the configured host that is this machine's, and returns the port."""
    wanted = Address(config.host, config.port)
    try:
        hosts = [address.host for address in addresses.resolve(wanted)]
    except OSError as error:
        raise ConfigError(f"cannot listen on {wanted}: the name does not resolve ({error})") from None
    hosts = [host for host in hosts if addresses.can_bind(host)]
    if not hosts:
        raise ConfigError(
            f"cannot listen on {wanted}: that is not an address of this machine. "
            "Listen on 0.0.0.0, and give the name to the ranks alone"
        )
    port = config.port
    for host in hosts:
        port = _bind_one(server, Address(host, port), config)
    return port


def _bind_one(server: grpc.aio.Server, target: Address, config: MasterConfig) -> int:
    try:
        # gRPC does not say why a bind fails, and is content with one family of a wildcard.
        addresses.try_bind(target)
        if config.tls_cert and config.tls_key:
            pair = (Path(config.tls_key).read_bytes(), Path(config.tls_cert).read_bytes())
            return server.add_secure_port(str(target), grpc.ssl_server_credentials([pair]))
        return server.add_insecure_port(str(target))
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {target}: {error.strerror}. Stop what holds the port, or choose another"
        ) from None
    except RuntimeError:
        cause = "the port was just taken" + (", or the TLS files are no pair" if config.tls_cert else "")
        raise ConfigError(f"cannot listen on {target}: {cause}") from None


def raise_descriptor_limit() -> None:
    """Raises the soft limit on open files to the hard one. Each rank costs one, and the usual limit is 1,024."""
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
