"""Writes the ranks' calls in Chrome's trace format, on one clock."""

from __future__ import annotations

import dataclasses
import heapq
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from meshkit.text import name_ranks, printable, ranks_by
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__

_NO_CLOCK = "its calls are left out, since it did not tell the time"
_NO_CALLS = "no rank was seen in a call in that time. `meshkit status` says where they are"


@dataclasses.dataclass
class _RankTrace:
    """All that a trace has of one rank."""

    process: str = ""
    calls: list[pb.TracePart.Call] = dataclasses.field(default_factory=list)
    offsets: list[pb.TracePart.Offset] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def on_masters_clock(self, time: float) -> float:
        """Converts a time of the rank's. A drift between the two comparisons of the clocks is taken to be even."""
        first, last = self.offsets[0], self.offsets[-1]
        part = min(max((time - first.at) / (last.at - first.at), 0), 1) if last.at > first.at else 0
        return time + first.offset + part * (last.offset - first.offset)


class Trace:
    """A trace of one job, or of a watched job together with the one that the same ranks form by calling meshkit."""

    def __init__(self) -> None:
        self._jobs: dict[str, dict[int, _RankTrace]] = {}

    def add(self, job: str, parts: Iterable[pb.TracePart]) -> None:
        ranks = self._jobs.setdefault(job, {})
        for part in parts:
            rank = ranks.setdefault(part.rank, _RankTrace())
            rank.process = rank.process or part.process
            rank.calls += part.calls
            if part.HasField("offset"):
                rank.offsets.append(part.offset)
            if part.note:
                rank.notes.append(printable(part.note))
        for rank in ranks.values():
            if rank.calls and not rank.offsets:
                rank.calls.clear()
                rank.notes.append(_NO_CLOCK)

    @property
    def calls(self) -> int:
        return sum(len(rank.calls) for _, rank in self._all_ranks())

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len({number for number, _ in self._all_ranks()})

    @property
    def clock_error(self) -> float:
        """The most seconds by which a rank's times may be off."""
        return max((offset.error for _, rank in self._all_ranks() for offset in rank.offsets), default=0)

    @property
    def notes(self) -> list[str]:
        """A line for each thing that the trace lacks, with the ranks concerned."""
        alike = ranks_by((number, note) for number, rank in self._all_ranks() for note in rank.notes)
        notes = [f"{name_ranks(ranks)}: {note}" for note, ranks in alike.items()]
        return notes if notes or self.calls else [_NO_CALLS]

    def write(self, file: TextIO) -> None:
        about: dict[str, Any] = {
            "meshkit": __version__,
            "jobs": [printable(job) for job in self._jobs],
            "notes": self.notes,
            "clock_error_us": math.ceil(self.clock_error * 1e6),
        }
        # Events are written one by one, since there may be millions.
        file.write(f'{{"displayTimeUnit": "ms", "otherData": {json.dumps(about)}, "traceEvents": [')
        for index, event in enumerate(self._events()):
            file.write(f"{',' if index else ''}\n{json.dumps(event, separators=(',', ':'))}")
        file.write("\n]}\n")

    def _all_ranks(self) -> Iterator[tuple[int, _RankTrace]]:
        for ranks in self._jobs.values():
            yield from ranks.items()

    def _events(self) -> Iterator[dict[str, Any]]:
        firsts = (r.on_masters_clock(min(call.start for call in r.calls)) for _, r in self._all_ranks() if r.calls)
        origin = min(firsts, default=0)
        by_number: dict[int, list[_RankTrace]] = {}
        for number, rank in self._all_ranks():
            by_number.setdefault(number, []).append(rank)
        tracks = 0
        for number, several in sorted(by_number.items()):
            name = f"rank {number} ({printable(several[0].process)})"
            yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": number, "args": {"sort_index": number}}
            events = [_event(number, rank, call, origin) for rank in several for call in rank.calls]
            events.sort(key=lambda event: event["ts"])
            # Perfetto takes a thread's id to be unique among all processes, and a process's own to be its first thread.
            first = max(by_number) + 1 + tracks
            lanes = _assign_tracks([(event["ts"], event["ts"] + event["dur"]) for event in events])
            for lane in range(max(lanes, default=-1) + 1):
                name = "overlapping calls" if lane else "calls"
                yield {"ph": "M", "name": "thread_name", "pid": number, "tid": first + lane, "args": {"name": name}}
                tracks += 1
            for event, lane in zip(events, lanes, strict=True):
                yield event | {"tid": first + lane}


def _event(number: int, rank: _RankTrace, call: pb.TracePart.Call, origin: float) -> dict[str, Any]:
    start, end = (round((rank.on_masters_clock(time) - origin) * 1e6) for time in (call.start, call.end))
    details = {"group": printable(call.group), "call": call.number, "unfinished": call.is_unfinished}
    return {
        "ph": "X",
        "name": printable(call.name),
        "pid": number,
        "ts": start,
        "dur": max(end - start, 0),
        "args": {name: value for name, value in details.items() if value},
    }


def _assign_tracks(spans: Sequence[tuple[int, int]]) -> list[int]:
    """Returns for each span, in the order of their starts, the first track on which it overlaps no other."""
    lanes: list[int] = []
    free: list[int] = []
    busy: list[tuple[int, int]] = []  # end and track
    for start, end in spans:
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes.append(heapq.heappop(free) if free else len(busy))
        heapq.heappush(busy, (end, lanes[-1]))
    return lanes
