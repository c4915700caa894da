"""Proves to both ends of a new connection that they are the ranks that they take each other for.

    dialler -> magic, group, channel, source, target, nonce, proof
            <- nonce, proof
            -> medium, proof               (with the shared memory's descriptor, if any)

Each proof is an HMAC, under the attempt's secret, of all that went before. Under TLS it also covers
the listener's certificate, so that nobody can sit in between whatever certificate they hold.
A dialler may try several addresses at once; only one connection gets the third message.

A further flow of a link has FURTHER_FLOW added to its channel, and gets a fourth message: its number and a proof.

A notice is a first message on NOTICE_CHANNEL, followed by a length, the text and a proof. It needs no answer.
"""

from __future__ import annotations

import enum
import errno
import hmac
import os
import re
import secrets
import socket
import ssl
import struct
from pathlib import Path
from typing import NamedTuple

from meshkit.errors import ConfigError
from meshkit.protocol import VERSION
from meshkit.settings import MIN_MESSAGE_SIZE
from meshkit.transport.async_sockets import send_all, when_ready
from meshkit.transport.sockets import track

FURTHER_FLOW, NOTICE_CHANNEL = 128, 255

_MAGIC = b"meshkit" + bytes([VERSION])
_HELLO = struct.Struct("<8sQBII16s")
_LENGTH = struct.Struct("<I")
_NONCE_SIZE, _PROOF_SIZE = 16, 32


class HandshakeError(OSError):
    """The other end is not the peer."""


class Medium(enum.Enum):
    """What carries a link's data."""

    SOCKET = b"s"
    MEMORY = b"m"
    PORTABLE_MEMORY = b"p"


class Purpose(NamedTuple):
    """Which link a connection is for."""

    group: int
    channel: int
    source: int
    target: int


class TlsIdentity:
    """The certificate with which this rank accepts TLS links."""

    def __init__(self, cert_file: str, key_file: str) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.minimum_version = ssl.TLSVersion.TLSv1_3
        self.context.num_tickets = 0  # they would be unread input at the sender
        try:
            self.context.load_cert_chain(cert_file, key_file, password="")
            first = re.findall(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", Path(cert_file).read_text(), re.DOTALL)[0]
        except (OSError, IndexError) as error:
            raise ConfigError(f"tls_cert and tls_key are not a PEM certificate and its key: {error}") from None
        self.certificate = ssl.PEM_cert_to_DER_cert(first)


class _Exchange:
    """One end of a handshake. It keeps the running HMAC of all messages so far."""

    def __init__(self, connection: socket.socket, secret: bytes, certificate: bytes) -> None:
        self.connection = connection
        self._transcript = hmac.new(secret, certificate, "sha256")

    def _signed(self, message: bytes) -> bytes:
        self._transcript.update(message)
        return message + self._transcript.digest()

    def _verified(self, signed: bytes) -> bytes:
        message = signed[:-_PROOF_SIZE]
        if not hmac.compare_digest(self._signed(message), signed):
            raise HandshakeError("wrong proof")
        return message

    async def _read(self, count: int, start: bytes = b"") -> bytes:
        data = start
        while len(data) < count:
            more = await when_ready(self.connection, self.connection.recv, count - len(data))
            if not more:
                raise ConnectionResetError("closed during the handshake")
            data += more
        return data


class Dialler(_Exchange):
    """The end that has connected, and will send."""

    def __init__(self, connection: socket.socket, secret: bytes, purpose: Purpose) -> None:
        certificate = connection.getpeercert(True) if isinstance(connection, ssl.SSLSocket) else None
        super().__init__(connection, secret, certificate or b"")
        self._hello = self._signed(_HELLO.pack(_MAGIC, *purpose, secrets.token_bytes(_NONCE_SIZE)))

    async def greet(self) -> None:
        """Sends the first message, and checks the answer."""
        await send_all(self.connection, self._hello)
        self._verified(await self._read(_NONCE_SIZE + _PROOF_SIZE))

    async def commit(self, medium: Medium = Medium.SOCKET, memory: int | None = None) -> None:
        """Sends the third message, which makes this connection the link."""
        if memory is None:
            await send_all(self.connection, self._signed(medium.value))
        else:
            socket.send_fds(self.connection, [self._signed(medium.value)], [memory])

    async def read_flow_number(self) -> int:
        return self._verified(await self._read(1 + _PROOF_SIZE))[0]

    async def leave_notice(self, text: bytes) -> None:
        await send_all(self.connection, self._hello + _LENGTH.pack(len(text)) + self._signed(text))


class Answerer(_Exchange):
    """The end that has accepted, and will receive."""

    async def read_purpose(self, own_rank: int) -> Purpose:
        """Reads and checks the first message."""
        hello = self._verified(await self._read(_HELLO.size + _PROOF_SIZE))
        magic, *fields, _ = _HELLO.unpack(hello)
        purpose = Purpose(*fields)
        if magic != _MAGIC or purpose.target != own_rank:
            raise HandshakeError("meant for another rank")
        return purpose

    async def accept(self) -> tuple[Medium, int | None]:
        """Completes the handshake. Returns the medium, and any memory's descriptor, which the caller must close."""
        await send_all(self.connection, self._signed(secrets.token_bytes(_NONCE_SIZE)))
        start = b""
        descriptors: list[int] = []
        flags = 0
        if self.connection.family == socket.AF_UNIX:
            start, descriptors, flags, _ = await when_ready(self.connection, socket.recv_fds, self.connection, 1, 1)
        if flags & socket.MSG_CTRUNC:  # the kernel had no room for the descriptor, and has dropped it
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        try:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            medium = Medium(self._verified(await self._read(1 + _PROOF_SIZE, start)))
            if (medium is not Medium.SOCKET) != bool(descriptors):
                raise HandshakeError("the shared memory did not arrive")
        except BaseException:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        return medium, descriptors[0] if descriptors else None

    async def tell_flow_number(self, number: int) -> None:
        await send_all(self.connection, self._signed(bytes([number])))

    async def read_notice(self) -> bytes:
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        if length > MIN_MESSAGE_SIZE:
            raise HandshakeError("the notice is too long")
        return self._verified(await self._read(length + _PROOF_SIZE))


def wrap_as_client(connection: socket.socket) -> ssl.SSLSocket:
    """Wraps a connection in TLS. The certificate needs no check against an authority, because the proofs cover it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return track(context.wrap_socket(connection, do_handshake_on_connect=False))
