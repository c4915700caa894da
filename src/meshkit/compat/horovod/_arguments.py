"""Horovod's reduction arguments, and the errors for what is left out."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from meshkit.compat.horovod.common.exceptions import UnsupportedError, UsageError


class ReduceOp(enum.Enum):
    """Horovod's reductions. The values are meshkit's names for them."""

    Average = "mean"
    Sum = "sum"
    Min = "min"
    Max = "max"
    Product = "prod"
    # Scripts name it among their options, so only its use is an error.
    Adasum = "adasum"


Average, Sum, Min, Max, Product, Adasum = ReduceOp


class ScaledOp(NamedTuple):
    """A reduction, with the factors that apply before and after it."""

    op: ReduceOp
    prescale: float = 1.0
    postscale: float = 1.0

    @property
    def is_repeatable(self) -> bool:
        """Whether reducing a result once more leaves it as it is. A gradient's two scales cancel out."""
        return self.op in (Average, Min, Max)

    def check_differentiable(self) -> None:
        if self.op not in (Average, Sum):
            raise UnsupportedError(f"a reduction with hvd.{self.op.name} has no gradient. Detach its input")

    def sparse_factor(self, size: int) -> float:
        """Returns the factor that reduces sparse values once they are concatenated. Entries with one index add up."""
        if self.op not in (Average, Sum):
            raise UnsupportedError(f"hvd.{self.op.name} takes no sparse values. Make them dense first")
        return self.prescale * self.postscale / (size if self.op is Average else 1)

    def scatter_gradient_factor(self, size: int) -> float:
        """Returns the factor for reducescatter's gradient.

        As in Horovod, it makes up for the average in allgather's.
        """
        self.check_differentiable()
        return self.prescale * self.postscale * (size if self.op is Sum else 1)


def reduction_of(average: bool | None, op: ReduceOp | None, prescale: float, postscale: float) -> ScaledOp:
    """Returns the reduction that a verb's arguments ask for, or raises."""
    if op is None:
        op = Average if average is None or average else Sum
    elif average is not None:
        raise UsageError("`op` takes the place of `average`: give only one of them")
    if op is Adasum:
        raise UnsupportedError("meshkit has no Adasum. Use op=hvd.Average, and scale the learning rate by hvd.size()")
    if not isinstance(op, ReduceOp):
        raise UsageError(f"op must be hvd.Average, Sum, Min, Max or Product, not {op!r:.100}")
    return ScaledOp(op, prescale, postscale)


def gradient_reduction(op: ReduceOp, predivide_factor: float) -> ScaledOp:
    """Returns the reduction that the arguments of an optimizer or a tape ask for, or raises."""
    if not predivide_factor > 0 or (predivide_factor != 1 and op is not Average):
        raise UsageError("gradient_predivide_factor must be above zero, and goes only with op=hvd.Average")
    return reduction_of(None, op, 1 / predivide_factor, predivide_factor)


def checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise UsageError(f"backward_passes_per_step must be a whole number from 1 up, not {passes!r:.100}")
    return passes


def gradient_of(name: str | None) -> str:
    """Returns the name of a call's counterpart in the backward pass."""
    return f"gradient of {name or 'an unnamed call'}"


_LEFT_OUT = {
    "elastic": "Only the torch module has it. Write the loop with meshkit.steps()",
    **dict.fromkeys(["start_timeline", "stop_timeline"], "Run `meshkit trace` while the job runs"),
}


def no_attribute(module: str, name: str, also_left_out: Mapping[str, str]) -> AttributeError:
    """Returns the error for a name that an adapter lacks. It is an AttributeError, so that `hasattr` works."""
    if hint := {**_LEFT_OUT, **also_left_out}.get(name):
        return AttributeError(f"meshkit leaves out Horovod's `{name}`. {hint}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")
