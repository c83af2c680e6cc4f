"""Has faulthandler write Python's stack into the run folder if native code crashes."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys

from torch.utils.data._utils import signal_handling

from .session import current_session
from .watcher import Watcher

CRASH = "crash"

_enable = faulthandler.enable
_descriptor = -1
_ours = True  # until the job enables faulthandler itself: then the stack goes where it asked


def install(watcher: Watcher) -> None:
    # On Windows it also reports exceptions that native code handles itself.
    if sys.platform == "win32" or faulthandler.is_enabled() or _has_native_handler():
        return
    _arm()
    watcher.keep(_disarm)
    watcher.at_end(_tidy)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=watcher.guard(_disarm))
    watcher.wrap(signal_handling, "_set_worker_signal_handlers", before=_disarm, after=_arm)
    watcher.wrap(faulthandler, "enable", after=_step_aside)


def _arm(*_: object) -> None:
    """In a worker this goes on top of torch's handlers, which faulthandler calls in turn."""
    global _descriptor
    if _ours and (_descriptor := current_session().writer.open_in_place(CRASH).descriptor) >= 0:
        _enable(_descriptor, all_threads=False)


def arm_in_fork() -> None:
    """For a forked child that trains, if its parent's crashes are recorded."""
    if _descriptor >= 0 and not faulthandler.is_enabled():
        _arm()


def cover_all_threads() -> None:
    """For a rank: gloo aborts in a thread of its own, which has no Python stack."""
    if _ours and _descriptor >= 0 and faulthandler.is_enabled():
        _enable(_descriptor, all_threads=True)


def _disarm(*_: object) -> None:
    """A child's crash must not be written down as its parent's."""
    if _ours:
        faulthandler.disable()


def _step_aside(*_: object) -> None:
    global _ours
    _ours = False


def _tidy() -> None:
    if not current_session().writer.read(CRASH, os.getpid(), size=1):
        current_session().writer.remove(CRASH)


def _has_native_handler() -> bool:
    """A JVM in the process uses SIGSEGV for its own ends."""
    try:
        with open("/proc/self/status") as status:
            caught = next(line for line in status if line.startswith("SigCgt"))
    except (OSError, StopIteration):
        return False
    return bool(int(caught.split()[1], 16) >> (signal.SIGSEGV - 1) & 1)
