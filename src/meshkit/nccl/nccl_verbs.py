"""The verbs for a process that uses CUDA. Each offers its call to NCCL, and else makes it through the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from meshkit.collectives.allgather import share_metadata
from meshkit.collectives.dispatch import HOST, Backend
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.layouts import gathered_numbers
from meshkit.collectives.plans import VOID, Plan, follow, keep
from meshkit.collectives.reducing import check_divisible
from meshkit.collectives.rooted import check_rank
from meshkit.core.call import Call, Steps
from meshkit.errors import PayloadError
from meshkit.nccl import exchanges, routing
from meshkit.nccl.agreement import Agreement
from meshkit.nccl.cuda_streams import aside, on_gpu
from meshkit.nccl.nccl_communicator import NcclWork
from meshkit.nccl.nccl_plans import as_signed, packed, plan_for
from meshkit.nccl.routing import Proposal
from meshkit.process import interrupts
from meshkit.values import graphs, pytree, staging, tensors
from meshkit.values.integers import Bounds
from meshkit.values.ops import Op, as_op

T = TypeVar("T")


class NcclVerbs:
    """One for each group."""

    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement

    def backend(self) -> Backend:
        return Backend(*(getattr(self, verb) for verb in Backend._fields))

    def all_reduce_(self, call: Call, value: Any, op: Op | str) -> Steps[Any]:
        return self._try(call, "all_reduce_", value, op, 0, lambda: HOST.all_reduce_(call, value, op))

    def broadcast_(self, call: Call, value: Any, root: int) -> Steps[Any]:
        return self._try(call, "broadcast_", value, _NO_OP, root, lambda: HOST.broadcast_(call, value, root))

    def all_reduce(self, call: Call, value: Any, op: Op | str) -> Steps[Any]:
        if type(value) is float:
            return HOST.all_reduce(call, value, op)
        return self._try(call, "all_reduce", value, op, 0, lambda: HOST.all_reduce(call, value, op))

    def reduce(self, call: Call, value: Any, op: Op | str, root: int) -> Steps[Any]:
        return self._try(call, "reduce", value, op, root, lambda: HOST.reduce(call, value, op, root))

    def reduce_scatter(self, call: Call, value: Any, op: Op | str) -> Steps[Any]:
        check_divisible(value, "")
        steps = self._try(call, "reduce_scatter", value, op, 0, lambda: HOST.reduce_scatter(call, value, op))
        return (yield from steps)

    def _try(
        self, call: Call, verb: str, value: Any, op: object, root: int, on_host: Callable[[], Steps[Any]]
    ) -> Steps[Any]:
        topology, settings = call.topology, call.scope.settings
        name, root = None if op is _NO_OP else as_op(op).name, check_rank(topology.size, "root", root)
        plan = placement = None
        if topology.size == 1 or settings.nccl != "off":
            try:
                plan, found = plan_for(
                    (verb, name, root, topology.rank, topology.size), value, settings.max_payload_size
                )
            except PayloadError as error:  # the host meets it again, if it minds
                interrupts.reraise_interrupt(error)
        if plan and (not plan.obstacle if topology.size == 1 else routing.wants_nccl(settings.nccl, plan.nbytes)):
            placement = plan.place(found)
        if not (plan and placement):
            return (yield from aside(call, on_host()) if call.streams else on_host())
        if not call.streams:
            staging.refuse_capture()
        if topology.size == 1:
            if plan.writes:
                tensors.mark_changed(found)
            return value if verb[-1] == "_" else _rebuilt(value, found, plan.alone(found))
        obstacle = plan.obstacle
        if plan.safe_bounds and not obstacle:
            check = _find_large_integers(call, found, plan.safe_bounds)
            obstacle = yield from aside(call, check) if call.streams else check

        # A repeated call needs only the brief form of the opening round.
        stamps: Sequence[float] | None = None
        communicator, keeps_order = self._agreement.communicator, True
        if communicator and communicator.gpu == plan.gpu and not obstacle:
            try:
                stamps = yield from _open_briefly(call, placement.terms, communicator.place.propose_early())
            finally:
                if not stamps:
                    communicator.place.withdraw()
        if not (stamps and communicator):
            offer = Proposal(placement.fingerprint, plan.gpu, obstacle, settings.nccl == "on", True, placement.terms)
            details = yield from self._agreement.reach(call, offer)
            if not (details and (communicator := self._agreement.communicator)):
                return (yield from aside(call, on_host()) if call.streams else on_host())
            keeps_order = details.count(placement.terms) == len(details)

        work = (keeps_order and placement.work) or functools.partial(plan.work, found, keeps_order)
        results = yield from communicator.run(call, stamps or (), work)
        if plan.writes:
            tensors.mark_changed(found)
        if verb[-1] == "_":
            return value
        return _rebuilt(value, found, results) if results else None

    def all_gather(self, call: Call, value: Any) -> Steps[list[Any]]:
        """A bare CUDA tensor is answered on its own device, whichever way the others' come."""
        return self._gather_tensors(call, value) if on_gpu(value) else HOST.all_gather(call, value)

    def _gather_tensors(self, call: Call, tensor: Any) -> Steps[list[Any]]:
        if (
            call.topology.size == 1
            and type(tensor) is tensors.torch().Tensor
            and _is_whole(tensor)
            and not vars(tensor)
        ):
            staging.refuse_capture()
            return _guarded_like(tensor, [packed(tensor)])
        if specs := (yield from self._offer_exchange(call, [tensor], exchanges.spec_of)):
            results = yield from self._run(call, lambda: exchanges.all_gather(call.topology, tensor, specs))
            return _guarded_like(tensor, results)
        return _uploaded((yield from HOST.all_gather(call, tensor)), tensor.device)

    def all_to_all(self, call: Call, values: Any, stay_on_gpu: bool = False) -> Steps[list[Any]]:
        """The results are on the CPU, unless the values are CUDA tensors and are to `stay_on_gpu`."""
        topology = call.topology
        has_rows = isinstance(values, (list, tuple)) or (on_gpu(values) and tensors.is_dense(values) and values.ndim)
        pieces = list(values) if has_rows and len(values) == topology.size else []
        if not (pieces and all(map(on_gpu, pieces))):
            return (yield from HOST.all_to_all(call, values, False))
        if not (yield from self._offer_exchange(call, pieces, lambda piece: None)):
            received = yield from HOST.all_to_all(call, values, False)
            return _uploaded(received, pieces[0].device) if stay_on_gpu else received
        everyones = yield from share_metadata(call, list(map(exchanges.spec_of, pieces)))
        specs = [theirs[topology.rank] for theirs in everyones]
        results = yield from self._run(call, lambda: exchanges.all_to_all(topology, pieces, specs))
        # Pinned memory is scarce, so the script gets none to keep.
        results = results if stay_on_gpu else [copy.clone() for copy in staging.download(results)]
        return _guarded_like(max(pieces, key=graphs.has_graph), results)

    def _offer_exchange(self, call: Call, pieces: list[Any], detail: Callable[[Any], Any]) -> Steps[list[Any] | None]:
        settings, gpu = call.scope.settings, pieces[0].get_device()
        if call.topology.size == 1 or settings.nccl == "off":
            return None
        for piece in pieces:
            is_plain = type(piece) is tensors.torch().Tensor or call.verb == "all_gather"
            if not (is_plain and _is_whole(piece) and piece.get_device() == gpu):
                return None
        staging.refuse_capture()
        wants = routing.wants_nccl(settings.nccl, sum(piece.nbytes for piece in pieces))
        offer = Proposal(None, gpu, None, settings.nccl == "on", wants, detail(pieces[0]))
        return (yield from self._agreement.reach(call, offer))

    def _run(self, call: Call, work: Callable[[], NcclWork]) -> Steps[list[Any]]:
        assert self._agreement.communicator is not None
        return self._agreement.communicator.run(call, (), work)


_NO_OP = object()


def _open_briefly(call: Call, terms: str, stamp: float) -> Steps[list[float] | None]:
    """Returns every rank's stamp, if all have the same terms."""
    name = (call.verb, "nccl", terms)
    if not (plan := call.scope.rounds.plans.get(name)):
        keep(call.scope, name, plan := Plan(call.verb, name, gathered_numbers("d", None)))
    stamps = yield from follow(call, plan, stamp)
    return None if stamps is VOID else stamps


def _find_large_integers(call: Call, found: Sequence[Any], bounds: dict[int, Bounds]) -> Steps[str | None]:
    """Returns an obstacle if some integers are so large that NCCL's result might wrap round."""
    extremes = [extreme for position in bounds for extreme in as_signed(found[position].detach()).aminmax()]
    numbers = yield from staged(call, lambda: [int(tensors.memory_of(extreme)[0]) for extreme in extremes])
    for (low, high), least, greatest in zip(bounds.values(), numbers[::2], numbers[1::2], strict=True):
        if least < low or greatest > high:
            return "the integers are so large that their result may not fit, which NCCL cannot tell: use a wider dtype"
    return None


def _is_whole(tensor: Any) -> bool:
    return tensors.is_dense(tensor) and not tensors.is_freed(tensor)


def _guarded_like(tensor: Any, results: list[Any]) -> list[Any]:
    return list(map(graphs.guarded, results)) if graphs.has_graph(tensor) else results


def _uploaded(values: list[Any], device: Any) -> list[Any]:
    with staging.Uploads() as upload:
        return [upload(value, device) if tensors.is_tensor(value) else value for value in values]


def _rebuilt(value: Any, found: Sequence[Any], results: list[Any]) -> Any:
    """Returns the value with the results in place of its leaves."""
    results = [graphs.guarded(new) if graphs.has_graph(old) else new for old, new in zip(found, results, strict=True)]
    if type(value) is list and all(map(tensors.is_tensor, value)):
        return results
    by_path = dict(zip(pytree.leaves(value), results, strict=True))
    return pytree.map_leaves(value, lambda path, leaf: by_path[path])
