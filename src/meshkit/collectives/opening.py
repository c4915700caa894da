"""The round with which every collective opens: each rank learns each rank's entry, in ceil(log2 P) steps.

An entry is a signature, which must be the same everywhere, and a small body. Since the round does not
depend on the verb, ranks that disagree still complete it, and all of them see the disagreement.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from msgpack import unpackb

from meshkit.algorithms.executor import exchange
from meshkit.collectives.team import OutOfStepError, Team, garbled
from meshkit.errors import ConfigError, MeshError, MismatchError, PayloadError
from meshkit.text import describe_call, describe_exception, indented, name_ranks, printable, ranks_by

# More than any entry takes beside its payload: a tag, a failure's text, or a call site.
ENTRY_OVERHEAD = 16 << 10
_OFFER = "offer"  # in place of the terms

Signature = tuple[int, str, str | None, str | None]  # number, verb, tag, terms
Entry = tuple[Signature, Any]


def open_call(team: Team, terms: str, body: Any) -> list[Any]:
    """Returns every rank's body, in rank order. `terms` are the arguments that must agree, in words."""
    signature = (team.number, team.verb, team.tag, terms)
    entries = _circulate(team, (signature, body))
    bodies = []
    for theirs, their_body in entries:
        if theirs != signature:
            team.on_offers(_offers_in(team, entries))
            return open_call(team, terms, body)
        bodies.append(their_body)
    return bodies


def circulate_offers(team: Team, offer: Any) -> list[Any]:
    """Opens a call with an offer to make it another way, such as by NCCL. Returns each rank's offer, or None.

    Unless all agree on that way, the call is then opened again as usual. A rank that made no offer
    does so by itself, so a call on the CPU pays nothing for the possibility.
    """
    return _offers_in(team, _circulate(team, ((team.number, team.verb, team.tag, _OFFER), offer)))


def _offers_in(team: Team, entries: Sequence[Entry]) -> list[Any]:
    """Raises the disagreement, unless the entries are of one call, and differ in that some are offers."""
    terms = [signature[3] for signature, _ in entries]
    if _OFFER not in terms or None in terms or len({signature[:3] for signature, _ in entries}) > 1:
        _raise_disagreement(team, entries)
    return [body if signature[3] == _OFFER else None for signature, body in entries]


def refuse_call(team: Team, error: Exception) -> NoReturn:
    """Takes part in the round only to say that this rank cannot make the call, so that nobody waits for it."""
    _raise_disagreement(team, _circulate(team, ((team.number, team.verb, None, None), report_of(error))), error)


def report_of(error: Exception) -> tuple[bool, str]:
    """A local failure, for the peers: whether an argument was at fault, and the text."""
    text = printable(str(error), 1000) if isinstance(error, MeshError) else describe_exception(error)
    return isinstance(error, ConfigError), text


def error_from(report: Any, ranks: Sequence[int], call: str) -> MeshError:
    bad_argument, text = report
    message = f"{call} failed on {name_ranks(ranks)}: {printable(str(text), 4000)}"
    return ConfigError(message, ranks) if bad_argument else PayloadError(message, ranks)


def _circulate(team: Team, entry: Entry) -> Sequence[Entry]:
    """Bruck's all-gather. After each step a rank holds the entries of itself and of the ranks just below it."""
    team.opened = True
    held: tuple[Entry, ...] = (entry,)
    limit = team.tuning.inline_total + team.size * ENTRY_OVERHEAD
    for target, source, count in team.steps:
        frame = exchange(team.lane, target, team.pack(held[:count]), source, limit)
        try:
            arrived = unpackb(frame, use_list=False)
            for (_, _, _, _), _ in arrived:
                count -= 1
            held += arrived
        except (ValueError, TypeError):
            count = -1
        if count:
            raise garbled(source, "its frame is malformed")
    return held[team.rank :: -1] + held[: team.rank : -1]


def _raise_disagreement(team: Team, entries: Sequence[Entry], own_failure: Exception | None = None) -> NoReturn:
    signatures = [signature for signature, _ in entries]
    # A rank that failed gives no tag, since the tag may be what was wrong.
    tags = {tag for _, _, tag, _ in signatures} - {None}
    if len({signature[:2] for signature in signatures}) > 1 or len(tags) > 1:
        calls = [describe_call(str(verb), tag) for _, verb, tag, _ in signatures]
        error = _mismatch(team, calls, "the ranks are in different calls", _OUT_OF_STEP)
        raise OutOfStepError(error, known_to_all=True)
    call = describe_call(team.verb, team.tag)
    failed = [rank for rank, signature in enumerate(signatures) if signature[3] is None]
    if failed:
        first = team.rank if own_failure else failed[0]
        error = error_from(entries[first][1], failed, call)
        raise error from (None if isinstance(own_failure, MeshError) else own_failure)
    terms = [printable(str(signature[3]), 200) or "any function" for signature in signatures]
    raise _mismatch(team, terms, f"the ranks disagree about the arguments of {call}", "")


_OUT_OF_STEP = "\nEvery rank must make the same calls in the same order: look for a call under an `if`"


def _mismatch(team: Team, claims: list[str], heading: str, advice: str) -> MeshError:
    sites = [printable(str(site), 300) for _, site in _circulate(team, ((0, "", None, None), team.call_site()))]
    groups = ranks_by(enumerate(claims))
    lines = [f"{name_ranks(ranks)}: {claim} at {sites[ranks[0]]}" for claim, ranks in groups.items()]
    return MismatchError(f"{heading}:{indented(lines)}{advice}", odd_ones(list(groups.values())))


def odd_ones(groups: list[list[int]]) -> list[int]:
    """The ranks outside the largest group, which comes first. If no group is largest, all of them."""
    tie = len(groups) > 1 and len(groups[0]) == len(groups[1])
    return [rank for ranks in groups[0 if tie else 1 :] for rank in ranks]
