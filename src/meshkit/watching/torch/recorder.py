"""Reads torch's flight recorders, which note every collective.

Counters take microseconds. Entries take up to a tenth of a second, in which the script's threads stand still. Stacks
would take seconds, and are never asked for.

Each backend has a recorder of its own, and what they hold depends on torch's release:

- Up to 2.10 they are off unless a variable gives them a size. Up to 2.7 Gloo has none.
- NCCL's first backend notes each call of a batch, and then the batch under the same number. Only that entry completes.
- From 2.15 "nccl" means the backend "nccl2", whose entries for a batch all complete at once. So a batch that hangs
  does not show there.
- From 2.16 Gloo notes messages. They complete only when the script waits for them, and so say nothing.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import pickle
import re
import sys
import weakref
from typing import Any, NamedTuple

from meshkit.core.view import derive_id
from meshkit.text import describe_exception, name_ranks, printable

# The first that is set counts. Releases that know both warn of the second.
_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DEFAULT_SIZE = 2000
# One explains its own hangs, and the other has none.
_NEED_NO_RECORDER = ("meshkit", "fake")
# The verbs whose inputs must be alike on all ranks. In the others, a root or an uneven split may well differ.
_ALIKE = {"all_reduce", "broadcast", "reduce", "all_gather", "_all_gather_base", "_reduce_scatter_base"}
_MESSAGE = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")

# A recorder, and this process's own number for a group in it.
Source = tuple[str, int]


class Counters(NamedTuple):
    """A group's counts of calls, which show movement and no more.

    They count messages too, and on Gloo `completed` can go backwards.
    """

    enqueued: int
    completed: int


class RecordedGroup(NamedTuple):
    """A process group on one backend."""

    # An id that is the same on every member.
    sequence: int
    # Its name in messages.
    label: str
    members: list[int]
    # torch's name for it.
    name: str


class Entry(NamedTuple):
    """A call, or a batch of them."""

    source: Source
    group: RecordedGroup
    # Its number among the group's collectives, or 0 for messages.
    number: int
    verb: str
    tensors: str
    # "send" or "recv", and the rank in the job at the other end.
    messages: tuple[tuple[str, int], ...]
    is_pending: bool
    # Whether it runs on the host, so that a rank which computes is not waiting for it.
    on_host: bool
    created_at: int
    # When it was seen to be complete, or 0. And on Gloo, what the group's counters count it as.
    completed_at: int = 0
    op_id: int = 0


def turn_on() -> None:
    """Gives the recorders a size where they have none by default. torch reads it as it makes its first group."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = getattr(sys.modules.get("torch"), "__version__", None) or importlib.metadata.version("torch")
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if release < (2, 11) and not _size_variable():
            newer, older = _BUFFER_SIZES
            os.environ[older if release < (2, 8) else newer] = str(_DEFAULT_SIZE)


def c10d() -> Any:
    """Returns torch's module of process groups, or None if the script has not imported it."""
    return sys.modules.get("torch.distributed.distributed_c10d")


def members_of(process_group: Any) -> list[int]:
    """Returns a group's ranks in the job, in the group's order, or none once it is destroyed."""
    return list(c10d()._world.pg_group_ranks.get(process_group, ()))


class Recorder:
    """Reads all backends' recorders. If a method raises, torch's table of groups is missing or has changed."""

    def __init__(self) -> None:
        # By backend, why its recorder has been given up.
        self.troubles: dict[str, str] = {}
        # For each process group, a device that each of its backends serves.
        self._devices: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        # Entries outlive their groups, whose names the next init_process_group gives out again.
        self._world: weakref.ref[Any] | None = None
        self._seen: set[Source] = set()
        self._dead: set[Source] = set()

    @property
    def misses_default_group(self) -> bool:
        """Whether no backend of the default group has a recorder that can be read."""
        world = c10d().GroupMember.WORLD
        names = self._devices.get(world, {}) if world else {}
        return bool(names) and names.keys() <= self.troubles.keys()

    @property
    def misses_batches(self) -> bool:
        """Whether a batch of messages could hang on a GPU without a pending entry."""
        return any(name != "gloo" and (name != "nccl" or name in self.troubles) for name in self._backends())

    def counters(self) -> dict[Source, Counters]:
        """Returns the counters of the groups that exist now."""
        counters: dict[Source, Counters] = {}
        for name in self._backends() - self.troubles.keys():
            try:
                counters |= self._counters_of(name)
            except Exception as error:
                self.troubles[name] = str(error) if isinstance(error, _UnrecordedError) else describe_exception(error)
        world = c10d().GroupMember.WORLD
        if world is None or self._world is None or self._world() is not world:
            self._dead |= self._seen
            self._world = None if world is None else weakref.ref(world)
        self._seen = set(counters)
        return {source: each for source, each in counters.items() if source not in self._dead}

    def entries(self) -> list[Entry]:
        """Returns the recorded calls of the groups that exist now, the oldest first."""
        entries: list[Entry] = []
        for name in self._backends() - self.troubles.keys():
            try:
                entries += self._entries_of(name)
            except Exception as error:
                self.troubles[name] = describe_exception(error)
        return sorted(entries, key=lambda entry: entry.created_at)

    def calls_begun(self, backend: str | None = None) -> list[int]:
        """Returns for each group a number that grows with every collective. torch keeps it even without a recorder."""
        numbers = []
        for group in list(c10d()._world.pg_names):
            for name, device in self._devices.get(group, {}).items():
                with contextlib.suppress(RuntimeError):  # not every backend counts
                    if device is not None and backend in (None, name):
                        numbers.append(group._get_backend(device)._get_sequence_number_for_group())
        return numbers

    def _backends(self) -> set[str]:
        """Returns the names that the groups' backends give themselves, which need not be those asked for."""
        world = c10d()._world
        names: set[str] = set()
        for group, asked_for in list(world.pg_backend_config.items()):
            if group not in self._devices:
                found = {group._get_backend(device).name(): device for device in group._device_types}
                self._devices[group] = found or {asked_for.rpartition(":")[2]: None}
            names.update(self._devices[group])
        return names.difference(_NEED_NO_RECORDER)

    def _counters_of(self, name: str) -> dict[Source, Counters]:
        # NCCL counts its first call before it has a communicator, and notes nothing until then.
        has_made_calls = not any(source[0] == name for source in self._seen) and max([0, *self.calls_begun(name)]) > 1
        dump = _dump(name, with_entries=False)
        if has_made_calls and not dump["pg_status"] and not dump["pg_config"]:
            raise _UnrecordedError("it is off, as it is up to torch 2.10 if watch() comes after init_process_group")
        return {
            (name, int(number)): Counters(status["last_enqueued_collective"], status["last_completed_collective"])
            for number, status in dump["pg_status"].items()
        }

    def _entries_of(self, recorder: str) -> list[Entry]:
        members = {name: members_of(group) for group, name in list(c10d()._world.pg_names.items())}
        groups: dict[str, RecordedGroup] = {}
        calls: dict[tuple[Source, bool, int], Entry] = {}
        for raw in _dump(recorder, with_entries=True)["entries"]:
            source = (recorder, raw["pg_id"])
            name, description = raw["process_group"]
            is_p2p = raw["is_p2p"]
            if source in self._dead or not members.get(name) or (is_p2p and recorder == "gloo"):
                continue
            if name not in groups:
                label = _label(description, members[name])
                groups[name] = RecordedGroup(derive_id(0, f"{recorder} {name}"), label, members[name], name)
            key = (source, is_p2p, raw["p2p_seq_id" if is_p2p else "collective_seq_id"])
            entry = _entry(source, groups[name], raw)
            if is_p2p and key in calls:
                entry = entry._replace(verb="batch_isend_irecv", messages=calls[key].messages + entry.messages)
            calls[key] = entry
        return list(calls.values())


class _UnrecordedError(Exception):
    """Raised when a backend's calls are not recorded, for a reason that is known."""


def _size_variable() -> str | None:
    return next(filter(os.environ.get, _BUFFER_SIZES), None)


def _dump(backend: str, with_entries: bool) -> Any:
    variable = _size_variable()
    if variable and os.environ[variable] == "0":
        raise _UnrecordedError(f"it is turned off by {variable}=0")
    native = sys.modules["torch"]._C._distributed_c10d
    function = getattr(native, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace", None)
    which = {} if backend in ("nccl", "gloo") else {"backend": backend}
    if function is None or (which and not hasattr(c10d(), "_maybe_attach_flight_recorder")):
        raise _UnrecordedError("this release has none")
    # The pickle is this process's own. The arguments: entries, their stacks, only the active ones.
    return pickle.loads(function(with_entries, False, False, **which))


def _label(description: str, members: list[int]) -> str:
    if description == "default_pg":
        return "the default group"
    name = "" if description in ("", "undefined") else f" '{printable(description, 50)}'"
    return f"the group{name} of {name_ranks(members)}"


def _entry(source: Source, group: RecordedGroup, raw: dict[str, Any]) -> Entry:
    verb = raw["profiling_name"].rpartition(":")[2]
    tensors = ""
    messages: tuple[tuple[str, int], ...] = ()
    if message := _MESSAGE.fullmatch(verb):
        verb = message[1]
        messages = ((verb, group.members[int(message[2])]),)
    elif verb in _ALIKE:
        inputs = zip(raw["input_dtypes"], raw["input_sizes"][:4], strict=False)
        tensors = ", ".join(f"{dtype}{shape}" for dtype, shape in inputs)
    # Up to 2.15 the state of Gloo's entries never moves. NCCL's are retired a little after they complete.
    is_pending = not raw["retired"] and raw["state"] != "completed"
    number = 0 if raw["is_p2p"] else raw["collective_seq_id"]
    on_host = source[0] == "gloo"
    entry = Entry(source, group, number, verb, tensors, messages, is_pending, on_host, raw["time_created_ns"])
    return entry._replace(completed_at=raw.get("time_discovered_completed_ns") or 0, op_id=raw.get("op_id", 0))
