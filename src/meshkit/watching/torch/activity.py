"""Says what a library is doing for the script, whose own line may be no more than `trainer.fit()`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence

from meshkit.process.stacks import Frame
from meshkit.watching.torch import loader_workers

_LOADER = os.path.join("torch", "utils", "data", "dataloader.py")
_ACTIVITIES = {
    _LOADER: "waiting for a DataLoader",
    os.path.join("torch", "serialization.py"): "saving or loading a file",
    os.path.join("torch", "distributed", "checkpoint", ""): "saving or loading a checkpoint",
    os.path.join("torch", "_dynamo", "convert_frame.py"): "compiling",
}
_MOST_WORKERS = 3


def describe_activity(frames: Sequence[Frame]) -> str:
    """Returns a phrase such as "waiting for a DataLoader", or "" if the innermost frame is the script's own."""
    inside = list(itertools.takewhile(lambda frame: not frame.is_the_users, frames))
    activity = next((text for frame in inside for path, text in _ACTIVITIES.items() if path in frame.path), "")
    if not activity and any(frame.function == "<module>" for frame in inside) and len(inside) < len(frames):
        activity = "importing"
    busy = loader_workers.busy_workers() if activity == _ACTIVITIES[_LOADER] else []
    if busy:
        more = [f"{len(busy) - _MOST_WORKERS} more are busy"] if len(busy) > _MOST_WORKERS else []
        return f"{activity}, whose " + "; ".join(busy[:_MOST_WORKERS] + more)
    return ", ".join(filter(None, [activity, loader_workers.innermost_library(frames)]))


def describe_caller(frames: Sequence[Frame]) -> str:
    """Names the library that has made a waiting rank's call. torch is left out, since the call's name covers it."""
    return loader_workers.innermost_library([frame for frame in frames if not frame.site.startswith("torch" + os.sep)])
