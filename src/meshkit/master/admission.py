"""The master's side of the proofs with which every stream begins, and its memory of whom it has refused. No I/O."""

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
    session: proofs.Session
    by_ticket: bool
    # Whether the challenge carries the greeting. The holder of a ticket may yet be told to wait.
    greets: bool

    def challenge(self, greeting: pb.Greeting) -> pb.ToRank:
        nonce, proof = self.session.master_nonce, self.session.challenge_proof()
        early = greeting if self.greets else None
        return pb.ToRank(
            auth_challenge=pb.AuthChallenge(nonce=nonce, proof=proof, by_ticket=self.by_ticket, greeting=early)
        )

    def opening(self, response: pb.AuthResponse) -> pb.FromRank | pb.Refusal:
        """What the client has come for, if it has proved itself and may ask for that."""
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
    """Judges a stream's first message. An empty `secret` is known to all, and an empty `ticket` admits nobody."""
    if request.protocol != protocol.VERSION:
        release = f"meshkit {printable(request.version, 50)}" if request.version else "an earlier release of meshkit"
        return pb.Refusal(
            reason=f"the master refused this process: it runs {release} (protocol {request.protocol}), and the master "
            f"runs {__version__} (protocol {protocol.VERSION}). Give both the same release"
        )
    offers = [(secret, request.proof_by_secret, False)]
    if ticket:
        offers.append((ticket, request.proof_by_ticket, True))
    for key, proof, by_ticket in offers:
        is_right = hmac.compare_digest(proof, proofs.request_proof(key, request.nonce))
        if is_right and len(request.nonce) == proofs.NONCE_SIZE:
            session = proofs.Session(key, request.nonce, proofs.new_nonce())
            return Admission(session, by_ticket, greets=request.is_joining and not by_ticket)
    return pb.Refusal(access=pb.Refusal.WRONG_SECRET if secret else pb.Refusal.MASTER_HAS_NO_SECRET)


class Refusals:
    """What refused processes have claimed to be. Nothing proves that, so it only ever adds to a message."""

    def __init__(self) -> None:
        self._seen = BoundedDict[tuple[int, int, str], float]()  # by job's digest, rank and source: when

    def note(self, request: pb.AuthRequest, source: str, now: float) -> bool:
        """Returns whether it is news."""
        key = (request.job_digest, request.rank, source)
        is_new = key not in self._seen or now > self._seen[key] + _REFUSAL_MEMORY
        self._seen.remember(key, now)
        return is_new

    def describe(self, job: str, missing: Collection[int], now: float) -> str:
        """A sentence on the refused processes that may be a job's missing ranks, or nothing."""
        digest, wanted = proofs.job_digest(job), {-1, *missing}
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
