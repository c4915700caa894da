"""Reduces an optimizer's gradients in buckets, each as soon as the backward pass has filled it.

Buckets start in one fixed order, whatever order the gradients come in, and on a group of their own. So ranks
that use different parameters stay in step, also with other calls between `backward()` and `step()`.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshkit.compat.horovod import _job
from meshkit.compat.horovod._arguments import ScaledOp
from meshkit.compat.horovod._job import Job, Membership, job
from meshkit.compat.horovod.common.exceptions import OrderError
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set, membership_in
from meshkit.compat.horovod.torch._background import start_sparse
from meshkit.compat.horovod.torch._compression import Compressor
from meshkit.compat.horovod.torch._handle import Handle
from meshkit.compat.horovod.torch._verbs import TorchCollective

BUCKET_BYTES = 16 << 20
# A prime, so that the lanes follow no axis of a gradient.
_LANES = 1021
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Options(NamedTuple):
    reduction: ScaledOp
    compression: Compressor
    sparse_as_dense: bool
    # The optimizer takes no dense gradients.
    only_sparse: bool
    process_set: ProcessSet


class _Bucket:
    """Gradients are reduced in a copy, since autograd may still be reading the memory that one of them views.

    They then take over the copy's memory, which is used again only once the script has let go of all of it.
    A parameter that has had a sparse gradient stays out of the copy, and is reduced in a call of its own.
    """

    def __init__(self, named: list[tuple[str, Tensor]], tag: str, options: Options) -> None:
        self.parameters, self._tag, self._options = [parameter for _, parameter in named], tag, options
        self._names = {id(parameter): name for name, parameter in named}
        # By id of the parameter: the number of sparse axes. An embedding's gradient has one.
        self._sparse = dict.fromkeys(self._names, 1) if options.only_sparse else {}
        self._dense = [] if options.only_sparse else self.parameters
        self._flat = torch.empty(0)
        self._views: list[Tensor] = []
        self._own_uses = 0
        self._fingerprint = torch.empty(0)

    def _take_fingerprint(self) -> Tensor:
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        parts = [part for gradient in gradients for part in _fingerprint_of(gradient)]
        return torch.cat(parts) if parts else torch.empty(0)

    def has_changed(self) -> bool:
        """Shows a change since `start` that torch does not count in versions, as through `.data` or by a GradScaler."""
        return not torch.equal(self._take_fingerprint(), self._fingerprint)

    def _allocate(self) -> None:
        first = self._dense[0]
        fits = (self._flat.dtype, self._flat.device, len(self._views)) == (first.dtype, first.device, len(self._dense))
        if fits and _uses_of(self._flat) == self._own_uses:
            return
        sizes = [parameter.numel() for parameter in self._dense]
        self._flat = first.new_empty(sum(sizes))
        parts = self._flat.split_with_sizes(sizes)
        self._views = [part.view(parameter.shape) for part, parameter in zip(parts, self._dense, strict=True)]
        del parts
        self._own_uses = _uses_of(self._flat)

    def start(self, membership: Membership, is_early: bool) -> list[Handle]:
        """Each handle writes its results back. If it `is_early`, the script goes on while they are under way."""
        with torch.inference_mode(False), torch.no_grad():  # the memory outlives the mode of this step
            if is_early:
                self._fingerprint = self._take_fingerprint()
            for parameter in () if self._options.sparse_as_dense else self.parameters:
                if (gradient := parameter.grad) is not None and gradient.is_sparse:
                    self._sparse[id(parameter)] = gradient.sparse_dim()
            if not self._sparse:
                return [self._start_dense(membership)]
            self._dense = [parameter for parameter in self.parameters if id(parameter) not in self._sparse]
            handles = [self._start_sparse(membership, p) for p in self.parameters if id(p) in self._sparse]
            return [*handles, self._start_dense(membership)] if self._dense else handles

    def _start_sparse(self, membership: Membership, parameter: Tensor) -> Handle:
        axes, gradient = self._sparse[id(parameter)], parameter.grad
        if gradient is None:
            gradient = parameter.new_empty(0, layout=torch.sparse_coo)
            gradient.sparse_resize_and_clear_(parameter.shape, axes, parameter.ndim - axes)

        def write_back(reduced: Tensor) -> None:
            if parameter.grad is not None or reduced._nnz():
                parameter.grad = reduced

        call = TorchCollective(membership, "allreduce", f"gradient of {self._names[id(parameter)]:.200}")
        sparse = gradient if gradient.is_sparse else gradient.to_sparse(axes)
        return start_sparse(call, sparse, self._options.reduction).then(write_back)

    def _start_dense(self, membership: Membership) -> Handle:
        self._allocate()
        for view, parameter in zip(self._views, self._dense, strict=True):
            if (gradient := parameter.grad) is None:
                view.zero_()
            else:
                view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
        compression, reduction = self._options.compression, self._options.reduction
        compressed, context = compression.compress(self._flat)
        call = TorchCollective(membership, "allreduce", self._tag)

        def finish(_: object) -> None:
            call.finish_reduce_([compressed], reduction)
            self._write_back(compression.decompress(compressed, context))

        return Handle(call.start_reduce_([compressed], reduction), finish)

    @torch.no_grad()
    def _write_back(self, reduced: Tensor) -> None:
        if reduced is not self._flat:
            self._flat.copy_(reduced)
        for view, parameter in zip(self._views, self._dense, strict=True):
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                if gradient is not None or parameter.requires_grad or view.any():
                    parameter.grad = torch.empty_like(parameter).copy_(view)
            elif gradient.is_contiguous() and gradient.nbytes == gradient.untyped_storage().nbytes():
                gradient.set_(view)  # type: ignore[call-overload]
            else:  # its strides, or its place in a larger buffer, matter to someone
                gradient.copy_(view)


def _fingerprint_of(gradient: Tensor) -> list[Tensor]:
    """Returns a checksum of a gradient's bits, for which it is read once. A small one is its own.

    Its words are added up in many lanes. An even number of changes of sign cancels out in one, so a sample goes along.
    """
    numbers = gradient.detach()._values() if gradient.is_sparse else gradient.detach()
    if numbers.is_complex():
        numbers = torch.view_as_real(numbers.resolve_conj())
    words = numbers.view(_WORDS[numbers.element_size()]).reshape(-1)
    if len(words) <= 2 * _LANES:
        return [words]
    rest = len(words) % _LANES
    sums = words[rest:].view(-1, _LANES).sum(0, dtype=words.dtype)
    return [words[:rest], sums, words[:: len(words) // _LANES]]


def _uses_of(tensor: Tensor) -> int:
    """Grows with each tensor that views the same memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def _into_buckets(named: Sequence[tuple[str, Tensor]], options: Options) -> list[_Bucket]:
    """The last parameters come first, as their gradients tend to."""
    runs: list[list[tuple[str, Tensor]]] = []
    filling: dict[object, tuple[list[tuple[str, Tensor]], int]] = {}
    for name, parameter in reversed(named):
        kind = (parameter.dtype, parameter.device)
        run, filled = filling.get(kind, ([], BUCKET_BYTES))
        if filled >= BUCKET_BYTES:
            run, filled = [], 0
            runs.append(run)
        run.append((name, parameter))
        filling[kind] = (run, filled + parameter.nbytes)
    # A flat buffer hides names and shapes, so they are compared through the tag.
    layout = hashlib.sha256(repr([(name, p.shape, p.dtype) for name, p in named]).encode()).hexdigest()[:8]
    return [
        _Bucket(run, f"gradients from {run[0][0]:.200} (names, shapes and dtypes: #{layout})", options) for run in runs
    ]


class GradientReducer:
    def __init__(self, options: Options, passes_per_step: int) -> None:
        self.passes_per_step, self._options = passes_per_step, options
        # Only members have anything to reduce, and only if there are several.
        self._job: Job | None = None
        self._takes_part = _job.is_deferred and options.process_set is global_process_set
        if (
            not self._takes_part
            and options.process_set.included()
            and len(membership_in(options.process_set).ranks) > 1
        ):
            self._takes_part = True
            self._make_group()
        _reducers.add(self)
        self._buckets: list[_Bucket] = []
        self._watched: set[int] = set()
        # Whether the gradients have been reduced, and no step has used them yet.
        self.is_reduced = False
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._begin_step()

    def _make_group(self) -> None:
        self._job, self._membership = job(), job().new_membership(self._options.process_set.ranks)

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
        self._buckets += _into_buckets(new, self._options)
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
            passes = self._passes[id(parameter)] = self._passes.get(id(parameter), 0) + 1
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

    def _is_full(self, bucket: _Bucket) -> bool:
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
    """Whether some optimizer has gradients that only this rank knows, as between the passes of one step."""
    return any(reducer.has_unreduced_gradients() for reducer in _reducers)


def forget_steps_under_way() -> None:
    """For when an elastic job goes back to its last commit. The gradients are of a step that is to come again."""
    for reducer in _reducers:
        reducer._begin_step()
        for bucket in reducer._buckets:
            for parameter in bucket.parameters:
                parameter.grad = None


def _storage_of(gradient: Tensor) -> int:
    return id(gradient) if gradient.is_sparse else gradient.untyped_storage().data_ptr()
