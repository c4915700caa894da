"""The verbs for a process that uses CUDA. Each offers its call to NCCL, and else makes it through the host."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from meshkit.collectives import allgather as gathering
from meshkit.collectives import inplace, reducing
from meshkit.collectives.opening import circulate_offers
from meshkit.collectives.reducing import check_rank
from meshkit.collectives.team import Team, garbled
from meshkit.errors import ConfigError
from meshkit.nccl import preflight, routing, steps
from meshkit.nccl.binding import NcclError, torchs_library
from meshkit.nccl.communicator import Communicator, Step, explain
from meshkit.nccl.routing import Detour, Offer
from meshkit.text import describe_call, indented, warn
from meshkit.values import pytree, tensors
from meshkit.values.memory import may_overlap_itself
from meshkit.values.ops import Op, as_op

Planner = Callable[[list[Step], Any], steps.Finish]


def _on_gpu(leaf: Any) -> bool:
    return tensors.is_tensor(leaf) and leaf.is_cuda


def callers_stream(leaves: pytree.Leaves) -> contextlib.AbstractContextManager[Any]:
    """For another thread to enter, so that it works on the tensors in order with what this thread has queued."""
    tensor = next(filter(_on_gpu, leaves.values()), None)
    if tensor is None:
        return contextlib.nullcontext()
    cuda = tensors.torch().cuda
    entered: contextlib.AbstractContextManager[Any] = cuda.stream(cuda.current_stream(tensor.device))
    return entered


class GpuVerbs:
    """One for each group. Its methods have the names and arguments of the host's algorithms."""

    def __init__(self) -> None:
        self._communicator: Communicator | None = None
        # What the preflight found, for the ranks' GPUs as they then were.
        self._refusals: dict[tuple[int, ...], Detour] = {}
        self._warned: set[str] = set()

    def close(self) -> None:
        if self._communicator:
            self._communicator.close()

    def all_reduce_(self, team: Team, value: Any, op: Op | str) -> Any:
        name = as_op(op).name
        done = self._try(team, value, name, lambda plan, t: steps.all_reduce(team, plan, t, name, True), in_place=True)
        return value if done else inplace.all_reduce_(team, value, op)

    def broadcast_(self, team: Team, value: Any, root: int) -> Any:
        root = check_rank(team, "root", root)
        done = self._try(team, value, None, lambda plan, t: steps.broadcast_(team, plan, t, root), root, in_place=True)
        return value if done else inplace.broadcast_(team, value, root)

    def all_reduce(self, team: Team, value: Any, op: Op | str) -> Any:
        name = as_op(op).name
        done = self._try(team, value, name, lambda plan, t: steps.all_reduce(team, plan, t, name))
        return _rebuilt(value, done) if done else reducing.all_reduce(team, value, op)

    def reduce(self, team: Team, value: Any, op: Op | str, root: int) -> Any:
        name, root = as_op(op).name, check_rank(team, "root", root)
        if done := self._try(team, value, name, lambda plan, t: steps.reduce(team, plan, t, name, root), root):
            return _rebuilt(value, done) if team.rank == root else None
        return reducing.reduce(team, value, op, root)

    def reduce_scatter(self, team: Team, value: Any, op: Op | str) -> Any:
        name = as_op(op).name
        reducing.check_divisible(value, "")
        done = self._try(team, value, name, lambda plan, t: steps.reduce_scatter(team, plan, t, name))
        return _rebuilt(value, done) if done else reducing.reduce_scatter(team, value, op)

    def all_gather(self, team: Team, value: Any) -> list[Any]:
        """A bare CUDA tensor is answered on its own device, whichever way the others' come."""
        if not _on_gpu(value):
            return gathering.all_gather(team, value)
        if done := self._try(team, value, None, lambda plan, t: steps.all_gather(team, plan, t)):
            return list(done[id(value)])
        return [v.to(value.device) if tensors.is_tensor(v) else v for v in gathering.all_gather(team, value)]

    def _try(
        self, team: Team, value: Any, op: str | None, plan: Planner, root: int = 0, in_place: bool = False
    ) -> dict[int, Any] | None:
        """Each tensor's result, by its id. None if the call is to go through the host."""
        leaves = pytree.leaves(value)
        offer = self._offer(team, leaves, op, root, in_place)
        if offer is None:
            return None
        offers = _read_offers(circulate_offers(team, offer))
        if self._is_diverted(team, offers, routing.detour(offers, team.verb == "all_gather")):
            return None
        if self._is_diverted(team, offers, self._connect(team, tuple(o.gpu for o in offers if o))):
            return None
        assert self._communicator is not None
        planned: list[Step] = []
        finishers = [(id(tensor), plan(planned, tensor)) for tensor in leaves.values()]
        self._communicator.run([step for step in planned if step.arguments[0]])
        return {key: finish() for key, finish in finishers}

    def _offer(self, team: Team, leaves: dict[str, Any], op: str | None, root: int, in_place: bool) -> Offer | None:
        on_gpu = list(filter(_on_gpu, leaves.values()))
        size = sum(tensor.numel() * tensor.element_size() for tensor in on_gpu)
        if team.size == 1 or not on_gpu or not routing.wants_nccl(team.settings.nccl, size):
            return None
        if size > team.settings.max_payload_size or (in_place and not _can_overwrite(on_gpu, op)):
            return None  # the host's algorithm explains why not
        layout = [(path, pytree.describe(leaf)) for path, leaf in leaves.items()]
        fingerprint = hashlib.sha256(ascii((op, root, layout)).encode()).digest()
        gpu = on_gpu[0].device.index
        return Offer(fingerprint, gpu, self._obstacle(leaves, gpu, op), team.settings.nccl == "on")

    def _obstacle(self, leaves: dict[str, Any], gpu: int, op: str | None) -> str | None:
        for path, leaf in leaves.items():
            if not (_on_gpu(leaf) and tensors.is_dense(leaf) and leaf.device.index == gpu):
                return f"value{path} is not a dense tensor on GPU {gpu} like the rest: pass it in a call of its own"
            if op and (lack := steps.lacks(leaf.dtype, op)):
                return lack
        if self._communicator and self._communicator.gpu != gpu:
            return f"this group uses GPU {self._communicator.gpu}, not GPU {gpu}: make a new_group() for each GPU"
        try:
            torchs_library()
        except NcclError as error:
            return str(error)
        return None

    def on_others_offers(self, team: Team, bodies: Sequence[Any]) -> None:
        """For a rank that made no offer, in a call where others did."""
        offers = _read_offers(bodies)
        self._is_diverted(team, offers, routing.detour(offers, team.verb == "all_gather"))

    def _is_diverted(self, team: Team, offers: Sequence[Offer | None], detour: Detour | None) -> bool:
        if detour and detour.reason:
            call = describe_call(team.verb, team.tag)
            if any(offer and offer.insists for offer in offers):
                raise ConfigError(f"{call} cannot use NCCL, which nccl=on demands: {detour.reason}", detour.ranks)
            self._warn_once(team, detour.reason, f"{call} goes through the host and not NCCL, which is slower: ")
        team.opened = detour is None  # after a detour, every rank opens the call again
        return detour is not None

    def _warn_once(self, team: Team, text: str, heading: str) -> None:
        if team.rank == 0 and text not in self._warned:
            self._warned.add(text)
            warn(heading + text)

    def _connect(self, team: Team, gpus: tuple[int, ...]) -> Detour | None:
        if self._communicator or gpus in self._refusals:
            return None if self._communicator else self._refusals[gpus]
        library, gpu = torchs_library(), gpus[team.rank]
        uuid = str(tensors.torch().cuda.get_device_properties(gpu).uuid)
        with team.own_business():
            found = preflight.findings(gathering.all_gather(team, preflight.own_facts(gpu, uuid, library.version())))
            if fatal := [finding for finding in found if finding.fatal]:
                reason = fatal[0].text + indented([finding.text for finding in fatal[1:]])
                self._refusals[gpus] = Detour(reason, sorted({rank for finding in fatal for rank in finding.ranks}))
                return self._refusals[gpus]
            for finding in found:
                self._warn_once(team, finding.text, "before starting NCCL: ")
            unique_id = failure = None
            try:
                unique_id = library.unique_id() if team.rank == 0 else None
            except NcclError as error:
                failure = str(explain(error, 0))
            unique_id, failure = gathering.all_gather(team, (unique_id, failure))[0]
        if failure:
            raise ConfigError(failure, [0])
        self._communicator = Communicator(team, library, gpu, unique_id)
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
    return apart and all(steps.working_dtype(t.dtype, op) == t.dtype for t in on_gpu)


def _rebuilt(node: Any, results: dict[int, Any]) -> Any:
    if pytree.is_container(node):
        return pytree.descend({0: node}, "", lambda child, _: _rebuilt(child[0], results))
    return results[id(node)]
