"""Before Python 3.13 a frame keeps a copy of its variables once they have been read or traced."""

from __future__ import annotations

import inspect
import sys
from types import FrameType

_HOLDERS = 3  # the frame, the variable below, and getrefcount's argument


def drop_snapshot(frame: FrameType) -> None:
    """Empty that copy, which would keep tensors that the job has let go.

    Never call this from that frame's trace function: Python then writes the copy back.
    """
    code = frame.f_code
    if code.co_flags & inspect.CO_OPTIMIZED:
        snapshot = frame.f_locals
        if type(snapshot) is dict and sys.getrefcount(snapshot) == _HOLDERS:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)
