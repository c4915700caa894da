"""Tries the master's port with a plain socket before gRPC dials it, to tell the user what is wrong there.

gRPC reports every failure to connect alike, and then backs off. Users must be told apart a name that does not resolve,
a closed port, a filtered one, another kind of server, a frozen master and a certificate that is not trusted. Neither
gRPC nor the standard library has a call for that. So this module sends the fixed bytes with which every HTTP/2 client
begins (RFC 9113, section 3.4), and looks whether the answer begins as a SETTINGS frame does. It reads nothing else.
"""

from __future__ import annotations

import enum
import socket
import ssl
from typing import NamedTuple

from meshkit import addresses
from meshkit.addresses import Address, Endpoint
from meshkit.errors import ConfigError, JoinError
from meshkit.settings import Settings
from meshkit.text import printable

_CONNECT_TIMEOUT = 1.2
_ANSWER_TIMEOUT = 4.0
_SETTINGS_FRAME = 4
# The preface, and a SETTINGS frame without settings.
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, _SETTINGS_FRAME, 0, 0, 0, 0, 0])


class UnreachableError(Exception):
    """Raised when no master has answered, although one may yet."""


class SilentListenerError(UnreachableError):
    """Raised when something accepts connections and says nothing: a frozen master, or no master at all."""


class _NothingListensError(UnreachableError):
    """Raised when the host answers, and nothing listens on the port."""


class ProbeResult(enum.Enum):
    """What is at an address where a master may be. The most informative result has the lowest value."""

    MASTER = enum.auto()
    # The host lives, and nothing listens on the port.
    VACANT = enum.auto()
    SILENT = enum.auto()


class ReachedServer(NamedTuple):
    """An address at which an HTTP/2 server has answered."""

    named: Address
    resolved: Address
    # The IP address of this host from which it was reached.
    own_host: str


def trusted_file(settings: Settings) -> str:
    """Returns the path of the certificates by which the master's is checked."""
    trusted = settings.tls_ca or settings.tls_cert or ssl.get_default_verify_paths().cafile
    if trusted is None:
        raise ConfigError(f"{settings.master} needs TLS, and this system trusts no authority. Set MESHKIT_TLS_CA")
    return trusted


def not_a_master(address: Address, why: str) -> JoinError:
    return JoinError(
        f"what listens on {address} is not a meshkit master: {why}. "
        "Free that port, or choose another with MESHKIT_MASTER or MASTER_PORT"
    )


def probe_master(endpoint: Endpoint, settings: Settings) -> ProbeResult:
    """Looks briefly for a master. One that is frozen counts as silent."""
    if settings.use_proxy:  # only gRPC can go through it
        return ProbeResult.MASTER
    try:
        find_server(endpoint, settings, _CONNECT_TIMEOUT)
    except _NothingListensError:
        return ProbeResult.VACANT
    except (UnreachableError, JoinError):
        return ProbeResult.SILENT
    return ProbeResult.MASTER


def find_server(endpoint: Endpoint, settings: Settings, patience: float = _ANSWER_TIMEOUT) -> ReachedServer:
    """Returns the first of the endpoint's addresses that has an HTTP/2 server.

    Raises JoinError if what listens there is certainly of no use, and UnreachableError otherwise.
    """
    failures: list[Exception] = []
    for address in endpoint.addresses:
        try:
            resolved = addresses.resolve(address)
        except (OSError, UnicodeError) as error:
            failures.append(UnreachableError(f"the name {address.host} does not resolve ({error})"))
            continue
        for target in resolved:
            try:
                return ReachedServer(address, target, _try_address(address, target, endpoint, settings, patience))
            except (UnreachableError, JoinError) as failure:
                failures.append(failure)
    # Whatever answered says more than what did not.
    raise min(failures, key=lambda failure: type(failure) in (UnreachableError, _NothingListensError))


def _connect(address: Address, target: Address, endpoint: Endpoint) -> socket.socket:
    try:
        return socket.create_connection(target, _CONNECT_TIMEOUT)
    except ConnectionRefusedError:
        text = f"nothing is listening on {address}. {endpoint.hint}"
        if endpoint.port_advice:
            text += f". If the master does run there, its port is blocked. {endpoint.port_advice}"
        raise _NothingListensError(text) from None
    except OSError as error:
        text = f"{address} cannot be reached ({error})"
        if endpoint.port_advice:
            text += f": its host is down, or its port is filtered. {endpoint.port_advice}"
        raise UnreachableError(text) from None


def _try_address(address: Address, target: Address, endpoint: Endpoint, settings: Settings, patience: float) -> str:
    """Checks that an HTTP/2 server answers at `target`, and returns this host's address on the way there."""
    connection = _connect(address, target, endpoint)
    try:
        own_host = str(connection.getsockname()[0])
        if connection.getsockname() == connection.getpeername():  # TCP can connect a socket to itself
            raise UnreachableError(f"nothing is listening on {address}. {endpoint.hint}")
        connection.settimeout(patience)
        if endpoint.tls:
            connection = _tls_context(settings).wrap_socket(connection, server_hostname=address.host)
        connection.sendall(_HTTP2_PREFACE)
        answer = connection.recv(64)
    except TimeoutError:
        why = "it accepts connections and says nothing"
        if not endpoint.start_here:
            raise SilentListenerError(f"the master at {address} is frozen or busy, or it is no master: {why}") from None
        why += " (unless it is one, and frozen)"
        raise SilentListenerError(str(not_a_master(address, why))) from None
    except ssl.SSLCertVerificationError as error:
        raise JoinError(
            f"the certificate of the master at {address} is not trusted: {error.verify_message}. "
            "Set MESHKIT_TLS_CA to its authority, and dial a name that the certificate lists"
        ) from None
    except (ssl.SSLEOFError, ConnectionError):
        answer = b""
    except ssl.SSLError:
        raise JoinError(
            f"what listens on {address} does not speak TLS. Give the master --tls-cert and --tls-key"
        ) from None
    except OSError as error:
        raise UnreachableError(f"{address} cannot be reached ({error})") from None
    finally:
        connection.close()
    if not answer:  # as a forwarder does while the master behind it is still starting
        raise UnreachableError(
            f"{address} closes the connection without a word. If the master uses TLS, set MESHKIT_TLS_CA"
        )
    # A frame begins with three bytes of length, of which the first is 0 here, and then its type.
    if answer[0] != 0 or answer[3:4] not in (b"", bytes([_SETTINGS_FRAME])):
        raise not_a_master(address, f"it answered {printable(answer.decode('latin-1').splitlines()[0], 40)!r}")
    return own_host


def _tls_context(settings: Settings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    try:
        context.load_verify_locations(trusted_file(settings))
    except ssl.SSLError:
        raise ConfigError(f"{trusted_file(settings)} holds no PEM certificate: check tls_ca") from None
    return context
