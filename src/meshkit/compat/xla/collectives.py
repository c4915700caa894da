"""torch_xla's tensor collectives. They run on the host, and answer on the input's device.

`pin_layout`, `cctx`, `channel_id` and `use_global_device_ids` are hints to a compiler, and there is none here.
"""

from __future__ import annotations

import functools
import operator
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import meshkit
from meshkit import Group, internal
from meshkit.compat.xla import graph
from meshkit.errors import ConfigError, MismatchError, PayloadError
from meshkit.internal import is_tensor, torch

if TYPE_CHECKING:
    from torch import Tensor

REDUCE_SUM = "sum"
REDUCE_MUL = "mul"
REDUCE_AND = "and"
REDUCE_OR = "or"
REDUCE_MIN = "min"
REDUCE_MAX = "max"

_ELEMENTWISE = {REDUCE_SUM: "sum", REDUCE_MUL: "prod", REDUCE_MIN: "min", REDUCE_MAX: "max"}
_BITWISE = {REDUCE_AND: operator.and_, REDUCE_OR: operator.or_}

Groups = Sequence[Sequence[int]] | None

_subgroups: weakref.WeakKeyDictionary[Group, dict[tuple[int, ...], Group]] = weakref.WeakKeyDictionary()


class _Replicas(NamedTuple):
    """The caller's entry in `groups`. Results follow its listed order, whereas a `Group` counts in ascending order."""

    group: Group
    listed: list[int]

    @classmethod
    def of(cls, groups: Groups) -> _Replicas:
        """Returns this rank's entry in `groups`. Its group is made on first use."""
        everyone = internal.default_group()
        rank, size = everyone.rank(), everyone.world_size()
        if not groups:
            return cls(everyone, list(range(size)))
        if sorted(ordinal for group in groups for ordinal in group) != list(range(size)):
            raise ConfigError(f"groups={groups!r:.100} must list each ordinal from 0 to {size - 1} once")
        listed = next(list(group) for group in groups if rank in group)
        made = _subgroups.setdefault(everyone, {})
        members = tuple(sorted(listed))
        if members not in made:
            made[members] = everyone.new_group(members)
        return cls(made[members], listed)

    def as_listed(self, by_rank: Sequence[Any]) -> list[Any]:
        """Reorders the members' values from the group's order to the listed one."""
        of_ordinal = dict(zip(sorted(self.listed), by_rank, strict=True))
        return [of_ordinal[ordinal] for ordinal in self.listed]

    def split(self, value: Tensor, dim: int, count: int) -> list[Tensor]:
        """Cuts a tensor into a slice for each member, and returns those in the group's order."""
        if count != len(self.listed) or value.shape[dim] % count:
            raise ConfigError(
                f"dimension {dim} of shape {tuple(value.shape)} cannot be cut into {count} equal slices "
                f"for a group of {len(self.listed)}"
            )
        of_ordinal = dict(zip(self.listed, value.tensor_split(count, dim), strict=True))
        return [of_ordinal[ordinal] for ordinal in sorted(self.listed)]


def all_reduce(
    reduce_type: str, inputs: Any, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True, cctx: Any = None
) -> Any:
    """Reduces one tensor into a new one, or a list in place. As in torch_xla, a world of one is not scaled."""
    return _all_reduce(reduce_type, inputs, scale, groups, "")


def _all_reduce(reduce_type: str, inputs: Any, scale: float, groups: Groups, tag: str) -> Any:
    replicas = _Replicas.of(groups)
    values = _listed(inputs)
    _check_reduction(reduce_type, values, scale)
    if meshkit.world_size() == 1:
        return inputs.clone() if is_tensor(inputs) else inputs
    staged = _staged(values, copy=is_tensor(inputs))
    if op := _elementwise(reduce_type, staged, scale):
        replicas.group.all_reduce_(staged, op=op, tag=tag)
    else:
        _write(staged, _fold(reduce_type, replicas.group.all_gather(staged, tag=tag or reduce_type)))
    _scale(staged, scale)
    if is_tensor(inputs):
        return _guarded(staged[0].to(inputs.device), inputs)
    _write_back(values, staged)
    return inputs


def all_gather(
    value: Any,
    dim: int = 0,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """Joins the members' tensors along `dim`. A list gives a list."""
    replicas = _Replicas.of(groups)
    gathered = replicas.as_listed(replicas.group.all_gather(_staged(_listed(value))))
    _check_alike(gathered, replicas.listed)
    joined = [torch().cat(torch().atleast_1d(column), dim) for column in zip(*gathered, strict=True)]
    return _deliver(joined, value, output)


def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """Reduces the members' tensors, and gives member i slice i of the result. A list gives a list."""
    replicas = _Replicas.of(groups)
    values = _listed(input)
    _check_reduction(reduce_type, values, scale)
    slices = [replicas.split(value, scatter_dim, shard_count) for value in _staged(values)]
    if op := _elementwise(reduce_type, values, scale):
        shares = [share[0] for share in replicas.group.reduce_scatter([torch().stack(s) for s in slices], op=op)]
    else:
        shares = _fold(reduce_type, replicas.group.all_to_all(list(zip(*slices, strict=True)), tag=reduce_type))
    _scale(shares, scale)
    return _deliver(shares, input, output)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Sends slice i to member i, and joins what arrives in the senders' order."""
    replicas = _Replicas.of(groups)
    slices = replicas.split(_staged(_listed([value]))[0], split_dimension, split_count)
    arrived = replicas.as_listed(replicas.group.all_to_all(slices))
    _check_alike([[part] for part in arrived], replicas.listed)
    return _guarded(torch().cat(arrived, concat_dimension).to(value.device), value)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Any:
    """Sends each pair's source's value to its target. Returns what has come, or zeros on a rank that is no target."""
    group = internal.default_group()
    rank = group.rank()
    ranks = range(group.world_size())
    source_of = {int(target): int(source) for source, target in pairs}
    if len(set(source_of.values())) < len(pairs) or not all(end in ranks for pair in pairs for end in pair):
        raise ConfigError(f"pairs={pairs!r:.100} must name ordinals below {len(ranks)}, at most once on each side")
    (staged,) = _staged(_listed([value]))
    tag = f"pairs {zlib.crc32(repr(sorted(source_of.items())).encode()):08x}"  # so that all must give the same
    arrived = group.all_to_all([staged if source_of.get(target) == rank else None for target in ranks], tag=tag)
    if rank not in source_of:
        return _guarded(torch().zeros_like(value), value)
    _check_alike([[staged], [arrived[source_of[rank]]]], [rank, source_of[rank]])
    return _guarded(arrived[source_of[rank]].to(value.device), value)


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Overwrites the tensors with the root's. As in torch_xla, a group without the root gets zeros."""
    replicas = _Replicas.of(groups)
    values = _listed(tensors)
    if root_ordinal not in range(meshkit.world_size()):
        raise ConfigError(f"there is no root_ordinal {root_ordinal!r:.100} in a world of {meshkit.world_size()}")
    staged = _staged(values)
    if root_ordinal in replicas.listed:
        replicas.group.broadcast_(staged, root=sorted(replicas.listed).index(root_ordinal))
    else:
        _write(staged, [torch().zeros_like(value) for value in staged])
    _write_back(values, staged)


def broadcast_master_param(model: Any) -> None:
    """Gives every rank the parameters and buffers of rank 0."""
    collective_broadcast([*model.parameters(), *model.buffers()])
    graph.flush()


def reduce_gradients(optimizer: Any, groups: Groups = None, pin_layout: bool = True) -> None:
    """Sums the gradients that exist. As in torch_xla, it divides by the size of the world, also with `groups`."""
    gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
    # So that ranks which have used different parameters raise, and do not add up unrelated gradients.
    tag = f"gradients of the parameters in use (#{zlib.crc32(bytes(g is None for g in gradients)):08x})"
    _all_reduce(REDUCE_SUM, [g for g in gradients if g is not None], 1 / meshkit.world_size(), groups, tag)


def optimizer_step(
    optimizer: Any,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Reduces the gradients, and returns what the optimizer's step does. `barrier` then flushes the lazy graph."""
    reduce_gradients(optimizer, groups)
    result = optimizer.step(**(optimizer_args or {}))
    if barrier:
        graph.flush()
    return result


# ---- Between the caller's tensors and the host's ----


def _listed(inputs: Any) -> list[Tensor]:
    values = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
    for value in values:
        if not is_tensor(value):
            raise PayloadError(f"this call takes tensors, not {type(value).__name__}. mesh_reduce takes any value")
    return values


def _staged(values: list[Tensor], copy: bool = False) -> list[Tensor]:
    """Returns the tensors on the CPU, without their graphs."""
    if not all(value.is_cpu for value in values):
        graph.flush()
    return [value.detach().to("cpu", copy=copy) for value in values]


def _write(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    with torch().no_grad():
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)


def _write_back(values: list[Tensor], staged: list[Tensor]) -> None:
    """Writes the results of a call in place from the CPU to the caller's tensors."""
    for value, result in zip(values, staged, strict=True):
        if not value.is_cpu:
            _write([value], [result])
        internal.guard_in_place(value)


def _deliver(results: list[Tensor], inputs: Any, output: Any) -> Any:
    """Returns the results in the form and on the devices of `inputs`, or writes them to `output` and returns that."""
    values = _listed(inputs)
    if output is None:
        results = [_guarded(result.to(value.device), value) for result, value in zip(results, values, strict=True)]
        return results[0] if is_tensor(inputs) else results
    if _spec(_listed(output)) != _spec(results):
        raise ConfigError(f"output is {_spec(_listed(output)):.200}, but the result is {_spec(results):.200}")
    if any(map(internal.has_graph, values)):
        raise ConfigError("a result that is written to `output` has no gradient. Detach the input, or omit `output`")
    _write(_listed(output), results)
    return output


def _guarded(result: Any, value: Tensor) -> Any:
    """Makes a backward pass through the result raise, if its input has a graph. torch_xla's would have a gradient."""
    return internal.guarded(result) if internal.has_graph(value) else result


# ---- Reducing ----


def _check_reduction(reduce_type: str, values: list[Tensor], scale: float) -> None:
    if reduce_type not in _ELEMENTWISE and reduce_type not in _BITWISE:
        known = ", ".join([*_ELEMENTWISE, *_BITWISE])
        raise ConfigError(f"reduce_type must be one of {known}, not {reduce_type!r:.100}")
    for value in values:
        inexact = value.is_floating_point() or value.is_complex()
        if inexact and reduce_type in _BITWISE:
            raise PayloadError(f"'{reduce_type}' is bitwise, so it takes integers or bools, not {value.dtype}")
        if not inexact and scale % 1:
            raise PayloadError(f"a tensor of {value.dtype} cannot be scaled by {scale}: convert it to a float first")


def _elementwise(reduce_type: str, values: list[Tensor], scale: float) -> str | None:
    """Returns meshkit's operation, or None if the values must be gathered and folded, as bools must."""
    if any(value.dtype is torch().bool for value in values):
        return None
    if reduce_type == REDUCE_SUM and scale == 1 and any(map(_is_integer, values)):
        return internal.WRAPPING_SUM  # as in torch_xla
    return _ELEMENTWISE.get(reduce_type)


def _is_integer(value: Tensor) -> bool:
    return not (value.is_floating_point() or value.is_complex() or value.dtype is torch().bool)


def _fold(reduce_type: str, gathered: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Reduces the tensors that have been gathered from all ranks, position by position."""
    _check_alike(gathered, range(len(gathered)))
    others = {REDUCE_SUM: operator.add, REDUCE_MUL: operator.mul, REDUCE_MIN: torch().min, REDUCE_MAX: torch().max}
    combine = {**_BITWISE, **others}[reduce_type]

    def fold(column: Sequence[Tensor]) -> Any:
        if reduce_type == REDUCE_MUL and _is_integer(column[0]):
            return internal.reduce_here("prod", column)
        return functools.reduce(combine, column)

    return list(map(fold, zip(*gathered, strict=True)))


def _scale(values: list[Tensor], scale: float) -> None:
    if scale == 1:
        return
    for value in values:
        if _is_integer(value):
            internal.check_scaling(value, scale)
        value.mul_(scale if scale % 1 else int(scale))


def _check_alike(gathered: Sequence[Sequence[Tensor]], ranks: Sequence[int]) -> None:
    first, *specs = map(_spec, gathered)
    for rank, spec in zip(ranks[1:], specs, strict=True):
        if spec != first:
            raise MismatchError(
                f"rank {ranks[0]} has {first:.200}, but rank {rank} has {spec:.200}. "
                "For shards of different lengths, use mesh_reduce with meshkit.CONCAT",
                [rank],
            )


def _spec(values: Sequence[Tensor]) -> str:
    return ", ".join(f"{value.dtype} {tuple(value.shape)}" for value in values)
