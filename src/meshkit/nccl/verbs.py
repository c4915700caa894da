"""The verbs for a process that uses CUDA. Each offers its call to NCCL, and else makes it through the host."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from meshkit import interrupts
from meshkit.algorithms.executor import garbled
from meshkit.collectives.allgather import share_facts
from meshkit.collectives.backend import HOST, Backend
from meshkit.collectives.opening import circulate_offers
from meshkit.collectives.reducing import check_divisible
from meshkit.collectives.rooted import check_rank
from meshkit.core.call import Call, Context, Steps
from meshkit.errors import ConfigError, PayloadError
from meshkit.nccl import planning, preflight, routing
from meshkit.nccl.binding import NcclError, torchs_library
from meshkit.nccl.communicator import NcclCommunicator, Operation, explain
from meshkit.nccl.routing import Detour, Offer
from meshkit.text import indented, warn
from meshkit.values import pytree, tensors
from meshkit.values.memory import may_overlap_itself
from meshkit.values.ops import Op, as_op

Planner = Callable[[list[Operation], Any], planning.Finish]


def _on_gpu(leaf: Any) -> bool:
    return tensors.is_tensor(leaf) and leaf.is_cuda


def callers_stream(value: Any) -> Context:
    """For the worker to enter, so that it works on the value's tensors in order with what this thread has queued."""
    tensor = None
    with interrupts.suppress(PayloadError):
        tensor = next(filter(_on_gpu, pytree.leaves(value).values()), None)
    if tensor is None:
        return contextlib.nullcontext
    cuda, device = tensors.torch().cuda, tensor.device
    stream = cuda.current_stream(device)

    def enter() -> contextlib.AbstractContextManager[Any]:
        cuda.set_device(device)  # a new thread is on GPU 0, and going back there would make a context on it
        entered: contextlib.AbstractContextManager[Any] = cuda.stream(stream)
        return entered

    return enter


class NcclVerbs:
    """One for each group."""

    def __init__(self) -> None:
        self._communicator: NcclCommunicator | None = None
        # What the preflight found, for the ranks' GPUs as they then were.
        self._refusals: dict[tuple[int, ...], Detour] = {}
        self._warned: set[str] = set()

    def backend(self) -> Backend:
        return Backend(
            self.all_gather, self.all_reduce, self.all_reduce_, self.broadcast_, self.reduce, self.reduce_scatter
        )

    def close(self) -> None:
        if self._communicator:
            self._communicator.close()

    def all_reduce_(self, call: Call, value: Any, op: Op | str) -> Steps[Any]:
        name = as_op(op).name
        done = yield from self._try(
            call, value, name, lambda plan, t: planning.all_reduce(call, plan, t, name, True), in_place=True
        )
        return value if done else (yield from HOST.all_reduce_(call, value, op))

    def broadcast_(self, call: Call, value: Any, root: int) -> Steps[Any]:
        root = check_rank(call.topology.size, "root", root)
        done = yield from self._try(
            call, value, None, lambda plan, t: planning.broadcast_(call, plan, t, root), root, in_place=True
        )
        return value if done else (yield from HOST.broadcast_(call, value, root))

    def all_reduce(self, call: Call, value: Any, op: Op | str) -> Steps[Any]:
        name = as_op(op).name
        done = yield from self._try(call, value, name, lambda plan, t: planning.all_reduce(call, plan, t, name))
        return _rebuilt(value, done) if done else (yield from HOST.all_reduce(call, value, op))

    def reduce(self, call: Call, value: Any, op: Op | str, root: int) -> Steps[Any]:
        name, root = as_op(op).name, check_rank(call.topology.size, "root", root)
        done = yield from self._try(call, value, name, lambda plan, t: planning.reduce(call, plan, t, name, root), root)
        if done:
            return _rebuilt(value, done) if call.topology.rank == root else None
        return (yield from HOST.reduce(call, value, op, root))

    def reduce_scatter(self, call: Call, value: Any, op: Op | str) -> Steps[Any]:
        name = as_op(op).name
        check_divisible(value, "")
        done = yield from self._try(call, value, name, lambda plan, t: planning.reduce_scatter(call, plan, t, name))
        return _rebuilt(value, done) if done else (yield from HOST.reduce_scatter(call, value, op))

    def all_gather(self, call: Call, value: Any) -> Steps[list[Any]]:
        """A bare CUDA tensor is answered on its own device, whichever way the others' come."""
        if not _on_gpu(value):
            return (yield from HOST.all_gather(call, value))
        if done := (yield from self._try(call, value, None, lambda plan, t: planning.all_gather(call, plan, t))):
            return list(done[id(value)])
        gathered = yield from HOST.all_gather(call, value)
        return [other.to(value.device) if tensors.is_tensor(other) else other for other in gathered]

    def _try(
        self, call: Call, value: Any, op: str | None, plan: Planner, root: int = 0, in_place: bool = False
    ) -> Steps[dict[int, Any] | None]:
        """Each tensor's result, by its id. None if the call is to go through the host."""
        leaves = pytree.leaves(value)
        offer = self._offer(call, leaves, op, root, in_place)
        if offer is None:
            return None
        offers = _read_offers((yield from circulate_offers(call, offer)))
        if self._is_diverted(call, offers, routing.detour(offers, call.verb == "all_gather")):
            return None
        if self._is_diverted(call, offers, (yield from self._connect(call, tuple(o.gpu for o in offers if o)))):
            return None
        assert self._communicator is not None
        planned: list[Operation] = []
        finishers = [(id(tensor), plan(planned, tensor)) for tensor in leaves.values()]
        yield from self._communicator.run(call, [operation for operation in planned if operation.arguments[0]])
        call.complete()
        return {key: finish() for key, finish in finishers}

    def _offer(self, call: Call, leaves: dict[str, Any], op: str | None, root: int, in_place: bool) -> Offer | None:
        on_gpu = list(filter(_on_gpu, leaves.values()))
        size = sum(tensor.numel() * tensor.element_size() for tensor in on_gpu)
        if call.topology.size == 1 or not on_gpu or not routing.wants_nccl(call.scope.settings.nccl, size):
            return None
        if size > call.scope.settings.max_payload_size or (in_place and not _can_overwrite(on_gpu, op)):
            return None  # the host's algorithm explains why not
        layout = [(path, pytree.describe(leaf)) for path, leaf in leaves.items()]
        fingerprint = hashlib.sha256(ascii((op, root, layout)).encode()).digest()
        gpu = on_gpu[0].device.index
        return Offer(fingerprint, gpu, self._obstacle(leaves, gpu, op), call.scope.settings.nccl == "on")

    def _obstacle(self, leaves: dict[str, Any], gpu: int, op: str | None) -> str | None:
        for path, leaf in leaves.items():
            if not (_on_gpu(leaf) and tensors.is_dense(leaf) and leaf.device.index == gpu):
                return f"value{path} is not a dense tensor on GPU {gpu} like the rest: pass it in a call of its own"
            if op and (lack := planning.lacks(leaf.dtype, op)):
                return lack
        if self._communicator and self._communicator.gpu != gpu:
            return f"this group uses GPU {self._communicator.gpu}, not GPU {gpu}: make a new_group() for each GPU"
        try:
            torchs_library()
        except NcclError as error:
            return str(error)
        return None

    def on_others_offers(self, call: Call, bodies: Sequence[Any]) -> None:
        """For a rank that made no offer, in a call where others did."""
        offers = _read_offers(bodies)
        self._is_diverted(call, offers, routing.detour(offers, call.verb == "all_gather"))

    def _is_diverted(self, call: Call, offers: Sequence[Offer | None], detour: Detour | None) -> bool:
        """After a detour, every rank opens the call again."""
        if detour and detour.reason:
            if any(offer and offer.insists for offer in offers):
                call.complete()
                raise ConfigError(f"{call} cannot use NCCL, which nccl=on demands: {detour.reason}", detour.ranks)
            self._warn_once(call, detour.reason, f"{call} goes through the host and not NCCL, which is slower: ")
        if detour:
            call.reopen()
        return detour is not None

    def _warn_once(self, call: Call, text: str, heading: str) -> None:
        if call.topology.rank == 0 and text not in self._warned:
            self._warned.add(text)
            warn(heading + text)

    def _connect(self, call: Call, gpus: tuple[int, ...]) -> Steps[Detour | None]:
        if self._communicator or gpus in self._refusals:
            return None if self._communicator else self._refusals[gpus]
        library, gpu = torchs_library(), gpus[call.topology.rank]
        uuid = str(tensors.torch().cuda.get_device_properties(gpu).uuid)
        found = preflight.findings((yield from share_facts(call, preflight.own_facts(gpu, uuid, library.version()))))
        if fatal := [finding for finding in found if finding.fatal]:
            reason = fatal[0].text + indented([finding.text for finding in fatal[1:]])
            self._refusals[gpus] = Detour(reason, sorted({rank for finding in fatal for rank in finding.ranks}))
            return self._refusals[gpus]
        for finding in found:
            self._warn_once(call, finding.text, "before starting NCCL: ")
        unique_id = failure = None
        try:
            unique_id = library.unique_id() if call.topology.rank == 0 else None
        except NcclError as error:
            failure = str(explain(error, 0))
        unique_id, failure = (yield from share_facts(call, (unique_id, failure)))[0]
        if failure:
            call.complete()
            raise ConfigError(failure, [0])
        communicator = NcclCommunicator(library, gpu)
        yield from communicator.start(call, unique_id)
        self._communicator = communicator
        return None


def _read_offers(bodies: Sequence[Any]) -> list[Offer | None]:
    offers: list[Offer | None] = []
    for rank, body in enumerate(bodies):
        if body is not None and (not isinstance(body, tuple) or len(body) != len(Offer._fields)):
            raise garbled(rank, "its offer is malformed")
        offers.append(None if body is None else Offer(*body))
    return offers


def _can_overwrite(on_gpu: list[Any], op: str | None) -> bool:
    if any(not tensors.is_dense(t) or may_overlap_itself(t.shape, t.stride(), 1) for t in on_gpu):
        return False
    if op is None:
        return True
    extents = sorted((t.data_ptr(), t.numel() * t.element_size()) for t in on_gpu if t.numel() and t.is_contiguous())
    apart = all(start + size <= next_start for (start, size), (next_start, _) in itertools.pairwise(extents))
    return apart and all(planning.working_dtype(t.dtype, op) == t.dtype for t in on_gpu)


def _rebuilt(node: Any, results: dict[int, Any]) -> Any:
    if pytree.is_container(node):
        return pytree.descend({0: node}, "", lambda child, _: _rebuilt(child[0], results))
    return results[id(node)]
