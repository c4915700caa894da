"""Makes a backward pass raise when it reaches a verb's result, through which no gradient can flow.

The copy of a tensor that had an autograd graph gets a *guard*: a node with nothing behind it, whose backward raises.
The copy's class, `GuardedTensor`, lets it be read as a detached tensor would be, so that logging needs no `detach()`.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.values import pytree, tensors

# Decides what a tensor that required grad arrives as. It gets the copy, and whether grad mode was on at the sender.
OnGraph = Callable[[Any, bool], Any]

# Methods that read a tensor's numbers. Most would refuse, warn of, or show its graph.
_READERS = frozenset(
    "numpy tolist __array__ __dlpack__ __float__ __complex__ __format__ __repr__ __deepcopy__ __reduce_ex__".split()  # noqa: SIM905
)


def has_graph(value: Any) -> bool:
    """Returns whether a value is a tensor that requires grad, while this thread has grad mode on."""
    return tensors.is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def guarded(tensor: Any) -> Any:
    """Returns a tensor with the same memory, and a guard instead of any graph. Integers are returned as they are."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    guard, guarded_class, anchor = _classes()
    _hide_from_compiler()
    result = guard.apply(tensor.detach(), anchor, False)
    if result.requires_grad and tensors.is_dense(result):
        result.__class__ = guarded_class
    return result


def guard_in_place(tensor: Any) -> None:
    """Guards later uses of a tensor that a verb overwrites. A parameter, or a view of one, needs no guard."""
    if not has_graph(tensor):
        return
    guard, _, anchor = _classes()
    # torch allows no new history for some views, such as those from split(). Once it has seen that one has changed,
    # it refuses any further use of it by itself.
    with interrupts.suppress(RuntimeError):
        if tensor.is_leaf or (tensor._is_view() and tensor._base.is_leaf):
            return
        guard.apply(tensor, anchor, True)
        return
    with interrupts.suppress(RuntimeError):
        tensor.register_hook(_refuse)


# ---- The `OnGraph` policies ----


def as_gathered(tensor: Any, was_recorded: bool) -> Any:
    """Returns the copy with a guard. The copy of a Parameter stays a Parameter, and is guarded by a hook."""
    if not was_recorded:
        return tensor
    if not tensor.requires_grad:
        return guarded(tensor)
    tensor.register_hook(_refuse)
    return tensor


def as_handed_over(tensor: Any, was_recorded: bool) -> Any:
    """Returns the copy with a guard, unless it is a Parameter, which the receiver may want to train."""
    return tensor if tensor.requires_grad else as_gathered(tensor, was_recorded)


def as_pickled(tensor: Any, was_recorded: bool) -> Any:
    """Returns the copy as a leaf that requires grad, as pickle would."""
    return tensor.requires_grad_()


class FunctionGuard:
    """Wraps the script's reduction function: gives it plain copies, and guards what it computes from them."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self._had_graph: list[Any] = []

    def on_graph(self, tensor: Any, was_recorded: bool) -> Any:
        """Notes a copy whose original had a graph, and returns it without a guard. This is an `OnGraph`."""
        if was_recorded:
            self._had_graph.append(tensor)
        return tensor

    def __call__(self, values: list[Any]) -> Any:
        if not self._had_graph:
            return self._function(values)
        never_had_graph = {id(tensor): tensor for tensor in _tensors_in(values)}
        for tensor in self._had_graph:
            never_had_graph.pop(id(tensor), None)

        def guard(path: str, leaf: Any) -> Any:
            if not tensors.is_tensor(leaf) or id(leaf) in never_had_graph or dataflow.is_unrelated(leaf):
                return leaf
            if leaf.requires_grad and leaf.is_leaf:
                return as_gathered(leaf, any(leaf is tensor for tensor in self._had_graph))
            return guarded(leaf)

        with _dataflow_mode_class()(self._had_graph) as dataflow:
            result = self._function(values)
        result = pytree.map_leaves(result, guard)
        # Derived tensors may also be where the walk does not find them, such as in an object that is returned.
        for tensor in [tensor for tensor in dataflow.derived.values() if not tensor.requires_grad]:
            _guard_graphless(tensor)
        return result


# ---- Guarded tensors inside torch ----


def _refuse(*_: object) -> NoReturn:
    raise PayloadError(
        "this backward pass has reached the result of a meshkit call, through which no gradient flows, so it would "
        "not train what that result came from. Use all_gather(x, differentiable=True) for a term that is to train, "
        "or detach() the input or the result of the call if it is meant as a constant"
    )


# Without this mark, torch warns when it pickles a tensor that has the hook.
_refuse.__torch_unserializable__ = True  # type: ignore[attr-defined]


def _tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(path: str, leaf: Any) -> Any:
        if tensors.is_tensor(leaf):
            found.append(leaf)
        return leaf

    pytree.map_leaves(value, note)
    return found


def _history_of(outputs: Iterable[Any], ends: Collection[Any] = ()) -> set[Any]:
    """Returns the nodes that a backward pass from these tensors would reach, but none behind the `ends`."""
    ahead = [output.grad_fn for output in outputs]
    reached = set()
    while ahead:
        node = ahead.pop()
        if node is not None and node not in reached:
            reached.add(node)
            if node not in ends:
                ahead += [earlier for earlier, _ in node.next_functions]
    return reached


def _guard_after_write(tensor: Any) -> None:
    """Turns a tensor into a guarded one, in place. It is for one that a guarded tensor has been written into."""
    guard, guarded_class, anchor = _classes()
    whole = tensor._base if tensor._is_view() else tensor
    if type(whole) is tensors.torch().Tensor and tensors.is_dense(whole):
        whole.__class__ = guarded_class
    if whole is tensor:
        guard.apply(tensor.detach_(), anchor, True)


def _guard_graphless(tensor: Any) -> None:
    """Turns a tensor without a graph into a guarded one, in place, and also the tensor of which it is a view."""
    if (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_inference():
        _, guarded_class, _ = _classes()
        _guard_after_write(tensor._base if tensor._is_view() else tensor)
        if type(tensor) is tensors.torch().Tensor and tensors.is_dense(tensor):
            tensor.__class__ = guarded_class


def _run_on_guarded(kind: type, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with tensors.torch()._C.DisableTorchFunctionSubclass():
        return _run_plainly(kind, function, arguments, keywords)


_runner: Callable[..., Any] = _run_on_guarded


def _hide_from_compiler() -> None:
    """Makes each use of a guarded tensor a graph break, once the script has loaded torch's compiler."""
    global _runner
    if _runner is _run_on_guarded:
        disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
        if disable:
            _runner = disable(_run_on_guarded)


def _run_plainly(kind: Any, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Calls one of torch's functions with a guarded tensor among its arguments, and guards what comes of that."""
    torch = tensors.torch()
    name = getattr(function, "__name__", "")
    if name in _READERS:
        return function(arguments[0].detach(), *arguments[1:], **keywords)
    if name == "requires_grad_" or function == torch.Tensor.requires_grad.__set__:
        # The script makes it a leaf of its own, as a pipeline's stage does with what it receives.
        arguments[0].detach_()
        arguments[0].__class__ = torch.Tensor
        return function(*arguments, **keywords)
    # A pass for chosen inputs leaves out the nodes that lead to none of them, and so would never reach the guard.
    is_for_chosen_inputs = function is torch.autograd.grad or (name == "backward" and keywords.get("inputs"))
    if is_for_chosen_inputs and any(hasattr(node, "is_guard") for node in _history_of(_tensors_in(arguments[0]))):
        _refuse()
    given = _tensors_in((arguments, keywords))
    has_real_graph = any(tensor.requires_grad and type(tensor) is not kind for tensor in given)
    histories = [] if has_real_graph else [(tensor, tensor.grad_fn) for tensor in given]
    result = function(*arguments, **keywords)
    for tensor, history in histories:
        if tensor.grad_fn is not history:
            _guard_after_write(tensor)

    def mark(path: str, leaf: Any) -> Any:
        if not (tensors.is_tensor(leaf) and leaf.requires_grad):
            return leaf
        if any(leaf is tensor for tensor in given):
            return leaf
        if not has_real_graph:
            return guarded(leaf)  # anew, so that a running total grows no graph
        # A guarded tensor may only have lent its shape or its dtype.
        history = _history_of([leaf], ends={tensor.grad_fn for tensor in given})
        is_derived = any(type(tensor) is kind and tensor.grad_fn in history for tensor in given)
        if is_derived and type(leaf) is torch.Tensor and tensors.is_dense(leaf):
            leaf.__class__ = kind
        return leaf

    return pytree.map_leaves(result, mark)


@functools.cache
def _dataflow_mode_class() -> Any:
    """Returns `DataflowMode`, which cannot be defined before torch is loaded."""

    class DataflowMode(tensors.torch().overrides.TorchFunctionMode):  # type: ignore[misc]
        """A torch function mode that notes the tensors that are computed from the `sources`."""

        def __init__(self, sources: list[Any]) -> None:
            super().__init__()
            self.derived = weakref.WeakValueDictionary({id(tensor): tensor for tensor in sources})
            self._others = weakref.WeakValueDictionary[int, Any]()
            # Set once a derived tensor's numbers have been read, since any later tensor may be made of those.
            self._has_lost_track = False

        def is_unrelated(self, tensor: Any) -> bool:
            """Returns whether a tensor is known not to come from the sources."""
            return id(tensor) in self._others and id(tensor) not in self.derived

        def __torch_function__(self, function: Any, kinds: Any, arguments: Any = (), keywords: Any = None) -> Any:
            result = function(*arguments, **(keywords or {}))
            name = getattr(function, "__name__", "")
            written = {id(each): each for each in _tensors_in(arguments[0] if name == "__setitem__" else result)}
            if name != "detach" and any(id(tensor) in self.derived for tensor in _tensors_in((arguments, keywords))):
                self.derived.update(written)
                if name in _READERS or name == "item":
                    self._has_lost_track = True
            elif not self._has_lost_track:
                self._others.update(written)
            return result

    return DataflowMode


@functools.cache
def _classes() -> tuple[Any, type, Any]:
    """Returns the guard's Function, the class of guarded tensors, and the leaf that makes a guard require grad."""
    torch: Any = tensors.torch()

    class GraphGuard(torch.autograd.Function):  # type: ignore[misc]
        """An identity whose backward raises."""

        @staticmethod
        def forward(context: Any, tensor: Any, anchor: Any, in_place: bool) -> Any:
            context.is_guard = True
            if not in_place:
                return tensor.detach()
            context.mark_dirty(tensor)
            return tensor

        backward = staticmethod(_refuse)

    class GuardedTensor(torch.Tensor):  # type: ignore[misc]
        """A verb's result, or what has been computed from one. `detach()` gives a plain tensor."""

        is_guarded = True

        @classmethod
        def __torch_function__(cls, function: Any, kinds: Any, arguments: Any = (), keywords: Any = None) -> Any:
            if not all(issubclass(cls, kind) for kind in kinds):
                arguments = pytree.map_leaves(arguments, as_plain_class)
                return function(*arguments, **pytree.map_leaves(keywords or {}, as_plain_class))
            return _runner(cls, function, arguments, keywords or {})

    def as_plain_class(path: str, leaf: Any) -> Any:
        """Returns a guarded tensor as a plain Tensor with the same guard, for another subclass to deal with."""
        if type(leaf) is not GuardedTensor:
            return leaf
        with torch._C.DisableTorchFunctionSubclass():
            return leaf.as_subclass(torch.Tensor)

    with torch.inference_mode(False):
        return GraphGuard, GuardedTensor, torch.empty(0, device="cpu", requires_grad=True)
