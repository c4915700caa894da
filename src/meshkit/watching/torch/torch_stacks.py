"""Tells from a stack which of torch's calls it is in, for the waits that no recorder shows.

torch has no hook for init_process_group or for the making of a group, and `watch()` promises to explain hangs there. So
this module knows some of torch's files and functions by name. If torch renames one, that wait is no longer seen.
Nothing here can fail a job.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from meshkit.launch.variables import count_in, rank_in
from meshkit.process import no_compile
from meshkit.watching.torch import p2p_hooks

BACKWARD = "backward"


def _in_torch(*parts: str) -> str:
    return os.path.join(os.sep, "torch", *parts)


_C10D = _in_torch("distributed", "distributed_c10d.py"), _in_torch("distributed", "rendezvous.py")
_FUNCTIONAL = _in_torch("distributed", "_functional_collectives.py")
_DDP, _DDP_HELPERS = _in_torch("nn", "parallel", "distributed.py"), _in_torch("distributed", "utils.py")
_DDP_COLLECTIVES = ("_verify_param_shape_across_processes", "_sync_params_and_buffers")
_LOADER = _in_torch("utils", "data", "dataloader.py")
_AUTOGRAD = _in_torch("autograd", "")
# These only pass a call on to native code.
_DISPATCH = (_in_torch("_ops.py"), _in_torch("_dynamo", "eval_frame.py"), no_compile.__file__, p2p_hooks.__file__)


class Joining(NamedTuple):
    """The rank and the world size that a process has given init_process_group."""

    rank: int
    world_size: int
    # Whether it looks for the others at MASTER_ADDR and MASTER_PORT.
    by_variables: bool


def call_in(stack: Sequence[FrameType]) -> str | None:
    """Returns the name of the call if the innermost frame, which comes first, is one where torch may wait for peers."""
    codes = [frame.f_code for frame in stack if not frame.f_code.co_filename.endswith(_DISPATCH)]
    path, function = (codes[0].co_filename, codes[0].co_name) if codes else ("", "")
    if path.endswith(_C10D):
        return [code.co_name for code in codes if code.co_filename.endswith(_C10D)][-1]
    if path.endswith(_DDP) or (path.endswith(_DDP_HELPERS) and function in _DDP_COLLECTIVES):
        is_new = any(code.co_name == "__init__" and code.co_filename.endswith(_DDP) for code in codes)
        return "DistributedDataParallel's constructor" if is_new else "DistributedDataParallel"
    if path.endswith(_FUNCTIONAL):
        return function
    if stack and stack[0].f_code.co_filename == p2p_hooks.__file__:
        return stack[0].f_code.co_name
    return BACKWARD if _AUTOGRAD in path else None


def stack_from(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def joining_in(stack: Sequence[FrameType]) -> Joining | None:
    """Reads the arguments of an init_process_group in the stack, which torch completes from RANK and WORLD_SIZE."""
    for frame in stack:
        if frame.f_code.co_name == "init_process_group" and frame.f_code.co_filename.endswith(_C10D):
            given = frame.f_locals
            rank = rank_in("RANK") if given.get("rank", -1) == -1 else given["rank"]
            size = count_in("WORLD_SIZE") if given.get("world_size", -1) == -1 else given["world_size"]
            if isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size:
                return Joining(rank, size, given.get("init_method") == "env://")
    return None


def fetch_in(stack: Sequence[FrameType]) -> tuple[int, object] | None:
    """Returns what tells the stack's fetch from a DataLoader from the next one, or None if it is in no fetch."""
    for frame in stack:
        if frame.f_code.co_name == "__next__" and frame.f_code.co_filename.endswith(_LOADER):
            iterator = frame.f_locals.get("self")
            batches = getattr(iterator, "_num_yielded", None)
            return None if batches is None else (id(iterator), batches)
    return None


def may_follow_from_a_peer(error: BaseException) -> bool:
    """Whether another rank may be the cause. Gloo raises plain RuntimeErrors, so only their stack can tell."""
    if {kind.__name__ for kind in type(error).__mro__} & {"DistError", "PeerLostError"}:
        return True
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    return type(error) is RuntimeError and call_in(stack) is not None
