"""Host names, IP addresses and ports."""

from __future__ import annotations

import dataclasses
import fnmatch
import ipaddress
import re
import socket
from collections.abc import Callable
from typing import NamedTuple, Protocol

DEFAULT_PORT = 29870
_SECURE_SCHEMES = ("https", "grpcs", "tls", "ssl")


class Address(NamedTuple):
    """A host, by name or by IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class SecureAddress(Address):
    """An address that was written with a scheme that promises TLS. Its text keeps that promise."""

    def __str__(self) -> str:
        return f"grpcs://{Address(*self)}"


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Where and how to dial the master, with the hints for a user if that fails."""

    addresses: tuple[Address, ...]
    tls: bool
    # What to tell a user when nothing listens there.
    hint: str
    # It may be left over from an earlier attempt, so that no answer from it is final.
    provisional: bool = False
    # For an embedded master: starts one on this host, with the same port and ticket. Returns whether one listens.
    start_here: Callable[[], bool] | None = None
    # For a master that other hosts dial: what to tell a user when something seems to block its port.
    port_advice: str = ""
    # Admits this launch's ranks to its embedded master, on hosts that do not share its secret.
    ticket: str = dataclasses.field(default="", repr=False)


class Locator(Protocol):
    """A function that finds the master."""

    def __call__(self, *, retry: bool, formed: bool) -> Endpoint | None:
        """Returns where to dial, or None if that is not known yet. It may start a master.

        It is called before each dial. `retry` says that the last one failed, and `formed` that the job has formed.
        """


def served_at(address: Address, tls: bool) -> Locator:
    """Returns the locator for a master that somebody else runs at a fixed address."""
    host = "" if is_loopback(address.host) else " --host 0.0.0.0"
    hint = f"Start a master there with: meshkit-master{host} --port {address.port}"
    advice = f"Open port {address.port} in any firewall, and publish it if the master is in a container"
    endpoint = Endpoint((address,), tls, hint, port_advice="" if is_loopback(address.host) else advice)
    return lambda *, retry, formed: endpoint


def parse_port(text: str, lowest: int = 1) -> int:
    if not text.strip().isdecimal() or not lowest <= int(text) <= 65535:
        raise ValueError(f"expected a port from {lowest} to 65535")
    return int(text)


def parse_host(text: str) -> str:
    host = text.strip().removeprefix("[").removesuffix("]")
    if not (as_ip(host) or re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", host)):
        raise ValueError("expected a host name or an IP address")
    return host


def parse_address(text: str) -> Address:
    """Reads `host`, `host:1`, `tcp://host:1/`, `[::1]:1` and a bare IPv6 address."""
    scheme = re.match(r"(\w+):/{2,3}", text)
    kind = SecureAddress if scheme and scheme[1].lower() in _SECURE_SCHEMES else Address
    text = text[scheme.end() if scheme else 0 :].rstrip("/")
    host, colon, port = text.rpartition(":")
    if not host and port.isdecimal():
        raise ValueError(f"that is only a port, and the host is missing. Write HOST:{port}, such as localhost:{port}")
    if not colon or as_ip(text.strip("[]")):
        return kind(parse_host(text), DEFAULT_PORT)
    return kind(parse_host(host), parse_port(port))


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Returns the IP address that `host` spells, or None for a name. An IPv4 address inside IPv6 is unwrapped."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def is_loopback(host: str) -> bool:
    """Whether `host` means this machine wherever it is read. A name that merely resolves so does not."""
    ip = as_ip(host)
    return ip.is_loopback if ip else host.lower() == "localhost"


def resolve(address: Address) -> list[Address]:
    """Returns the IP addresses of a host, as the system's resolver gives them now."""
    if as_ip(address.host):
        return [Address(*address)]
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(Address(str(entry[4][0]), address.port) for entry in found))


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def try_bind(address: Address) -> None:
    """Binds a socket to the address and closes it again, to raise the OSError that a server would get."""
    with socket.socket(family_of(address.host)) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if address.host == "::":
            trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        trial.bind(address)


def is_free(address: Address) -> bool:
    try:
        try_bind(address)
    except OSError:
        return False
    return True


def can_bind(host: str) -> bool:
    return is_free(Address(host, 0))


def own_addresses(interface: str | None = None) -> list[str]:
    """Returns the addresses at which other hosts may reach this one, without asking any resolver.

    `interface` narrows them to a comma-separated list of name patterns, addresses and networks.
    """
    import ifaddr

    found = []
    for adapter in ifaddr.get_adapters():
        for entry in adapter.ips:
            ip = ipaddress.ip_address(entry.ip if isinstance(entry.ip, str) else entry.ip[0])
            if interface is None:
                wanted = not ip.is_loopback
            else:
                wanted = any(_selects(part.strip(), adapter.nice_name, ip) for part in interface.split(","))
            if wanted and not (ip.version == 6 and ip.is_link_local):
                found.append(str(ip))
    return list(dict.fromkeys(found))


def is_this_host(host: str) -> bool:
    try:
        return host == socket.gethostname() or any(found.host in own_addresses() for found in resolve(Address(host, 0)))
    except (OSError, UnicodeError):
        return False


def _selects(pattern: str, name: str, ip: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    try:
        return ip in ipaddress.ip_network(pattern, strict=False)
    except ValueError:
        return fnmatch.fnmatchcase(name, pattern)


def loopback_host() -> str:
    return "127.0.0.1" if can_bind("127.0.0.1") else "::1"


def wildcard_host() -> str:
    """Returns the address that stands for every interface, of both families where IPv6 exists."""
    return "::" if socket.has_dualstack_ipv6() and can_bind("::1") else "0.0.0.0"
