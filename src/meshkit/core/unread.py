"""The failures of async calls that the script has not seen. None of them goes unreported."""

from __future__ import annotations

from meshkit.core.call import Call
from meshkit.core.state import GroupState
from meshkit.errors import MeshError, PayloadError
from meshkit.text import describe_exception, warn


class UnreadFailures(dict[Call, None]):
    def __init__(self, state: GroupState) -> None:
        super().__init__()
        self._state = state

    def mark_read(self, call: Call) -> None:
        self.pop(call, None)
        if self._state.error:  # then every call fails, and one tells of all
            self.clear()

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
            return type(first.error)(f"{heading}: {first.error}", first.error.ranks)
        return PayloadError(f"{heading}: {describe_exception(first.error)}")

    def report(self) -> None:
        if error := self.take():
            warn(str(error))
