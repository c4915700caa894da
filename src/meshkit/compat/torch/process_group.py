"""A `torch.distributed.ProcessGroup` whose calls are meshkit's verbs."""

# Each method here stands for several overloads of torch's.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, Store

from meshkit import internal
from meshkit.compat.torch import lifetime, operands
from meshkit.compat.torch.call_options import CallOptions, checked_rank
from meshkit.compat.torch.reduce_ops import DIRECT, TorchReduction
from meshkit.compat.torch.work import AsyncWork, Work
from meshkit.errors import ConfigError, MeshError
from meshkit.group import Group

NAME = "meshkit"
_CPU = torch.device("cpu")
_NO_TIMEOUT = AllreduceOptions().timeout

T = TypeVar("T", bound=type)


def _uncompiled(kind: T) -> T:
    """A class decorator that keeps `torch.compile` out of the methods, which DDP's C++ calls from compiled code."""
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method) and name not in ("__init__", "_start", "_options", "_reduction", "_gather_all"):
            setattr(kind, name, internal.no_compile(method))
    return kind


@_uncompiled
class ProcessGroup(dist.ProcessGroup):
    """A process group on a meshkit group, which it owns. Its methods have the names and arguments that torch calls."""

    def __init__(self, store: Store, group: Group, timeout: timedelta) -> None:
        super().__init__(group.rank(), group.world_size())  # type: ignore[call-arg]
        self.group = group
        self._store: Store | None = store
        internal.act_as_process_group(group)
        self._plan_all_reduce, self._replay = internal.planned_all_reduce(group)
        self._name = self._description = ""
        self.set_timeout(timeout)
        if torch.__version__ < "2.7":  # it destroys a group by dropping it, and never calls `shutdown`
            weakref.finalize(self, group.close).atexit = False

    # ---- Collectives ----

    def barrier(self, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        return self._start(options, [], lambda: self.group.barrier(timeout=options.timeout))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Makes a plain barrier, since any that times out names all the ranks that are missing."""
        self.barrier(timeout=timeout).wait()

    def broadcast(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        values = operands.alike(values)
        if not 0 <= options.root_tensor < len(values):
            raise ConfigError(f"there is no rootTensor {options.root_tensor} in a list of {len(values)}")

        def broadcast() -> None:
            told = self.group.broadcast_(values[options.root_tensor], root=options.root, timeout=options.timeout)
            for value in values:
                if value is not told:
                    operands.overwrite(value, told)

        return self._start(options, values, broadcast)

    def allreduce(self, values: Any, opts: Any = None, timeout: Any = None, op: Any = None) -> Work:
        # What `dist.all_reduce` most often asks for. Sorting out the general case would take longer than the call.
        if not getattr(opts, "asyncOp", True) and opts.timeout == _NO_TIMEOUT and type(values) is list:
            value: Any = values[0] if len(values) == 1 else None
            if type(value) is torch.Tensor and (name := DIRECT.get((opts.reduceOp.op.value, value.dtype))):
                memory = value.data
                if plan := self._plan_all_reduce(memory, name):
                    self._replay(plan, memory, "", self._timeout)
                    return Work(values)
        options = CallOptions(self.size(), self._timeout, opts, op, timeout=timeout)
        values = operands.alike(values)
        reduction = self._reduction(options, values)
        reduce = reduction.to_all if len(values) == 1 else reduction.to_all_as_one
        return self._start(options, values, lambda: reduce(values))

    def allreduce_coalesced(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        values = operands.listed(values)
        reduction = self._reduction(options, values)
        return self._start(options, values, lambda: reduction.to_all(values))

    def reduce(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        value = operands.only(values)
        reduction = self._reduction(options, [value])
        return self._start(options, [value], lambda: reduction.to_root(value, value, options.root))

    def reduce_scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        target = operands.only(outputs)
        parts = operands.one_for_each(inputs, self.size())
        operands.check_multiple(parts[self.rank()], target, 1)
        reduction = self._reduction(options, parts)

        def reduce() -> None:
            if all(part.numel() == target.numel() for part in parts):
                reduction.in_shares([torch.cat([part.reshape(-1) for part in parts])], [target])
                return
            for root, part in enumerate(parts):
                reduction.to_root(part, target, root)

        return self._start(options, [target], reduce)

    def reduce_scatter_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [value], *args, **kwargs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        targets = operands.listed(outputs)
        wholes = operands.listed(inputs)
        for whole, target in zip(wholes, targets, strict=True):
            operands.check_multiple(whole, target, self.size())
        reduction = self._reduction(options, wholes)
        return self._start(options, targets, lambda: reduction.in_shares(wholes, targets))

    def allgather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        """Gathers into a list of outputs. Several inputs have a list each, and every list gets all of them by rank."""
        options = self._options(args, kwargs)
        values = operands.alike(inputs)
        lists = [outputs] if len(values) == 1 else outputs
        if len(lists) != len(values):
            raise ConfigError(f"the output must be {len(values)} lists, one for each input, not {len(lists)}")
        targets = [operands.one_for_each(each, self.size(), times=len(values)) for each in lists]

        def gather() -> None:
            for rank, sent in enumerate(self._gather_all(values, options)):
                for row in targets:
                    for index, value in enumerate(sent):
                        operands.fill(row[rank * len(values) + index], value, rank)

        return self._start(options, [target for row in targets for target in row], gather)

    def allgather_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        values = operands.listed(inputs)
        targets = [operands.listed(output) for output in outputs]
        if [len(row) for row in targets] != [len(values)] * self.size():
            raise ConfigError(f"the output must be {self.size()} lists, one for each rank, of {len(values)} tensors")

        def gather() -> None:
            for rank, sent in enumerate(self._gather_all(values, options)):
                for target, value in zip(targets[rank], sent, strict=True):
                    operands.fill(target, value, rank)

        return self._start(options, targets, gather)

    def all_gather_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        return self.all_gather_single_coalesced([output], [value], *args, **kwargs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        wholes = operands.listed(outputs)
        values = operands.listed(inputs)
        for whole, value in zip(wholes, values, strict=True):
            operands.check_multiple(whole, value, self.size())

        def gather() -> None:
            gathered = self._gather_all(values, options)
            for whole, column in zip(wholes, zip(*gathered, strict=True), strict=True):
                _fill_shares(whole, column)

        return self._start(options, wholes, gather)

    def gather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        value = operands.only(inputs)
        targets = operands.one_for_each(outputs, self.size()) if self.rank() == options.root else []

        def gather() -> None:
            _fill_each(targets, self.group.gather(value, root=options.root, timeout=options.timeout) or [])

        return self._start(options, targets, gather)

    def gather_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        whole = operands.plain(output)
        part = operands.plain(value)
        if self.rank() == options.root:
            operands.check_multiple(whole, part, self.size())

        def gather() -> None:
            if parts := self.group.gather(part, root=options.root, timeout=options.timeout):
                _fill_shares(whole, parts)

        return self._start(options, [whole], gather)

    def scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        target = operands.only(outputs)
        parts = operands.one_for_each(inputs, self.size()) if self.rank() == options.root else None

        def scatter() -> None:
            operands.fill(target, self.group.scatter(parts, root=options.root, timeout=options.timeout), options.root)

        return self._start(options, [target], scatter)

    def alltoall(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = self._options(args, kwargs)
        targets = operands.one_for_each(outputs, self.size())
        parts = operands.one_for_each(inputs, self.size())
        return self._start(
            options, targets, lambda: _fill_each(targets, self.group.all_to_all(parts, timeout=options.timeout))
        )

    def all_to_all_single(
        self, output: Any, value: Any, output_split_sizes: Any, input_split_sizes: Any, *args: Any, **kwargs: Any
    ) -> Work:
        options = self._options(args, kwargs)
        whole = operands.plain(output)
        targets = operands.split_rows(whole, output_split_sizes, self.size())
        parts = operands.split_rows(operands.plain(value), input_split_sizes, self.size())
        return self._start(
            options, [whole], lambda: _fill_each(targets, self.group.all_to_all(parts, timeout=options.timeout))
        )

    # The names up to torch 2.12.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _options(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallOptions:
        return CallOptions(self.group.world_size(), self._timeout, *args, **kwargs)

    def _reduction(self, options: CallOptions, values: list[torch.Tensor]) -> TorchReduction:
        return TorchReduction(options.op, values, self.group, options.timeout)

    def _gather_all(self, values: list[torch.Tensor], options: CallOptions) -> list[list[torch.Tensor]]:
        # The tag makes ranks that bring different numbers of tensors all raise.
        tag = "1 tensor" if len(values) == 1 else f"{len(values)} tensors"
        return self.group.all_gather(operands.detached(values), tag=tag, timeout=options.timeout)

    def _start(self, options: CallOptions, results: list[Any], action: Callable[[], object]) -> Work:
        """Runs `action`, now or on the group's worker, and returns its handle.

        `results` are the tensors that it fills.
        """
        # A future's callback may wait for this call in C++, as PowerSGD does, where the worker could not go on with it.
        if options.blocking or internal.is_worker(self.group):
            action()
            return Work(results)
        return AsyncWork(results, internal.start(self.group, action, options.timeout))

    # ---- Messages ----

    def send(self, values: Any, dstRank: int, tag: int) -> Work:
        value = operands.only(values)
        target = checked_rank(dstRank, self.size())
        return AsyncWork([value], self.group.isend(value, target, tag=_tag(tag), timeout=self._timeout))

    def recv(self, values: Any, srcRank: int | None, tag: int) -> Work:
        target = operands.only(values)

        def fill(source: int, value: torch.Tensor) -> int:
            operands.fill(target, value, source)
            return source

        source = None if srcRank is None else checked_rank(srcRank, self.size())
        work = AsyncWork([target], internal.start_receive(self.group, source, _tag(tag), self._timeout, fill))
        if source == self.rank():  # it is there, or is refused now
            work.wait()
        return work

    def recv_anysource(self, values: Any, tag: int) -> Work:
        if self.size() == 1:
            raise ConfigError("there is no other rank to receive from")
        return self.recv(values, None, tag)

    # ---- What torch otherwise keeps in a C++ backend, which a Python group cannot have ----

    def getBackendName(self) -> str:
        return NAME

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # Older torch does not look for the four above.
    group_name = property(getGroupName)
    _set_group_name = setGroupName
    group_desc = property(getGroupDesc)
    _set_group_desc = setGroupDesc

    def get_group_store(self) -> Store | None:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def get_backend(self, device: torch.device | str) -> Any:
        if torch.device(device).type != _CPU.type:
            raise MeshError(f"the meshkit backend serves CPU tensors, and none on {device}")
        return self

    _get_backend = get_backend
    supports_splitting = False

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = min(timeout.total_seconds(), internal.default_timeout(self.group))

    # ---- Ending ----

    def shutdown(self) -> None:
        self.group.close()
        lifetime.release()
        # Now, and not when the collector comes: on rank 0 it is a server, which the next group's ranks could meet.
        self._store = None

    def abort(self) -> None:
        internal.abort(self.group, MeshError("the process group was aborted"))
        self._store = None


def _tag(tag: int) -> str:
    return str(tag) if tag else ""


def _fill_each(targets: Any, values: Any) -> None:
    """Writes each rank's value into its target."""
    for rank, (target, value) in enumerate(zip(targets, values, strict=True)):
        operands.fill(target, value, rank)


def _fill_shares(whole: torch.Tensor, values: Any) -> None:
    """Writes the ranks' values one after another into `whole`."""
    staged = whole.contiguous()
    _fill_each(staged.view(-1).tensor_split(len(values)), values)
    if staged is not whole:
        operands.overwrite(whole, staged)
