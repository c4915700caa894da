"""The master's side of the proofs with which every stream begins (see `access/proofs.py`). It does no I/O."""

from __future__ import annotations

import hmac
from collections.abc import Collection
from typing import NamedTuple

from google.protobuf.message import DecodeError

from meshkit import protocol
from meshkit.access import proofs
from meshkit.master.bounded_dict import BoundedDict
from meshkit.text import name_ranks, printable
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__

# In seconds. A refused rank may have come long before those that wait for it.
_REFUSAL_MEMORY = 600.0


class Admission(NamedTuple):
    """A stream whose first proof was right, and which must now answer the challenge."""

    session: proofs.Session
    by_ticket: bool
    # Whether the challenge carries the greeting. The holder of a ticket may yet be told to wait.
    greets: bool

    def challenge(self, greeting: pb.Greeting) -> pb.ToRank:
        nonce = self.session.master_nonce
        proof = self.session.challenge_proof()
        early = greeting if self.greets else None
        return pb.ToRank(
            auth_challenge=pb.AuthChallenge(nonce=nonce, proof=proof, by_ticket=self.by_ticket, greeting=early)
        )

    def opening(self, response: pb.AuthResponse) -> pb.FromRank | pb.Refusal:
        """Returns the stream's opening message, or a refusal if its proof is wrong or it may not ask for that."""
        if not hmac.compare_digest(response.proof, self.session.response_proof(response.opening)):
            return pb.Refusal(reason="the master refused this process: its proof is not for this stream")
        try:
            opening = pb.FromRank.FromString(response.opening)
        except DecodeError:
            return pb.Refusal(reason="the master refused this process: its first message is malformed")
        if self.by_ticket and opening.WhichOneof("body") not in ("hello", "watcher"):
            return pb.Refusal(reason="the master refused this process: a ticket admits ranks, and reads nothing")
        return opening


def admit(request: pb.AuthRequest, secret: str, ticket: str) -> Admission | pb.Refusal:
    """Checks a stream's first message. Anybody can prove an empty `secret`, and an empty `ticket` admits nobody."""
    if request.protocol != protocol.VERSION:
        release = f"meshkit {printable(request.version, 50)}" if request.version else "an earlier release of meshkit"
        return pb.Refusal(
            reason=f"the master refused this process: it runs {release} (protocol {request.protocol}), and the master "
            f"runs {__version__} (protocol {protocol.VERSION}). Give both the same release"
        )
    candidates = [(secret, request.proof_by_secret, False)]
    if ticket:
        candidates.append((ticket, request.proof_by_ticket, True))
    for key, proof, by_ticket in candidates:
        is_right = hmac.compare_digest(proof, proofs.request_proof(key, request.nonce))
        if is_right and len(request.nonce) == proofs.NONCE_SIZE:
            session = proofs.Session(key, request.nonce, proofs.new_nonce())
            return Admission(session, by_ticket, greets=request.is_joining and not by_ticket)
    return pb.Refusal(access=pb.Refusal.WRONG_SECRET if secret else pb.Refusal.MASTER_HAS_NO_SECRET)


class Refusals:
    """The processes that were refused for want of the secret, as they have described themselves.

    Nothing proves what they said, so it is used only to add a hint to a message.
    """

    def __init__(self) -> None:
        self._seen = BoundedDict[tuple[int, int, str], float]()  # by job's digest, rank and source: when

    def note(self, request: pb.AuthRequest, source: str, now: float) -> bool:
        """Remembers a refusal, and returns whether it is the first of its kind for a while."""
        key = (request.job_digest, request.rank, source)
        is_new = key not in self._seen or now > self._seen[key] + _REFUSAL_MEMORY
        self._seen.remember(key, now)
        return is_new

    def describe(self, job: str, missing: Collection[int], now: float) -> str:
        """Returns a sentence on the refused processes that may be a job's missing ranks, or "" if there are none."""
        digest = proofs.job_digest(job)
        wanted = {-1, *missing}  # -1 is a process without a rank
        recent = [key for key, at in self._seen.items() if key[0] == digest and now < at + _REFUSAL_MEMORY]
        refused = [(rank, source) for _, rank, source in recent if rank in wanted]
        if not refused:
            return ""
        ranks = {rank for rank, _ in refused if rank >= 0}
        claim = f", which came as {name_ranks(ranks)}," if ranks else ""
        return (
            f"A process at {printable(refused[-1][1])}{claim} was refused, since it does not have the master's secret. "
            f"{protocol.SHARE_A_TOKEN}"
        )
