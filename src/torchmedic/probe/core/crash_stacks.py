"""Has faulthandler write Python's stack into the run folder if native code crashes."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys

from . import events
from .session import SessionState, current_session
from .watcher import Watcher

CRASH = "crash"


def install(watcher: Watcher) -> None:
    # On Windows it also reports exceptions that native code handles itself.
    if sys.platform == "win32" or faulthandler.is_enabled() or _has_native_handler():
        return
    file = _CrashFile.current()
    file.arm()
    watcher.keep(file.disarm)
    watcher.at_end(file.remove_if_empty)
    watcher.subscribe(events.forked, file.disarm)  # a child's crash is not its parent's
    watcher.subscribe(events.worker_starting, file.disarm)
    watcher.subscribe(events.worker_started, file.arm)
    watcher.wrap(faulthandler, "enable", after=file.leave_to_job)


class _CrashFile(SessionState):
    def __init__(self) -> None:
        self.enable = faulthandler.enable  # before it is wrapped
        self.descriptor = -1
        self.is_ours = True  # until the job enables faulthandler: the stack goes where it asked
        self._writer = current_session().writer

    def arm(self) -> None:
        """In a worker this goes on top of torch's handlers, which faulthandler calls in turn."""
        if self.is_ours:
            self.descriptor = self._writer.open_in_place(CRASH).descriptor
            if self.descriptor >= 0:
                self.enable(self.descriptor, all_threads=False)

    def disarm(self) -> None:
        if self.is_ours:
            faulthandler.disable()

    def leave_to_job(self, *_: object) -> None:
        self.is_ours = False

    def remove_if_empty(self) -> None:
        if not self._writer.read(CRASH, os.getpid(), size=1):
            self._writer.remove(CRASH)


def arm_in_fork() -> None:
    """Record the crashes of a forked child that trains, if its parent's are recorded."""
    if _CrashFile.current().descriptor >= 0 and not faulthandler.is_enabled():
        _CrashFile.current().arm()


def cover_all_threads() -> None:
    """A rank needs this: gloo aborts in a thread of its own, which has no Python stack."""
    file = _CrashFile.current()
    if file.is_ours and file.descriptor >= 0 and faulthandler.is_enabled():
        file.enable(file.descriptor, all_threads=True)


def _has_native_handler() -> bool:
    """A JVM in the process uses SIGSEGV for its own ends."""
    try:
        with open("/proc/self/status") as status:
            caught = next(line for line in status if line.startswith("SigCgt"))
    except (OSError, StopIteration):
        return False
    return bool(int(caught.split()[1], 16) >> (signal.SIGSEGV - 1) & 1)
