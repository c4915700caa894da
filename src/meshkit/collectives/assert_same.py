"""`assert_same`: compares one digest of each rank's value. Only if those differ do the leaves' digests travel."""

from __future__ import annotations

from typing import Any

from meshkit.collectives.allgather import share_metadata
from meshkit.collectives.from_gpu import await_current_stream
from meshkit.core.call import Call, Steps
from meshkit.errors import MismatchError
from meshkit.text import indented, name_ranks, odd_ones, printable, ranks_by
from meshkit.values.digests import digest_leaves, digest_of

# How many different values, and how many of their leaves, an error shows.
_MOST_VERSIONS = 4
_MOST_LEAVES = 5

# By path: what kind of thing is there, and its digest.
Table = dict[str, tuple[str, bytes]]


def assert_same(call: Call, value: Any) -> Steps[None]:
    yield from await_current_stream(call)
    leaves = digest_leaves(value)
    digests = yield from share_metadata(call, digest_of(leaves))
    # The ranks that hold each version of the value, the commonest first.
    versions = list(ranks_by(enumerate(digests)).values())
    if len(versions) == 1:
        call.complete()
        return
    # One rank speaks for each of the commonest versions, so that the traffic does not grow with the world.
    shown = versions[:_MOST_VERSIONS]
    speaks = call.topology.rank in [ranks[0] for ranks in shown]
    tables = yield from share_metadata(call, {path: tuple(leaf) for path, leaf in leaves.items()} if speaks else None)
    call.complete()
    odd = odd_ones(versions)
    heading = f"the ranks hold {len(versions)} different values"
    if len(odd) < call.topology.size:
        heading = f"the value on {name_ranks(odd)} is not that of the others"
    differences = _describe_differences([(ranks, tables[ranks[0]]) for ranks in shown])
    raise MismatchError(f"{call} failed: {heading}. {differences}", odd)


def _describe_differences(versions: list[tuple[list[int], Table]]) -> str:
    """Returns the text that lists the first leaves which differ. Each version is its ranks and its table."""
    paths = dict.fromkeys(path for _, table in versions for path in table)
    differing = [path for path in paths if len({table.get(path) for _, table in versions}) > 1]
    lines = []
    for path in differing[:_MOST_LEAVES]:
        holders = ranks_by((rank, table.get(path)) for ranks, table in versions for rank in ranks)
        kinds = {leaf[0] if leaf else None for leaf in holders}
        if len(kinds) == 1:
            most, *others = map(name_ranks, holders.values())
            claims = f"{kinds.pop()}, with other bits on {others[0]} than on {most}"
            claims += "".join(f", and others again on {ranks}" for ranks in others[1:])
        else:
            claims = "; ".join(f"{leaf[0] if leaf else 'missing'} on {name_ranks(r)}" for leaf, r in holders.items())
        lines.append(f"value{printable(path, 200)}: {printable(claims)}")
    count = "One part differs" if len(differing) == 1 else f"{len(differing):,} parts differ"
    if len(differing) > _MOST_LEAVES:
        count += ", first of all"
    return f"{count}:{indented(lines)}"
