"""The full round with which a collective opens unless it has a plan: each rank learns each rank's entry.

An entry is a signature, which must be the same everywhere, and a small body. Since the round does not
depend on the verb, ranks that disagree still complete it, and all of them see the disagreement.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from msgpack import unpackb

from meshkit import errors
from meshkit.algorithms.executor import garbled
from meshkit.collectives.rounds import begin, share_entries
from meshkit.core.call import Call, Steps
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
from meshkit.values.codec.packing import packer

# More than any entry takes beside its payload: a tag, a failure's text, or a call site.
ENTRY_OVERHEAD = 16 << 10
_OFFER = "offer"  # in place of the terms
# In place of the tag, for a call that `may_cross`. Any tag is a string.
_IN_A_HANDLER: Any = True
_OUTSIDE = "outside its handlers"
_SET_A_FLAG = (
    "\nA signal can reach the ranks between different calls. Have the handler only set a flag, on which the ranks "
    "agree in their loop. If these calls are meant for each other, give both the same tag"
)
_TOLD_AS_THEY_ARE = {
    kind.__name__: kind for kind in (errors.ConfigError, MismatchError, errors.MeshTimeoutError, errors.OutOfDataError)
}

T = TypeVar("T")
Signature = tuple[int, str, str | None, str | None]  # number, verb, tag, terms
Entry = tuple[Signature, Any]


def open_call(call: Call, terms: str | None, body: Any, checked: bool = True) -> Steps[list[Any]]:
    """Returns every rank's body, in rank order. `terms` are the arguments that must agree, in words.

    Unless `checked`, it returns the whole entries, whatever they say. A rank that cannot make the call has no terms.
    """
    yield from begin(call)
    # A rank that failed gives no tag, since the tag may be what was wrong.
    tag = None if terms is None else call.tag if call.scope.settings.check_tags else ""
    if call.may_cross and tag is not None:
        tag = _IN_A_HANDLER
    signature = (call.number, call.verb, tag, terms)
    own, packed = packer.pack((signature, body)), None
    call.can_refuse = False
    while packed is None:
        packed = yield from share_entries(call, own)
    entries: list[Any] = []
    try:
        for entry in packed:
            theirs, body_of_theirs = unpackb(entry, use_list=False)
            if theirs != signature and (type(theirs) is not tuple or len(theirs) != len(signature)):
                raise ValueError
            entries.append((theirs, body_of_theirs))
    except (ValueError, TypeError) as error:
        interrupts.reraise_interrupt(error)
        raise garbled(len(entries), "its entry is malformed") from None
    signatures, bodies = zip(*entries, strict=True)
    if checked and signatures.count(signature) == len(signatures):
        return list(bodies)
    tags = [theirs[2] for theirs in signatures]
    if _IN_A_HANDLER in tags and tags.count(_IN_A_HANDLER) < len(tags):
        if None in tags:  # a rank has failed, and the call ends whoever made it
            entries = [((*theirs[:2], None, theirs[3]), body) for theirs, body in entries]
        else:
            yield from _refuse_crossing(call)
            return (yield from open_call(call, terms, body, checked))
    if not checked:
        return entries
    call.scope.on_proposals(call, (yield from _offers_in(call, entries)))
    return (yield from open_call(call, terms, body))


def learn_round_trip(call: Call) -> Steps[None]:
    """Agrees on the group's longest round trip, in the first large broadcast between hosts. That takes a round."""
    rounds = call.scope.rounds
    if rounds.round_trip is None and call.topology.host_count > 1:
        own = max([link.round_trip for link in call.scope.channel.senders.values()], default=0.0)
        rounds.round_trip = max((yield from open_call(call, "round trip", own)))
        rounds.plans.clear()  # larger broadcasts may now have one


def _refuse_crossing(call: Call) -> Steps[None]:
    """For a call that only some ranks make in a signal handler. Raises if the others have a handler of their own.

    Their signal may be yet to come, and their handler's call is the one that is meant. Where they have none, their
    call is the only partner that there is.
    """
    place = _OUTSIDE if call.handling is Handling.OUTSIDE else "in a signal handler" if call.may_cross else "as usual"
    places = [body for _, body in (yield from open_call(call, None, place, checked=False))]
    if _OUTSIDE not in places:
        call.handling = Handling.NO_HANDLER
        return
    claims = [printable(str(each), 100) for each in places]
    error = yield from _mismatch(call, claims, f"a signal handler's call has met another call, in {call}", _SET_A_FLAG)
    call.scope.queue.state.give_up(error, f"gave up in {call}: {describe_exception(error)}")
    raise error


def exchange_proposals(call: Call, offer: Any) -> Steps[list[Any]]:
    """Opens a call with an offer to make it another way, such as by NCCL. Returns each rank's offer, or None.

    Unless all agree on that way, the call is then opened again as usual. A rank that made no offer
    does so by itself, so a call on the CPU pays nothing for the possibility.
    """
    return (yield from _offers_in(call, (yield from open_call(call, _OFFER, offer, checked=False))))


def _offers_in(call: Call, entries: Sequence[Entry]) -> Steps[list[Any]]:
    """Raises the disagreement, unless the entries are of one call, and differ in that some are offers."""
    terms = [signature[3] for signature, _ in entries]
    if _OFFER not in terms or None in terms or len({signature[:3] for signature, _ in entries}) > 1:
        yield from _raise_disagreement(call, entries)
    return [body if signature[3] == _OFFER else None for signature, body in entries]


def refuse_call(call: Call, error: Exception) -> Steps[Any]:
    """Takes part in the round only to say that this rank cannot make the call, so that nobody waits for it."""
    entries = yield from open_call(call, None, report_of(error), checked=False)
    yield from _raise_disagreement(call, entries, error)


def vote(call: Call, plan: bytes, failure: Exception | None) -> Steps[None]:
    """A second round, for a plan that each rank has made for itself. Returns only if all have made the same one."""
    ballots = yield from open_call(call, "vote", report_of(failure) if failure else plan)
    failed = [rank for rank, ballot in enumerate(ballots) if type(ballot) is tuple]
    if failed or ballots.count(plan) < len(ballots):
        call.complete()
        if failure:
            raise failure
        if failed:
            raise error_from(ballots[failed[0]], failed, str(call))
        odd = odd_ones(list(ranks_by(enumerate(ballots)).values()))
        raise MismatchError(f"{call} failed: {name_ranks(odd)} find other arrays in the values than the rest", odd)


def everywhere(call: Call, rebuild: Callable[[], T], last: bool = True) -> Steps[T]:
    """For values that a rank may lack the classes for. Returns what `rebuild` does, or all ranks raise one error."""
    result = failure = None
    try:
        result = rebuild()
    except Exception as error:
        interrupts.reraise_interrupt(error)
        failure = error
    ballots = yield from open_call(call, "vote", failure and report_of(failure))
    failed = [rank for rank, ballot in enumerate(ballots) if ballot]
    if failed or last:
        call.complete()
    if failed:
        raise error_from(ballots[failed[0]], failed, str(call)) from (failure and failure.__cause__)
    return result  # type: ignore[return-value]


def report_of(error: Exception) -> tuple[str, str]:
    """A local failure, for the peers: its class and its text."""
    kind = next((name for name, kind in _TOLD_AS_THEY_ARE.items() if isinstance(error, kind)), "")
    return kind, printable_lines(str(error)[:1000]) if isinstance(error, MeshError) else describe_exception(error)


def error_from(report: Any, ranks: Sequence[int], call: str) -> MeshError:
    if type(report) is not tuple or len(report) != 2:
        return garbled(ranks[0], "its report of a failure is malformed")
    kind, text = report
    return _TOLD_AS_THEY_ARE.get(str(kind), PayloadError)(
        f"{call} failed on {name_ranks(ranks)}: {printable_lines(str(text)[:4000])}", ranks
    )


def _raise_disagreement(call: Call, entries: Sequence[Entry], own_failure: Exception | None = None) -> Steps[NoReturn]:
    signatures = [signature for signature, _ in entries]
    tags = {tag for _, _, tag, _ in signatures} - {None}
    if len({signature[:2] for signature in signatures}) > 1 or len(tags) > 1:
        calls = [describe_call(str(verb), tag) for _, verb, tag, _ in signatures]
        error = yield from _mismatch(call, calls, "the ranks are in different calls", _OUT_OF_STEP)
        # All agree on this too, but no later call could be trusted to meet its like.
        call.scope.queue.state.give_up(error, f"gave up in {call}: {describe_exception(error)}")
        raise error
    failed = [rank for rank, signature in enumerate(signatures) if signature[3] is None]
    if failed:
        call.complete()
        error = error_from(entries[call.topology.rank if own_failure else failed[0]][1], failed, str(call))
        raise error from (None if isinstance(own_failure, MeshError) else own_failure)
    terms = [printable(str(signature[3]), 200) or "any function" for signature in signatures]
    raise (yield from _mismatch(call, terms, f"the ranks disagree about the arguments of {call}", ""))


_OUT_OF_STEP = "\nEvery rank must make the same calls in the same order: look for a call under an `if`"


def _mismatch(call: Call, claims: list[str], heading: str, advice: str) -> Steps[MeshError]:
    entries = yield from open_call(call, None, call.where(), checked=False)
    call.complete()
    groups = ranks_by(enumerate(claims))
    lines = [
        f"{name_ranks(ranks)}: {claim} at {printable(str(entries[ranks[0]][1]), 300)}"
        for claim, ranks in groups.items()
    ]
    return MismatchError(f"{heading}:{indented(lines)}{advice}", odd_ones(list(groups.values())))
