"""The probe's own threads, which the job is not to notice."""

from __future__ import annotations

import _thread
import gc
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

# There a collection inside `_current_frames` can deadlock the interpreter (CPython 106883).
_COLLECTION_DEADLOCKS = sys.version_info[:2] == (3, 11)
_FORK_WARNING = "is multi-threaded, use of fork"

_ours: set[int] = set()
_reading = _thread.allocate_lock()
_paused = False


def start(function: Callable[[], object]) -> None:
    """Unlike a `threading.Thread`, neither the job nor its debugger can list this one."""
    began = _thread.allocate_lock()
    began.acquire()

    def run() -> None:
        _ours.add(_thread.get_native_id())
        began.release()
        function()

    _thread.start_new_thread(run, ())
    if sys.version_info >= (3, 12):  # the job's next line may fork
        began.acquire(timeout=1)


def frame_of(thread: int) -> FrameType | None:
    """Where another thread stands."""
    global _paused
    with _reading:
        _paused = _COLLECTION_DEADLOCKS and gc.isenabled()
        if _paused:
            gc.disable()
        try:
            return sys._current_frames().get(thread)
        finally:
            _resume_collecting()


def _resume_collecting() -> None:
    global _paused
    if _paused:
        gc.enable()
        _paused = False


def hide_from_fork_warning() -> Callable[[], None]:
    """From 3.12 Python warns of a fork beside other threads. Returns what undoes this."""
    hooks: Any = warnings
    original = hooks._showwarnmsg  # `catch_warnings` swaps the public one

    def show(warning: Any) -> None:
        of_fork = warning.category is DeprecationWarning and _FORK_WARNING in str(warning.message)
        if not (of_fork and _job_has_one_thread()):
            original(warning)

    def undo() -> None:
        if hooks._showwarnmsg is show:
            hooks._showwarnmsg = original

    hooks._showwarnmsg = show
    return undo


def _job_has_one_thread() -> bool:
    try:
        return bool(_ours) and len({*map(int, os.listdir("/proc/self/task"))} - _ours) == 1
    except OSError:
        return False


def _forget_parent() -> None:
    global _reading
    _resume_collecting()
    _reading = _thread.allocate_lock()
    _ours.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
