"""Runs a function, as Python would a signal handler, at each point of a call where it could, one point at a time.

Those are a function's start, a generator's resumption, a jump backwards, and the return from a call.
"""

import dis
import functools
import gc
import itertools
import os
import signal
import sys

import meshkit

_PACKAGE = os.path.dirname(meshkit.__file__)


@functools.cache
def _points(code):
    """Offsets of the instructions that follow a point. One under another `try` than its call is no such place."""
    entries = getattr(dis.Bytecode(code), "exception_entries", ())

    def guard(offset):
        return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)

    found, instructions = set(), list(dis.get_instructions(code))
    for before, after in itertools.pairwise(instructions):
        if before.opname.startswith(("CALL", "RESUME")) and guard(before.offset) == guard(after.offset):
            found.add(after.offset)
        elif "BACKWARD" in before.opname and "NO_INTERRUPT" not in before.opname:
            found.add(before.offset)
    return found


class Injector:
    """Within `with`, calls `handler` at the first point at which it has not done so before."""

    def __init__(self):
        self.visited = set()
        self.point = self.handler = None

    def __enter__(self):
        self.point = None
        gc.disable()  # Python drops whatever is raised in a finalizer
        signal.signal(signal.SIGWINCH, self.handler)  # a handler is known by its being installed
        sys.setprofile(self._profile)
        sys.settrace(self._trace)

    def __exit__(self, *_):
        sys.settrace(None)
        sys.setprofile(None)
        signal.signal(signal.SIGWINCH, signal.SIG_DFL)
        gc.enable()

    def _reach(self, frame, kind):
        # The same line is another point under another caller.
        point = (frame.f_code, frame.f_lasti, kind, frame.f_back.f_code)
        if self.point is None and point not in self.visited and _is_in_meshkit(frame):
            self.visited.add(point)
            self.point = f"{frame.f_code.co_filename}:{frame.f_lineno} ({kind})"
            self.handler()

    def _trace(self, frame, event, _):
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        if event == "opcode" and frame.f_lasti in _points(frame.f_code):
            self._reach(frame, "step")
        return self._trace if self.point is None else None

    def _profile(self, frame, event, _):
        if event == "c_return" and frame.f_lasti + 10 not in _points(frame.f_code):
            self._reach(frame, "return")


def _is_in_meshkit(frame):
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame is not None
