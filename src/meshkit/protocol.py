"""What the ranks and the master must agree on, beyond the messages in master.proto."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Iterable, Iterator

from meshkit.text import runs
from meshkit.v1 import master_pb2 as pb

# One number covers all that travels: the master's messages, the handshake of links, their frames and the codec. Every
# stream to the master begins with it, and a refusal names both releases.
VERSION = 4
SERVICE = "meshkit.v1.Master"
DEFAULT_JOB = "default"
# Sets a watched job apart from the one that the same ranks may form by calling meshkit.
WATCHED_SUFFIX = "/torch"
# Starts the name of the abstract Unix socket by which an embedded master is found on its host.
BEACON_PREFIX = "meshkit-master-"
# A torchrun agent tells its workers the id of their round, which is their launch's identity.
ROUND_VARIABLE = "_MESHKIT_ROUND"
SHARE_A_TOKEN = (
    "Set MESHKIT_TOKEN to one secret for the master and every rank, or MESHKIT_AUTH=off on a trusted network"
)
# The group of a departure that is from every group.
WHOLE_JOB = 0
# The departures with which a job gives a rank up.
LOSSES = frozenset({pb.Departure.LOST, pb.Departure.DIED, pb.Departure.STOPPED})
# In seconds. A master that has just started waits this long for the leases of the one before to run out.
LONGEST_LEASE = 20.0


def short_digest(data: bytes) -> int:
    """Returns a 64-bit digest, which fits a field of a message and is the same in every process."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


# The limits of a trace: in seconds, and in calls of one rank.
LONGEST_TRACE = 600.0
MOST_TRACED_CALLS = 200_000
# Keeps a message's table of sequences under the smallest message limit.
MOST_SEQUENCES = 2000
# The bytes of a message that wrap a chunk.
_CHUNK_OVERHEAD = 128
# The store's verbs that wait for their keys, and all those that change nothing.
STORE_WAITS = frozenset({pb.StoreRequest.GET, pb.StoreRequest.WAIT, pb.StoreRequest.QUEUE_WAIT})
STORE_READS = STORE_WAITS | {pb.StoreRequest.CHECK, pb.StoreRequest.LIST, pb.StoreRequest.QUEUE_LEN}


class RankSet:
    """A set of ranks, read from a message that holds them as ranges. A whole job costs no more than one rank."""

    def __init__(self, message: pb.Ranks) -> None:
        self.bounds = list(message.bounds)

    def __contains__(self, rank: int) -> bool:
        return bisect.bisect_right(self.bounds, rank) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        for start, stop in zip(self.bounds[::2], self.bounds[1::2], strict=True):
            yield from range(start, stop)

    def __len__(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    def fits(self, world_size: int) -> bool:
        """Whether it is well formed, and has only ranks below `world_size`."""
        bounds = self.bounds
        return len(bounds) % 2 == 0 and bounds == sorted(bounds) and max(bounds, default=0) <= world_size


def pack_ranks(ranks: Iterable[int]) -> pb.Ranks:
    return pb.Ranks(bounds=[bound for run in runs(ranks) for bound in (run.start, run.stop)])


def is_identified(hello: pb.Hello) -> bool:
    """Whether a name or a launch tells the process's job from others. Only such a job takes in newcomers."""
    return bool(hello.is_named or hello.launch)


def needs_lease(hello: pb.Hello) -> bool:
    """Whether the process's job commits steps only under a lease."""
    return is_identified(hello) and not hello.embedded


def is_called(job: str, name: str) -> bool:
    """Whether a user who gives that name means the job."""
    return job in (name, name + WATCHED_SUFFIX)


def neighbours(rank: int, size: int) -> list[int]:
    """Returns the ranks at distances 1, 2, 4, ... ahead of `rank`, whose addresses the master gives it."""
    return [(rank + (1 << step)) % size for step in range((size - 1).bit_length())]


def blocks(departure: pb.Departure, wait: pb.Wait) -> bool:
    """Whether a departure means that a waiting call can never complete.

    It does if the call waits on an ended link to that rank, or if the rank left before it had completed the call. The
    master and the ranks both decide by this function.
    """
    if departure.group not in (WHOLE_JOB, wait.group):
        return False
    if wait.HasField("closed_peer") and wait.closed_peer == departure.rank:
        return True
    # A rank that merely finished breaks only the calls that it was to take part in.
    affected = wait.parties if departure.kind == pb.Departure.FINISHED else wait.members
    return departure.rank in RankSet(affected) and departure.completed.get(wait.sequence, 0) < wait.number


def chunks(data: bytes, message_limit: int) -> Iterator[bytes]:
    """Cuts bytes into pieces that each fit one message."""
    step = min(message_limit, 1 << 20) - _CHUNK_OVERHEAD
    return (data[start : start + step] for start in range(0, len(data), step))
