"""`hvd.elastic.run`, which turns the stretches between a function's commits into the steps of `meshkit.steps`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import meshkit
from meshkit import internal
from meshkit.compat.horovod import _job
from meshkit.compat.horovod._basics import is_initialized
from meshkit.compat.horovod.common.exceptions import HorovodErrors, HostsUpdatedInterrupt, OrderError, UsageError
from meshkit.compat.horovod.torch._gradients import forget_steps_under_way, is_step_under_way
from meshkit.compat.horovod.torch.elastic._state import ObjectState

P = ParamSpec("P")
S = TypeVar("S", bound=ObjectState)
T = TypeVar("T")


def run(function: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T | None]:
    """Decorates a training function. After each change of members it is called again, from the last commit."""

    @functools.wraps(function)
    def elastic(state: S, /, *arguments: P.args, **keywords: P.kwargs) -> T | None:
        if not is_initialized():
            raise UsageError("Horovod has not been initialized: call hvd.init() first")
        if not isinstance(state, ObjectState):
            raise UsageError(f"the first argument must be a hvd.elastic.TorchState, not {type(state).__name__}")
        if own := [name for name in ("save", "sync") if getattr(type(state), name) is not getattr(ObjectState, name)]:
            raise UsageError(f"a state's own {own[0]}() would not be called. Give it an object with a state_dict()")
        training = _Training(state)
        try:
            state._commit = training.commit
            return training.run(lambda: function(state, *arguments, **keywords))
        finally:
            state._commit = None
            training.close()

    return elastic


class _Training:
    """One call of a decorated function.

    It enters and leaves each step's block by hand, since commits come from within.
    """

    def __init__(self, state: ObjectState) -> None:
        self._state = state
        with HorovodErrors():
            # This joins nothing. It refuses what is sharded, or tied to a process group.
            meshkit.steps(state._objects())
        # The last commit. Newcomers get this, and not the live state, which is ahead of it during a step.
        self._last: dict[str, Any] = {"saved": state._snapshot(), "has_returned": False, "is_in_step": False}
        state._saved = self._last["saved"]
        self._steps = internal.steps_with_own_numbers(self._last)
        self._step: Any = None
        self._has_begun = False

    def run(self, function: Callable[[], T]) -> T | None:
        """Calls `function` until it has returned on all members, and returns its result."""
        result = None
        self._begin()
        while True:
            try:
                self._reset()
                if not self._last["has_returned"]:
                    result = function()
                    self.commit(has_returned=True)
                # A rank that left now could take the only word of the last commit with it.
                if self._end(None):
                    return result
                self._begin()
            except HostsUpdatedInterrupt:
                pass
            except BaseException as error:
                if self._step is None or self._end(error) is None:
                    raise
                self._begin()

    def commit(self, has_returned: bool = False) -> None:
        """Ends the step and begins the next. Raises HostsUpdatedInterrupt if the members have changed."""
        pending = self._state._snapshot()
        is_in_step = is_step_under_way()
        if self._end(None):
            self._last.update(saved=pending, has_returned=has_returned, is_in_step=is_in_step)
            self._state._saved = pending
        self._begin()
        if self._step.regrouped:
            raise HostsUpdatedInterrupt

    def close(self) -> None:
        self._steps.close()

    def _begin(self) -> None:
        with HorovodErrors():
            self._step = next(self._steps).__enter__()

    def _end(self, error: BaseException | None) -> bool | None:
        """Leaves the step's block. Returns whether it has committed, or None if the error is not absorbed."""
        step, self._step = self._step, None
        with HorovodErrors():
            is_absorbed = step.__exit__(None if error is None else type(error), error, None)
        return step.committed if is_absorbed else None

    def _reset(self) -> None:
        """Puts the state back to the last commit, and after a change of members calls its callbacks."""
        if self._step.regrouped or _job.current is None:
            forget_steps_under_way()
            _job.current = _job.Job(meshkit.init())
        if self._last["is_in_step"] and not self._last["has_returned"]:
            raise OrderError(
                "the last state.commit() came between backward() and step(), so the gradients up to it cannot be "
                "carried over a change of members. Commit after optimizer.step()"
            )
        self._state._saved = self._last["saved"]
        if self._step.regrouped:
            self._state._save_as_rank_0()
        self._state.restore()
        is_reset = self._step.regrouped and (self._has_begun or internal.is_on_newcomer(self._step))
        self._has_begun = True
        if is_reset:
            self._state.on_reset()
