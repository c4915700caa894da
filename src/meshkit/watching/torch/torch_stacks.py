"""Tells from a stack which of torch's calls it is in, for the waits that no recorder shows.

torch has no hook for init_process_group or for the making of a group, and `watch()` promises to explain hangs there. So
this module knows some of torch's files and functions by name. `unseen_waits` checks those names against the installed
torch, so that the watcher can say which waits it no longer sees. Nothing here can fail a job.
"""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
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


class _Expectation(NamedTuple):
    """What this module takes for granted about one of torch's functions."""

    # The waits that it could not see otherwise.
    waits_in: str
    function: str
    file: str
    # The variables and attributes that are read from the function's frame.
    names: tuple[str, ...] = ()


_EXPECTATIONS = [
    _Expectation(
        "init_process_group",
        "torch.distributed.distributed_c10d:init_process_group",
        _C10D[0],
        ("rank", "world_size", "init_method"),
    ),
    _Expectation("new_group", "torch.distributed.distributed_c10d:new_group", _C10D[0]),
    _Expectation("DistributedDataParallel", "torch.nn.parallel:DistributedDataParallel.forward", _DDP),
    *(
        _Expectation("DistributedDataParallel", f"torch.distributed.utils:{name}", _DDP_HELPERS)
        for name in _DDP_COLLECTIVES
    ),
    _Expectation("the backward pass", "torch.autograd:backward", _AUTOGRAD),
    _Expectation(
        "a DataLoader", "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", _LOADER, ("self", "_num_yielded")
    ),
]


@functools.cache
def unseen_waits() -> list[str]:
    """Returns what the installed torch does in another way than this module knows, such as "a DataLoader"."""
    return list(dict.fromkeys(each.waits_in for each in _EXPECTATIONS if not _holds(each)))


def _holds(expected: _Expectation) -> bool:
    try:
        code = inspect.unwrap(pkgutil.resolve_name(expected.function)).__code__
    except (ImportError, AttributeError):
        return False
    if _in_torch("") not in code.co_filename:  # another library has put its own function in front of torch's
        return True
    return expected.file in code.co_filename and set(expected.names) <= {*code.co_varnames, *code.co_names}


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
