"""`Step`: the object that `steps()` yields to the script."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from meshkit.elastic.tries import Try
from meshkit.errors import ConfigError, MeshError

if TYPE_CHECKING:
    from meshkit.elastic.step_loop import StepLoop

P = ParamSpec("P")
T = TypeVar("T")


class Step:
    """One try at a step. Its work goes in `with step:`, and leaving that block is this rank's vote."""

    # Defaults on the class, since every step makes one.
    _is_entered = False
    _is_in_task = False
    # None until the vote.
    _committed: bool | None = None

    def __init__(self, loop: StepLoop, number: int, regrouped: bool) -> None:
        self.number = number
        # Whether it is the process's first, or the first since a change of view. Subgroups must then be made.
        self.regrouped = regrouped
        self._loop = loop
        self._try = Try(loop.sharding)

    def __repr__(self) -> str:
        return f"<meshkit step {self.number}>"

    @property
    def committed(self) -> bool:
        """Whether the step counts, which is the same on every survivor. If it is False, the step comes again."""
        if self._committed is None:
            raise MeshError("a step is committed or not only after its `with` block: move this line after the block")
        return self._committed

    def share(self, sequence: T) -> T:
        """Returns this rank's part of a sequence, an array or a tensor, split as `np.array_split` does."""
        whole: Any = sequence
        try:
            part: T = whole[self._try.share(len(whole))]
        except (TypeError, KeyError):
            kind = type(sequence).__name__
            raise ConfigError(f"share() takes a list, an array or the like, and cannot slice this {kind}") from None
        if self._committed is None:
            self._loop.note_batch(whole)
        return part

    def retry(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `fn` on every member, and after a loss again on the survivors, until it has finished on all.

        It is for evaluating and saving after a commit, and returns what the last call of `fn` returned.
        """
        if not self._committed or self._is_in_task or self._loop.step is not self:
            raise MeshError("step.retry() is for the latest step, under `if step.committed`, and not within another")
        try:
            self._is_in_task = True
            while True:
                self._try = Try(self._loop.sharding)
                self._try.is_open = True
                self._loop.begin_task()
                try:
                    result = fn(*args, **kwargs)
                    self._try.finish()
                except BaseException as error:
                    failure = self._loop.recover_or_leave(error)
                    if failure is None:
                        raise
                    self._loop.conclude_task(failure)
                else:
                    if self._loop.conclude_task(None):
                        return result
        finally:
            self._is_in_task = False
            self._try.close()

    def __enter__(self) -> Step:
        if self._is_entered:
            raise MeshError("a step has one `with` block. One that did not commit comes again by itself")
        self._is_entered = True
        self._try.is_open = True
        self._loop.begin_block(self.number)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        """Votes on the step. It swallows an exception that the job can recover from, such as the loss of a rank."""
        failure = None
        try:
            if error is None and self._try.deferred:
                self._try.finish()
        except BaseException as deferred_error:
            failure = self._loop.recover_or_leave(deferred_error)
            if failure is None:
                raise
        finally:
            self._try.close()
        if error is not None:
            failure = self._loop.recover_or_leave(error)
            if failure is None:
                return False
        self._committed = self._loop.conclude(failure)
        return True


# ---- For the adapters. They are functions, so that a step shows a script only its public names. ----


def try_of(step: object) -> Try | None:
    """Returns a step's latest try, or None for anything that is no step."""
    return getattr(step, "_try", None)


def note_dataset(step: Step, parts: Sequence[Any]) -> None:
    """Says which dataset a step reads, by the arrays, tensors, lists and numbers that must be alike on all ranks."""
    step._loop.note_dataset(parts)


def is_on_newcomer(step: Step) -> bool:
    """Returns whether the step's process has entered a job that was already running."""
    return step._loop.is_newcomer
