"""What an elastic job goes back to after a loss, and gives to a newcomer."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch

from meshkit import internal
from meshkit.compat.horovod._basics import allgather_object, broadcast_object
from meshkit.compat.horovod.common.exceptions import UsageError

# A snapshot's keys for the names that stand for a state_dict(), and for the modules' flags. No value has such a name.
_OBJECTS, _FLAGS = "_objects", "_flags"


class ObjectState:
    """The state of an elastic job.

    Each keyword becomes an attribute, and one with a `state_dict` is loaded in place.
    """

    def __init__(self, **values: Any) -> None:
        if taken := [name for name in values if hasattr(ObjectState, name) or name.startswith("_")]:
            raise UsageError(f"a state cannot have a value named {taken[0]!r}. Give it another name")
        vars(self).update(values)
        self._names = list(values)
        self._callbacks: list[Callable[[], object]] = []
        # Under `run`, it takes the place of a plain save.
        self._commit: Callable[[], None] | None = None
        self._saved: dict[str, Any] = {}
        self.save()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions that every rank calls after each change of members, once the state is restored."""
        self._callbacks += callbacks

    def on_reset(self) -> None:
        """Calls `reset` and the callbacks."""
        self.reset()
        for callback in self._callbacks:
            callback()

    def reset(self) -> None:
        """Does nothing. A subclass overrides it to act on a change of members."""

    def commit(self) -> None:
        """Saves the state on all ranks or on none. Newcomers come in here."""
        if self._commit:
            self._commit()
        else:
            self.save()

    def check_host_updates(self) -> None:
        """Does nothing: newcomers come in at `commit`."""

    def save(self) -> None:
        """Keeps a copy of the state."""
        self._saved = self._snapshot()

    def restore(self) -> None:
        """Goes back to the last copy."""
        self._load(copy.deepcopy(self._saved))  # an optimizer would go on to change the copy itself

    def sync(self) -> None:
        """Gives every rank the state of rank 0. `run` sees to that by itself."""
        self._load(broadcast_object(self._snapshot(), 0, "elastic state"))

    def _save_as_rank_0(self) -> None:
        """Puts rank 0's values into the last copy. Only those that differ on some rank travel."""
        own = {name: internal.digest_of(internal.digest_leaves(value)) for name, value in self._saved.items()}
        first, *others = allgather_object(own, "elastic state")
        if names := [name for name in first if any(other.get(name) != first[name] for other in others)]:
            values = broadcast_object({name: self._saved[name] for name in names}, 0, "elastic state")
            self._saved = self._saved | {name: values[name] for name in names if own[name] != first[name]}

    def _objects(self) -> dict[str, Any]:
        """Returns the values that have a state_dict(), by name."""
        values = {name: getattr(self, name) for name in self._names}
        return {name: own for name, own in values.items() if internal.has_state_dict(own, loads=True)}

    def _load(self, values: dict[str, Any]) -> None:
        objects, flags = values.pop(_OBJECTS), values.pop(_FLAGS)
        for name, value in values.items():
            own = getattr(self, name)
            if name not in objects:
                setattr(self, name, value)
            elif internal.has_state_dict(own, loads=True):
                if name in flags:
                    set_flags(own, flags[name])
                own.load_state_dict(value)
            else:
                raise UsageError(
                    f"state.{name} is an object with a state_dict() in the job, and none here to load that into. "
                    "Make it before training, or keep a copy of its state_dict() instead"
                )

    def _snapshot(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._names}
        objects = {name: own.state_dict() for name, own in self._objects().items()}
        return copy.deepcopy({**values, **objects, _OBJECTS: list(objects), _FLAGS: flags_of(values)})


class TorchState(ObjectState):
    """The state of a model, an optimizer, and any further values, samplers or schedulers."""

    def __init__(self, model: Any = None, optimizer: Any = None, **values: Any) -> None:
        super().__init__(model=model, optimizer=optimizer, **values)


# ---- What a module holds beside its state_dict() ----

# By path: its parts' `training`, and its parameters' `requires_grad`.
Flags = tuple[dict[str, bool], dict[str, bool]]


def flags_of(values: dict[str, Any]) -> dict[str, Flags]:
    """Returns, for each module among the values, its parts' modes and its parameters' `requires_grad`."""
    return {
        name: (
            {path: part.training for path, part in module.named_modules()},
            {path: parameter.requires_grad for path, parameter in module.named_parameters()},
        )
        for name, module in values.items()
        if isinstance(module, torch.nn.Module)
    }


def set_flags(module: torch.nn.Module, flags: Flags) -> None:
    """Gives a module its flags.

    Call it before the weights are loaded, since a module's own `train()` may change them.
    """
    modes, trained = flags
    for path, part in module.named_modules():
        if modes.get(path, part.training) != part.training:
            part.train(modes[path])
    for path, parameter in module.named_parameters():
        parameter.requires_grad = trained.get(path, parameter.requires_grad)
