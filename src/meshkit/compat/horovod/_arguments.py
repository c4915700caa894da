"""Horovod's reduction arguments, and the errors for what is left out."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from meshkit import ConfigError


class UsageError(ConfigError, ValueError):
    """Also a ValueError, which is what Horovod raises for a bad call."""


class ReduceOp(enum.Enum):
    """The values are meshkit's names."""

    Average = "mean"
    Sum = "sum"
    Min = "min"
    Max = "max"
    Product = "prod"
    # Scripts name it among their options, so only its use is an error.
    Adasum = "adasum"


Average, Sum, Min, Max, Product, Adasum = ReduceOp


class ScaledOp(NamedTuple):
    op: ReduceOp
    prescale: float
    postscale: float


def reduction_of(average: bool | None, op: ReduceOp | None, prescale: float, postscale: float) -> ScaledOp:
    if op is None:
        op = Average if average is None or average else Sum
    elif average is not None:
        raise UsageError("`op` takes the place of `average`: give only one of them")
    if op is Adasum:
        raise UsageError("meshkit has no Adasum. Use op=hvd.Average, and scale the learning rate by hvd.size()")
    if not isinstance(op, ReduceOp):
        raise UsageError(f"op must be hvd.Average, Sum, Min, Max or Product, not {op!r:.100}")
    return ScaledOp(op, prescale, postscale)


def gradient_reduction(op: ReduceOp, predivide_factor: float, num_groups: int, groups: object) -> ScaledOp:
    """From the arguments that both `DistributedOptimizer`s take."""
    if num_groups or groups is not None:
        raise UsageError("meshkit groups the gradients by itself: leave out `groups` and `num_groups`")
    if not predivide_factor > 0 or (predivide_factor != 1 and op is not Average):
        raise UsageError("gradient_predivide_factor must be above zero, and goes only with op=hvd.Average")
    return reduction_of(None, op, 1 / predivide_factor, predivide_factor)


def tag_of(name: str | None) -> str:
    """Horovod pairs calls by name and meshkit by order. As tags, names in another order raise, and never mix."""
    return name or ""


SPARSE_GRADIENTS = "meshkit does not reduce sparse gradients. Pass sparse_as_dense=True to DistributedOptimizer"
PROCESS_SETS = "For a subset of the ranks, use the verbs of meshkit.new_group(ranks)"

_LEFT_OUT = {
    "elastic": "Restart from a checkpoint, or carry on after a lost rank with meshkit.shrink()",
    "join": "Give every rank the same number of batches, as a padding or dropping sampler does",
    **dict.fromkeys(["ProcessSet", "global_process_set", "add_process_set", "remove_process_set"], PROCESS_SETS),
    **dict.fromkeys(["start_timeline", "stop_timeline"], "Use the framework's profiler, and `meshkit status`"),
}


def no_attribute(module: str, name: str, also_left_out: Mapping[str, str]) -> AttributeError:
    """An AttributeError, so that a script can still probe with `hasattr`."""
    if cure := {**_LEFT_OUT, **also_left_out}.get(name):
        return AttributeError(f"meshkit leaves out Horovod's `{name}`. {cure}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")
