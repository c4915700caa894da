"""The algorithms, as pure functions from a topology to one rank's steps.

The data is divided into *chunks*. A rank has an *input* and a *result*, which may be the same memory. A schedule
is a list of rounds, which a rank works through in order. Within a round:

- All peers are served at once, and each link carries its steps in order.
- What a step receives may be *forwarded*, a piece at a time, after the round's own sends. So a long chain
  is a pipeline within one round. No peer is forwarded to from two sources, whose order would be chance.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshkit.core.topology import Topology, binomial_tree


class Send(NamedTuple):
    """Sends chunks of the input, or else of the result."""

    peer: int
    chunks: range
    from_input: bool


class Receive(NamedTuple):
    """Receives chunks into the result, and forwards them to some peers."""

    peer: int
    chunks: range
    forward: tuple[int, ...] = ()


class Reduce(NamedTuple):
    """Combines what arrives with the input, or with the result so far, into the result."""

    peer: int
    chunks: range
    from_input: bool
    # No contribution is missing after this one.
    final: bool
    forward: tuple[int, ...] = ()


class Round:
    """Steps that run at the same time."""

    def __init__(
        self, sends: Sequence[Send] = (), receives: Sequence[Receive | Reduce] = (), copies: Sequence[range] = ()
    ) -> None:
        """The chunks in `copies` are first copied from the input to the result."""
        self.sends, self.receives, self.copies = sends, receives, copies
        # The steps by peer. One that is only forwarded to has none.
        self.targets: dict[int, list[Send]] = {peer: [] for step in receives for peer in step.forward}
        self.sources: dict[int, list[Receive | Reduce]] = {}
        for send in sends:
            self.targets.setdefault(send.peer, []).append(send)
        for receive in receives:
            self.sources.setdefault(receive.peer, []).append(receive)


Schedule = tuple[Round, ...]

_cached = functools.lru_cache(maxsize=64)


def _one(chunk: int) -> range:
    return range(chunk, chunk + 1)


# ---- Round the ring. Chunk r is rank r's. ----


@_cached
def ring_all_gather(topology: Topology) -> Schedule:
    """All-gathers in P - 1 steps, in which each link carries every chunk but one."""
    if topology.size == 1:
        return ()
    return (Round((Send(topology.next, _one(topology.rank), True),), _spreading(topology)),)


def _spreading(topology: Topology) -> tuple[Receive, ...]:
    """Returns the steps that receive every other rank's chunk, and pass it on."""
    owners = map(topology.behind, range(1, topology.size))
    return tuple(Receive(topology.previous, _one(owner), _onward(topology, owner)) for owner in owners)


def _onward(topology: Topology, origin: int) -> tuple[int, ...]:
    """Returns the next rank on the ring, unless the data has come from there."""
    return () if topology.next == origin else (topology.next,)


@_cached
def ring_reduce_scatter(topology: Topology) -> Schedule:
    """Reduce-scatters in P - 1 steps. A chunk starts just after its owner, and gains a contribution at each step."""
    if topology.size == 1:
        return ()
    passing = [
        Reduce(topology.previous, _one(topology.behind(n)), True, False, (topology.next,))
        for n in range(2, topology.size)
    ]
    own = Reduce(topology.previous, _one(topology.rank), True, True)
    return (Round((Send(topology.next, _one(topology.previous), True),), (*passing, own)),)


@_cached
def ring_all_reduce(topology: Topology) -> Schedule:
    """Reduce-scatters, and sends each finished chunk round. A rank sends 2 (P - 1) / P of the data, to one peer."""
    if topology.size == 1:
        return ()
    (first_half,) = ring_reduce_scatter(topology)
    *passing, own = first_half.receives
    return (Round(first_half.sends, (*passing, own._replace(forward=(topology.next,)), *_spreading(topology))),)


# ---- Along the ring, from or to a root. There is one chunk, and each rank sends it at most once. ----


@_cached
def pipeline_broadcast(topology: Topology, root: int) -> Schedule:
    if topology.rank != root:
        return (Round(receives=(Receive(topology.previous, _one(0), _onward(topology, root)),)),)
    return (Round((Send(topology.next, _one(0), True),)),) if topology.size > 1 else ()


@_cached
def pipeline_reduce(topology: Topology, root: int) -> Schedule:
    if topology.previous == root:
        return (Round((Send(topology.next, _one(0), True),)),) if topology.size > 1 else ()
    is_root = topology.rank == root
    return (Round(receives=(Reduce(topology.previous, _one(0), True, is_root, () if is_root else (topology.next,)),)),)


# ---- Along a tree, from or to a root: among the hosts' leaders, and then within each host ----


def _tree(topology: Topology, root: int) -> tuple[int | None, list[int]]:
    """Returns this rank's parent and children. The root is the leader of its host."""
    by_host = [sorted(local, key=lambda rank: rank != root) for local in topology.ranks_by_host]
    by_host.sort(key=lambda local: local[0] != root)
    (local,) = [local for local in by_host if topology.rank in local]
    parent, children = binomial_tree(local, topology.rank)
    if parent is None:
        parent, other_hosts = binomial_tree([local[0] for local in by_host], topology.rank)
        children += other_hosts
    return parent, children


def _down(parent: int | None, children: list[int], chunks: range, from_input: bool) -> Schedule:
    """Passes chunks down a tree. The largest subtree has the longest way to go, and is served first."""
    if parent is not None:
        return (Round(receives=(Receive(parent, chunks, tuple(children[::-1])),)),)
    return (Round([Send(child, chunks, from_input) for child in children[::-1]]),) if children else ()


def _up(parent: int | None, children: list[int], chunks: range, ends_here: bool) -> Schedule:
    """Reduces chunks up a tree, a child at a time."""
    rounds = [
        Round(receives=(Reduce(child, chunks, not index, ends_here and child == children[-1]),))
        for index, child in enumerate(children)
    ]
    return (*rounds, Round((Send(parent, chunks, not children),))) if parent is not None else tuple(rounds)


@_cached
def tree_broadcast(topology: Topology, root: int) -> Schedule:
    return _down(*_tree(topology, root), _one(0), from_input=True)


@_cached
def tree_reduce(topology: Topology, root: int) -> Schedule:
    return _up(*_tree(topology, root), _one(0), ends_here=topology.rank == root)


@_cached
def ordered_all_reduce(rank: int, pairs: tuple[tuple[int, int], ...]) -> Schedule:
    """Reduces up a tree to rank 0, and broadcasts. In each pair, the second rank's total goes into the first's."""
    parent = next((first for first, second in pairs if second == rank), None)
    children = [second for first, second in pairs if first == rank]
    return (*_up(parent, children, _one(0), parent is None), *_down(parent, children, _one(0), from_input=False))


# ---- In ceil(log2 P) steps, for any P, between ranks at distances 1, 2, 4, ... ----


def _runs(first: int, count: int, size: int) -> list[range]:
    """Returns `count` chunks from the first on, as two ranges if they wrap round."""
    first %= size
    return [run for run in (range(first, min(first + count, size)), range(first + count - size)) if run]


@_cached
def doubling_all_gather(topology: Topology) -> Schedule:
    """All-gathers by Bruck's algorithm, as the opening round does.

    A rank sends its own chunk and those just below, and so doubles them. Its own is in its result already.
    """
    rank, size = topology.rank, topology.size
    return tuple(
        Round(
            tuple(Send(target, run, False) for run in _runs(rank - count + 1, count, size)),
            tuple(Receive(source, run) for run in _runs(source - count + 1, count, size)),
        )
        for target, source, count in topology.doubling_steps
    )


@_cached
def halving_all_reduce(topology: Topology) -> Schedule:
    """All-reduces by recursive halving and doubling, with the ring's bytes in 2 ceil(log2 P) steps.

    Rank r ends the first half with chunk r. At distance d it hands on the chunks from r + d up, and adds to
    those from r up.
    """
    rank, size = topology.rank, topology.size
    rounds: list[Round] = []
    for step, (target, source, count) in reversed(list(enumerate(topology.doubling_steps))):
        first = not rounds
        sends = tuple(Send(target, run, first) for run in _runs(target, count, size))
        reduces = tuple(Reduce(source, run, first, step == 0) for run in _runs(rank, count, size))
        # The chunks that the first step neither hands on nor adds to.
        rest = _runs(rank + count, (1 << step) - count, size) if first else []
        rounds.append(Round(sends, reduces, tuple(rest)))
    return (*rounds, *doubling_all_gather(topology))


@_cached
def hierarchical_all_reduce(topology: Topology) -> Schedule:
    """Reduces within each host, then among their leaders by halving, and broadcasts. Each host has a chunk."""
    (parent, children), whole = binomial_tree(topology.local_ranks, topology.rank), range(topology.host_count)
    across: list[Round] = []
    if parent is None:
        leaders = [local[0] for local in topology.ranks_by_host]

        def moved(step: Any) -> Any:
            step = step._replace(peer=leaders[step.peer])
            return step._replace(from_input=False) if children and type(step) is not Receive else step

        for each in halving_all_reduce.__wrapped__(Topology(leaders.index(topology.rank), leaders)):
            sends, receives = list(map(moved, each.sends)), list(map(moved, each.receives))
            across.append(Round(sends, receives, () if children else each.copies))
    return (*_up(parent, children, whole, False), *across, *_down(parent, children, whole, from_input=False))


# ---- Straight to whoever wants it. An input's chunk r is for rank r, and a result's is from rank r. ----


@_cached
def direct_gather(topology: Topology, root: int) -> Schedule:
    if topology.rank != root:
        return (Round((Send(root, _one(root), True),)),)
    return (Round(receives=tuple(Receive(rank, _one(rank)) for rank in range(topology.size) if rank != root)),)


@_cached
def direct_scatter(topology: Topology, root: int) -> Schedule:
    if topology.rank != root:
        return (Round(receives=(Receive(root, _one(root)),)),)
    return (Round(tuple(Send(rank, _one(rank), True) for rank in range(topology.size) if rank != root)),)


@_cached
def pairwise_all_to_all(topology: Topology) -> Schedule:
    """In round s each rank sends to the rank s above it, so that no rank is sent to by two at once."""
    rank, size = topology.rank, topology.size
    pairs = [((rank + step) % size, (rank - step) % size) for step in range(1, size)]
    return tuple(Round((Send(to, _one(to), True),), (Receive(source, _one(source)),)) for to, source in pairs)


@_cached
def direct_all_to_all(topology: Topology) -> Schedule:
    """Exchanges with all peers in one round."""
    rounds = pairwise_all_to_all(topology)
    return (Round([each.sends[0] for each in rounds], [each.receives[0] for each in rounds]),) if rounds else ()
