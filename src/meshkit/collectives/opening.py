"""The opening round: the exchange with which every collective begins, and in which each rank hears from all others.

The rules:

1. The round is the same whatever the verb. So ranks that are in different calls still complete it, and a disagreement
   reaches every rank before any buffer changes.
2. On the *slow path* (`open_call`) each rank learns each rank's *entry*: a signature, which must be the same
   everywhere, and a small body, such as the value itself. The signature has the call's number, verb, tag and arguments.
3. On the *fast path* (`plans.py`) the ranks show only a 64-bit key, and data goes with it as long as all keys are the
   same. If they are not, or if some ranks took the slow path, the fast round comes to nothing. That is no error yet:
   all ranks learn it, and take the slow path. That finds either an error, or values that may differ.
4. A rank that cannot make the call still takes part, and its entry says why (`refuse_call`). All ranks then raise, and
   the group stays usable. So it does if the arguments differ. Ranks that are in different calls break the group.
5. A verb may go through the round again within one call, for a vote or for more metadata.
6. Ranks that share slots on one host make the round in one step. Others send frames along `Topology.opening`, which
   takes 7 network steps for 128 hosts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from msgpack import unpackb

from meshkit import errors
from meshkit.algorithms.executor import await_abort, protocol_error
from meshkit.algorithms.frames import exchange
from meshkit.core.call import PREPARING, Call, Steps
from meshkit.core.topology import BEFORE, INSTEAD
from meshkit.errors import MeshError, MismatchError, PayloadError
from meshkit.process import interrupts
from meshkit.process.interrupts import Handling
from meshkit.text import (
    describe_call,
    describe_exception,
    indented,
    name_ranks,
    odd_ones,
    printable,
    printable_lines,
    ranks_by,
)
from meshkit.transport.channel import Channel, DeadLink
from meshkit.transport.link import Link, LinkPath
from meshkit.transport.slots import SharedSlots, SlotReceiveLink, SlotSendLink
from meshkit.values.codec.packing import packer

T = TypeVar("T")

# Number, verb, tag, and the arguments in words. A rank that cannot make the call has neither of the last two.
Signature = tuple[int, str, str | None, str | None]
# Combines the data of two runs of ranks on the fast path. None makes the round a mismatch.
Merge = Callable[[bytes, bytes], bytes | None]

MAX_TAG_SIZE = 1024
# More than any entry takes beside its payload: a tag, a failure's text, or a call site.
ENTRY_OVERHEAD = 16 << 10

# No msgpack starts with this byte, and every frame of the fast path does. Alone, it tells of a mismatch.
_MISMATCH = b"\xc1"
_KEY_OF_SLOW_PATH = 0
# Stands for the arguments, in the entry of a rank that proposes to use NCCL.
_PROPOSAL = "proposal"
# Stands for the tag, in a call that `is_untagged_in_handler`. It equals no real tag, which is a string.
_IN_A_HANDLER: Any = True
_OUTSIDE = "outside its handlers"

_SAME_ORDER = "\nEvery rank must make the same calls in the same order: look for a call under an `if`"
_SET_A_FLAG = (
    "\nA signal can reach the ranks between different calls. Have the handler only set a flag, on which the ranks "
    "agree in their loop. If these calls are meant for each other, give both the same tag"
)
# A failure of one of these classes has the same class on the peers. Any other is a PayloadError there.
_REPORTED_CLASSES = {
    kind.__name__: kind for kind in (errors.ConfigError, MismatchError, errors.MeshTimeoutError, errors.OutOfDataError)
}


# ---- For the verbs ----


def open_call(call: Call, arguments: str, body: Any) -> Steps[list[Any]]:
    """Makes the round on the slow path, and returns every rank's body in rank order.

    `arguments` describes those that must be the same on all ranks. If the signatures differ, all ranks raise.
    """
    while True:
        signatures, bodies = yield from _share_entries(call, arguments, body)
        if signatures.count(signatures[0]) == len(signatures):
            return bodies
        call.scope.on_proposals(call, (yield from _proposals_in(call, signatures, bodies)))


def refuse_call(call: Call, error: Exception) -> Steps[Any]:
    """Takes part in the round only to say that this rank cannot make the call, so that nobody waits for it."""
    signatures, bodies = yield from _share_entries(call, None, report_of(error))
    yield from _raise_disagreement(call, signatures, bodies, error)


def exchange_proposals(call: Call, proposal: Any) -> Steps[list[Any]]:
    """Opens a call with a proposal to make it on NCCL. Returns each rank's proposal, or None where it made none.

    Unless all agree on NCCL, the call is then opened again as usual. A rank that made no proposal does so by itself, in
    `open_call`, so a call on the CPU pays nothing for the possibility.
    """
    signatures, bodies = yield from _share_entries(call, _PROPOSAL, proposal)
    return (yield from _proposals_in(call, signatures, bodies))


def vote(call: Call, digest: bytes, failure: Exception | None) -> Steps[None]:
    """Compares a digest of the arrays that each rank has found in the values. Raises unless all have the same."""
    votes = yield from open_call(call, "vote", report_of(failure) if failure else digest)
    failed = [rank for rank, each in enumerate(votes) if type(each) is tuple]
    if failed or votes.count(digest) < len(votes):
        call.complete()
        if failure:
            raise failure
        if failed:
            raise error_from(votes[failed[0]], failed, str(call))
        odd = odd_ones(list(ranks_by(enumerate(votes)).values()))
        raise MismatchError(f"{call} failed: {name_ranks(odd)} find other arrays in the values than the rest", odd)


def rebuild_on_all(call: Call, rebuild: Callable[[], T], last: bool = True) -> Steps[T]:
    """Returns `rebuild()` if that succeeds on every rank. Otherwise all ranks raise one error.

    It is for values whose classes some rank may lack. With `last`, it completes the call.
    """
    result = failure = None
    try:
        result = rebuild()
    except Exception as error:
        interrupts.reraise_interrupt(error)
        failure = error
    reports = yield from open_call(call, "vote", report_of(failure) if failure else None)
    failed = [rank for rank, report in enumerate(reports) if report]
    if failed or last:
        call.complete()
    if failed:
        raise error_from(reports[failed[0]], failed, str(call)) from (failure.__cause__ if failure else None)
    return result  # type: ignore[return-value]


def learn_round_trip(call: Call) -> Steps[None]:
    """Agrees on the group's longest round trip, in the first large broadcast between hosts. That takes a round."""
    rounds = call.scope.rounds
    if rounds.round_trip is None and call.topology.host_count > 1:
        own = max([link.round_trip for link in call.scope.channel.senders.values()], default=0.0)
        rounds.round_trip = max((yield from open_call(call, "round trip", own)))
        rounds.plans.clear()  # larger broadcasts may now have one


def report_of(error: Exception) -> tuple[str, str]:
    """Returns a local failure as the peers are told of it: the name of its class, and its text."""
    name = next((name for name, kind in _REPORTED_CLASSES.items() if isinstance(error, kind)), "")
    return name, printable_lines(str(error)[:1000]) if isinstance(error, MeshError) else describe_exception(error)


def error_from(report: Any, ranks: Sequence[int], call: str) -> MeshError:
    """Returns the error to raise for a report of a failure on some ranks."""
    if type(report) is not tuple or len(report) != 2:
        return protocol_error(ranks[0], "its report of a failure is malformed")
    name, text = report
    kind = _REPORTED_CLASSES.get(str(name), PayloadError)
    return kind(f"{call} failed on {name_ranks(ranks)}: {printable_lines(str(text)[:4000])}", ranks)


# ---- Comparing the entries ----


def _share_entries(call: Call, arguments: str | None, body: Any) -> Steps[tuple[list[Signature], list[Any]]]:
    """Returns every rank's signature and body, whatever they say."""
    if call.scope.rounds.slots or (call.phase is PREPARING and not call.try_open()):  # most calls save the generator
        yield from begin(call)
    tag = call.tag if call.scope.settings.check_tags else ""
    if arguments is None:  # the tag may be what was wrong
        tag = None
    elif call.is_untagged_in_handler:
        tag = _IN_A_HANDLER
    own = (call.number, call.verb, tag, arguments)
    entry = packer.pack((own, body))
    call.can_refuse = False
    packed = None
    while packed is None:  # after a mismatch, the ranks that were on the fast path come too
        packed = yield from _slow_round(call, entry)

    signatures: list[Any] = []
    bodies = []
    try:
        for entry in packed:
            signature, their_body = unpackb(entry, use_list=False)
            if signature != own and (type(signature) is not tuple or len(signature) != len(own)):
                raise ValueError
            signatures.append(signature)
            bodies.append(their_body)
    except (ValueError, TypeError) as error:
        interrupts.reraise_interrupt(error)
        raise protocol_error(len(bodies), "its entry is malformed") from None
    if signatures.count(own) == len(signatures):
        return signatures, bodies

    tags = [signature[2] for signature in signatures]
    if 0 < tags.count(_IN_A_HANDLER) < len(tags):
        if None in tags:  # a rank has failed, and the call ends whoever made it
            return [(number, verb, None, theirs) for number, verb, _, theirs in signatures], bodies
        yield from _check_handlers(call)
        return (yield from _share_entries(call, arguments, body))
    return signatures, bodies


def _check_handlers(call: Call) -> Steps[None]:
    """Decides on a call that only some ranks make in a signal handler. Raises if the others have a handler too.

    Such a rank's signal may be yet to come, and then this call would have paired with the wrong one. If the other ranks
    have no handler, their call is the only possible partner, and the calls are paired.
    """
    if call.handling is Handling.OUTSIDE:
        own = _OUTSIDE
    elif call.is_untagged_in_handler:
        own = "in a signal handler"
    else:
        own = "as usual"
    _, claims = yield from _share_entries(call, None, own)
    if _OUTSIDE not in claims:
        call.handling = Handling.NO_HANDLER
        return
    claims = [printable(str(claim), 100) for claim in claims]
    heading = f"a signal handler's call has met another call, in {call}"
    raise _break_group(call, (yield from _mismatch_error(call, claims, heading, _SET_A_FLAG)))


def _proposals_in(call: Call, signatures: list[Signature], bodies: list[Any]) -> Steps[list[Any]]:
    """Returns each rank's proposal or None. Raises if the signatures differ in more than that some are proposals."""
    arguments = [signature[3] for signature in signatures]
    if _PROPOSAL not in arguments or None in arguments or len({signature[:3] for signature in signatures}) > 1:
        yield from _raise_disagreement(call, signatures, bodies)
    return [body if theirs == _PROPOSAL else None for theirs, body in zip(arguments, bodies, strict=True)]


def _raise_disagreement(
    call: Call, signatures: list[Signature], bodies: list[Any], own_failure: Exception | None = None
) -> Steps[NoReturn]:
    """Raises the same error on every rank: for different calls, for a rank's failure, or for different arguments."""
    tags = {tag for _, _, tag, _ in signatures} - {None}
    if len({signature[:2] for signature in signatures}) > 1 or len(tags) > 1:
        calls = [describe_call(str(verb), tag) for _, verb, tag, _ in signatures]
        # All agree on this too, but no later call could be trusted to meet its like.
        error = yield from _mismatch_error(call, calls, "the ranks are in different calls", _SAME_ORDER)
        raise _break_group(call, error)
    failed = [rank for rank, signature in enumerate(signatures) if signature[3] is None]
    if failed:
        call.complete()
        error = error_from(bodies[call.topology.rank if own_failure else failed[0]], failed, str(call))
        raise error from (None if isinstance(own_failure, MeshError) else own_failure)
    arguments = [printable(str(signature[3]), 200) or "any function" for signature in signatures]
    raise (yield from _mismatch_error(call, arguments, f"the ranks disagree about the arguments of {call}", ""))


def _mismatch_error(call: Call, claims: list[str], heading: str, hint: str) -> Steps[MeshError]:
    """Gathers each rank's line in one more round, and completes the call.

    Returns an error that groups the ranks by their `claims`, with a line for each group.
    """
    _, sites = yield from _share_entries(call, None, call.where())
    call.complete()
    by_claim = ranks_by(enumerate(claims))
    lines = [
        f"{name_ranks(ranks)}: {claim} at {printable(str(sites[ranks[0]]), 300)}" for claim, ranks in by_claim.items()
    ]
    return MismatchError(f"{heading}:{indented(lines)}{hint}", odd_ones(list(by_claim.values())))


def _break_group(call: Call, error: MeshError) -> MeshError:
    call.scope.state.give_up(error, f"gave up in {call}: {describe_exception(error)}")
    return error


# ---- Carrying a round ----


def begin(call: Call) -> Steps[None]:
    """Opens the call unless it is open. The group's first collective also sets up its shared slots."""
    while call.phase is PREPARING and not call.try_open():
        yield ()
    rounds = call.scope.rounds
    if channel := rounds.slots:
        call.can_refuse = False
        rounds.slots = None
        rounds.shared_slots = yield from _share_slots(call, channel)
        call.can_refuse = True


def _slow_round(call: Call, entry: bytes) -> Steps[Sequence[Any] | None]:
    """Returns all ranks' packed entries in rank order, or None after a mismatch. They are good until the next round."""
    scope = call.scope
    if shared_slots := scope.rounds.shared_slots:
        shared_slots.put_entry(entry)
        shared_slots.meet(_KEY_OF_SLOW_PATH, 0)
        is_agreed = yield from await_slots(call, shared_slots, _KEY_OF_SLOW_PATH)
        return shared_slots.entries() if is_agreed else None

    # The entries that this rank has so far, by rank. It is empty once the rank knows of a mismatch.
    held = {call.topology.rank: entry}
    for target, source, _ in scope.rounds.exchanges:
        sent = packer.pack(held) if held and target is not None else _MISMATCH
        frame = exchange(call, target, sent, source, scope.largest_frame)
        if not isinstance(frame, bytes):
            frame = yield from frame
        if source is not None:
            last_source = source
            held = held | _entries_in(frame, source) if held and frame[0] != _MISMATCH[0] else {}
    if not held:
        return None
    entries = list(map(held.get, range(call.topology.size)))
    if set(map(type, entries)) != {bytes}:
        raise protocol_error(last_source, "its frame is malformed")
    return entries


def _entries_in(frame: bytes, source: int) -> dict[int, bytes]:
    try:
        entries = unpackb(frame, strict_map_key=False)
    except (ValueError, TypeError) as error:
        interrupts.reraise_interrupt(error)
        entries = None
    if type(entries) is not dict:
        raise protocol_error(source, "its frame is malformed")
    return entries


def fast_round(call: Call, key: int, data: bytes | memoryview, merge: Merge | None) -> Steps[memoryview | None]:
    """Makes the round on the fast path, in frames. Returns all ranks' data, or None after a mismatch.

    The data is combined by `merge`, or without that is joined in the ring's order.
    """
    scope = call.scope
    header = _MISMATCH + key.to_bytes(8, "little")
    start = len(header)
    # It is a whole frame, so that one which is only passed on needs no copy.
    held = header + data
    for target, source, side in scope.rounds.exchanges:
        frame = exchange(call, target, held, source, scope.largest_frame)
        if not isinstance(frame, bytes):
            frame = yield from frame
        if source is None:
            continue
        if held is _MISMATCH or not frame.startswith(header):
            held = _MISMATCH
        elif side is INSTEAD or len(held) == start:
            held = frame
        elif len(frame) > start:
            first, second = (frame, held) if side is BEFORE else (held, frame)
            if merge is None:
                held = first + second[start:]
            elif len(first) != len(second):
                raise protocol_error(source, "its data has the wrong size")
            else:
                merged = merge(first[start:], second[start:])
                held = _MISMATCH if merged is None else header + merged
    return None if held is _MISMATCH else memoryview(held)[start:]


def await_slots(call: Call, shared_slots: SharedSlots, key: int) -> Steps[bool]:
    """Waits for the others after this rank has posted in its slot. Returns whether all have posted the same key."""
    policy = call.scope.policy
    while True:
        outcome = shared_slots.meet(key, policy.spins if call.inline else 0, posts=False)
        if type(outcome) is bool:
            return outcome
        if outcome.has_ended:
            yield from await_abort(outcome.peer)
        yield (outcome,)


def _share_slots(call: Call, channel: Channel) -> Steps[SharedSlots | None]:
    """Sets up the group's shared slots. The ranks vote, and do without if any link is not shared memory."""
    others = [rank for rank in range(call.topology.size) if rank != call.topology.rank]
    links = yield from _await_links(channel.sender, others)
    senders = [link for link in links if isinstance(link, SlotSendLink)]
    votes = yield from _slow_round(call, packer.pack(senders == links))
    if votes != [packer.pack(True)] * call.topology.size:
        return None
    links = yield from _await_links(channel.receiver, others)
    receivers = {}
    for rank, link in zip(others, links, strict=True):
        if isinstance(link, DeadLink) and link.error:
            raise link.error
        if not isinstance(link, SlotReceiveLink):
            raise protocol_error(rank, "it has not shared its slots")
        receivers[rank] = link
    return SharedSlots(call.topology.rank, senders, receivers)


def _await_links(link_to: Callable[[int], Link], ranks: list[int]) -> Steps[list[Link]]:
    while unopened := [link for link in map(link_to, ranks) if link.path is LinkPath.UNOPENED]:
        yield unopened
    return list(map(link_to, ranks))
