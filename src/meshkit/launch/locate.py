"""Finds the master. Where nobody else runs one, a rank starts it, and starts it again if it dies."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import secrets
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshkit import addresses
from meshkit.access import proofs
from meshkit.access.tokens import secret_of
from meshkit.addresses import Address, Endpoint, Locator, SecureAddress
from meshkit.errors import ConfigError
from meshkit.launch.identity import descent_of, has_identity, identity_of
from meshkit.launch.key_value import KeyValueStore, TorchStore, key_value_store_of
from meshkit.launch.launch import Launch
from meshkit.launch.master_process import CannotListenError, start_master
from meshkit.launch.rundir import run_directory
from meshkit.settings import Settings
from meshkit.v1 import master_pb2 as pb

# Below the ports that systems hand out by themselves, and below torch's favourites.
DERIVED_PORTS = range(10000, 29000)
_NEIGHBOURHOOD = 64
_RANK_0_STARTS_IT = (
    "Rank 0 starts the master there as it joins, on a port other than MASTER_PORT: "
    "check that rank 0 runs, and on that host, or set MESHKIT_MASTER to a `meshkit-master`"
)
_HAS_STARTED = "Rank 0 has started a master there, for this join or for an earlier one"
_FIRST_THERE_STARTS_IT = (
    "That host's first rank starts the master as it joins: check that it runs. "
    "Or start `meshkit-master`, and set MESHKIT_MASTER"
)


def derived_port(torch_port: int | None, name: str = "") -> int:
    """Returns the embedded master's port, which follows from MASTER_PORT and the job's name.

    It differs for nearly any two launches, and is never next to the port that torch needs.
    """
    index = ((torch_port or 0) * 7919 + zlib.crc32(name.encode())) % len(DERIVED_PORTS)
    if torch_port and abs(DERIVED_PORTS[index] - torch_port) <= _NEIGHBOURHOOD:
        index = (index + len(DERIVED_PORTS) // 2) % len(DERIVED_PORTS)
    return DERIVED_PORTS[index]


class Discovery(NamedTuple):
    """How a process finds its master, and what tells its launch from others."""

    locate: Locator
    launch: str
    descent: pb.Descent | None


@contextlib.contextmanager
def locating(settings: Settings, launch: Launch, store: Any | None = None, early: bool = False) -> Iterator[Discovery]:
    """Yields how to find the master. The block spans the join, and the locator outlives it.

    `store` is a torch store that all ranks share, if there is one. `early` says that other ranks may not have set up
    torch.distributed yet, even if this one has.
    """
    address = settings.master or launch.served_at
    shared: KeyValueStore | None = None
    if address is None or has_identity(launch):
        shared = TorchStore(store) if store else key_value_store_of(launch, early)
    identity = identity_of(launch, settings, shared)
    descent = None if shared else descent_of(launch)
    # To keep the store would keep its server up, where the script's next process group would meet it.
    if address:
        del shared
        yield Discovery(addresses.served_at(address, settings.tls), identity, descent)
    elif shared:
        locator = _PublishedLocator(settings, launch, identity, shared)
        try:
            yield Discovery(locator, identity, descent)
        finally:
            locator.store = None
    else:
        address = launch.embedded_at or _derived_address(settings, launch)
        yield Discovery(_DerivedLocator(settings, launch, identity, address), identity, descent)


def _derived_address(settings: Settings, launch: Launch) -> Address:
    """Returns the address that every rank works out for the embedded master, or raises ConfigError."""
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


class _MasterStarter:
    """Starts a launch's embedded masters. It knows where and how they listen, and whom they admit."""

    def __init__(self, settings: Settings, launch: Launch, identity: str, name: str | None, starts_it: bool) -> None:
        self._settings = settings
        self._job = launch.job
        self._identity = identity
        self._secret = secret_of(settings)
        # Whether the master serves only this host.
        self.local = launch.one_host or (name is not None and addresses.is_loopback(name))
        self.tls = settings.tls and not self.local
        # Whoever can read a ticket could take a rank's place, so there is one only where the ranks may need it.
        self.needs_ticket = self._secret.is_own and not self.local
        if not self.local:
            self.listen_on = addresses.wildcard_host()
        elif name and addresses.as_ip(name) and addresses.is_loopback(name):
            self.listen_on = name
        else:
            self.listen_on = addresses.loopback_host()
        if self.tls and starts_it and not settings.tls_cert:
            raise ConfigError(f"rank {launch.rank} starts the master, which needs tls_cert and tls_key to use TLS")

    def endpoint(self, found: tuple[Address, ...], ticket: str, hint: str, other_ports: str) -> Endpoint:
        """Returns the endpoint for a master at `found`. `other_ports` tells a user how to move it to an open port."""
        port = found[0].port
        advice = f"Open port {port} in any firewall, and publish it if the master is in a container. Or {other_ports}"
        start_replacement = functools.partial(self._start_replacement, port, ticket)
        return Endpoint(
            found, self.tls, hint, start_here=start_replacement, port_advice="" if self.local else advice, ticket=ticket
        )

    def start_if_free(self, port: int, ticket: str) -> int | None:
        """Starts a master and returns its port, or returns None if the port is taken.

        Whatever holds the port is then dialled instead. It may be this job's master, and if not, dialling says so.
        """
        address = Address(self.listen_on, port)
        # Jobs may share a master if a token or `meshkit run` says that they belong together.
        is_shared = bool(self._secret.key and not self._secret.is_own) or run_directory()
        access = {
            "secret": self._secret.key,
            "ticket": ticket,
            "only_job": None if is_shared and not ticket else self._job,
            "only_launch": self._identity if ticket else None,
        }
        with contextlib.suppress(CannotListenError):
            if addresses.is_free(address):
                return start_master(address, access, self.tls, self._settings)
        return None

    def _start_replacement(self, port: int, ticket: str) -> bool:
        """Starts a master on this host in place of one that is lost. Returns whether it has."""
        if self.tls and not self._settings.tls_cert:
            return False
        return self.start_if_free(port, ticket) is not None


class _DerivedLocator:
    """A locator for ranks that share no store, and each work out the same address.

    They also work out the same ticket, if their launcher has given them a password.
    """

    def __init__(self, settings: Settings, launch: Launch, identity: str, address: Address) -> None:
        if isinstance(address, SecureAddress) and not settings.tls:
            raise ConfigError(f"{address} promises TLS, which an embedded master has only with tls_cert and tls_key")
        starter = _MasterStarter(settings, launch, identity, address.host, launch.starts_master)
        self._starter = starter
        self._starts_it = launch.starts_master
        # The host that the user has named need not be rank 0's.
        can_serve = settings.tls_cert or not starter.tls
        self._may_start_it = launch.on_host is None and launch.local_rank == 0 and can_serve and not starter.local
        dial = Address(starter.listen_on, address.port) if starter.local else address
        hint = launch.caveat or (_RANK_0_STARTS_IT if launch.on_host is None else _FIRST_THERE_STARTS_IT)
        # A host's own name need not resolve on it.
        own = [Address(addresses.loopback_host(), address.port)] if launch.on_host and not starter.local else []
        ticket = proofs.sign(launch.password, "ticket").hex() if launch.password and starter.needs_ticket else ""
        other_ports = "set MESHKIT_MASTER to a `meshkit-master` on an open port"
        self._endpoint = starter.endpoint((dial, *own), ticket, hint, other_ports)

    def __call__(self, *, retry: bool, formed: bool) -> Endpoint:
        address = self._endpoint.addresses[0]
        if self._starts_it or (self._may_start_it and addresses.is_this_host(address.host)):
            self._starter.start_if_free(address.port, self._endpoint.ticket)
        return self._endpoint


class _PublishedLocator:
    """A locator for ranks that share a store. Rank 0 picks a port and a ticket, and publishes them there.

    Anyone on the network may read that store. Its keys outlive restarts, so what is there may be an earlier attempt's.
    Rank 0 therefore reuses that master if it still answers, and the others read the key again on every retry.
    """

    def __init__(self, settings: Settings, launch: Launch, identity: str, store: KeyValueStore) -> None:
        self._settings = settings
        self._key = f"meshkit/master/{launch.job}"
        # None once the join is over.
        self.store: KeyValueStore | None = store
        self._name = launch.host or store.host
        self._starter = _MasterStarter(settings, launch, identity, self._name, launch.rank == 0)
        self._is_rank_0 = launch.rank == 0
        # The master's hosts, port and ticket, as they are in the store.
        self._record: dict[str, Any] | None = None
        self._published = False

    @property
    def _ticket(self) -> str:
        """The published ticket.

        A rank that needs none takes none, or whoever can write to the store could pose as its master.
        """
        return str(self._record["ticket"]) if self._record and self._starter.needs_ticket else ""

    def __call__(self, *, retry: bool, formed: bool) -> Endpoint | None:
        store = self.store
        if self._is_rank_0 and self._record and (formed or self._published):
            self._starter.start_if_free(self._record["port"], self._ticket)
        elif not formed and store:
            if published := store.get(self._key):
                self._record = json.loads(published)
            if self._is_rank_0 and (retry or self._record is None):
                self._publish(store)
        if self._record is None:
            return None
        found = tuple(Address(host, self._record["port"]) for host in self._record["hosts"])
        endpoint = self._starter.endpoint(
            found, self._ticket, _HAS_STARTED, "set MESHKIT_PORT_RANGE to some open ports"
        )
        return dataclasses.replace(endpoint, provisional=not self._published)

    def _publish(self, store: KeyValueStore) -> None:
        """Starts a master on the first free port, and writes to the store where it is."""
        ticket = secrets.token_hex() if self._starter.needs_ticket else ""
        ports = [0] if self._starter.local else self._settings.port_range or [0]
        port = next(filter(None, (self._starter.start_if_free(port, ticket) for port in ports)), None)
        if port is None:
            raise ConfigError("the embedded master finds no free port. Widen port_range")
        hosts = [self._starter.listen_on]
        if not self._starter.local:
            # A certificate is for the name. Without one, real addresses serve where the name does not resolve.
            own = [] if self._starter.tls and self._name else addresses.own_addresses(self._settings.interface)
            hosts = [*filter(None, [self._name]), *own] or [addresses.loopback_host()]
        self._record = {"hosts": hosts, "port": port, "ticket": ticket}
        store.set(self._key, json.dumps(self._record))
        self._published = True
