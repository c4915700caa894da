"""The failures of async calls that the script has not seen. None of them goes unreported."""

from __future__ import annotations

from meshkit.core.call import Call
from meshkit.core.state import GroupState
from meshkit.errors import MeshError, PayloadError
from meshkit.text import describe_exception, warn


class UnreadFailures(dict[Call, bool]):
    """Says for each call whether it failed with the group."""

    def __init__(self, state: GroupState) -> None:
        super().__init__()
        self._state = state

    def add(self, call: Call) -> None:
        self[call] = self._state.error is not None

    def mark_read(self, call: Call) -> None:
        # A break fails every call, and one of those tells of all.
        if self.pop(call, self._state.error is not None):
            for other, with_the_group in self.copy().items():
                if with_the_group:
                    self.pop(other, None)

    def take(self) -> MeshError | None:
        """One error for all of them, of the first one's class."""
        calls = list(self)
        for call in calls:
            self.pop(call, None)
        if not calls:
            return None
        first, more = calls[0], f" (nor {len(calls) - 1} later ones)" if len(calls) > 1 else ""
        assert first.error is not None
        heading = f"nobody has read the failure of the async {first} at {first.where()}{more}"
        if isinstance(first.error, MeshError):
            return first.error.reworded(f"{heading}: {first.error}")
        return PayloadError(f"{heading}: {describe_exception(first.error)}")

    def report(self) -> None:
        if error := self.take():
            warn(str(error))
