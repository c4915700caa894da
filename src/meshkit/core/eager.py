"""Keeps `torch.compile` out of meshkit: a call is a graph break, and nothing below it is compiled."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from meshkit.process import stacks

F = TypeVar("F", bound=Callable[..., Any])

_COMPILER = "torch._dynamo"
# A wrapper has its function's own parameters. To pass on `*args` and `**kwargs` would add a tenth to a small call.
_WRAPPER = """
def unwrapped({parameters}):
    return function({arguments})

def wrapper({parameters}):
    if {compiler!r} in modules and probes[0]():
        return uncompiled(unwrapped)({own})
    return function({arguments})
"""
# The compiler is told to skip all their frames, since it warns of the probe if it traces one.
_wrappers: list[Callable[..., Any]] = []
_disabled: dict[Callable[..., Any], Callable[..., Any]] = {}
# Says whether this thread is inside a compiled function. Until torch has given a way to tell, it may be.
_probes: list[Callable[[], object]] = [lambda: True]


def _opaque(function: F) -> F:
    """The mark of `torch.compiler.disable`, which cannot be called before the script has imported torch."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def eager(function: F) -> F:
    return eager_with(function, None)  # type: ignore[no-any-return]


def eager_with(function: Callable[..., Any], first: Callable[[Any], Any] | None) -> Any:
    """With `first`, the wrapper lacks the first parameter. That argument is `first(timeout)`."""
    signature = inspect.signature(function)
    own = list(signature.parameters.values())[1 if first else 0 :]
    forms = {"KEYWORD_ONLY": "{0}={0}", "VAR_POSITIONAL": "*{0}", "VAR_KEYWORD": "**{0}"}
    passed = ", ".join([forms.get(each.kind.name, "{0}").format(each.name) for each in own])
    arguments = f"first({'timeout' if 'timeout' in signature.parameters else None}), {passed}" if first else passed
    bare = inspect.Signature([each.replace(default=each.empty, annotation=each.empty) for each in own])
    source = _WRAPPER.format(parameters=str(bare)[1:-1], own=passed, arguments=arguments, compiler=_COMPILER)
    names: dict[str, Any] = {"function": function, "first": first, "uncompiled": _uncompiled}
    names |= {"modules": sys.modules, "probes": _probes}
    exec(compile(source, "<frozen meshkit>", "exec"), names)
    wrapper: Any = functools.wraps(function)(names["wrapper"])
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    wrapper.__signature__ = signature.replace(parameters=own)
    _wrappers.append(wrapper)
    if _disabled:
        _skip_wrappers()
    return _opaque(wrapper)


def _skip_wrappers() -> None:
    for wrapper in _wrappers:
        sys.modules[_COMPILER].eval_frame.skip_code(wrapper.__code__)


@_opaque
def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    if function not in _disabled:
        frames = getattr(sys.modules[_COMPILER], "eval_frame", None)
        if not hasattr(sys.modules[_COMPILER], "disable") or frames is None:  # another thread is importing it
            return function
        _skip_wrappers()
        if not _disabled:
            stacks.look_past(frames.__file__)
            # In torch 2.6 each call of this drops a reference to its result, until Python crashes.
            if (torch := sys.modules["torch"]).__version__ >= "2.9":
                _probes[0] = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", _probes[0])
        _disabled[function] = sys.modules[_COMPILER].disable(function)
    return _disabled[function]
