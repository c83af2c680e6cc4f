"""The probe's own threads, which the job is not to notice."""

from __future__ import annotations

import _thread
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

# There a collection inside `_current_frames` can deadlock the interpreter (CPython 106883).
_COLLECTION_DEADLOCKS = sys.version_info[:2] == (3, 11)
_FORK_WARNING = "is multi-threaded, use of fork"

# These describe the process and not the job, so they belong to no session.
_ours: set[int] = set()
_reading_frames = _thread.allocate_lock()
_gc_paused = False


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


def block_signals(but: str = "") -> None:
    """The job's signals must interrupt the job, and not the calling thread of the probe's."""
    if hasattr(signal, "pthread_sigmask"):
        allowed = {signal.Signals[but]} if but else set()
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - allowed)


def frame_of(thread: int) -> FrameType | None:
    """The innermost frame of another thread."""
    global _gc_paused
    with _reading_frames:
        _gc_paused = _COLLECTION_DEADLOCKS and gc.isenabled()
        if _gc_paused:
            gc.disable()
        try:
            return sys._current_frames().get(thread)
        finally:
            _resume_collecting()


def _resume_collecting() -> None:
    global _gc_paused
    if _gc_paused:
        gc.enable()
        _gc_paused = False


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


def _reset_after_fork() -> None:
    global _reading_frames
    _resume_collecting()
    _reading_frames = _thread.allocate_lock()
    _ours.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
