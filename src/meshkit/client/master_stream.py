"""One gRPC connection to the master, and the streams on it."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import stat
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshkit import addresses, protocol
from meshkit.access.tokens import Secret
from meshkit.addresses import Address, Endpoint
from meshkit.client.authentication import Authentication
from meshkit.client.reachability import UnreachableError, find_server, not_a_master, trusted_file
from meshkit.errors import JoinError
from meshkit.process import grpc_setup
from meshkit.settings import Settings
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__

with grpc_setup.quiet_grpc():
    import grpc

# `quiet_grpc` changes the environment for a moment, and several threads may make channels.
_environment_lock = threading.Lock()


class MasterConnection:
    """A gRPC channel to the master.

    Making one raises JoinError if what listens there is certainly of no use, and UnreachableError if nothing answers.
    """

    def __init__(self, endpoint: Endpoint, settings: Settings, secret: Secret) -> None:
        options = [
            *grpc_setup.grpc_options(settings.max_message_size, settings.liveness_timeout),
            # Shared connections would tie one group's fate, and backoff, to another's.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
        ]
        self.endpoint = endpoint
        self.secret = secret
        # `address` is as the user named it, `dialled` as it was resolved, and `own_host` is this end's IP address.
        self.own_host: str | None = None
        if settings.use_proxy:
            self.address = endpoint.addresses[0]
            self.dialled = Address(*self.address)
        else:
            options += [("grpc.enable_http_proxy", 0), ("grpc.address_http_proxy_enabled_addresses", "")]
            self.address, self.dialled, self.own_host = find_server(endpoint, settings)
            options.append(("grpc.default_authority", str(Address(*self.address))))
        # Naming the scheme keeps a host called "unix" a host, and an address away from gRPC's resolver.
        family = "ipv6:" if ":" in self.dialled.host else "ipv4:"
        scheme = "dns:///" if settings.use_proxy else family
        target = scheme + str(self.dialled).replace("%", "%25")
        with _environment_lock, grpc_setup.quiet_grpc():
            if endpoint.tls:
                trusted = Path(trusted_file(settings)).read_bytes()
                self.grpc = grpc.secure_channel(target, grpc.ssl_channel_credentials(trusted), options)
            else:
                self.grpc = grpc.insecure_channel(target, options)

    def explain(self, error: grpc.RpcError) -> Exception:
        """Returns the exception of meshkit's that stands for one of gRPC's."""
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return JoinError(
                f"what listens on {self.address} wants a password to be sent, which meshkit {__version__} never does. "
                "If it is a master of an earlier release, upgrade it"
            )
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return not_a_master(self.address, "it is some other gRPC or HTTP/2 service")
        return UnreachableError(f"the connection to {self.address} failed: {printable(str(error.details()), 300)}")

    def ask(
        self, opening: pb.FromRank, rest: Iterable[pb.FromRank] = (), timeout: float | None = None
    ) -> list[pb.ToRank]:
        """Sends one request on a stream of its own, and returns the whole answer."""
        try:
            answer = list(_AuthenticatedCall(self, opening, iter(rest), timeout).incoming())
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


class _AuthenticatedCall:
    """One gRPC call, which exchanges the proofs before it sends its opening message and then the `rest`."""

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
        """Frees gRPC's thread, if that still waits for the master to prove itself."""
        self._response.put(None)

    def _outgoing(self, rest: Iterator[pb.FromRank]) -> Iterator[pb.FromRank]:
        yield self._authentication.request()
        if response := self._response.get():
            yield response
            yield from rest


def _peer_of(descriptor: int) -> object:
    """Returns the IP address and port at a socket's other end, without closing the socket."""
    # Given the non-blocking type, Python leaves the mode alone, which the parent's copy shares.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    connection = socket.socket(socket.AF_INET6, kind, 0, descriptor)
    try:
        peer = connection.getpeername()
    finally:
        connection.detach()
    return (addresses.as_ip(str(peer[0])), peer[1]) if isinstance(peer, tuple) else None


class MasterStream:
    """A stream that lasts for as long as its process takes part. Any thread may send, and one reads."""

    def __init__(self, connection: MasterConnection, settings: Settings, opening: pb.FromRank) -> None:
        self.connection = connection
        self.ended = threading.Event()
        # True if the master ended the stream in good order, having read all that was sent.
        self.acknowledged = False
        self._heartbeat_interval = settings.liveness_timeout / 8
        self._outbox: queue.SimpleQueue[pb.FromRank | None] = queue.SimpleQueue()
        self._call = _AuthenticatedCall(connection, opening, self._outgoing(), None)

    def send(self, message: pb.FromRank) -> None:
        self._outbox.put(message)

    def finish(self) -> None:
        """Ends the stream in good order, once all that has been sent is on its way."""
        self._outbox.put(None)

    def cancel(self) -> None:
        self._call.grpc.cancel()

    def runs_through_a_proxy(self) -> bool:
        """Whether the answer has a header that proxies add and a master does not.

        It blocks until a message has come.
        """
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
