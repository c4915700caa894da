"""Finds the master. Where nobody else runs one, a rank starts it, and starts it again if it dies."""

from __future__ import annotations

import contextlib
import functools
import json
import secrets
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshkit import addresses
from meshkit.addresses import Address, Endpoint, Locator
from meshkit.errors import ConfigError
from meshkit.launch.channels import Channel, TorchStore, channel_of
from meshkit.launch.embedded import CannotListenError, start_master
from meshkit.launch.identity import has_identity, identity_of
from meshkit.launch.launch import Launch
from meshkit.settings import Settings

# Below the ports that systems hand out by themselves, and below torch's favourites.
DERIVED_PORTS = range(10000, 29000)
_NEIGHBOURHOOD = 64
_RANK_0_STARTS_IT = (
    "Rank 0 starts the master there as it joins, on a port other than MASTER_PORT: "
    "check that rank 0 runs, and on that host, or set MESHKIT_MASTER to a `meshkit-master`"
)
_FIRST_THERE_STARTS_IT = (
    "That host's first rank starts the master as it joins: check that it runs. "
    "Or start `meshkit-master`, and set MESHKIT_MASTER"
)


def derived_port(torch_port: int | None, name: str = "") -> int:
    """Different for nearly any two launches, and never next to the port that torch needs."""
    index = ((torch_port or 0) * 7919 + zlib.crc32(name.encode())) % len(DERIVED_PORTS)
    if torch_port and abs(DERIVED_PORTS[index] - torch_port) <= _NEIGHBOURHOOD:
        index = (index + len(DERIVED_PORTS) // 2) % len(DERIVED_PORTS)
    return DERIVED_PORTS[index]


class Directions(NamedTuple):
    """How a process finds its master, and the identity of its launch."""

    locate: Locator
    launch: str


@contextlib.contextmanager
def locating(settings: Settings, launch: Launch, store: Any | None = None, early: bool = False) -> Iterator[Directions]:
    """Spans the join, and the locator outlives it. `store` is a torch store that all ranks share, if there is one.

    `early` says that other ranks may not have set up torch.distributed yet, even if this one has.
    """
    address = settings.master or launch.served_at
    channel: Channel | None = None
    if address is None or has_identity(launch):
        channel = TorchStore(store) if store else channel_of(launch, early)
    identity = identity_of(launch, settings, channel)
    # To keep the channel would keep its server up, where the script's next process group would meet it.
    if address:
        del channel
        yield Directions(addresses.served_at(address, settings.token, settings.tls), identity)
    elif channel:
        published = _Published(settings, launch, channel)
        try:
            yield Directions(published, identity)
        finally:
            published.channel = None
    else:
        yield Directions(_Agreed(settings, launch, launch.embedded_at or _derived_address(settings, launch)), identity)


def _derived_address(settings: Settings, launch: Launch) -> Address:
    host = addresses.loopback_host() if launch.one_host else launch.host
    if host is None:
        raise ConfigError(
            f"this is rank {launch.rank} of {launch.world_size} ({launch.origin}), but nothing says where rank 0 is. "
            "Set MASTER_ADDR and MASTER_PORT, or start `meshkit-master` and set MESHKIT_MASTER"
        )
    if not (launch.identity or launch.torch_port or settings.job):
        raise ConfigError("MASTER_PORT is not set, and nothing else tells this job from another. Set it to a free port")
    name = settings.job or ("" if launch.torch_port else launch.job)
    return Address(host, derived_port(launch.torch_port, name))


class _Host:
    """Where and how an embedded master listens."""

    def __init__(self, settings: Settings, launch: Launch, name: str | None, starts_it: bool) -> None:
        self._settings, self._launch = settings, launch
        self.local = launch.one_host or (name is not None and addresses.is_loopback(name))
        self.tls = settings.tls and not self.local
        self.listen_on = addresses.wildcard_host()
        if self.local:
            self.listen_on = (
                name if name and addresses.as_ip(name) and addresses.is_loopback(name) else addresses.loopback_host()
            )
        if self.tls and starts_it and not settings.tls_cert:
            raise ConfigError(f"rank {launch.rank} starts the master, which needs tls_cert and tls_key to use TLS")

    def port_advice(self, port: int, alternative: str) -> str:
        if self.local:
            return ""
        return f"Open port {port} in any firewall, and publish it if the master is in a container. Or {alternative}"

    def start_if_free(self, port: int, token: str | None) -> int | None:
        """Whatever holds the port is dialled instead. It may be this job's master; if not, dialling says so."""
        address = Address(self.listen_on, port)
        with contextlib.suppress(CannotListenError):
            if addresses.is_free(address):
                return start_master(address, token, self._launch.job, self.tls, self._settings)
        return None

    def stand_in(self, port: int, token: str | None) -> bool:
        """For a rank other than the one that started the first master."""
        return bool(self._settings.tls_cert or not self.tls) and self.start_if_free(port, token) is not None


class _Agreed:
    """Every rank works out the same address."""

    def __init__(self, settings: Settings, launch: Launch, address: Address) -> None:
        self._host = _Host(settings, launch, address.host, launch.starts_master)
        self._starts_it = launch.starts_master
        # The host that the user has named need not be rank 0's.
        can_serve = settings.tls_cert or not self._host.tls
        self._may_start_it = launch.on_host is None and launch.local_rank == 0 and can_serve and not self._host.local
        dial = Address(self._host.listen_on, address.port) if self._host.local else address
        cure = launch.caveat or (_RANK_0_STARTS_IT if launch.on_host is None else _FIRST_THERE_STARTS_IT)
        # A host's own name need not resolve on it.
        own = [Address(addresses.loopback_host(), address.port)] if launch.on_host and not self._host.local else []
        stand_in = functools.partial(self._host.stand_in, address.port, settings.token)
        advice = self._host.port_advice(address.port, "set MESHKIT_MASTER to a `meshkit-master` on an open port")
        self._endpoint = Endpoint((dial, *own), settings.token, self._host.tls, cure, False, stand_in, advice)

    def __call__(self, *, retry: bool, formed: bool) -> Endpoint:
        address = self._endpoint.addresses[0]
        if self._starts_it or (self._may_start_it and addresses.is_this_host(address.host)):
            self._host.start_if_free(address.port, self._endpoint.token)
        return self._endpoint


class _Published:
    """Rank 0 picks a port and a token, and puts them in the launch's channel.

    Keys outlive restarts, so what is there may be an earlier attempt's. Rank 0 therefore reuses that master
    if it still answers, and the others read the key again on every retry.
    """

    def __init__(self, settings: Settings, launch: Launch, channel: Channel) -> None:
        self._settings, self._key = settings, f"meshkit/master/{launch.job}"
        self.channel: Channel | None = channel
        self._name = launch.host or channel.host
        self._host = _Host(settings, launch, self._name, launch.rank == 0)
        self._is_host = launch.rank == 0
        self._record: dict[str, Any] | None = None
        self._published = False

    def __call__(self, *, retry: bool, formed: bool) -> Endpoint | None:
        if self._is_host and self._record and (formed or self._published):
            self._host.start_if_free(self._record["port"], self._settings.token or self._record["token"])
        elif not formed and (channel := self.channel):
            if published := channel.get(self._key):
                self._record = json.loads(published)
            if self._is_host and (retry or self._record is None):
                self._publish(channel)
        if self._record is None:
            return None
        found = tuple(Address(host, self._record["port"]) for host in self._record["hosts"])
        token = self._settings.token or self._record["token"]
        stand_in = functools.partial(self._host.stand_in, self._record["port"], token)
        advice = self._host.port_advice(self._record["port"], "set MESHKIT_PORT_RANGE to some open ports")
        return Endpoint(found, token, self._host.tls, _RANK_0_STARTS_IT, not self._published, stand_in, advice)

    def _publish(self, channel: Channel) -> None:
        token = self._settings.token or secrets.token_urlsafe(24)
        ports = [0] if self._host.local else self._settings.port_range or [0]
        port = next(filter(None, (self._host.start_if_free(port, token) for port in ports)), None)
        if port is None:
            raise ConfigError("the embedded master finds no free port. Widen port_range")
        hosts = [self._host.listen_on]
        if not self._host.local:
            # A certificate is for the name. Without one, real addresses serve where the name does not resolve.
            own = [] if self._host.tls and self._name else addresses.own_addresses(self._settings.interface)
            hosts = [*filter(None, [self._name]), *own] or [addresses.loopback_host()]
        # The user's own token is not for the store, which anyone on the network can read.
        self._record = {"hosts": hosts, "port": port, "token": None if self._settings.token else token}
        channel.set(self._key, json.dumps(self._record))
        self._published = True
