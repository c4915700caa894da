"""Finds the plan for a call, or makes it. Only the commonest values have one, and others get None.

Those are: a barrier; the in-place verbs on up to 64 small buffers; a reduction of a number, an array, a tensor, or a
flat dict or list of up to 64 of them; a gather of numbers; and `all_to_all` of like arrays.

A plan is kept under a *name*, which has the arguments and the *kind* of the value: all that is equal for the values
that one plan serves. A lookup is the first thing that a small call does, so it reads no more of a value than it must.
Nothing here raises for a wrong argument: such a call has no plan, and the general path tells all ranks what is wrong.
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
from meshkit.core.call import Call, Steps
from meshkit.core.scope import Scope
from meshkit.process import interrupts
from meshkit.values import aliasing, tensors
from meshkit.values.arithmetic import arithmetic_for
from meshkit.values.blocks import Spec, as_block
from meshkit.values.ops import Op, as_op
from meshkit.values.pytree import Leaves

# A global is found faster than a module's attribute.
_ARRAY = np.ndarray
_MODULES = sys.modules
# The codes of Python's numbers in the `struct` module.
_CODES = {float: "d", int: "q"}
_NUMBERS = frozenset(_CODES)
_TEXT = frozenset([str])
# More than the general path adds to the size of such a value, for max_payload_size.
_OVERHEAD = 16 << 10


class Planner:
    """Looks up and makes one group's plans."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._rank = scope.topology.rank
        self._size = scope.topology.size
        self._known: Callable[[Hashable], Plan | None] = scope.rounds.plans.get

    # ---- Looking plans up ----

    @functools.cached_property
    def barrier(self) -> Plan:
        return Plan("barrier", (), NOTHING, lambda call, _: allgather.barrier(call))

    def all_reduce_(self, value: Any, op: Any) -> Plan | None:
        """Returns the plan for one bare buffer. That for a container is found by `in_place`."""
        if type(op) is not str and type(op) is not Op:
            return None
        if type(value) is _ARRAY and value.flags.carray:
            name: Hashable = (op, _ARRAY, value.dtype, value.shape)
        elif kind := _kind_of_bare_buffer(value):
            name = (op, kind)
        else:
            return None
        return self._known(name) or self._make(name, self._plan_in_place, "all_reduce_", value, op)

    def broadcast_(self, value: Any, root: Any) -> Plan | None:
        """Returns the plan for one bare buffer. That for a container is found by `in_place`."""
        if type(root) is not int:
            return None
        if type(value) is _ARRAY and value.flags.carray:
            name: Hashable = (root, _ARRAY, value.dtype, value.shape)
        elif kind := _kind_of_bare_buffer(value):
            name = (root, kind)
        else:
            return None
        return self._known(name) or self._make(name, self._plan_in_place, "broadcast_", value, root)

    def in_place(self, verb: str, leaves: Leaves, argument: Any) -> Plan | None:
        """Returns the plan for `all_reduce_` with its operation, or `broadcast_` with its root, on any leaves."""
        if type(argument) not in (str, Op, int) or leaves.static or not 0 < len(leaves) <= MOST_LEAVES:
            return None
        kinds = tuple(map(_kind_of_buffer, leaves.values()))
        if not all(kinds):
            return None
        name = (verb, argument, tuple(leaves), kinds)
        plan = self._known(name) or self._make(name, self._plan_in_place, verb, leaves, argument)
        if plan and len(leaves) > 1 and aliasing.ties(list(leaves.values())):
            return None
        return plan

    def reduction(self, verb: str, value: Any, op: Any, root: int = 0) -> Plan | None:
        """Returns the plan for `mesh_reduce` with an operation, `all_reduce`, `reduce` or `reduce_scatter`."""
        if (type(op) is not str and type(op) is not Op) or type(root) is not int:
            return None
        kind = float if type(value) is float else _kind_of(value)
        if not kind:
            return None
        name = (verb, op, root, kind)
        return self._known(name) or self._make(name, self._plan_reduction, verb, value, op, root)

    def gather(self, verb: str, value: Any) -> Plan | None:
        """Returns the plan for a verb that gives every rank every rank's value."""
        if type(value) is float:
            name: Hashable = verb
        elif (type(value) is dict or type(value) is int) and (kind := _kind_of(value)):
            name = (verb, kind)
        else:
            return None
        return self._known(name) or self._make(name, self._plan_gather, verb, value)

    def all_to_all(self, values: Any) -> Plan | None:
        if type(values) is not list or len(values) != self._size:
            return None
        kinds = list(map(_kind_of_array, values))
        if not kinds[0] or kinds.count(kinds[0]) < len(kinds):
            return None
        name = ("all_to_all", kinds[0])
        return self._known(name) or self._make(name, self._plan_all_to_all, values[0])

    # ---- Making them ----

    def _make(self, name: Hashable, make: Callable[..., Plan | None], *arguments: Any) -> Plan | None:
        """Makes a plan and keeps it, unless the name is known to have none."""
        scope = self._scope
        if name in scope.rounds.plans or scope.state.closed:
            return None
        plan = None
        with interrupts.suppress(Exception):
            plan = make(*arguments)
        if plan and (plan.weight + _OVERHEAD > scope.settings.max_payload_size or not fits(scope, plan)):
            plan = None
        keep(scope, name, plan)
        return plan

    def _plan_in_place(self, verb: str, value: Any, argument: Any) -> Plan:
        """Plans for a bare buffer or for `Leaves`. One buffer gets the same key either way, so ranks may differ."""
        leaves = value if type(value) is Leaves else {"": value}
        specs = tuple([(path, _spec_of(leaf)) for path, leaf in leaves.items()])
        types = [BufferType.of(spec) for _, spec in specs]
        if verb == "all_reduce_":
            argument = as_op(argument).name
            order = self._scope.rounds.order
            merging = merges(self._scope, sum([spec.nbytes for _, spec in specs]))
            parts = [
                layouts.reduced_array(each, arithmetic, self._size, order, merging, rank=self._rank)
                for each, arithmetic in zip(types, inplace.arithmetics_of(specs, argument), strict=True)
            ]
            writes = True
            general_path = functools.partial(inplace.all_reduce_, op=argument)
        else:
            writes = rooted.check_rank(self._size, "root", argument) != self._rank
            parts = [layouts.broadcast_array(each.dtype, each.shape, argument, not writes) for each in types]
            general_path = functools.partial(inplace.broadcast_, root=argument)
        for index, leaf in enumerate(leaves.values()):
            is_contiguous = _kind_of_buffer(leaf)[0]
            adapt = layouts.in_place if is_contiguous else layouts.in_place_strided
            parts[index] = adapt(parts[index], types[index], writes)
        layout = layouts.joined(parts, tuple(leaves)) if leaves is value else parts[0]
        return Plan(verb, (argument, specs), layout, general_path)

    def _plan_gather(self, verb: str, value: Any) -> Plan | None:
        keys, leaves = _flattened(value)
        codes = _codes_of(leaves)
        return Plan(verb, (keys, codes), layouts.gathered_numbers(codes, keys), allgather.all_gather) if codes else None

    def _plan_all_to_all(self, first: Any) -> Plan | None:
        if getattr(first, "requires_grad", False):  # the receivers must learn of that
            return None
        spec = _spec_of(first)
        layout = layouts.exchanged(BufferType.of(spec), self._rank, self._size)
        return Plan("all_to_all", spec, layout, rooted.all_to_all)

    def _plan_reduction(self, verb: str, value: Any, op: Op | str, root: int) -> Plan:
        op = as_op(op)
        rooted.check_rank(self._size, "root", root)
        if verb == "reduce_scatter":
            reducing.check_divisible(value, "")
        keys, leaves = _flattened(value)
        # For a Python number its code; for anything else its spec, and whether it is a NumPy scalar.
        kinds = [_CODES.get(type(leaf)) or (_spec_of(leaf), isinstance(leaf, np.generic)) for leaf in leaves]
        merging = merges(self._scope, sum([8 if isinstance(kind, str) else kind[0].nbytes for kind in kinds]))
        codes = "" if type(value) is list else _codes_of(leaves)
        if codes:
            layout = layouts.reduced_numbers(codes, keys, op, self._size, self._scope.rounds.order, merging)
        else:
            parts = []
            for leaf, kind in zip(leaves, kinds, strict=True):
                part = self._reduced_leaf(kind, op, merging, in_shares=verb == "reduce_scatter")
                parts.append(layouts.guarding(part) if getattr(leaf, "requires_grad", False) else part)
            layout = layouts.joined(parts, keys) if type(value) in (dict, list) else parts[0]

        general_path = functools.partial(getattr(reducing, verb), op=op)
        if verb == "reduce":
            general_path = functools.partial(general_path, root=root)
            if root != self._rank:
                layout = layouts.without_result(layout)
        return Plan(verb, (op.name, root, type(value) is list, keys, kinds), layout, general_path)

    def _reduced_leaf(self, kind: str | tuple[Spec, bool], op: Op, merging: bool, in_shares: bool) -> Layout:
        """Returns the layout for one leaf of a reduction that returns a new value."""
        order = self._scope.rounds.order
        if isinstance(kind, str):
            return layouts.reduced_numbers(kind, None, op, self._size, order, merging)
        spec, is_scalar = kind
        source = BufferType.of(spec)
        arithmetic = arithmetic_for(spec, op.name, "")
        shape = spec.shape
        rows: Any = ...
        if in_shares:
            rows = reducing.share_of(shape[0], self._size, self._rank)
            shape = (rows.stop - rows.start, *shape[1:])
        layout = layouts.reduced_array(source, arithmetic, self._size, order, merging, rows)
        result = BufferType.of(arithmetic.result_spec(spec.kind, shape))
        if is_scalar:
            return layouts.adapted(layout, source, lambda fill: lambda _: fill(result.empty())[()])
        return layouts.adapted(layout, source, result.filled_by)


# ---- The in-place verbs, for a call that is async or whose value must be walked before its plan can be found ----


def all_reduce_(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    return _in_place(call, value, op, inplace.all_reduce_)


def broadcast_(call: Call, value: Any, root: int) -> Steps[Any]:
    return _in_place(call, value, root, inplace.broadcast_)


def _in_place(
    call: Call, value: Any, argument: Any, general_path: Callable[[Call, Any, Any], Steps[Any]]
) -> Steps[Any]:
    leaves = inplace.leaves_of(call, value)
    if plan := Planner(call.scope).in_place(call.verb, leaves, argument):
        yield from replay(call, plan, leaves)
    else:
        yield from general_path(call, leaves, argument)
    return value


# ---- The kinds of values. Each function returns None for a value that no plan serves. ----


def _kind_of(value: Any) -> Any:
    """Returns a leaf's kind; or for a flat dict or list, its keys and the kind of each leaf."""
    container = type(value)
    if container is not dict and container is not list:
        return _kind_of_leaf(value)
    if not 0 < len(value) <= MOST_LEAVES or (container is dict and not _TEXT.issuperset(map(type, value))):
        return None
    leaves = value.values() if container is dict else value
    kinds: tuple[Hashable, ...] = tuple(map(type, leaves))
    if kinds.count(float) < len(kinds):  # a dict of floats is common, and needs no closer look
        kinds = tuple(map(_kind_of_leaf, leaves))
        if not all(kinds):
            return None
    return tuple(value) if container is dict else None, kinds


def _kind_of_leaf(value: Any) -> Any:
    kind = type(value)
    if kind is float or (kind is int and -(1 << 63) <= value < 1 << 63):
        return kind
    if array_kind := _kind_of_array(value):
        return array_kind
    return kind if isinstance(value, np.number) and value.dtype.kind != "m" else None


def _kind_of_array(value: Any) -> Any:
    """Returns the kind of a plain array or tensor that is only read."""
    kind = type(value)
    if kind is _ARRAY:
        return (kind, value.dtype, value.shape) if value.dtype.metadata is None else None
    is_tensor = kind is getattr(_MODULES.get("torch"), "Tensor", None)
    if not is_tensor or value.__dict__ or not tensors.is_flat(value):
        return None
    return kind, value.dtype, value.shape, value.requires_grad


def _kind_of_bare_buffer(value: Any) -> Any:
    """Returns the kind of an array or tensor that is the whole value of a blocking call in place."""
    kind = type(value)
    # A tensor that requires grad, and is no Parameter, may need a guard.
    is_plain_tensor = kind is getattr(_MODULES.get("torch"), "Tensor", None) and not value.requires_grad
    if is_plain_tensor or (tensors.is_tensor(value) and kind.__module__ == "torch.nn.parameter"):
        return (kind, value.dtype, value.shape) if tensors.is_flat(value) else None
    return _kind_of_buffer(value) if kind is _ARRAY else None


def _kind_of_buffer(value: Any) -> Any:
    """Returns the kind of any leaf of a call in place. Its first item says whether the leaf is contiguous."""
    if type(value) is _ARRAY:
        is_flat = value.flags.carray
        is_served = is_flat or (value.flags.writeable and not aliasing.overlaps_itself(value))
    elif tensors.is_tensor(value) and value.is_cpu:
        is_flat = tensors.is_flat(value)
        is_lazy = not is_flat and (value.is_conj() or value.is_neg() or tensors.is_freed(value))
        is_served = is_flat or not (is_lazy or aliasing.overlaps_itself(value))
    else:
        return None
    return (is_flat, type(value), value.dtype, value.shape) if is_served else None


def _spec_of(value: Any) -> Spec:
    block = as_block(np.asarray(value) if isinstance(value, np.generic) else value)
    if block is None or not block.array.size or block.array.dtype.kind not in "biufc":
        raise ValueError("it holds no plain numbers")
    return block.spec


def _flattened(value: Any) -> tuple[tuple[str, ...] | None, list[Any]]:
    """Returns the keys, if the value is a dict, and the leaves."""
    if type(value) is dict:
        return tuple(value), list(value.values())
    return None, value if type(value) is list else [value]


def _codes_of(leaves: list[Any]) -> str:
    """Returns the leaves' `struct` codes, or an empty string unless all are Python's numbers."""
    return "".join([_CODES[type(leaf)] for leaf in leaves]) if _NUMBERS.issuperset(map(type, leaves)) else ""
