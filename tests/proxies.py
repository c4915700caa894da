"""Things that listen on loopback in a master's place, or in front of it."""

import contextlib
import select
import socket
import struct
import threading
import time


class Server:
    """A context manager that gives each connection to `handle`, on a thread of its own."""

    def __init__(self, handle, port=0):
        self._handle = handle
        self._listener = socket.create_server(("127.0.0.1", port))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.connections = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.connections.append(self._listener.accept()[0])
                threading.Thread(target=self._serve, args=(self.connections[-1],), daemon=True).start()

    def _serve(self, connection):
        with contextlib.suppress(OSError, ValueError), connection:
            self._handle(connection)

    def reset_connections(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.shutdown(socket.SHUT_RD)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset_connections()


def stay_silent(connection):
    while connection.recv(4096):
        pass


def answer_http(connection):
    connection.recv(4096)
    connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")


def forward_to(port, forget_after=None):
    """With `forget_after`, it silently drops a flow that has been idle so long, as a NAT does."""

    def handle(near):
        with socket.create_connection(("127.0.0.1", port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            used_at = time.monotonic()
            while True:
                for source in select.select([near, far], [], [])[0]:
                    if forget_after and time.monotonic() > used_at + forget_after:
                        return stay_silent(near)
                    used_at = time.monotonic()
                    if not (data := source.recv(1 << 16)):
                        return None
                    (far if source is near else near).sendall(data)

    return handle


def http_proxy_to(port):
    """It tunnels to one loopback port, whatever it is asked for."""

    def handle(connection):
        assert connection.recv(4096).startswith(b"CONNECT ")
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        forward_to(port)(connection)

    return handle
