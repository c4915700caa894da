"""Reads torch's flight recorders, which note every collective. All use of torch's private interface is here.

Counters take microseconds. Entries take up to a tenth of a second, in which the script's threads stand still. Stacks
would take seconds, and are never asked for.
"""

from __future__ import annotations

import os
import pickle
import re
import sys
import weakref
from typing import Any, NamedTuple

from meshkit.core.view import derive_id
from meshkit.text import name_ranks, printable

# Gloo has one recorder, and NCCL, in the builds that have it, another.
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
# The verbs whose inputs must be alike on all ranks. In the others, a root or an uneven split may well differ.
_ALIKE = {"all_reduce", "broadcast", "reduce", "all_gather", "_all_gather_base", "_reduce_scatter_base"}
_MESSAGE = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")

# A recorder, and this process's own number for a group in it.
Source = tuple[str, int]


class Counters(NamedTuple):
    """They show movement, and no more. They count messages too, and on Gloo `completed` can go backwards."""

    enqueued: int
    completed: int


class Group(NamedTuple):
    # The same on every member.
    sequence: int
    label: str
    members: list[int]


class Entry(NamedTuple):
    source: Source
    group: Group
    # 0 for a message.
    number: int
    verb: str
    tensors: str
    peer: int | None
    is_pending: bool
    # Whether it runs on the host, so that a rank which computes is not waiting for it.
    on_host: bool
    created_at: int
    # When it was seen to be complete, or 0. And on Gloo, what the group's counters count it as.
    completed_at: int = 0
    op_id: int = 0


class Recorder:
    """Any exception from here means that the interface is missing or has changed."""

    def __init__(self) -> None:
        # Entries outlive their groups, whose names the next init_process_group gives out again.
        self._world: weakref.ref[Any] | None = None
        self._seen: set[Source] = set()
        self._dead: set[Source] = set()

    def counters(self) -> dict[Source, Counters]:
        counters = {
            (name, int(number)): Counters(status["last_enqueued_collective"], status["last_completed_collective"])
            for name, dump in self._dumps(with_entries=False).items()
            for number, status in dump["pg_status"].items()
        }
        world = _c10d().GroupMember.WORLD
        if world is None or self._world is None or self._world() is not world:
            self._dead |= self._seen
            self._world = None if world is None else weakref.ref(world)
        self._seen = set(counters)
        return {source: each for source, each in counters.items() if source not in self._dead}

    def entries(self) -> list[Entry]:
        """The oldest first."""
        world = _c10d()._world
        members = {name: list(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}
        groups: dict[tuple[str, str], Group] = {}
        entries = []
        for recorder, dump in self._dumps(with_entries=True).items():
            for raw in dump["entries"]:
                source, (name, description) = (recorder, raw["pg_id"]), raw["process_group"]
                if source not in self._dead and members.get(name):
                    if (recorder, name) not in groups:
                        label = _label(description, members[name])
                        groups[recorder, name] = Group(derive_id(0, f"{recorder} {name}"), label, members[name])
                    entries.append(_entry(source, groups[recorder, name], raw))
        return sorted(entries, key=lambda entry: entry.created_at)

    def _dumps(self, with_entries: bool) -> dict[str, Any]:
        if next(filter(None, map(os.environ.get, _BUFFER_SIZES)), None) == "0":
            raise LookupError(f"it is turned off by {next(filter(os.environ.get, _BUFFER_SIZES))}=0")
        native = sys.modules["torch"]._C._distributed_c10d
        backends = str(list(_c10d()._world.pg_backend_config.values()))
        # The pickle is this process's own. The arguments: entries, their stacks, only the active ones.
        return {
            name: pickle.loads(getattr(native, function)(with_entries, False, False))
            for name, function in _DUMPS.items()
            if name in backends and (name == "gloo" or _c10d().is_nccl_available())
        }


def _c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def _label(description: str, members: list[int]) -> str:
    if description == "default_pg":
        return "the default group"
    name = "" if description in ("", "undefined") else f" '{printable(description, 50)}'"
    return f"the group{name} of {name_ranks(members)}"


def _entry(source: Source, group: Group, raw: dict[str, Any]) -> Entry:
    backend, _, verb = raw["profiling_name"].rpartition(":")
    tensors, peer = "", None
    if message := _MESSAGE.fullmatch(verb):
        verb, peer = message[1], group.members[int(message[2])]
    elif verb in _ALIKE:
        inputs = zip(raw["input_dtypes"], raw["input_sizes"][:4], strict=False)
        tensors = ", ".join(f"{dtype}{shape}" for dtype, shape in inputs)
    # Only NCCL's entries have a state that moves. They are retired a little after they complete.
    is_pending = not raw["retired"] and raw["state"] != "completed"
    number = 0 if raw["is_p2p"] else raw["collective_seq_id"]
    entry = Entry(source, group, number, verb, tensors, peer, is_pending, backend == "gloo", raw["time_created_ns"])
    return entry._replace(completed_at=raw.get("time_discovered_completed_ns") or 0, op_id=raw.get("op_id", 0))
