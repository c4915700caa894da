"""The round with which every collective opens: each rank learns each rank's entry, in ceil(log2 P) steps.

An entry is a signature, which must be the same everywhere, and a small body. Since the round does not
depend on the verb, ranks that disagree still complete it, and all of them see the disagreement.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

from msgpack import unpackb

from meshkit import errors
from meshkit.algorithms.executor import garbled
from meshkit.algorithms.frames import exchange
from meshkit.algorithms.schedules import doubling_steps
from meshkit.core.call import PREPARING, Call, Steps
from meshkit.errors import MeshError, MismatchError, PayloadError
from meshkit.text import describe_call, describe_exception, indented, name_ranks, odd_ones, printable, ranks_by
from meshkit.values.packing import packer

# More than any entry takes beside its payload: a tag, a failure's text, or a call site.
ENTRY_OVERHEAD = 16 << 10
_OFFER = "offer"  # in place of the terms
_TOLD_AS_THEY_ARE = {kind.__name__: kind for kind in (errors.ConfigError, MismatchError, errors.MeshTimeoutError)}

Signature = tuple[int, str, str | None, str | None]  # number, verb, tag, terms
Entry = tuple[Signature, Any]

_steps_of = functools.lru_cache(maxsize=256)(doubling_steps)


def open_call(call: Call, terms: str | None, body: Any, checked: bool = True) -> Steps[list[Any]]:
    """Returns every rank's body, in rank order. `terms` are the arguments that must agree, in words.

    Unless `checked`, it returns the whole entries, whatever they say. A rank that cannot make the call has no terms.
    """
    while call.phase is PREPARING and not call.begin():
        yield ()
    call.can_refuse = False
    scope, rank, size = call.scope, call.topology.rank, call.topology.size
    # A rank that failed gives no tag, since the tag may be what was wrong.
    signature = (
        call.number,
        call.verb,
        None if terms is None else call.tag if scope.settings.check_tags else "",
        terms,
    )
    held: tuple[Entry, ...] = ((signature, body),)
    for target, source, count in _steps_of(rank, size):
        frame = yield from exchange(
            call, target, packer.pack(held[:count]), source, scope.tuning.inline_total + size * ENTRY_OVERHEAD
        )
        try:
            arrived = unpackb(frame, use_list=False)
            for (_, _, _, _), _ in arrived:
                count -= 1
            held += arrived
        except (ValueError, TypeError):
            raise garbled(source, "its frame is malformed") from None
        if count:
            raise garbled(source, "its frame is malformed")
    entries = held[rank::-1] + held[:rank:-1]
    if not checked:
        return list(entries)
    bodies = []
    for theirs, their_body in entries:
        if theirs != signature:
            scope.on_offers(call, (yield from _offers_in(call, entries)))
            return (yield from open_call(call, terms, body))
        bodies.append(their_body)
    return bodies


def circulate_offers(call: Call, offer: Any) -> Steps[list[Any]]:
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


def report_of(error: Exception) -> tuple[str, str]:
    """A local failure, for the peers: its class and its text."""
    kind = next((name for name, kind in _TOLD_AS_THEY_ARE.items() if isinstance(error, kind)), "")
    return kind, printable(str(error), 1000) if isinstance(error, MeshError) else describe_exception(error)


def error_from(report: Any, ranks: Sequence[int], call: str) -> MeshError:
    kind, text = report
    return _TOLD_AS_THEY_ARE.get(str(kind), PayloadError)(
        f"{call} failed on {name_ranks(ranks)}: {printable(str(text), 4000)}", ranks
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
