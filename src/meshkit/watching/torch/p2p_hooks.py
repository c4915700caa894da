"""Notes the script's messages, and its waits for a call's result, which torch's recorders miss.

Gloo records no `isend`, and `work.wait()` is native code, which leaves no frame. So four methods of torch's are
wrapped. A wrapper passes everything on unchanged, and keeps no tensor and no group alive.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from meshkit.core.view import derive_id
from meshkit.process.no_compile import no_compile
from meshkit.watching.torch.recorder import c10d, members_of


@dataclasses.dataclass(eq=False)
class HookedCall:
    """One use of a wrapped method. It equals only itself, which tells it from the next one like it."""

    # Empty for a wait for anything but a message.
    verb: str = ""
    group: weakref.ref[Any] | None = None
    # A rank in the group. None stands for any.
    peer: int | None = None
    tag: int = 0
    # Whether it is a message on Gloo, which is over when a wait for it returns.
    on_gloo: bool = False
    began_at: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        return f"{self.verb} (tag {self.tag})" if self.tag else self.verb

    def peers(self) -> list[int]:
        """Returns the ranks in the job that may be at the message's other end."""
        members = members_of(self.group()) if self.group else []
        return members if self.peer is None else members[self.peer : self.peer + 1]


class GlooMessages:
    """The messages on Gloo that the script has waited for."""

    def __init__(self) -> None:
        self.completed = 0
        # During a trace, each one with the time of its end.
        self.log: collections.deque[tuple[HookedCall, float]] | None = None

    def complete(self, call: HookedCall) -> None:
        self.completed += 1
        log = self.log
        if log is not None:
            log.append((call, time.monotonic()))

    def awaited(self) -> list[HookedCall]:
        """Returns those for which some thread waits now."""
        return [call for call in list(_running.values()) if call.on_gloo]


gloo_messages = GlooMessages()
_running: dict[int, HookedCall] = {}  # by thread
_messages: weakref.WeakKeyDictionary[Any, HookedCall] = weakref.WeakKeyDictionary()  # by torch's Work
# For each group, how many messages it has been given for a GPU, by verb and peer. Those pair up by their order alone.
_counts: weakref.WeakKeyDictionary[Any, dict[tuple[str, int], int]] = weakref.WeakKeyDictionary()


def running_in(thread: int) -> HookedCall | None:
    """Returns the wrapped call that a thread is in."""
    return _running.get(thread)


def counts() -> dict[tuple[str, str, int], int]:
    """Returns how many messages this rank has begun on GPUs, by the group's name, the verb, and the peer's rank."""
    found: dict[tuple[str, str, int], int] = {}
    for group, name in list(c10d()._world.pg_names.items()):
        if counted := _counts.get(group, {}).copy():
            ranks = dict(enumerate(members_of(group)))
            found |= {(name, verb, ranks[peer]): count for (verb, peer), count in counted.items() if peer in ranks}
    return found


def channel(group: str, verb: str, rank: int, peer: int) -> int:
    """Returns an id for one rank's sends to a peer, or its receives from one, that the peer can work out too."""
    return derive_id(group, verb, rank, peer)


@functools.cache
def wrap(group_class: Any, work_class: Any) -> None:
    """Wraps the methods of torch's ProcessGroup and Work, once.

    A wrapper must have its method's name: pybind11 takes it for an override, and only by that name knows not to call it
    again from within itself.
    """
    originals = {name: getattr(group_class, name) for name in ("send", "recv", "recv_anysource")}
    originals["wait"] = work_class.wait

    def send(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _begin("send", self, args)
        try:
            return _remember(originals["send"](self, *args, **kwargs), call)
        finally:
            _end()

    def recv(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _begin("recv", self, args)
        try:
            return _remember(originals["recv"](self, *args, **kwargs), call)
        finally:
            _end()

    def recv_anysource(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = HookedCall("recv", weakref.ref(self), tag=_tag_in(args[1:]), on_gloo=_has_gloo(self))
        return _remember(originals["recv_anysource"](self, *args, **kwargs), call)

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        _running[threading.get_ident()] = call = _messages.get(self) or HookedCall()
        try:
            result = originals["wait"](self, *args, **kwargs)
        finally:
            _end()
        if call.on_gloo:
            _messages.pop(self, None)  # a script may wait for it again
            gloo_messages.complete(call)
        return result

    wrapper: Callable[..., Any]
    for wrapper in (send, recv, recv_anysource, wait):
        wrapper.__doc__ = originals[wrapper.__name__].__doc__
        setattr(work_class if wrapper is wait else group_class, wrapper.__name__, no_compile(wrapper))


def _begin(verb: str, group: Any, arguments: tuple[Any, ...]) -> HookedCall:
    """Notes that this thread begins a send or a receive. NCCL may wait already here, as it connects to the peer."""
    match arguments:
        case [[tensor, *_], int(peer), *rest]:
            call = HookedCall(verb, weakref.ref(group), peer, _tag_in(rest))
            if getattr(tensor, "is_cpu", True):
                call.on_gloo = _has_gloo(group)
            else:
                counted = _counts.setdefault(group, {})
                counted[verb, peer] = counted.get((verb, peer), 0) + 1
        case _:
            call = HookedCall(verb, weakref.ref(group))
    _running[threading.get_ident()] = call
    return call


def _tag_in(last_arguments: Sequence[Any]) -> int:
    return last_arguments[0] if last_arguments and isinstance(last_arguments[0], int) else 0


def _has_gloo(group: Any) -> bool:
    return "gloo" in c10d()._world.pg_backend_config.get(group, "")


def _remember(work: Any, call: HookedCall) -> Any:
    if work is not None:  # as within a batch
        _messages[work] = call
    return work


def _end() -> None:
    _running.pop(threading.get_ident(), None)
