"""Keeps a rank's stack when SIGTERM ends it: a launcher sends that 0.1 s after a peer aborts."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import traceback

from ... import TERMINATED
from ...core.session import current_session

_descriptor = -1
_registered = False


def arm(rank: int | None) -> None:
    """faulthandler passes the signal on, and a handler that the job sets later replaces it."""
    global _descriptor, _registered
    if rank is None or sys.platform == "win32":
        return
    if _descriptor < 0:
        _descriptor = current_session().writer.open_in_place(TERMINATED).descriptor
        if _registered := _descriptor >= 0 and _is_unhandled():
            faulthandler.register(signal.SIGTERM, _descriptor, all_threads=False, chain=True)
    with contextlib.suppress(OSError):  # a rank that joins again has put its failure behind it
        os.truncate(current_session().writer.path(TERMINATED), 0)
        os.lseek(_descriptor, 0, os.SEEK_SET)
        os.write(_descriptor, b"rank %d\n" % rank)


def keep_stack_of(error: BaseException) -> None:
    """From here on the signal finds the rank handling its error, not where it waited."""
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    stack = "".join(["Failed (most recent call first):\n", *reversed(lines), "\n"])
    with contextlib.suppress(OSError):
        os.write(_descriptor, stack.encode(errors="backslashreplace"))


def disarm() -> None:
    """At exit, and in a forked child, whose stack must not be taken for its parent's."""
    global _descriptor
    if _descriptor >= 0 and sys.platform != "win32":
        _descriptor = -1
        current_session().writer.remove(TERMINATED)
        if _registered and _is_unhandled():  # else it would undo the job's own handler
            faulthandler.unregister(signal.SIGTERM)


def _is_unhandled() -> bool:
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
