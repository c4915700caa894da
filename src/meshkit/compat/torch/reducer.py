"""Averages a module's gradients over the ranks while the backward pass runs.

The rules:

1. A *reduction* replaces each gradient with the ranks' weighted mean. The weights add up to one, so what an earlier
   reduction has left in a gradient stays as it is.
2. Its calls are the same on every rank, whichever parameters each has used: every bucket in order, then a tally of who
   has which gradient, then the buffers. A bucket that is not ready waits for the end of the pass.
3. If a pass reaches several wrappers, only the first starts buckets before the end, so their calls never interleave.
4. No gradient is written until all buckets have been summed. If one has grown since its bucket was started, as under
   reentrant checkpointing, all ranks sum again.
5. A step never commits with gradients that only one rank has. What `no_sync` has left is reduced before the vote.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from meshkit import internal
from meshkit.compat.torch import replicas
from meshkit.compat.torch.buckets import Bucket, fill_buckets
from meshkit.compat.torch.replicas import NamedTensors
from meshkit.errors import MeshError

_serials = itertools.count()
# The backward passes under way, in the order in which they began. Autograd alone holds them, so one that raises is
# gone.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


class Reducer:
    """One module's hooks and buckets. The hooks go when it does."""

    def __init__(self, module: torch.nn.Module, capacity: float, broadcasts_buffers: bool) -> None:
        self.module = module
        self.serial = next(_serials)
        self.buffers = replicas.Buffers(module) if broadcasts_buffers else None
        # False under `no_sync`.
        self.syncs = True
        # The view in which the ranks' parameters were last compared.
        self.compared_in: object = None
        self.parameters: dict[str, torch.Tensor] = {}
        # The parameters that have had a gradient since the last reduction. They may have been frozen since.
        self.unreduced: set[str] = set()
        self._named_parameters = NamedTensors(module, "parameters")
        self._capacity = capacity
        self._buckets: list[Bucket] = []
        self._layout: object = None
        self._hooks: list[RemovableHandle] = []
        self._last_try = internal.current_try()
        weakref.finalize(self, _remove, self._hooks)
        self.follow_parameters()

    def follow_parameters(self) -> None:
        """Hooks the parameters that the module has now, the frozen ones too."""
        parameters = self._named_parameters.current()
        if parameters is self.parameters:
            return
        _remove(self._hooks)
        self.parameters = parameters
        self._layout = None
        for name, parameter in parameters.items():
            if (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference():
                hook = functools.partial(_on_gradient, weakref.ref(self), name)
                was_trained = parameter.requires_grad
                parameter.requires_grad_(True)  # torch takes no hook for a frozen one
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
                parameter.requires_grad_(was_trained)

    def watch(self, outputs: Iterable[object]) -> None:
        """Hooks a forward pass's outputs, so that its backward pass does as `no_sync` says now."""
        hook = functools.partial(self._on_output, self.syncs)
        for output in outputs:
            if isinstance(output, torch.Tensor) and output.grad_fn:
                output.grad_fn.register_prehook(hook)

    def _on_output(self, syncs: bool, _: object) -> None:
        self.current_pass(syncs).syncs |= syncs

    def current_pass(self, syncs: bool) -> _Pass:
        """Returns the backward pass that this thread is in. `syncs` is for one that begins here."""
        if under_way := _passes.get(self.serial):
            return under_way
        # A try that did not commit has had its gradients taken back, and one that did has reduced them.
        now = internal.current_try()
        if now is not self._last_try:
            self.unreduced.clear()
            self._last_try = now
        new = _Pass(self, syncs)
        _passes[self.serial] = new
        torch.autograd.Variable._execution_engine.queue_callback(new.finish)
        return new

    def buckets(self) -> list[Bucket]:
        """Returns the buckets for the parameters that are trained now."""
        trained = {name: each for name, each in self.parameters.items() if each.requires_grad or name in self.unreduced}
        layout = [(name, each.shape, each.dtype, each.device) for name, each in trained.items()]
        if layout != self._layout:
            self._buckets = []  # so that there are never two sets in memory
            self._buckets = fill_buckets(trained, self._capacity)
            self._layout = layout
        return self._buckets

    def defer(self) -> None:
        """Has the gradients that `no_sync` has kept on this rank reduced before the step's vote."""
        now = internal.current_try()
        if not now:
            return
        if not now.is_open:
            raise MeshError("gradients from under no_sync() would be lost with this rank: move them into `with step:`")
        if self.buffers:  # the reduction sends them
            now.deferred.pop(self.buffers, None)
        now.deferred[self] = lambda: _Reduction(self).finish("gradients left by no_sync()")


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()


def _on_gradient(owner: weakref.ref[Reducer], name: str, _: torch.Tensor) -> None:
    if reducer := owner():
        reducer.current_pass(reducer.syncs).add(name)


class _Pass:
    """One backward pass through one module. One that gives no parameter a gradient makes no call."""

    def __init__(self, reducer: Reducer, syncs: bool) -> None:
        self.syncs = syncs
        self._reducer = reducer
        self._is_first = not _passes
        self._has_gradients = False
        self._reduction: _Reduction | None = None

    def add(self, name: str) -> None:
        self._has_gradients = True
        self._reducer.unreduced.add(name)
        try:
            if self.syncs and self._is_first:
                self._reduction = self._reduction or _Reduction(self._reducer)
                self._reduction.add(name)
        except BaseException:
            _passes.pop(self._reducer.serial, None)  # the traceback would keep it
            raise

    def finish(self) -> None:
        reducer = self._reducer
        _passes.pop(reducer.serial, None)
        if self._has_gradients and self.syncs:
            # Only this tells two wrappers of one shape apart, if the ranks have called them in different orders.
            older = sum(serial < reducer.serial for serial in _passes)
            reduction = self._reduction or _Reduction(reducer)
            reduction.finish(f"gradients of wrapper {older + 1}" if older else "gradients")
        elif self._has_gradients:
            reducer.defer()


class _Reduction:
    """One averaging of a module's gradients, by rules 1, 2 and 4."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._group = internal.default_group()
        self._try = internal.current_try()
        size = self._group.world_size()
        share = self._try.weight() if self._try else None
        self._weight = share or internal.Weight(1 / size, "equal shares")
        self._buckets = reducer.buckets() if size > 1 else []
        self._bucket_of = {name: index for index, bucket in enumerate(self._buckets) for name in bucket.parameters}
        self._awaited = [set(bucket.parameters) for bucket in self._buckets]
        # The number of buckets that have been started, and whether a gradient in one of those has grown since.
        self._started = 0
        self._is_stale = False

    def add(self, name: str) -> None:
        """Takes note of a gradient, and starts the buckets whose turn has come."""
        index = self._bucket_of.get(name)
        if index is None:
            return
        if index < self._started:
            self._is_stale = True
        self._buckets[index].note_stream()
        self._awaited[index].discard(name)
        while self._started < len(self._buckets) and not self._awaited[self._started]:
            self._start_next()

    def _start_next(self) -> None:
        self._buckets[self._started].start(self._group, self._weight.fraction)
        self._started += 1

    def finish(self, subject: str) -> None:
        """Completes the sums, and writes them to the gradients. `subject` names them in the tag."""
        reducer, group = self._reducer, self._group
        if self._buckets:
            self._sum_the_rest()
            own = [self._weight.fraction > 0 and reducer.parameters[name].grad is not None for name in self._bucket_of]
            tag = f"{subject}, for {self._weight.basis}"
            is_stale, *holders = group.all_reduce_(np.array([self._is_stale, *own], np.float32), tag=tag).tolist()
            if is_stale:
                self._started = 0
                self._sum_the_rest()
            if reducer.compared_in != internal.view_id(group):
                replicas.check_equal(group, reducer.parameters)
                reducer.compared_in = internal.view_id(group)
            has_gradient = dict(zip(self._bucket_of, holders, strict=True))
            for bucket in self._buckets:
                bucket.write_back(has_gradient)
        if reducer.buffers:
            reducer.buffers.send()
        reducer.unreduced.clear()
        if self._try:
            self._try.deferred.pop(reducer, None)

    def _sum_the_rest(self) -> None:
        while self._started < len(self._buckets):
            self._start_next()
        for error in [bucket.wait() for bucket in self._buckets]:
            if error:
                raise error
