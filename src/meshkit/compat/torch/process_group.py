"""A `torch.distributed.ProcessGroup` whose calls are meshkit's verbs."""

# Each method here stands for several overloads of torch's.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from meshkit import internal
from meshkit.compat.torch import tensors
from meshkit.compat.torch.reductions import TorchOp
from meshkit.compat.torch.work import Work
from meshkit.errors import ConfigError, MeshError
from meshkit.group import Group

NAME = "meshkit"
_CPU = torch.device("cpu")


class _Terms:
    """What follows a call's tensors: torch's options object, or the short forms that its own groups accept too."""

    def __init__(self, limit: float, opts: Any = None, op: Any = None, root: Any = None, timeout: Any = None) -> None:
        self.op = getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        self.root = getattr(opts, "rootRank", 0)
        self.blocking = not getattr(opts, "asyncOp", True)
        self.timeout = limit
        # The short forms list these in various orders, but each has a type of its own.
        for value in (getattr(opts, "timeout", opts), op, root, timeout):
            if isinstance(value, timedelta):
                self.timeout = value.total_seconds() if value > timedelta(0) else limit
            elif type(value) is int:
                self.root = value
            elif value is not None:
                self.op = value


class ProcessGroup(dist.ProcessGroup):
    """Owns `group`. Methods have the names and arguments that torch calls them with."""

    def __init__(self, store: Store, group: Group, timeout: timedelta) -> None:
        super().__init__(group.rank(), group.world_size())  # type: ignore[call-arg]
        self.group = group
        self._store: Store | None = store
        internal.act_as_process_group(group)
        self._name = self._description = ""
        self.set_timeout(timeout)

    # ---- Collectives ----

    def barrier(self, *args: Any, **kwargs: Any) -> Work:
        terms = _Terms(self._timeout, *args, **kwargs)
        return self._start(terms, [], lambda: self.group.barrier(timeout=terms.timeout))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier that times out names all the ranks that are missing."""
        self.barrier(timeout=timeout).wait()

    def broadcast(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        terms, value = _Terms(self._timeout, *args, **kwargs), tensors.only(values)
        return self._start(terms, [value], lambda: self.group.broadcast_(value, root=terms.root, timeout=terms.timeout))

    def allreduce(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        return self.allreduce_coalesced([tensors.only(values)], *args, **kwargs)

    def allreduce_coalesced(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        terms, values = _Terms(self._timeout, *args, **kwargs), tensors.listed(values)
        reduction = TorchOp(terms.op, values)
        return self._start(terms, values, lambda: reduction.to_all(self.group, values, terms.timeout))

    def reduce(self, values: Any, *args: Any, **kwargs: Any) -> Work:
        terms, value = _Terms(self._timeout, *args, **kwargs), tensors.only(values)
        reduction = TorchOp(terms.op, [value])
        return self._start(
            terms, [value], lambda: reduction.to_root(self.group, value, value, terms.root, terms.timeout)
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, room = _Terms(self._timeout, *args, **kwargs), tensors.only(outputs)
        parts = tensors.one_for_each(inputs, self.size())
        tensors.check_multiple(parts[self.rank()], room, 1)
        reduction = TorchOp(terms.op, parts)

        def reduce() -> None:
            if all(part.numel() == room.numel() for part in parts):
                reduction.in_shares(self.group, [torch.cat([p.reshape(-1) for p in parts])], [room], terms.timeout)
                return
            for root, part in enumerate(parts):
                reduction.to_root(self.group, part, room, root, terms.timeout)

        return self._start(terms, [room], reduce)

    def reduce_scatter_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [value], *args, **kwargs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, rooms, wholes = _Terms(self._timeout, *args, **kwargs), tensors.listed(outputs), tensors.listed(inputs)
        for whole, room in zip(wholes, rooms, strict=True):
            tensors.check_multiple(whole, room, self.size())
        reduction = TorchOp(terms.op, wholes)
        return self._start(terms, rooms, lambda: reduction.in_shares(self.group, wholes, rooms, terms.timeout))

    def allgather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, value = _Terms(self._timeout, *args, **kwargs), tensors.only(inputs)
        rooms = tensors.one_for_each(outputs, self.size())
        return self._start(terms, rooms, lambda: _fill_each(rooms, self.group.all_gather(value, timeout=terms.timeout)))

    def allgather_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, values = _Terms(self._timeout, *args, **kwargs), tensors.listed(inputs)
        rooms = [tensors.listed(output) for output in outputs]
        if [len(row) for row in rooms] != [len(values)] * self.size():
            raise ConfigError(f"the output must be {self.size()} lists, one for each rank, of {len(values)} tensors")

        def gather() -> None:
            for rank, sent in enumerate(self.group.all_gather(values, tag=_count(values), timeout=terms.timeout)):
                for room, value in zip(rooms[rank], sent, strict=True):
                    tensors.fill(room, value, rank)

        return self._start(terms, [room for row in rooms for room in row], gather)

    def all_gather_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        return self.all_gather_single_coalesced([output], [value], *args, **kwargs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, wholes, values = _Terms(self._timeout, *args, **kwargs), tensors.listed(outputs), tensors.listed(inputs)
        for whole, value in zip(wholes, values, strict=True):
            tensors.check_multiple(whole, value, self.size())

        def gather() -> None:
            gathered = self.group.all_gather(values, tag=_count(values), timeout=terms.timeout)
            for whole, column in zip(wholes, zip(*gathered, strict=True), strict=True):
                _fill_shares(whole, column)

        return self._start(terms, wholes, gather)

    def gather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, value = _Terms(self._timeout, *args, **kwargs), tensors.only(inputs)
        rooms = tensors.one_for_each(outputs, self.size()) if self.rank() == terms.root else []

        def gather() -> None:
            _fill_each(rooms, self.group.gather(value, root=terms.root, timeout=terms.timeout) or [])

        return self._start(terms, rooms, gather)

    def gather_single(self, output: Any, value: Any, *args: Any, **kwargs: Any) -> Work:
        terms, whole, part = _Terms(self._timeout, *args, **kwargs), tensors.plain(output), tensors.plain(value)
        if self.rank() == terms.root:
            tensors.check_multiple(whole, part, self.size())

        def gather() -> None:
            if parts := self.group.gather(part, root=terms.root, timeout=terms.timeout):
                _fill_shares(whole, parts)

        return self._start(terms, [whole], gather)

    def scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms, room = _Terms(self._timeout, *args, **kwargs), tensors.only(outputs)
        parts = tensors.one_for_each(inputs, self.size()) if self.rank() == terms.root else None

        def scatter() -> None:
            tensors.fill(room, self.group.scatter(parts, root=terms.root, timeout=terms.timeout), terms.root)

        return self._start(terms, [room], scatter)

    def alltoall(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        terms = _Terms(self._timeout, *args, **kwargs)
        rooms, parts = tensors.one_for_each(outputs, self.size()), tensors.one_for_each(inputs, self.size())
        return self._start(terms, rooms, lambda: _fill_each(rooms, self.group.all_to_all(parts, timeout=terms.timeout)))

    def all_to_all_single(
        self, output: Any, value: Any, output_split_sizes: Any, input_split_sizes: Any, *args: Any, **kwargs: Any
    ) -> Work:
        terms, whole = _Terms(self._timeout, *args, **kwargs), tensors.plain(output)
        rooms = tensors.split_rows(whole, output_split_sizes, self.size())
        parts = tensors.split_rows(tensors.plain(value), input_split_sizes, self.size())
        return self._start(
            terms, [whole], lambda: _fill_each(rooms, self.group.all_to_all(parts, timeout=terms.timeout))
        )

    # The names up to torch 2.12.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start(self, terms: _Terms, results: list[torch.Tensor], action: Callable[[], object]) -> Work:
        # A future's callback may wait for this call in C++, as PowerSGD does, where the worker could not go on with it.
        if terms.blocking or internal.is_worker(self.group):
            action()
            return Work(results)
        return Work(results, internal.start(self.group, action, terms.timeout))

    # ---- Messages ----

    def send(self, values: Any, dstRank: int, tag: int) -> Work:
        value = tensors.only(values)
        return Work([value], self.group.isend(value, self._checked(dstRank), tag=_tag(tag), timeout=self._timeout))

    def recv(self, values: Any, srcRank: int | None, tag: int) -> Work:
        room = tensors.only(values)

        def fill(source: int, value: torch.Tensor) -> int:
            tensors.fill(room, value, source)
            return source

        source = None if srcRank is None else self._checked(srcRank)
        work = Work([room], internal.start_receive(self.group, source, _tag(tag), self._timeout, fill))
        if source == self.rank():  # it is there, or is refused now
            work.wait()
        return work

    def recv_anysource(self, values: Any, tag: int) -> Work:
        if self.size() == 1:
            raise ConfigError("there is no other rank to receive from")
        return self.recv(values, None, tag)

    def _checked(self, peer: int) -> int:
        if not 0 <= peer < self.size():
            raise ConfigError(f"there is no rank {peer} in this group of {self.size()}")
        return peer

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

    def get_group_store(self) -> Store | None:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> Any:
        if device.type != _CPU.type:
            raise MeshError(f"the meshkit backend serves CPU tensors, and none on {device}")
        return self

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = min(timeout.total_seconds(), internal.default_timeout(self.group))

    # ---- Ending ----

    def shutdown(self) -> None:
        self.group.close()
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


def _count(values: list[torch.Tensor]) -> str:
    """As a tag, it makes ranks that bring different numbers of tensors all raise."""
    return "1 tensor" if len(values) == 1 else f"{len(values)} tensors"
