"""`steps()`, and the iterator that it returns."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, MutableMapping
from typing import Any

from meshkit import world
from meshkit.elastic import transfer
from meshkit.elastic.progress import LAST_STEP
from meshkit.elastic.step import Step
from meshkit.elastic.step_loop import StepLoop
from meshkit.errors import ConfigError
from meshkit.launch import notes, rundir
from meshkit.launch.key_value import torch_distributed
from meshkit.launch.notes import Note
from meshkit.settings import MAX_WORLD_SIZE, whole_number


def steps(
    state: MutableMapping[Any, Any],
    *,
    total: int | None = None,
    start: int = 0,
    min_size: int = 1,
    max_size: int | None = None,
) -> StepIterator:
    """Yields the steps from `start` up to `total`, on the default group, while ranks are lost and others come in.

    `state` holds all that is the same on every rank: objects with `state_dict` and `load_state_dict`, arrays and
    tensors, and other values. Do each step's work in `with step:`, and change the state only `if step.committed`.

    A newcomer gets only what the dict holds. So write `x += dx` or `state["x"] = x + dx`, and never `x = x + dx`.
    """
    try:
        _check_state(state)
    except ConfigError:
        notes.tell(Note.REFUSED)
        raise
    start = whole_number("start", start, 0, LAST_STEP)
    if total is not None:
        total = whole_number("total", total, 0, LAST_STEP)
    min_size = whole_number("min_size", min_size, 1, MAX_WORLD_SIZE)
    if max_size is not None:
        max_size = whole_number("max_size", max_size, min_size, MAX_WORLD_SIZE)
    return StepIterator(state, total, start, min_size, max_size)


def _check_state(state: Any) -> None:
    if not isinstance(state, MutableMapping):
        raise ConfigError(f"state must be a dict, such as {{'model': model}}, not {type(state).__name__}")
    transfer.check(state)
    distributed = torch_distributed() if rundir.RESPAWNS in os.environ else None
    if distributed and distributed.get_world_size() > 1:
        raise ConfigError(
            "the script has a process group of torch's, so a replacement would wait in init_process_group() for ranks "
            "that never call that again. Remove the call: meshkit's verbs and its DistributedDataParallel need none"
        )


class StepIterator(Iterator[Step]):
    """The iterator that `steps()` returns. It joins the job when it is asked for its first step."""

    def __init__(
        self, state: transfer.State, total: int | None, start: int, min_size: int, max_size: int | None
    ) -> None:
        self._state = state
        self._total = total
        self._start = start
        self._min_size = min_size
        self._max_size = max_size
        self._loop: StepLoop | None = None
        self._compares_numbers = True

    def __iter__(self) -> Iterator[Step]:
        """Returns a generator that only the `for` statement holds.

        So a `break` closes it, and ends the loop, even if something else, such as a progress bar, still holds `self`.
        """
        # `close` runs outside the handler, or every error that it meets would seem to stem from the GeneratorExit.
        with contextlib.suppress(GeneratorExit):
            next_step = self._started_loop().next_step
            while step := next_step():
                yield step
        self.close()

    def __next__(self) -> Step:
        if step := self._started_loop().next_step():
            return step
        raise StopIteration

    def _started_loop(self) -> StepLoop:
        if self._loop is None:
            group = world.group_for_steps(self._total, may_grow=(self._max_size or 1) > 1)
            self._loop = StepLoop(group, self._state, self._total, self._start, self._min_size, self._max_size)
            self._loop.compares_numbers = self._compares_numbers
        return self._loop

    def close(self) -> None:
        """Ends the loop. If other ranks go on, this one has left the job."""
        if self._loop:
            self._loop.end()


def steps_with_own_numbers(state: transfer.State) -> StepIterator:
    """Returns endless steps in whose state each rank may keep numbers of its own, as Horovod allows."""
    iterator = steps(state)
    iterator._compares_numbers = False
    return iterator
