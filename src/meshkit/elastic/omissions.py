"""Notices a model or an optimizer that the script has left out of the state.

Neither would be rolled back or reach a newcomer, so the job would be right only until its first loss. The checks
therefore raise in the first steps, also in a world of one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from meshkit.elastic import kinds, torch_state
from meshkit.errors import ConfigError
from meshkit.process.no_compile import no_compile
from meshkit.values import tensors


def _is_left_out(state: Any, wanted: Iterable[Any]) -> bool:
    """Returns True only if none of these tensors is in the state.

    If the state has an object with a `state_dict()` of its own, that might hold them, and so this returns False.
    """
    held = []
    for _, part in torch_state.torch_parts(dict(state), ""):
        if tensors.is_tensor(part):
            held.append(part)
        elif _has_own_state_dict(part):
            return False
        elif kinds.is_optimizer(part):
            held += _moments_of(part)
    addresses = _addresses_of(wanted)
    return bool(addresses) and addresses.isdisjoint(_addresses_of(held))


def _has_own_state_dict(part: Any) -> bool:
    methods = (getattr(type(part), name, None) for name in ("state_dict", "get_extra_state"))
    return any(method and not method.__module__.startswith("torch.") for method in methods)


def _moments_of(optimizer: Any) -> list[Any]:
    """Returns the tensors that an optimizer keeps for its parameters."""
    tables = [table for table in optimizer.state.values() if isinstance(table, dict)]
    return [value for table in tables for value in table.values() if tensors.is_tensor(value)]


def _addresses_of(some: Iterable[Any]) -> set[int]:
    return {tensor.data_ptr() for tensor in some if tensors.is_dense(tensor) and tensor.numel()}


class OmissionCheck:
    """Tells one loop what its state lacks.

    It raises if an optimizer outside the state updates parameters in it, and keeps tensors such as momentum for them.
    """

    def __init__(self, state: Any, step_number: Callable[[], int | None]) -> None:
        """`step_number` returns None once the loop is over."""
        self._state = state
        self._step_number = step_number
        # The step in which each optimizer first stepped; or None, once it has been checked.
        self._first_steps: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        self._hook = None
        if tensors.is_loaded():
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self._hook = register_optimizer_step_pre_hook(self._before_update)

    def is_left_out(self, wanted: Iterable[Any]) -> bool:
        """Returns whether the loop runs, and its state surely has none of these tensors."""
        return self._state is not None and _is_left_out(self._state, wanted)

    def close(self) -> None:
        """Ends the checks, and lets go of the state. The process's latest try keeps this object alive."""
        self._state = None
        if self._hook:
            self._hook.remove()

    @no_compile
    def _before_update(self, optimizer: Any, *_: Any) -> None:
        step = self._step_number()
        if step is None or self._first_steps.setdefault(optimizer, step) in (None, step):
            return
        self._first_steps[optimizer] = None
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self.is_left_out(_moments_of(optimizer)) and not self.is_left_out(parameters):
            raise ConfigError(
                f"this {type(optimizer).__name__} updates parameters of the state, but is not in the state itself, "
                "so a lost rank would change what it has learned. Add it to the dict that steps() is given"
            )
