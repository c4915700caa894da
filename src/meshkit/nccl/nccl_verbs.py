"""The verbs for a process that uses CUDA. Each proposes its call for NCCL, and otherwise makes it through the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from meshkit.collectives.allgather import share_metadata
from meshkit.collectives.dispatch import HOST, Backend
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.layouts import gathered_numbers
from meshkit.collectives.plans import MISMATCH, plan_for_round, replay
from meshkit.collectives.reducing import check_divisible
from meshkit.collectives.rooted import check_rank
from meshkit.core.call import Call, Steps
from meshkit.errors import PayloadError
from meshkit.nccl import exchanges, routing
from meshkit.nccl.agreement import Agreement
from meshkit.nccl.cuda_streams import on_side_stream
from meshkit.nccl.nccl_communicator import NcclWork
from meshkit.nccl.nccl_plans import BoundPlan, NcclPlan, PlanRequest, as_signed, packed, plan_for
from meshkit.nccl.routing import Proposal
from meshkit.process import interrupts
from meshkit.values import graphs, pytree, staging, tensors
from meshkit.values.integers import Bounds
from meshkit.values.ops import Op, as_op
from meshkit.values.tensors import is_on_gpu

T = TypeVar("T")

# Stands for the operation of a verb that has none. None would not do, since a script may pass that by mistake.
_NO_OP = object()
# The layout of a stamp in the opening round.
_ONE_FLOAT = gathered_numbers("d", None)


class NcclVerbs:
    """One group's verbs."""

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
        """Makes a reduction or a broadcast on NCCL if the ranks agree to, and otherwise by `on_host`."""
        topology = call.topology
        op_name = None if op is _NO_OP else as_op(op).name
        root = check_rank(topology.size, "root", root)
        planned = _planned(call, (verb, op_name, root, topology.rank, topology.size), value)
        if planned is None:
            return (yield from _on_its_stream(call, on_host()))
        plan, bound, found = planned
        if not call.gpu.streams:
            staging.refuse_capture()
        is_in_place = verb.endswith("_")
        if topology.size == 1:
            results = [] if is_in_place else plan.results_alone(found)
        else:
            ran = yield from self._run_plan(call, plan, bound, found)
            if ran is None:
                return (yield from _on_its_stream(call, on_host()))
            results = ran
        if plan.writes:
            tensors.mark_changed(found)
        if is_in_place:
            return value
        return _with_results(value, found, results) if results else None

    def _run_plan(self, call: Call, plan: NcclPlan, bound: BoundPlan, found: Sequence[Any]) -> Steps[list[Any] | None]:
        """Opens a call and runs it on NCCL. Returns its results, or None if the ranks fall back to the host."""
        obstacle = plan.obstacle
        if plan.safe_bounds and not obstacle:
            obstacle = yield from _on_its_stream(call, _find_large_integers(call, found, plan.safe_bounds))

        # A repeated call needs only the opening round's fast path.
        stamps: Sequence[float] | None = None
        communicator = self._agreement.communicator
        if communicator and communicator.gpu == plan.gpu and not obstacle:
            try:
                stamps = yield from _open_on_fast_path(call, bound.arguments, communicator.order.propose_early())
            finally:
                if not stamps:
                    communicator.order.withdraw()
        keeps_order = True
        if not (stamps and communicator):
            insists = call.scope.settings.nccl == "on"
            proposal = Proposal(bound.fingerprint, plan.gpu, obstacle, insists, detail=bound.arguments)
            details = yield from self._agreement.reach(call, proposal)
            communicator = self._agreement.communicator
            if not (details and communicator):
                return None
            keeps_order = details.count(bound.arguments) == len(details)

        work = bound.work if keeps_order and bound.work else functools.partial(plan.work, found, keeps_order)
        return (yield from communicator.run(call, stamps or (), work))

    def all_gather(self, call: Call, value: Any) -> Steps[list[Any]]:
        """Gathers any values. A bare CUDA tensor is answered on its own device, whichever way the others come."""
        return self._gather_tensors(call, value) if is_on_gpu(value) else HOST.all_gather(call, value)

    def _gather_tensors(self, call: Call, tensor: Any) -> Steps[list[Any]]:
        is_bare = type(tensor) is tensors.torch().Tensor and not vars(tensor)
        if call.topology.size == 1 and is_bare and _has_plain_memory(tensor):
            staging.refuse_capture()
            return _guarded_like(tensor, [packed(tensor)])
        specs = yield from self._propose_exchange(call, [tensor], exchanges.spec_of)
        if specs:
            results = yield from self._run(call, lambda: exchanges.all_gather(call.topology, tensor, specs))
            return _guarded_like(tensor, results)
        gathered = yield from HOST.all_gather(call, tensor)
        return _uploaded(gathered, tensor.device)

    def all_to_all(self, call: Call, values: Any, stay_on_gpu: bool = False) -> Steps[list[Any]]:
        """Exchanges any values. The results are on the CPU, unless they are CUDA tensors that are to `stay_on_gpu`."""
        topology = call.topology
        has_rows = isinstance(values, (list, tuple)) or (is_on_gpu(values) and tensors.is_dense(values) and values.ndim)
        pieces = list(values) if has_rows and len(values) == topology.size else []
        if not (pieces and all(map(is_on_gpu, pieces))):
            return (yield from HOST.all_to_all(call, values, False))
        agreed = yield from self._propose_exchange(call, pieces, lambda piece: None)
        if not agreed:
            received = yield from HOST.all_to_all(call, values, False)
            return _uploaded(received, pieces[0].device) if stay_on_gpu else received
        everyones = yield from share_metadata(call, list(map(exchanges.spec_of, pieces)))
        specs = [theirs[topology.rank] for theirs in everyones]
        results = yield from self._run(call, lambda: exchanges.all_to_all(topology, pieces, specs))
        if not stay_on_gpu:
            # Pinned memory is scarce, so the script gets none to keep.
            results = [copy.clone() for copy in staging.download(results)]
        return _guarded_like(max(pieces, key=graphs.has_graph), results)

    def _propose_exchange(self, call: Call, pieces: list[Any], detail: Callable[[Any], Any]) -> Steps[list[Any] | None]:
        """Proposes to move tensors on NCCL. Returns each rank's `detail` of its first one, or None for the host."""
        settings = call.scope.settings
        gpu = pieces[0].get_device()
        if call.topology.size == 1 or settings.nccl == "off":
            return None
        for piece in pieces:
            is_plain = type(piece) is tensors.torch().Tensor or call.verb == "all_gather"
            if not (is_plain and _has_plain_memory(piece) and piece.get_device() == gpu):
                return None
        staging.refuse_capture()
        wants = routing.wants_nccl(settings.nccl, sum(piece.nbytes for piece in pieces))
        proposal = Proposal(None, gpu, None, settings.nccl == "on", wants, detail(pieces[0]))
        return (yield from self._agreement.reach(call, proposal))

    def _run(self, call: Call, work: Callable[[], NcclWork]) -> Steps[list[Any]]:
        assert self._agreement.communicator is not None
        return self._agreement.communicator.run(call, (), work)


def _planned(call: Call, request: PlanRequest, value: Any) -> tuple[NcclPlan, BoundPlan, Sequence[Any]] | None:
    """Returns a call's plan, bound to its tensors, and those tensors; or None if this rank leaves it to the host.

    In a world of one, a plan only keeps the tensors on their GPU, and so the `nccl` setting does not count.
    """
    settings = call.scope.settings
    is_alone = call.topology.size == 1
    if settings.nccl == "off" and not is_alone:
        return None
    try:
        plan, found = plan_for(request, value, settings.max_payload_size)
    except PayloadError as error:  # the host meets it again, if it minds
        interrupts.reraise_interrupt(error)
        return None
    if plan is None:
        return None
    is_wanted = not plan.obstacle if is_alone else routing.wants_nccl(settings.nccl, plan.nbytes)
    bound = plan.bind(found) if is_wanted else None
    return (plan, bound, found) if bound else None


def _on_its_stream(call: Call, steps: Steps[T]) -> Steps[T]:
    return on_side_stream(call, steps) if call.gpu.streams else steps


def _open_on_fast_path(call: Call, arguments: str, stamp: float) -> Steps[list[float] | None]:
    """Opens a call on the fast path. Returns every rank's stamp, or None if their arguments differ."""
    name = (call.verb, "nccl", arguments)
    stamps = yield from replay(call, plan_for_round(call, name, _ONE_FLOAT), stamp)
    return None if stamps is MISMATCH else stamps


def _find_large_integers(call: Call, found: Sequence[Any], bounds: dict[int, Bounds]) -> Steps[str | None]:
    """Returns an obstacle if some integers are so large that NCCL's result might wrap round."""
    extremes = [extreme for position in bounds for extreme in as_signed(found[position].detach()).aminmax()]
    numbers = yield from staged(call, lambda: [int(tensors.memory_of(extreme)[0]) for extreme in extremes])
    for (low, high), least, greatest in zip(bounds.values(), numbers[::2], numbers[1::2], strict=True):
        if least < low or greatest > high:
            return "the integers are so large that their result may not fit, which NCCL cannot tell: use a wider dtype"
    return None


def _has_plain_memory(tensor: Any) -> bool:
    return tensors.is_dense(tensor) and not tensors.is_freed(tensor)


def _guarded_like(tensor: Any, results: list[Any]) -> list[Any]:
    return list(map(graphs.guarded, results)) if graphs.has_graph(tensor) else results


def _uploaded(values: list[Any], device: Any) -> list[Any]:
    with staging.Uploads() as upload:
        return [upload(value, device) if tensors.is_tensor(value) else value for value in values]


def _with_results(value: Any, found: Sequence[Any], results: list[Any]) -> Any:
    """Returns the value with the results in place of its leaves."""
    results = [graphs.guarded(new) if graphs.has_graph(old) else new for old, new in zip(found, results, strict=True)]
    if type(value) is list and all(map(tensors.is_tensor, value)):
        return results
    by_path = dict(zip(pytree.leaves(value), results, strict=True))
    return pytree.map_leaves(value, lambda path, leaf: by_path[path])
