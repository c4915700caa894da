"""Keeps `torch.compile` out of meshkit: a call is a graph break, and nothing below it is compiled."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from meshkit.core import stacks

F = TypeVar("F", bound=Callable[..., Any])

_modules = sys.modules
_disabled: dict[Callable[..., Any], Callable[..., Any]] = {}


def _opaque(function: F) -> F:
    """The mark of `torch.compiler.disable`, which cannot be called before the script has imported torch."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def eager(function: F) -> F:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in _modules:
            return function(*args, **kwargs)
        return _disable(function, wrapper)(*args, **kwargs)

    return _opaque(wrapper)  # type: ignore[return-value]


@_opaque
def _disable(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    if function not in _disabled:
        frames = getattr(_modules["torch._dynamo"], "eval_frame", None)
        if not hasattr(_modules["torch._dynamo"], "disable") or frames is None:  # another thread is importing it
            return function
        frames.skip_code(wrapper.__code__)
        if not _disabled:
            stacks.look_past(frames.__file__)
        _disabled[function] = _modules["torch._dynamo"].disable(function)
    return _disabled[function]
