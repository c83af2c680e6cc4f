"""Before Python 3.13 a frame keeps a copy of its variables once they have been read or traced."""

from __future__ import annotations

import ctypes
import dis
import inspect
import sys
from types import CodeType, FrameType

_HOLDERS = 3  # the frame, the variable below, and getrefcount's argument
# After a trace function, Python 3.10 always writes the copy back to the frame that it traced.
MAY_DROP_WHILE_TRACED = sys.version_info >= (3, 11)


def drop_snapshot(frame: FrameType) -> None:
    """Empty that copy, which would keep tensors that the job has let go.

    From that frame's trace function, call this only if `MAY_DROP_WHILE_TRACED`.
    """
    code = frame.f_code
    if code.co_flags & inspect.CO_OPTIMIZED:
        snapshot = frame.f_locals
        if type(snapshot) is dict and sys.getrefcount(snapshot) == _HOLDERS:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)
            # This writes nothing, but marks the copy as unused. Else tracing would fill it again.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def lines_assigning(code: CodeType, name: str) -> set[int]:
    starts, line, lines = dict(dis.findlinestarts(code)), 0, set()
    for each in dis.get_instructions(code):
        line = starts.get(each.offset) or line
        # From Python 3.13 one instruction may stand for two, as STORE_FAST_LOAD_FAST does.
        names = each.argval if type(each.argval) is tuple else (each.argval,)
        if each.opname.startswith("STORE_") and name in names[: each.opname.count("STORE_")]:
            lines.add(line)
    return lines
