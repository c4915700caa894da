"""The client's side of the proofs with which every stream begins (see `access/proofs.py`). It does no I/O."""

from __future__ import annotations

import hmac

from meshkit import protocol
from meshkit.access import proofs
from meshkit.access.tokens import Secret
from meshkit.addresses import Address, Endpoint
from meshkit.errors import JoinError
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__


class AccessError(JoinError):
    """Raised when the process and the master do not have the same secret."""


class Authentication:
    """The proofs for one stream, which is to begin with `opening`."""

    def __init__(self, secret: Secret, endpoint: Endpoint, address: Address, opening: pb.FromRank) -> None:
        self._secret = secret
        self._endpoint = endpoint
        self._address = address
        self._opening = opening
        self._nonce = proofs.new_nonce()
        self._session: proofs.Session | None = None

    def request(self) -> pb.FromRank:
        """Returns the stream's first message."""
        request = pb.AuthRequest(protocol=protocol.VERSION, version=__version__, nonce=self._nonce)
        request.proof_by_secret = proofs.request_proof(self._secret.key, self._nonce)
        if self._endpoint.ticket:
            request.proof_by_ticket = proofs.request_proof(self._endpoint.ticket, self._nonce)
        hello = self._opening.watcher.hello if self._opening.HasField("watcher") else self._opening.hello
        if hello.job:
            request.job_digest, request.rank = proofs.job_digest(hello.job), hello.rank
        request.is_joining = self._opening.HasField("hello") and not (hello.HasField("resume") or hello.was_spare)
        return pb.FromRank(auth_request=request)

    def respond(self, answer: pb.ToRank) -> pb.FromRank:
        """Checks the master's first message, and returns the opening with its proof. Raises JoinError otherwise."""
        if answer.HasField("refusal"):
            raise self._explain(answer.refusal)
        challenge = answer.auth_challenge
        key = self._endpoint.ticket if challenge.by_ticket and self._endpoint.ticket else self._secret.key
        session = proofs.Session(key, self._nonce, challenge.nonce)
        if not hmac.compare_digest(challenge.proof, session.challenge_proof()):
            raise AccessError(f"what listens on {self._address} cannot prove that it is this job's master")
        self._session = session
        opening = self._opening.SerializeToString()
        return pb.FromRank(auth_response=pb.AuthResponse(opening=opening, proof=session.response_proof(opening)))

    def unmask(self, formed: pb.Formed) -> None:
        """Reveals the secret for the links between ranks, in place."""
        assert self._session is not None
        formed.secret = self._session.mask(formed.secret)

    def _explain(self, refusal: pb.Refusal) -> JoinError:
        if refusal.access == pb.Refusal.MASTER_HAS_NO_SECRET:
            return AccessError(
                f"the master at {self._address} has no secret, so it cannot prove that it is this job's. "
                "If it is, and the network is trusted, set MESHKIT_AUTH=off here too"
            )
        if refusal.access == pb.Refusal.WRONG_SECRET:
            taken = ". If it is another user's master, choose another MASTER_PORT" if self._endpoint.start_here else ""
            is_given = self._secret.key and not self._secret.is_own
            hint = "Give it the token that the master was started with" if is_given else protocol.SHARE_A_TOKEN
            return AccessError(
                f"the master at {self._address} refused this process: the token is wrong or missing (this process has "
                f"{self._secret.origin}). {hint}{taken}"
            )
        return JoinError(printable(refusal.reason, 4000))
