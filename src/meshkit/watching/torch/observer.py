"""Works out from outside a thread whether it waits in torch.distributed, and in which call.

The rules:

- A recorded call is a wait once its group has completed nothing for a while. The rank's wait is its oldest such call.
  On a GPU that is all, since Python runs ahead. On the host, the thread must be idle too, or the call is async.
- A thread that waits for a message on the host says so itself (p2p_hooks.py), and that comes first.
- Without either, the rank waits if its thread stands still in a call of torch's, and begins no collective. That
  covers the making of groups and of NCCL's communicators, and a backend whose recorder cannot be read.
- Where a recorder misses batches of messages, a rank whose last ones are old may be waiting. The master decides.
- A rank is starved once its thread has been idle in one fetch from a DataLoader for as long as a warning takes.
- Entries are read only on suspicion, and within an allowance of time, until a warning is near.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable

from meshkit.core.view import derive_id
from meshkit.process.stacks import describe_frames, frames_of, own_frames
from meshkit.protocol import pack_ranks
from meshkit.text import describe_exception
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.script_thread import ScriptThread
from meshkit.watching.torch import p2p_hooks, torch_stacks
from meshkit.watching.torch.activity import describe_activity, describe_caller
from meshkit.watching.torch.recorder import Counters, Entry, Recorder, Source

# The seconds without progress after which a call counts as a wait.
_STILL_FOR = 1.0
# A thread that uses less than this share of a core is not computing.
_IDLE_SHARE = 0.02
# The share of the time that may go on reading entries, and how many seconds of that can be saved up.
_ALLOWANCE = 0.004
_MOST_SAVED = 0.5
# These keep a state under the smallest message limit.
_MOST_GROUPS = 128
_GROUPS_WITH_CALLS = 8
_CALLS_EACH_WAY = 4
_MOST_CHANNELS = 256


class ObservedThread(ScriptThread):
    """The script's thread, with what is needed only to explain a hang."""

    def wrapped_call(self) -> p2p_hooks.HookedCall | None:
        return p2p_hooks.running_in(self.thread.ident or 0)

    def exception(self) -> BaseException | None:
        """Returns the exception that the thread is handling, as in a `finally` that hangs."""
        found: object = sys._current_exceptions().get(self.thread.ident or 0)
        found = found[1] if isinstance(found, tuple) else found  # before Python 3.12
        return found if isinstance(found, BaseException) else None


class Observer:
    """Applies those rules to one thread. Only the watcher's thread uses it."""

    def __init__(
        self, script: ObservedThread, stall_warning: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._script = script
        self._clock = clock
        self._stall_warning = stall_warning
        self._still_for = min(_STILL_FOR, stall_warning / 2)
        # From this age of a wait on, entries are read whatever that costs, since a warning is near.
        self._urgent_after = max(stall_warning - 1, 0)
        self._recorder: Recorder | None = Recorder()
        # Why all recorders have been given up.
        self._recorder_failure = ""
        self._rank = 0
        self._counters: dict[Source, Counters] = {}
        # Since when each group has completed nothing, although it had something to complete.
        self._still_since: dict[Source, float] = {}
        # The entries that were last read, those of them that are pending, and each group's counters at that time.
        self._entries: list[Entry] = []
        self._backlog: list[Entry] = []
        self._read_with: dict[Source, Counters] = {}
        # The seconds that may still go on reading entries.
        self._allowance = _MOST_SAVED
        # The last look; since when the thread has used no processor; and since when it has been at one position.
        self._looked_at = self._idle_since = self._resting_since = clock()
        self._cpu_time = 0.0
        # The call of torch's that the thread is in; the same if it is a wrapped one; and what tells it from the next.
        self._call: str | None = None
        self._wrapped: p2p_hooks.HookedCall | None = None
        self._position: object = None
        # The fetch from a DataLoader in which the thread is idle, and since when.
        self._fetch: object = None
        self._fetching_since = clock()
        # The counts of messages on GPUs, and when they last changed.
        self._counts: dict[tuple[str, str, int], int] = {}
        self._counted_at = clock()

    @property
    def troubles(self) -> list[str]:
        """A phrase for each reason why it sees less than it should."""
        reasons = self._recorder.troubles if self._recorder else {"any backend": self._recorder_failure}
        return [f"cannot read this torch's flight recorder for {name} ({why})" for name, why in reasons.items()]

    @property
    def is_starved(self) -> bool:
        return self._fetch is not None and self._looked_at - self._fetching_since >= self._stall_warning

    def look(self, rank: int, world_size: int) -> pb.Wait | None:
        """Looks at the thread and the recorder, and returns the rank's wait. It is called a few times a second."""
        self._rank = rank
        now, cpu_time = self._clock(), self._script.cpu_time()
        elapsed = now - self._looked_at
        self._looked_at = now
        if cpu_time - self._cpu_time > _IDLE_SHARE * max(elapsed, 0.1):
            self._idle_since = now
        self._cpu_time = cpu_time
        self._allowance = min(self._allowance + _ALLOWANCE * elapsed, _MOST_SAVED)
        self._try_recorder(lambda recorder: self._follow_counters(recorder.counters(), now))
        self._try_recorder(lambda _: self._follow_counts(p2p_hooks.counts(), now))
        self._follow_stack(now)
        for source, counters in self._counters.items():
            still = now - self._still_since[source]
            if still >= self._still_for and self._read_with.get(source) != counters:
                # The counters can hide a pending call, so a long silence is looked into in any case.
                is_urgent = still >= self._urgent_after and not self._is_known(source)
                if is_urgent or counters.enqueued != counters.completed:
                    self.read_entries(is_urgent)
        unrecorded = self._unrecorded_wait(world_size, now)
        if unrecorded and unrecorded.to_peer and all(entry.on_host for entry in self._backlog):
            return unrecorded
        return self._recorded_wait(now) or unrecorded or self._possible_wait(now)

    def read_entries(self, at_any_cost: bool) -> None:
        """Reads the recorder's entries if they have changed, and if the allowance or `at_any_cost` permits."""
        if self._read_with != self._counters and (at_any_cost or self._allowance > 0):
            self._try_recorder(self._read)

    def state(self, wait: pb.Wait | None, error: BaseException | None = None) -> pb.RankState:
        """Returns what the master is told of this rank. With `error`, the stack is that exception's."""
        frames = frames_of(error or self._script.frame())
        state = pb.RankState(stack=describe_frames(frames), own_frames=map(str, own_frames(frames)[:3]), wait=wait)
        state.is_starved = self.is_starved
        if wait and frames:
            state.wait.site = own_frames(frames)[0].site
        if not error:
            state.activity = describe_caller(frames) if wait else describe_activity(frames)
        for (group, verb, peer), count in list(self._counts.items())[-_MOST_CHANNELS:]:
            state.messages[p2p_hooks.channel(group, verb, self._rank, peer)] = count
        handled = None if error else self._script.exception()
        if handled:
            state.handling = describe_exception(handled)
        state.recorded.extend(_summarise(self._entries))
        if self._entries and self._read_with == self._counters:
            state.last_call = _describe(self._entries[-1])
        return state

    # ---- The recorder ----

    def _try_recorder(self, use: Callable[[Recorder], None]) -> None:
        """Uses the recorder, and gives it up for good if that raises. Hangs are then explained by stacks alone."""
        try:
            if self._recorder:
                use(self._recorder)
        except Exception as error:
            self._recorder = None
            self._counters = {}
            self._entries, self._backlog = [], []
            self._recorder_failure = describe_exception(error)

    def _follow_counters(self, counters: dict[Source, Counters], now: float) -> None:
        for source, new in counters.items():
            old = self._counters.get(source)
            has_begun = old is not None and old.enqueued == old.completed and new.enqueued != old.enqueued
            if old is None or new.completed != old.completed or has_begun:
                self._still_since[source] = now
        self._counters = counters

    def _read(self, recorder: Recorder) -> None:
        started = time.thread_time()
        self._entries = recorder.entries()
        self._read_with = dict(self._counters)
        self._backlog = [entry for entry in self._entries if entry.is_pending]
        # torch does not change counters and entries in one step, so a call that has just completed may look pending.
        for source in {entry.source for entry in self._backlog}:
            if self._looked_at - self._still_since.get(source, math.inf) < self._still_for / 2:
                self._read_with.pop(source, None)
        self._allowance -= time.thread_time() - started

    def _is_known(self, source: Source) -> bool:
        """Whether the group's first pending call is still that of the entries at hand. More may have piled up."""
        then, now = self._read_with.get(source), self._counters.get(source)
        if then is None or now is None or then.completed != now.completed:
            return False
        return then == now or any(entry.source == source for entry in self._backlog)

    def _recorded_wait(self, now: float) -> pb.Wait | None:
        """Returns the oldest pending call whose group has stood still for long enough."""
        for entry in self._backlog:
            if not self._is_known(entry.source):
                continue
            since = max(self._still_since[entry.source], self._idle_since if entry.on_host else -math.inf)
            if now - since >= self._still_for:
                if entry.messages:
                    wait = self._wait_for_messages((entry.group.name, *message) for message in entry.messages)
                else:
                    wait = pb.Wait(parties=pack_ranks(entry.group.members))
                wait.sequence, wait.number = entry.group.sequence, entry.number
                wait.call = _describe(entry)
                wait.seconds = now - since
                return wait
        return None

    # ---- Messages on GPUs ----

    def _follow_counts(self, counts: dict[tuple[str, str, int], int], now: float) -> None:
        if counts != self._counts:
            self._counts, self._counted_at = counts, now

    def _wait_for_messages(self, channels: Iterable[tuple[str, str, int]]) -> pb.Wait:
        """Returns a wait for messages on some channels, each of which is a group's name, a verb and a peer."""
        channels = list(dict.fromkeys(channels))
        wait = pb.Wait(parties=pack_ranks(sorted({peer for _, _, peer in channels})), to_peer=True)
        if len(channels) > _MOST_CHANNELS:
            return wait
        for group, verb, peer in channels:
            theirs = p2p_hooks.channel(group, "recv" if verb == "send" else "send", peer, self._rank)
            wait.counterparts.add(peer=peer, channel=theirs, count=self._counts.get((group, verb, peer), 0))
        return wait

    def _possible_wait(self, now: float) -> pb.Wait | None:
        """Returns a wait for a batch that the recorder would not show. Only the master can tell whether it is one."""
        is_old = 0 < len(self._counts) <= _MOST_CHANNELS and now - self._counted_at >= self._still_for
        if not (is_old and self._recorder and self._recorder.misses_batches):
            return None
        wait = self._wait_for_messages(self._counts)
        wait.call = "batch_isend_irecv"
        wait.seconds = now - self._counted_at
        wait.is_unsure = True
        wait.sequence = derive_id(0, wait.call)
        return wait

    # ---- The stack ----

    def _follow_stack(self, now: float) -> None:
        self._wrapped = self._script.wrapped_call()
        stack = torch_stacks.stack_from(self._script.frame())
        self._call = torch_stacks.call_in(stack)
        if self._call == torch_stacks.BACKWARD and self._recorder and not self._recorder.misses_default_group:
            self._call = None  # if the backward pass waits for a collective, the recorder shows that
        position: object = None
        if self._call and self._wrapped:
            position = self._wrapped
        elif self._call:
            # To keep a frame would keep its tensors.
            instructions = [(frame.f_code, frame.f_lasti) for frame in stack]
            position = (instructions, self._recorder.calls_begun() if self._recorder else None)
        if position != self._position:
            self._position = position
            self._resting_since = now
        fetch = torch_stacks.fetch_in(stack) if self._idle_since < now else None
        if fetch != self._fetch:
            self._fetch, self._fetching_since = fetch, now

    def _unrecorded_wait(self, world_size: int, now: float) -> pb.Wait | None:
        """Returns a wait that only the stack shows."""
        if self._call is None:
            return None
        since = max(self._resting_since, self._idle_since if self._call == torch_stacks.BACKWARD else -math.inf)
        if now - since < self._still_for:
            return None
        peers = [peer for peer in self._wrapped.peers() if peer != self._rank] if self._wrapped else []
        if self._wrapped and peers:
            call, parties, to_peer = self._wrapped.name, pack_ranks(sorted(peers)), True
        else:
            # Until the entries are read, this may be a recorded call, whose number says more.
            unread = (c.enqueued != c.completed and self._read_with.get(s) != c for s, c in self._counters.items())
            if now - since < self._urgent_after and any(unread):
                return None
            call, parties, to_peer = self._call, pack_ranks(range(world_size)), False
        return pb.Wait(sequence=derive_id(0, call), parties=parties, call=call, seconds=now - since, to_peer=to_peer)


def _describe(entry: Entry) -> str:
    which = f"call {entry.number:,} of" if entry.number else "in"
    return f"{entry.verb} ({which} {entry.group.label})"


def _summarise(entries: list[Entry]) -> list[pb.Recorded]:
    """Returns for each group the calls around its first pending one, or else its last calls."""
    by_group: dict[int, list[Entry]] = {}
    for entry in entries:
        if entry.number:
            calls = by_group.pop(entry.group.sequence, [])
            by_group[entry.group.sequence] = calls if calls and calls[-1].source == entry.source else []
            by_group[entry.group.sequence].append(entry)
    groups = list(by_group.values())[-_MOST_GROUPS:]
    summaries = []
    for index, calls in enumerate(groups):
        group = calls[-1].group
        summaries.append(pb.Recorded(sequence=group.sequence, group=group.label, entered=calls[-1].number))
        summaries[-1].first_pending = next((call.number for call in calls if call.is_pending), 0)
        middle = next((position for position, call in enumerate(calls) if call.is_pending), len(calls))
        if index >= len(groups) - _GROUPS_WITH_CALLS:
            for call in calls[max(middle - _CALLS_EACH_WAY, 0) : middle + _CALLS_EACH_WAY]:
                summaries[-1].calls.add(number=call.number, verb=call.verb[:50], tensors=call.tensors[:200])
    return summaries
