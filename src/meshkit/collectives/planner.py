"""Finds the plan for a call, or makes it. Only the commonest values have one, and others get None.

A lookup is the first thing that a small call does, so it reads no more of a value than it must. Nothing here raises
for a wrong argument: such a call has no plan, and the general path tells all ranks what is wrong with it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from meshkit.collectives import allgather, inplace, layouts, reducing, rooted
from meshkit.collectives.layouts import BufferType
from meshkit.collectives.plans import MOST_LEAVES, NOTHING, Layout, Plan, fits, keep, merges, replay
from meshkit.core.call import Call, Scope, Steps
from meshkit.process import interrupts
from meshkit.values import aliasing, tensors
from meshkit.values.arithmetic import arithmetic_for
from meshkit.values.blocks import Spec, as_block
from meshkit.values.ops import Op, as_op
from meshkit.values.pytree import Leaves

_ARRAY, _MODULES = np.ndarray, sys.modules
_CODES = {float: "d", int: "q"}
_NUMBERS, _TEXT = frozenset(_CODES), frozenset([str])
# More than the general path adds to the size of such a value, for max_payload_size.
_OVERHEAD = 16 << 10


def _kind_of_array(value: Any) -> Any:
    """Equal for arrays and tensors that one plan serves."""
    kind = type(value)
    if kind is _ARRAY:
        return value.dtype.metadata is None and (kind, value.dtype, value.shape)
    is_tensor = kind is getattr(_MODULES.get("torch"), "Tensor", None)
    if not is_tensor or value.__dict__ or not tensors.is_flat(value):
        return None
    return kind, value.dtype, value.shape, value.requires_grad


def _kind_of_buffer(value: Any) -> Any:
    kind, plain = type(value), getattr(_MODULES.get("torch"), "Tensor", None)
    # A tensor that requires grad, and is no Parameter, may need a guard.
    if (kind is plain and not value.requires_grad) or (
        tensors.is_tensor(value) and kind.__module__ == "torch.nn.parameter"
    ):
        return tensors.is_flat(value) and (kind, value.dtype, value.shape)
    return _kind_of_any_buffer(value) if kind is _ARRAY else None


def _kind_of_any_buffer(value: Any) -> Any:
    """Returns what is equal for the leaves of a call in place that one plan serves. It starts with their flatness."""
    if type(value) is _ARRAY:
        is_flat = value.flags.carray
        is_served = is_flat or (value.flags.writeable and not aliasing.overlaps_itself(value))
    elif tensors.is_tensor(value) and value.is_cpu:
        is_flat = tensors.is_flat(value)
        is_lazy = not is_flat and (value.is_conj() or value.is_neg() or tensors.is_freed(value))
        is_served = is_flat or not (is_lazy or aliasing.overlaps_itself(value))
    else:
        return None
    return is_served and (is_flat, type(value), value.dtype, value.shape)


def _kind_of_leaf(value: Any) -> Any:
    kind = type(value)
    if kind is float or (kind is int and -(1 << 63) <= value < 1 << 63):
        return kind
    return _kind_of_array(value) or (isinstance(value, np.number) and value.dtype.kind != "m" and kind)


def _kind_of(value: Any) -> Any:
    """A leaf's kind; or for a flat dict or list, the keys and the kind of each leaf."""
    kind = type(value)
    if kind is not dict and kind is not list:
        return _kind_of_leaf(value)
    if not 0 < len(value) <= MOST_LEAVES or (kind is dict and not _TEXT.issuperset(map(type, value))):
        return None
    leaves = value.values() if kind is dict else value
    kinds: tuple[Hashable, ...] = tuple(map(type, leaves))
    if kinds.count(float) < len(kinds) and not all(kinds := tuple(map(_kind_of_leaf, leaves))):
        return None
    return kind is dict and tuple(value), kinds


def _spec_of(value: Any) -> Spec:
    block = as_block(np.asarray(value) if isinstance(value, np.generic) else value)
    if block is None or not block.array.size or block.array.dtype.kind not in "biufc":
        raise ValueError("it holds no plain numbers")
    return block.spec


class Planner:
    """For one group."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._known = scope, scope.rounds.plans.get
        self._rank, self._size = scope.topology.rank, scope.topology.size

    @functools.cached_property
    def barrier(self) -> Plan:
        return Plan("barrier", (), NOTHING, lambda call, _: allgather.barrier(call))

    def all_reduce_(self, value: Any, op: Any) -> Plan | None:
        if type(op) is not str and type(op) is not Op:
            return None
        if type(value) is _ARRAY and value.flags.carray:
            name: Hashable = (op, _ARRAY, value.dtype, value.shape)
        else:
            name = (kind := _kind_of_buffer(value)) and (op, kind)
        return self._known(name) or self._make(name, self._plan_in_place, "all_reduce_", value, op)

    def broadcast_(self, value: Any, root: Any) -> Plan | None:
        if type(root) is not int:
            return None
        if type(value) is _ARRAY and value.flags.carray:
            name: Hashable = (root, _ARRAY, value.dtype, value.shape)
        else:
            name = (kind := _kind_of_buffer(value)) and (root, kind)
        return self._known(name) or self._make(name, self._plan_in_place, "broadcast_", value, root)

    def in_place(self, verb: str, leaves: Leaves, term: Any) -> Plan | None:
        """For `all_reduce_` with its operation, or `broadcast_` with its root, on the leaves of any value."""
        if type(term) not in (str, Op, int) or leaves.static or not 0 < len(leaves) <= MOST_LEAVES:
            return None
        kinds = tuple(map(_kind_of_any_buffer, leaves.values()))
        name = all(kinds) and (verb, term, tuple(leaves), kinds)
        plan = self._known(name) or self._make(name, self._plan_in_place, verb, leaves, term)
        return None if plan and len(leaves) > 1 and aliasing.ties(list(leaves.values())) else plan

    def reduction(self, verb: str, value: Any, op: Any, root: int = 0) -> Plan | None:
        """For `mesh_reduce`, `all_reduce`, `reduce` and `reduce_scatter`."""
        if (type(op) is not str and type(op) is not Op) or type(root) is not int:
            return None
        kind = float if type(value) is float else _kind_of(value)
        name = kind and (verb, op, root, kind)
        return self._known(name) or self._make(name, self._plan_reduction, verb, value, op, root)

    def gather(self, verb: str, value: Any) -> Plan | None:
        if type(value) is float:
            name: Hashable = verb
        else:
            name = (type(value) is dict or type(value) is int) and (kind := _kind_of(value)) and (verb, kind)
        return self._known(name) or self._make(name, self._plan_gather, verb, value)

    def all_to_all(self, values: Any) -> Plan | None:
        if type(values) is not list or len(values) != self._size:
            return None
        kinds = list(map(_kind_of_array, values))
        name = kinds.count(kinds[0]) == len(kinds) and kinds[0] and ("all_to_all", kinds[0])
        return self._known(name) or self._make(name, self._plan_all_to_all, values[0])

    def _make(self, name: Hashable, make: Callable[..., Plan | None], *arguments: Any) -> Plan | None:
        scope = self._scope
        if not name or name in scope.rounds.plans or scope.queue.state.closed:
            return None
        plan = None
        with interrupts.suppress(Exception):
            plan = make(*arguments)
        is_allowed = plan and plan.weight + _OVERHEAD <= scope.settings.max_payload_size
        return keep(scope, name, plan if plan and is_allowed and fits(scope, plan) else None)

    def _plan_in_place(self, verb: str, value: Any, term: Any) -> Plan | None:
        """A bare buffer has the key and the memory of the leaves of one, so that a rank may have either."""
        leaves = value if type(value) is Leaves else {"": value}
        specs = tuple([(path, _spec_of(leaf)) for path, leaf in leaves.items()])
        forms = [BufferType.of(spec) for _, spec in specs]
        size, rank = self._size, self._rank
        if verb == "all_reduce_":
            term, order = as_op(term).name, self._scope.rounds.order
            merging = merges(self._scope, sum([spec.nbytes for _, spec in specs]))
            pairs = zip(forms, inplace.arithmetics_of(specs, term), strict=True)
            parts = [layouts.reduced_array(*pair, size, order, merging, rank=rank) for pair in pairs]
            writes, otherwise = True, functools.partial(inplace.all_reduce_, op=term)
        else:
            writes = rooted.check_rank(size, "root", term) != rank
            parts = [layouts.broadcast_array(form.dtype, form.shape, term, not writes) for form in forms]
            otherwise = functools.partial(inplace.broadcast_, root=term)
        for index, leaf in enumerate(leaves.values()):
            adapt = layouts.in_place if _kind_of_any_buffer(leaf)[0] else layouts.in_place_strided
            parts[index] = adapt(parts[index], forms[index], writes)
        layout = layouts.joined(parts, tuple(leaves)) if leaves is value else parts[0]
        return Plan(verb, (term, specs), layout, otherwise)

    def _plan_gather(self, verb: str, value: Any) -> Plan | None:
        keys, leaves = _flattened(value)
        codes = _codes_of(leaves)
        return Plan(verb, (keys, codes), layouts.gathered_numbers(codes, keys), allgather.all_gather) if codes else None

    def _plan_all_to_all(self, first: Any) -> Plan | None:
        if getattr(first, "requires_grad", False):  # the receivers must learn of that
            return None
        spec = _spec_of(first)
        return Plan(
            "all_to_all", spec, layouts.exchanged(BufferType.of(spec), self._rank, self._size), rooted.all_to_all
        )

    def _plan_reduction(self, verb: str, value: Any, op: Op | str, root: int) -> Plan | None:
        op, (keys, leaves) = as_op(op), _flattened(value)
        rooted.check_rank(self._size, "root", root)
        kinds = [_CODES.get(type(leaf)) or (_spec_of(leaf), isinstance(leaf, np.generic)) for leaf in leaves]
        merging = merges(self._scope, sum([8 if isinstance(kind, str) else kind[0].nbytes for kind in kinds]))
        if verb == "reduce_scatter":
            reducing.check_divisible(value, "")
        if type(value) is not list and (codes := _codes_of(leaves)):
            layout = layouts.reduced_numbers(codes, keys, op, self._size, self._scope.rounds.order, merging)
        else:
            parts = [self._reduced_leaf(kind, op, merging, verb == "reduce_scatter") for kind in kinds]
            for index, leaf in enumerate(leaves):
                if getattr(leaf, "requires_grad", False):
                    parts[index] = layouts.guarding(parts[index])
            layout = layouts.joined(parts, keys) if type(value) in (dict, list) else parts[0]
        if verb == "reduce" and root != self._rank:
            layout = layouts.without_result(layout)
        otherwise = functools.partial(getattr(reducing, verb), op=op, **{"root": root} if verb == "reduce" else {})
        return Plan(verb, (op.name, root, type(value) is list, keys, kinds), layout, otherwise)

    def _reduced_leaf(self, kind: str | tuple[Spec, bool], op: Op, merging: bool, in_shares: bool) -> Layout:
        order = self._scope.rounds.order
        if isinstance(kind, str):
            return layouts.reduced_numbers(kind, None, op, self._size, order, merging)
        spec, is_scalar = kind
        source, arithmetic, shape = BufferType.of(spec), arithmetic_for(spec, op.name, ""), spec.shape
        rows: Any = ...
        if in_shares:
            rows = reducing.share_of(shape[0], self._size, self._rank)
            shape = (rows.stop - rows.start, *shape[1:])
        layout = layouts.reduced_array(source, arithmetic, self._size, order, merging, rows)
        result = BufferType.of(arithmetic.result_spec(spec.kind, shape))
        if is_scalar:
            return layouts.adapted(layout, source, lambda fill: lambda _: fill(result.empty())[()])
        return layouts.adapted(layout, source, result.filled_by)


def all_reduce_(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    return _in_place(call, value, op, inplace.all_reduce_)


def broadcast_(call: Call, value: Any, root: int) -> Steps[Any]:
    return _in_place(call, value, root, inplace.broadcast_)


def _in_place(call: Call, value: Any, term: Any, general: Callable[[Call, Any, Any], Steps[Any]]) -> Steps[Any]:
    """For a call in place that is async, or whose value must be walked before its plan can be found."""
    leaves = inplace.leaves_of(call, value)
    plan = Planner(call.scope).in_place(call.verb, leaves, term)
    yield from replay(call, plan, leaves) if plan else general(call, leaves, term)
    return value


def _flattened(value: Any) -> tuple[tuple[str, ...] | None, list[Any]]:
    if type(value) is dict:
        return tuple(value), list(value.values())
    return None, value if type(value) is list else [value]


def _codes_of(leaves: list[Any]) -> str:
    """Empty unless all are Python's numbers."""
    return "".join([_CODES[type(leaf)] for leaf in leaves]) if _NUMBERS.issuperset(map(type, leaves)) else ""
