"""Keeps the failures of async calls that the script has not seen, so that none goes unnoticed.

The group's next blocking call raises them. Those that are left make the process exit with a failure.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from meshkit.errors import MeshError, PayloadError
from meshkit.text import describe_exception, warn

if TYPE_CHECKING:  # `meshkit watch` loads this module, and must not load NumPy before the script does
    from meshkit.core.call import Call
    from meshkit.core.group_state import GroupState


class UnreadFailures(dict["Call", bool]):
    """One group's unread failures. Each call maps to whether it failed because the group broke."""

    def __init__(self, state: GroupState) -> None:
        super().__init__()
        self._state = state
        # The script knows that the group is broken, and so of every call that fails with it.
        self._is_break_known = False
        _of_all_groups[id(self)] = self

    def add(self, call: Call) -> None:
        with_the_group = self._state.error is not None
        if not (with_the_group and self._is_break_known):
            self[call] = with_the_group

    def mark_read(self, call: Call) -> None:
        # A break fails every call, and one of those tells of all.
        if self.pop(call, self._state.error is not None):
            self.accept_break()

    def accept_break(self) -> None:
        """Records that the script knows of the group's break, if there is one, and so of the calls that it failed."""
        self._is_break_known = self._state.error is not None
        for call, with_the_group in self.copy().items():
            if with_the_group:
                self.pop(call, None)

    def take(self) -> MeshError | None:
        """Returns one error for all of them, which then count as read."""
        calls = list(self)
        for call in calls:
            self.pop(call, None)
        return _error_for(calls) if calls else None

    def report(self) -> None:
        """Warns of the failures as the group closes. They fail the exit, unless the script still reads them."""
        if self and id(self) not in _of_closed_groups:
            _of_closed_groups[id(self)] = self
            warn(str(_error_for(list(self))))


def _error_for(calls: list[Call]) -> MeshError:
    """Returns one error for some failed calls, with the class of the first one's."""
    first = calls[0]
    more = f" (nor {len(calls) - 1} later ones)" if len(calls) > 1 else ""
    assert first.error is not None
    heading = f"nobody has read the failure of the async {first} at {first.where()}{more}"
    if isinstance(first.error, MeshError):
        return first.error.reworded(f"{heading}: {first.error}")
    return PayloadError(f"{heading}: {describe_exception(first.error)}")


# By id. Those that have been reported outlive their groups.
_of_all_groups: weakref.WeakValueDictionary[int, UnreadFailures] = weakref.WeakValueDictionary()
_of_closed_groups: dict[int, UnreadFailures] = {}
_abandoned_calls: list[None] = []


def accept_losses() -> None:
    """Records that the script goes on after a loss, and so knows of the calls that have failed with their groups."""
    for failures in list(_of_all_groups.values()):
        failures.accept_break()


def note_abandoned_call() -> None:
    """Records that an exit has given up waiting for an async call."""
    _abandoned_calls.append(None)


def are_any_left() -> bool:
    """Returns whether an async call of a closed group has failed or been given up, unknown to the script."""
    return bool(_abandoned_calls) or any(_of_closed_groups.values())


def forget_all() -> None:
    """Drops all records in a forked child, which does not answer for its parent's calls."""
    _of_closed_groups.clear()
    _abandoned_calls.clear()
