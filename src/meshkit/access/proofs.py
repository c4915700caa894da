"""How the two ends of a stream prove to each other that they know a key, which never travels.

    client -> its nonce, and a proof over that
           <- the master's nonce, and a proof over both
           -> its opening message, and a proof over both nonces and that message

Each proof is an HMAC-SHA256 under the key. The first could be replayed, and earns only a challenge. It is there so that
a stranger gets nothing from the master against which to try guesses. The client says nothing of its job before the
master has proved itself. The last proof is fresh, and good for no other opening.

The key is the master's secret, or a launch's ticket. With `auth=off` it is empty, which anybody can prove.
"""

from __future__ import annotations

import hmac
import secrets
from typing import NamedTuple

from meshkit.protocol import short_digest

NONCE_SIZE = 16


def new_nonce() -> bytes:
    return secrets.token_bytes(NONCE_SIZE)


def sign(key: str, purpose: str, *parts: bytes) -> bytes:
    """Returns an HMAC that serves one purpose only. Of the parts, only the last may vary in length."""
    return hmac.digest(key.encode(), b"".join([b"meshkit ", purpose.encode(), b"\0", *parts]), "sha256")


def request_proof(key: str, client_nonce: bytes) -> bytes:
    return sign(key, "request", client_nonce)


def job_digest(job: str) -> int:
    """Returns a digest of a job's name.

    It tells a master which job a refused process wanted, and a stranger nothing.
    """
    return short_digest(job.encode())


class Session(NamedTuple):
    """The key and the two nonces of one stream."""

    key: str
    client_nonce: bytes
    master_nonce: bytes

    def __repr__(self) -> str:
        return "<Session>"

    def challenge_proof(self) -> bytes:
        return sign(self.key, "challenge", self.client_nonce, self.master_nonce)

    def response_proof(self, opening: bytes) -> bytes:
        return sign(self.key, "response", self.client_nonce, self.master_nonce, opening)

    def mask(self, link_secret: bytes) -> bytes:
        """Hides a secret of 32 bytes from whoever listens, or reveals it again. A stream carries only one."""
        pad = sign(self.key, "mask", self.client_nonce, self.master_nonce)
        return (int.from_bytes(link_secret, "big") ^ int.from_bytes(pad, "big")).to_bytes(len(pad), "big")
