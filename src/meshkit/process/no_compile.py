"""Keeps `torch.compile` out of meshkit: a call is a graph break, and nothing below it is compiled.

`torch.compiler.disable` does that, but meshkit may not import torch. So each wrapper here applies it on first need,
once the script has loaded the compiler. That takes three things which torch does not document, and all are optional:

- the attribute that marks a disabled function, without which the compiler breaks its graph one frame further in;
- `skip_code`, without which it looks at the wrappers' own frames;
- a probe for whether compiled code is running, without which every call pays for `disable`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, TypeVar, cast

from meshkit.process import stacks

F = TypeVar("F", bound=Callable[..., Any])

_COMPILER = "torch._dynamo"
_modules = sys.modules
_wrapper_code: set[CodeType] = set()
# For each function, what `torch.compiler.disable` has made of it.
_disabled: dict[Callable[..., Any], Callable[..., Any]] = {}
# Tells whether this thread is inside a compiled function. Until torch has given a way to tell, it may be.
_may_be_compiled: Callable[[], object] = lambda: True  # noqa: E731


def no_compile(function: F) -> F:
    """A decorator that makes a function a graph break, and keeps all that it calls from being compiled."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _COMPILER in _modules and _may_be_compiled():
            return _disable(function)(*args, **kwargs)
        if kwargs:  # to pass on even an empty dict copies it
            return function(*args, **kwargs)
        return function(*args)

    return cast(F, _registered(wrapper))


def no_compile_with_group(method: Callable[..., Any], get_group: Callable[[Any], Any]) -> Any:
    """Like `no_compile`, but makes a function of a group's method. It acts on `get_group(timeout)`.

    This is one wrapper and not two, because each adds about a twentieth to a small call.
    """

    def on_group(*args: Any, **kwargs: Any) -> Any:
        return method(get_group(kwargs.get("timeout")), *args, **kwargs)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _COMPILER in _modules and _may_be_compiled():
            return _disable(on_group)(*args, **kwargs)
        if kwargs:
            return method(get_group(kwargs.get("timeout")), *args, **kwargs)
        return method(get_group(None), *args)

    signature = inspect.signature(method)
    without_self = list(signature.parameters.values())[1:]
    wrapper.__signature__ = signature.replace(parameters=without_self)  # type: ignore[attr-defined]
    return _registered(wrapper)


def _registered(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Notes a wrapper's code for the compiler to skip, and returns the wrapper, marked as disabled."""
    _wrapper_code.add(wrapper.__code__)
    if _disabled:  # the compiler has been told of the earlier ones already
        _adapt_to(_modules[_COMPILER])
    return _mark_disabled(wrapper)


def _mark_disabled(function: F) -> F:
    """Gives a function the mark that `torch.compiler.disable` would, so that the compiler does not trace into it."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


@_mark_disabled
def _disable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `torch.compiler.disable(function)`, which is made only once."""
    if function not in _disabled:
        compiler = _modules[_COMPILER]
        if not (hasattr(compiler, "disable") and hasattr(compiler, "eval_frame")):  # another thread is importing it
            return function
        if not _disabled:
            _adapt_to(compiler)
        _disabled[function] = compiler.disable(function)
    return _disabled[function]


def _adapt_to(compiler: ModuleType) -> None:
    """Tells the compiler to skip the wrappers' frames, and takes its probe."""
    global _may_be_compiled
    stacks.look_past(compiler.eval_frame.__file__)
    if not hasattr(compiler.eval_frame, "skip_code"):
        return  # it would trace the probe, and warn of that
    for code in _wrapper_code:
        compiler.eval_frame.skip_code(code)
    torch = _modules["torch"]
    # In torch 2.6 each call of the probe drops a reference to its result, until Python crashes.
    if torch.__version__ >= "2.9":
        _may_be_compiled = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", _may_be_compiled)
