"""Reduces an optimizer's gradients in buckets, each as soon as the backward pass has filled it.

Buckets start in one fixed order, whatever order the gradients come in, and on a group of their own. So ranks
that use different parameters stay in step, also with other calls between `backward()` and `step()`.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor

from meshkit.compat.horovod import _job
from meshkit.compat.horovod._job import Job, job
from meshkit.compat.horovod.common.exceptions import OrderError
from meshkit.compat.horovod.common.process_sets import global_process_set, membership_in
from meshkit.compat.horovod.torch._buckets import GradientBucket, ReducerOptions, into_buckets
from meshkit.compat.horovod.torch._handle import Handle


class GradientReducer:
    """The hooks and buckets of one `DistributedOptimizer`."""

    def __init__(self, options: ReducerOptions, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        self._options = options
        self._job: Job | None = None
        process_set = options.process_set
        if _job.is_deferred and process_set is global_process_set:
            self._takes_part = True  # its group is made once the job has been joined
        else:
            # Only members have anything to reduce, and only if there are several.
            self._takes_part = process_set.included() and len(membership_in(process_set).ranks) > 1
            if self._takes_part:
                self._make_group()
        _reducers.add(self)
        self._buckets: list[GradientBucket] = []
        self._watched: set[int] = set()
        # Whether the gradients have been reduced, and no step has used them yet.
        self.is_reduced = False
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._begin_step()

    def _make_group(self) -> None:
        self._membership = job().new_membership(self._options.process_set.ranks)
        self._job = job()

    def _begin_step(self) -> None:
        self._started: list[list[Handle]] = []
        self._passes: dict[int, int] = {}  # by id of the parameter
        # As autograd left them: by id of the gradient, and by storage, since views of one may share a version.
        self._versions: dict[int, int] = {}

    def has_unreduced_gradients(self) -> bool:
        return bool(self._passes)

    def watch(self, named: Sequence[tuple[str, Tensor]]) -> None:
        """Adds the parameters that have become trainable."""
        new = [(name, p) for name, p in named if id(p) not in self._watched and p.requires_grad]
        if not new or not self._takes_part:
            return
        self._buckets += into_buckets(new, self._options)
        # The hooks go with the optimizer, so that another can take its parameters over.
        reducer = weakref.proxy(self)
        for _, parameter in new:
            self._watched.add(id(parameter))
            hook = parameter.register_post_accumulate_grad_hook(lambda p: reducer._on_gradient(p))  # type: ignore[no-untyped-call]
            weakref.finalize(self, hook.remove).atexit = False
            if not self._options.reduction.is_repeatable:
                check = functools.partial(_before_accumulating, reducer, weakref.ref(parameter))
                weakref.finalize(self, parameter.register_hook(check).remove).atexit = False  # type: ignore[no-untyped-call]

    def refuse_second_reduction(self, parameters: Iterable[Tensor]) -> None:
        """Raises if a sum over the ranks is about to be summed again."""
        if not self.is_reduced or self._options.reduction.is_repeatable:
            return
        gradients = [p.grad for p in parameters if p.grad is not None and id(p) not in self._passes]
        if any((gradient._values() if gradient.is_sparse else gradient).any() for gradient in gradients):
            raise OrderError(
                f"synchronize() has reduced the gradients with hvd.{self._options.reduction.op.name}, and they would "
                "now be reduced again. Call step() under skip_synchronize(), or zero_grad() before the next backward()"
            )

    def _on_gradient(self, parameter: Tensor) -> None:
        with self._lock:
            passes = self._passes.get(id(parameter), 0) + 1
            self._passes[id(parameter)] = passes
            if passes > self.passes_per_step:
                raise OrderError(
                    f"a gradient was computed {passes} times before step() or synchronize(). "
                    f"Raise backward_passes_per_step, which is {self.passes_per_step}"
                )
            if (gradient := parameter.grad) is not None:
                self._versions[id(gradient)] = self._versions[_storage_of(gradient)] = gradient._version
            while len(self._started) < len(self._buckets) and self._is_full(self._buckets[len(self._started)]):
                self._start_next(is_early=True)

    def _is_complete(self, parameter: Tensor) -> bool:
        return self._passes.get(id(parameter), 0) >= self.passes_per_step

    def _is_full(self, bucket: GradientBucket) -> bool:
        # From the end, where the missing one nearly always is. A frozen one is missing too: it may thaw in this step.
        return all(map(self._is_complete, reversed(bucket.parameters)))

    def _start_next(self, is_early: bool) -> None:
        if self._job is not job():  # after a new init(), or a change of members
            self._make_group()
        self._started.append(self._buckets[len(self._started)].start(self._membership, is_early))

    def _was_changed(self, parameter: Tensor) -> bool:
        gradient = parameter.grad
        if gradient is None:
            return True
        return gradient._version not in (self._versions.get(id(gradient)), self._versions.get(_storage_of(gradient)))

    def finish_step(self) -> None:
        """Starts the buckets that still wait, with zeros for missing gradients, and writes all results back."""
        self.refuse_second_reduction(p for bucket in self._buckets for p in bucket.parameters)
        try:
            changed = any(self._is_complete(p) and self._was_changed(p) for b in self._buckets for p in b.parameters)
            changed = changed or any(bucket.has_changed() for bucket in self._buckets[: len(self._started)])
            while len(self._started) < len(self._buckets):
                self._start_next(is_early=False)
            for handle in itertools.chain.from_iterable(self._started):
                handle()
        finally:
            self._begin_step()
        self.is_reduced = True
        if changed:
            raise OrderError(
                "a gradient was changed after backward(), when it was already being reduced, so the change is lost. "
                "Call optimizer.synchronize() before clipping or unscaling, and step() under skip_synchronize()"
            )


def _before_accumulating(reducer: GradientReducer, parameter: weakref.ref[Tensor], gradient: Tensor) -> None:
    reducer.refuse_second_reduction(each for each in [parameter()] if each is not None)


_reducers: weakref.WeakSet[GradientReducer] = weakref.WeakSet()


def is_step_under_way() -> bool:
    """Returns whether some optimizer has gradients that only this rank knows, as between the passes of one step."""
    return any(reducer.has_unreduced_gradients() for reducer in _reducers)


def forget_steps_under_way() -> None:
    """Drops all optimizers' gradients, as an elastic job goes back to its last commit and will compute them again."""
    for reducer in _reducers:
        reducer._begin_step()
        for bucket in reducer._buckets:
            for parameter in bucket.parameters:
                parameter.grad = None


def _storage_of(gradient: Tensor) -> int:
    return id(gradient) if gradient.is_sparse else gradient.untyped_storage().data_ptr()
