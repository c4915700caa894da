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
from meshkit.compat.torch import lifetime, tensors
from meshkit.compat.torch.reductions import DIRECT, TorchOp
from meshkit.compat.torch.terms import Terms, checked_rank
from meshkit.compat.torch.work import AsyncWork, Work
from meshkit.errors import ConfigError, MeshError
from meshkit.group import Group

NAME = "meshkit"
_CPU = torch.device("cpu")
_NO_TIMEOUT = AllreduceOptions().timeout

T = TypeVar("T", bound=type)


def _uncompiled(kind: T) -> T:
    """Under `torch.compile`, DDP's C++ calls these methods in frames that the compiler would otherwise take up."""
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method) and name not in ("__init__", "_start", "_terms", "_reduction", "_gather_all"):
            setattr(kind, name, internal.no_compile(method))
    return kind


@_uncompiled
class ProcessGroup(dist.ProcessGroup):
    """Owns `group`. Methods have the names and arguments that torch calls them with."""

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
        terms = self._terms(args, kwargs)
        return self._start(terms, [], lambda: self.group.barrier(timeout=terms.timeout))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier that times out names all the ranks that are missing."""
        self.barrier(timeout=timeout).wait()

    def broadcast(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        terms, values = self._terms(args, kwargs), tensors.alike(values)
        if not 0 <= terms.root_tensor < len(values):
            raise ConfigError(f"there is no rootTensor {terms.root_tensor} in a list of {len(values)}")

        def broadcast() -> None:
            told = self.group.broadcast_(values[terms.root_tensor], root=terms.root, timeout=terms.timeout)
            for value in values:
                if value is not told:
                    tensors.overwrite(value, told)

        return self._start(terms, values, broadcast)

    def allreduce(self, values: Any, opts: Any = None, timeout: Any = None, op: Any = None) -> Work:
        # What `dist.all_reduce` most often asks for. Sorting out the general case would take longer than the call.
        if not getattr(opts, "asyncOp", True) and opts.timeout == _NO_TIMEOUT and type(values) is list:
            value: Any = values[0] if len(values) == 1 else None
            name = type(value) is torch.Tensor and DIRECT.get((opts.reduceOp.op.value, value.dtype))
            if name and (plan := self._plan_all_reduce(memory := value.data, name)):
                self._replay(plan, memory, "", self._timeout)
                return Work(values)
        terms, values = Terms(self.size(), self._timeout, opts, op, timeout=timeout), tensors.alike(values)
        reduction = self._reduction(terms, values)
        reduce = reduction.to_all if len(values) == 1 else reduction.to_all_as_one
        return self._start(terms, values, lambda: reduce(values))

    def allreduce_coalesced(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        terms, values = self._terms(args, kwargs), tensors.listed(values)
        reduction = self._reduction(terms, values)
        return self._start(terms, values, lambda: reduction.to_all(values))

    def reduce(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        terms, value = self._terms(args, kwargs), tensors.only(values)
        reduction = self._reduction(terms, [value])
        return self._start(terms, [value], lambda: reduction.to_root(value, value, terms.root))

    def reduce_scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, room = self._terms(args, kwargs), tensors.only(outputs)
        parts = tensors.one_for_each(inputs, self.size())
        tensors.check_multiple(parts[self.rank()], room, 1)
        reduction = self._reduction(terms, parts)

        def reduce() -> None:
            if all(part.numel() == room.numel() for part in parts):
                reduction.in_shares([torch.cat([part.reshape(-1) for part in parts])], [room])
                return
            for root, part in enumerate(parts):
                reduction.to_root(part, room, root)

        return self._start(terms, [room], reduce)

    def reduce_scatter_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [value], *args, **kwargs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, rooms, wholes = self._terms(args, kwargs), tensors.listed(outputs), tensors.listed(inputs)
        for whole, room in zip(wholes, rooms, strict=True):
            tensors.check_multiple(whole, room, self.size())
        reduction = self._reduction(terms, wholes)
        return self._start(terms, rooms, lambda: reduction.in_shares(wholes, rooms))

    def allgather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        """With several inputs, each has a list of outputs, and every list gets all of them in order of rank."""
        terms, values = self._terms(args, kwargs), tensors.alike(inputs)
        lists = [outputs] if len(values) == 1 else outputs
        if len(lists) != len(values):
            raise ConfigError(f"the output must be {len(values)} lists, one for each input, not {len(lists)}")
        rooms = [tensors.one_for_each(each, self.size(), times=len(values)) for each in lists]

        def gather() -> None:
            for rank, sent in enumerate(self._gather_all(values, terms)):
                for row in rooms:
                    for index, value in enumerate(sent):
                        tensors.fill(row[rank * len(values) + index], value, rank)

        return self._start(terms, [room for row in rooms for room in row], gather)

    def allgather_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, values = self._terms(args, kwargs), tensors.listed(inputs)
        rooms = [tensors.listed(output) for output in outputs]
        if [len(row) for row in rooms] != [len(values)] * self.size():
            raise ConfigError(f"the output must be {self.size()} lists, one for each rank, of {len(values)} tensors")

        def gather() -> None:
            for rank, sent in enumerate(self._gather_all(values, terms)):
                for room, value in zip(rooms[rank], sent, strict=True):
                    tensors.fill(room, value, rank)

        return self._start(terms, rooms, gather)

    def all_gather_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        return self.all_gather_single_coalesced([output], [value], *args, **kwargs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, wholes, values = self._terms(args, kwargs), tensors.listed(outputs), tensors.listed(inputs)
        for whole, value in zip(wholes, values, strict=True):
            tensors.check_multiple(whole, value, self.size())

        def gather() -> None:
            gathered = self._gather_all(values, terms)
            for whole, column in zip(wholes, zip(*gathered, strict=True), strict=True):
                _fill_shares(whole, column)

        return self._start(terms, wholes, gather)

    def gather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, value = self._terms(args, kwargs), tensors.only(inputs)
        rooms = tensors.one_for_each(outputs, self.size()) if self.rank() == terms.root else []

        def gather() -> None:
            _fill_each(rooms, self.group.gather(value, root=terms.root, timeout=terms.timeout) or [])

        return self._start(terms, rooms, gather)

    def gather_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        terms, whole, part = self._terms(args, kwargs), tensors.plain(output), tensors.plain(value)
        if self.rank() == terms.root:
            tensors.check_multiple(whole, part, self.size())

        def gather() -> None:
            if parts := self.group.gather(part, root=terms.root, timeout=terms.timeout):
                _fill_shares(whole, parts)

        return self._start(terms, [whole], gather)

    def scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, room = self._terms(args, kwargs), tensors.only(outputs)
        parts = tensors.one_for_each(inputs, self.size()) if self.rank() == terms.root else None

        def scatter() -> None:
            tensors.fill(room, self.group.scatter(parts, root=terms.root, timeout=terms.timeout), terms.root)

        return self._start(terms, [room], scatter)

    def alltoall(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms = self._terms(args, kwargs)
        rooms, parts = tensors.one_for_each(outputs, self.size()), tensors.one_for_each(inputs, self.size())
        return self._start(terms, rooms, lambda: _fill_each(rooms, self.group.all_to_all(parts, timeout=terms.timeout)))

    def all_to_all_single(
        self, output: Any, value: Any, output_split_sizes: Any, input_split_sizes: Any, *args: Any, **kwargs: Any
    ) -> Work:
        terms, whole = self._terms(args, kwargs), tensors.plain(output)
        rooms = tensors.split_rows(whole, output_split_sizes, self.size())
        parts = tensors.split_rows(tensors.plain(value), input_split_sizes, self.size())
        return self._start(
            terms, [whole], lambda: _fill_each(rooms, self.group.all_to_all(parts, timeout=terms.timeout))
        )

    # The names up to torch 2.12.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _terms(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Terms:
        return Terms(self.group.world_size(), self._timeout, *args, **kwargs)

    def _reduction(self, terms: Terms, values: list[torch.Tensor]) -> TorchOp:
        return TorchOp(terms.op, values, self.group, terms.timeout)

    def _gather_all(self, values: list[torch.Tensor], terms: Terms) -> list[list[torch.Tensor]]:
        # The tag makes ranks that bring different numbers of tensors all raise.
        tag = "1 tensor" if len(values) == 1 else f"{len(values)} tensors"
        return self.group.all_gather(tensors.detached(values), tag=tag, timeout=terms.timeout)

    def _start(self, terms: Terms, results: list[Any], action: Callable[[], object]) -> Work:
        # A future's callback may wait for this call in C++, as PowerSGD does, where the worker could not go on with it.
        if terms.blocking or internal.is_worker(self.group):
            action()
            return Work(results)
        return AsyncWork(results, internal.start(self.group, action, terms.timeout))

    # ---- Messages ----

    def send(self, values: Any, dstRank: int, tag: int) -> Work:
        value, target = tensors.only(values), checked_rank(dstRank, self.size())
        return AsyncWork([value], self.group.isend(value, target, tag=_tag(tag), timeout=self._timeout))

    def recv(self, values: Any, srcRank: int | None, tag: int) -> Work:
        room = tensors.only(values)

        def fill(source: int, value: torch.Tensor) -> int:
            tensors.fill(room, value, source)
            return source

        source = None if srcRank is None else checked_rank(srcRank, self.size())
        work = AsyncWork([room], internal.start_receive(self.group, source, _tag(tag), self._timeout, fill))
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
    group_name, _set_group_name = property(getGroupName), setGroupName
    group_desc, _set_group_desc = property(getGroupDesc), setGroupDesc

    def get_group_store(self) -> Store | None:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def get_backend(self, device: torch.device | str) -> Any:
        if torch.device(device).type != _CPU.type:
            raise MeshError(f"the meshkit backend serves CPU tensors, and none on {device}")
        return self

    _get_backend, supports_splitting = get_backend, False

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


def _fill_each(rooms: Any, values: Any) -> None:
    for rank, (room, value) in enumerate(zip(rooms, values, strict=True)):
        tensors.fill(room, value, rank)


def _fill_shares(whole: torch.Tensor, values: Any) -> None:
    staged = whole.contiguous()
    _fill_each(staged.view(-1).tensor_split(len(values)), values)
    if staged is not whole:
        tensors.overwrite(whole, staged)
