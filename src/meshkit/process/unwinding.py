"""Tells a `finally` through which an exception passes from an `except` that has handled one.

`sys.exc_info()` is the same in both. The handler's code is not: only the first cannot end but by raising.
"""

from __future__ import annotations

import dis
import sys
from types import FrameType

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def as_failure(error: BaseException | None) -> BaseException | None:
    """None for an exception by which code ends in good order."""
    return None if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code) else error


def failure_under_way() -> BaseException | None:
    """The exception that the caller is cleaning up after, and that will go on afterwards."""
    error = as_failure(sys.exc_info()[1])
    if error is None or error.__traceback__ is None:
        return None
    return None if _can_end_quietly(error.__traceback__.tb_frame) else error


def _can_end_quietly(frame: FrameType) -> bool:
    code = list(dis.get_instructions(frame.f_code))
    index_at = {instruction.offset: index for index, instruction in enumerate(code)}
    here = max(index for offset, index in index_at.items() if offset <= frame.f_lasti)
    if code[here].opname == "WITH_EXCEPT_START":  # an `__exit__` is running, and few swallow the exception
        return False
    ahead, seen = [here], set()
    while ahead:
        index = ahead.pop()
        name = code[index].opname
        if index in seen or name in ("RERAISE", "RAISE_VARARGS"):
            continue
        if name in ("POP_EXCEPT", "RETURN_VALUE", "RETURN_CONST"):
            return True
        seen.add(index)
        if code[index].opcode in _JUMPS and not name.startswith("SETUP_"):
            ahead.append(index_at[code[index].argval])
        if not name.startswith(_ALWAYS_JUMPS):
            ahead.append(index + 1)
    return False
