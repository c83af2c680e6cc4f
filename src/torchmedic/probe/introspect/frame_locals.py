"""Before Python 3.13 a frame keeps a copy of its variables once they have been read or traced."""

from __future__ import annotations

import ctypes
import inspect
import sys
from types import FrameType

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
