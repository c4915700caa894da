"""One gRPC connection to the master, and the diagnosis when there is none to be had."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import ssl
import stat
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshkit import addresses, protocol
from meshkit.access.tokens import Secret
from meshkit.addresses import Address, Endpoint
from meshkit.client.authentication import Authentication
from meshkit.client.failover import ProbeResult
from meshkit.errors import ConfigError, JoinError
from meshkit.process import grpc_setup
from meshkit.settings import Settings
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__

with grpc_setup.quiet_grpc():
    import grpc

_CONNECT_TIMEOUT = 1.2
_ANSWER_TIMEOUT = 4.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS_FRAME = 4

_environment_lock = threading.Lock()


class UnreachableError(Exception):
    """No master answered, but one may yet."""


class SilentListenerError(UnreachableError):
    """Something accepts connections and says nothing: a frozen master, or no master at all."""


class _VacantError(UnreachableError):
    """The host answers, and nothing listens on the port."""


class MasterConnection:
    """Raises JoinError if what listens there is certainly of no use, and UnreachableError otherwise."""

    def __init__(self, endpoint: Endpoint, settings: Settings, secret: Secret) -> None:
        options = [
            *grpc_setup.grpc_options(settings.max_message_size, settings.liveness_timeout),
            # Shared connections would tie one group's fate, and backoff, to another's.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
        ]
        self.endpoint, self.secret = endpoint, secret
        self.own_host: str | None = None
        if settings.use_proxy:
            self.address = endpoint.addresses[0]
            self.dialled = Address(*self.address)
        else:
            options += [("grpc.enable_http_proxy", 0), ("grpc.address_http_proxy_enabled_addresses", "")]
            self.address, self.dialled, self.own_host = _find_listener(endpoint, settings)
            options.append(("grpc.default_authority", str(Address(*self.address))))
        # Naming the scheme keeps a host called "unix" a host, and an address away from gRPC's resolver.
        scheme = "dns:///" if settings.use_proxy else "ipv6:" if ":" in self.dialled.host else "ipv4:"
        target = scheme + str(self.dialled).replace("%", "%25")
        with _environment_lock, grpc_setup.quiet_grpc():
            if endpoint.tls:
                trusted = Path(_trusted_file(settings)).read_bytes()
                self.grpc = grpc.secure_channel(target, grpc.ssl_channel_credentials(trusted), options)
            else:
                self.grpc = grpc.insecure_channel(target, options)

    def explain(self, error: grpc.RpcError) -> Exception:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return JoinError(
                f"what listens on {self.address} wants a password to be sent, which meshkit {__version__} never does. "
                "If it is a master of an earlier release, upgrade it"
            )
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return _not_meshkit(self.address, "it is some other gRPC or HTTP/2 service")
        return UnreachableError(f"the connection to {self.address} failed: {printable(str(error.details()), 300)}")

    def ask(
        self, opening: pb.FromRank, rest: Iterable[pb.FromRank] = (), timeout: float | None = None
    ) -> list[pb.ToRank]:
        """One question and its whole answer, on a stream of their own."""
        try:
            answer = list(_Call(self, opening, iter(rest), timeout).incoming())
        except ValueError:  # another thread has just closed the channel
            raise UnreachableError(f"the connection to {self.address} failed") from None
        if answer and answer[-1].HasField("refusal"):
            raise JoinError(printable(answer[-1].refusal.reason, 4000))
        return answer

    def call_store(self, request: pb.StoreRequest, message_limit: int) -> pb.StoreReply:
        parts = (pb.FromRank(chunk=chunk) for chunk in protocol.chunks(request.SerializeToString(), message_limit))
        return pb.StoreReply.FromString(b"".join(part.chunk for part in self.ask(next(parts), parts)))

    def release_in_child(self) -> None:
        """Swaps a forked child's copy of the connection for /dev/null. gRPC does not tell which socket it is."""
        wanted = (addresses.as_ip(self.dialled.host), self.dialled.port)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd" if os.path.isdir("/proc/self") else "/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and _peer_of(descriptor) == wanted:
                    os.dup2(nowhere, descriptor, inheritable=False)
        os.close(nowhere)


class _Call:
    """One gRPC call, from the proofs to its end."""

    def __init__(
        self, connection: MasterConnection, opening: pb.FromRank, rest: Iterator[pb.FromRank], timeout: float | None
    ) -> None:
        self._connection = connection
        self._authentication = Authentication(connection.secret, connection.endpoint, connection.address, opening)
        # gRPC's thread waits here for the reader to have checked the master. None if that has failed.
        self._response: queue.SimpleQueue[pb.FromRank | None] = queue.SimpleQueue()
        attend = connection.grpc.stream_stream(
            f"/{protocol.SERVICE}/Attend", pb.FromRank.SerializeToString, pb.ToRank.FromString
        )
        self.grpc = attend(self._outgoing(rest), timeout)

    def incoming(self) -> Iterator[pb.ToRank]:
        try:
            first = next(self.grpc, None)
            if first is None:
                raise UnreachableError(f"the master at {self._connection.address} has stopped")
            self._response.put(self._authentication.respond(first))
            if first.auth_challenge.HasField("greeting"):
                yield pb.ToRank(greeting=first.auth_challenge.greeting)
            for message in self.grpc:
                if message.HasField("formed"):
                    self._authentication.unmask(message.formed)
                yield message
        except grpc.RpcError as error:
            raise self._connection.explain(error) from None
        finally:
            self.abandon()

    def abandon(self) -> None:
        self._response.put(None)

    def _outgoing(self, rest: Iterator[pb.FromRank]) -> Iterator[pb.FromRank]:
        yield self._authentication.request()
        if response := self._response.get():
            yield response
            yield from rest


def _peer_of(descriptor: int) -> object:
    # Given the non-blocking type, Python leaves the mode alone, which the parent's copy shares.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    connection = socket.socket(socket.AF_INET6, kind, 0, descriptor)
    try:
        peer = connection.getpeername()
    finally:
        connection.detach()
    return (addresses.as_ip(str(peer[0])), peer[1]) if isinstance(peer, tuple) else None


class MasterStream:
    """The stream on which a rank attends the master. Any thread may send."""

    def __init__(self, connection: MasterConnection, settings: Settings, opening: pb.FromRank) -> None:
        self.connection = connection
        self.ended = threading.Event()
        # True if the master ended the stream in good order, having read all that was sent.
        self.acknowledged = False
        self._heartbeat_interval = settings.liveness_timeout / 8
        self._outbox: queue.SimpleQueue[pb.FromRank | None] = queue.SimpleQueue()
        self._call = _Call(connection, opening, self._outgoing(), None)

    def send(self, message: pb.FromRank) -> None:
        self._outbox.put(message)

    def finish(self) -> None:
        self._outbox.put(None)

    def cancel(self) -> None:
        self._call.grpc.cancel()

    def runs_through_a_proxy(self) -> bool:
        """Once a message has come. A master adds no header to its answer, and proxies add `server`, `date` or `via`."""
        return any(name in ("server", "date", "via") for name, _ in self._call.grpc.initial_metadata() or ())

    def incoming(self) -> Iterator[pb.ToRank]:
        yield from self._call.incoming()
        self.acknowledged = True

    def close(self) -> None:
        self._call.abandon()
        self.finish()
        self.ended.set()
        self.connection.grpc.close()

    def _outgoing(self) -> Iterator[pb.FromRank]:
        while True:
            try:
                message = self._outbox.get(timeout=self._heartbeat_interval)
            except queue.Empty:
                message = pb.FromRank(heartbeat=pb.Nothing())
            if message is None:
                return
            yield message


def _trusted_file(settings: Settings) -> str:
    trusted = settings.tls_ca or settings.tls_cert or ssl.get_default_verify_paths().cafile
    if trusted is None:
        raise ConfigError(f"{settings.master} needs TLS, and this system trusts no authority. Set MESHKIT_TLS_CA")
    return trusted


def _not_meshkit(address: Address, why: str) -> JoinError:
    return JoinError(
        f"what listens on {address} is not a meshkit master: {why}. "
        "Free that port, or choose another with MESHKIT_MASTER or MASTER_PORT"
    )


def sight(endpoint: Endpoint, settings: Settings) -> ProbeResult:
    """A brief look for a master. One that is frozen counts as silent."""
    try:
        if not settings.use_proxy:
            _find_listener(endpoint, settings, _CONNECT_TIMEOUT)
    except (UnreachableError, JoinError) as error:
        return ProbeResult.VACANT if isinstance(error, _VacantError) else ProbeResult.SILENT
    return ProbeResult.MASTER


def _find_listener(
    endpoint: Endpoint, settings: Settings, patience: float = _ANSWER_TIMEOUT
) -> tuple[Address, Address, str]:
    """The first address with an HTTP/2 server: as named, as resolved, and the own address that reaches it."""
    failures: list[Exception] = []
    for address in endpoint.addresses:
        try:
            resolved = addresses.resolve(address)
        except (OSError, UnicodeError) as error:
            failures.append(UnreachableError(f"the name {address.host} does not resolve ({error})"))
            continue
        for target in resolved:
            try:
                return address, target, _sniff(address, target, endpoint, settings, patience)
            except (UnreachableError, JoinError) as failure:
                failures.append(failure)
    # Whatever answered says more than what did not.
    raise min(failures, key=lambda failure: type(failure) in (UnreachableError, _VacantError))


def _sniff(address: Address, target: Address, endpoint: Endpoint, settings: Settings, patience: float) -> str:
    """gRPC reports every failure to connect alike, and backs off. A plain socket tells them apart, at once."""
    try:
        connection = socket.create_connection(target, _CONNECT_TIMEOUT)
    except ConnectionRefusedError:
        blocked = (
            endpoint.port_advice and f". If the master does run there, its port is blocked. {endpoint.port_advice}"
        )
        raise _VacantError(f"nothing is listening on {address}. {endpoint.hint}{blocked}") from None
    except OSError as error:
        blocked = endpoint.port_advice and f": its host is down, or its port is filtered. {endpoint.port_advice}"
        raise UnreachableError(f"{address} cannot be reached ({error}){blocked}") from None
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
        raise SilentListenerError(str(_not_meshkit(address, why))) from None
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
    if answer[0] != 0 or answer[3:4] not in (b"", bytes([_SETTINGS_FRAME])):
        raise _not_meshkit(address, f"it answered {printable(answer.decode('latin-1').splitlines()[0], 40)!r}")
    return own_host


def _tls_context(settings: Settings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    try:
        context.load_verify_locations(_trusted_file(settings))
    except ssl.SSLError:
        raise ConfigError(f"{_trusted_file(settings)} holds no PEM certificate: check tls_ca") from None
    return context
