"""Keeps a rank's stack when SIGTERM ends it: a launcher sends that 0.1 s after a peer aborts."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import traceback

from ... import TERMINATION_STACK_FILE
from ...core.writer import Writer


class TerminationStack:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._descriptor = -1
        self._has_handler = False

    def enable(self, rank: int) -> None:
        """faulthandler passes the signal on, and a handler that the job sets later replaces it."""
        if sys.platform == "win32":
            return
        if self._descriptor < 0:
            file = self._writer.open_in_place(TERMINATION_STACK_FILE)
            descriptor = self._descriptor = file.descriptor
            self._has_handler = descriptor >= 0 and _is_unhandled()
            if self._has_handler:
                faulthandler.register(signal.SIGTERM, descriptor, all_threads=False, chain=True)
        with contextlib.suppress(OSError):  # a rank that joins again has recovered from its failure
            os.truncate(self._writer.path(TERMINATION_STACK_FILE), 0)
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            os.write(self._descriptor, b"rank %d\n" % rank)

    def write_traceback(self, error: BaseException) -> None:
        """From here on the signal finds the rank handling its error, not where it waited."""
        lines = [
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        stack = "".join(["Failed (most recent call first):\n", *reversed(lines), "\n"])
        with contextlib.suppress(OSError):
            os.write(self._descriptor, stack.encode(errors="backslashreplace"))

    def disable(self) -> None:
        """It is called at exit, and in a forked child, whose stack is not the rank's."""
        if self._descriptor >= 0 and sys.platform != "win32":
            self._descriptor = -1
            self._writer.remove(TERMINATION_STACK_FILE)
            if self._has_handler and _is_unhandled():  # else it would undo the job's own handler
                faulthandler.unregister(signal.SIGTERM)


def _is_unhandled() -> bool:
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
