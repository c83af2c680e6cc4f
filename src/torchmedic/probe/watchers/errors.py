"""Notices exceptions while their frames are still alive, and has them examined.

It keeps an exception only while the process is ending. Otherwise that would keep its tensors, and
the job may need their memory.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import tempfile
import threading
import traceback
from types import FrameType, TracebackType
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import get_worker_info

from ..core import events
from ..core.backward_passes import BackwardPasses
from ..core.loaders import Loaders
from ..core.own_code import is_own
from ..core.probe_frames import is_ours
from ..core.session import current_session
from ..core.sheet import call_after
from ..core.training_loops import TrainingLoops
from ..core.watcher import Watcher, has_device_failed

# These format an exception because it has ended a child process.
_LAST_RITES = {("multiprocessing.process", "_bootstrap"), ("torch.multiprocessing.spawn", "_wrap")}
FORMATTING_FRAMES = 6  # from TracebackException up to whoever asked for the text

Args = tuple[Any, ...]
_watcher: Watcher | None = None
# Errors to examine once their traceback is out: the pid, and the arguments of `_record`.
_deferred: list[tuple[int, Exception, bool, Any]] = []
_noticing = threading.local()


def install(watcher: Watcher) -> None:
    global _watcher
    _watcher = watcher
    watcher.wrap(sys, "excepthook", before=_about_to_print, after=_printed)
    watcher.at_end(_exiting)
    watcher.wrap(os, "_exit", before=_record_deferred)
    os._exit.__module__ = "os"  # where pickle finds the wrapper
    # mp.spawn, loader workers, Hydra and `logging.exception` never reach sys.excepthook.
    watcher.wrap(traceback.TracebackException, "__init__", before=_formatting)
    # The samples' files are about to be deleted, and may be needed to confirm one.
    watcher.wrap(tempfile.TemporaryDirectory, "__exit__", before=_cleaning_up)


def _about_to_print(args: Args, _: object) -> None:
    _unlink_probe_frames(args[1])


def _printed(args: Args, _: None) -> None:
    error, at_prompt = args[1], hasattr(sys, "ps1") or bool(sys.flags.inspect)
    if error is not getattr(sys, "last_value", None):
        handled(error, "traceback")
    elif isinstance(sys.stderr, io.StringIO) and not at_prompt:  # torch.distributed holds it back
        _defer(error, fatal=True)
    else:
        _record(error, fatal=True, ends_job=not at_prompt)


def _exiting() -> None:
    """The job may have replaced sys.excepthook."""
    _record_deferred()
    _record(getattr(sys, "last_value", None), fatal=True, ends_job=True)
    if current_session().progress.events:
        current_session().progress.save()


def _formatting(args: Args, keywords: dict[str, Any]) -> None:
    if len(args) < 3 or keywords.get("_seen") is not None:  # a cause, formatted with its effect
        return
    error = args[2]
    if not isinstance(error, Exception):
        return
    _unlink_probe_frames(error)
    frame: FrameType | None = sys._getframe(3)  # above the guard and the wrapper
    for _depth in range(FORMATTING_FRAMES):
        if frame is None:
            break
        if frame.f_code is ExceptionWrapper.__init__.__code__:
            from ..postmortem.report import attach_to

            attach_to(frame.f_locals["self"], error)
            return
        frame = frame.f_back
    top = error.__traceback__ and error.__traceback__.tb_frame
    if top and (top.f_globals.get("__name__"), top.f_code.co_name) in _LAST_RITES:
        _defer(error, fatal=True)
    else:
        handled(error, "traceback")


def _cleaning_up(args: Args, _: object) -> None:
    """A rank does not wait for samples to load: its traceback is still to come."""
    error, may_wait = args[2], current_session().progress.world() == 1
    if isinstance(error, SystemExit) and may_wait:
        _record_deferred()
    elif _is_users(error) and not has_device_failed(error):
        from ..postmortem import handlers

        if handlers.catch_of(error).exits and _in_main_thread():
            _record(error, fatal=False, ends_job=may_wait)
        else:
            handled(error, "nothing")


def handled(error: Any, shown: str) -> bool:
    """Record an error that is in the job's hands, if it is going to be caught. Returns whether.

    `shown` is what the job is printing: "traceback", other "text" or "nothing".
    """
    if not (_watcher and _watcher.enabled and _is_users(error)) or hasattr(_noticing, "busy"):
        return False
    _noticing.busy = True
    try:
        from ..postmortem import caught

        if (handling := caught.notice(error, shown)) is None:
            return caught.is_noticed(error)
        if handling["left_training"] and not handling["meant"]:
            TrainingLoops.current().cut_short()
        if has_device_failed(error) or (handling["exits"] and _in_main_thread()):
            _defer(error, fatal=False, handling=handling)
        else:
            _record(error, fatal=False, handling=handling)
            Loaders.current().release_datasets()
        return True
    finally:
        del _noticing.busy


def _is_users(error: object) -> bool:
    """Libraries format and handle many exceptions that are none of the user's business."""
    if not isinstance(error, Exception) or error is getattr(sys, "last_value", None):
        return False
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return get_worker_info() is None and any(map(is_own, frames))


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _defer(error: Any, fatal: bool, handling: Any = None) -> None:
    """Until the main thread ends, which comes before `atexit` and before threads are joined."""
    if _watcher is None or (_deferred and not fatal):
        return
    _deferred.append((os.getpid(), error, fatal, handling))
    call_after(1, _watcher.guard(lambda: _record_deferred(went_on=True)))
    with contextlib.suppress(RuntimeError):  # it has ended already
        threading._register_atexit(_watcher.guard(_record_deferred))  # type: ignore[attr-defined]


def _record_deferred(*_: object, went_on: bool = False) -> None:
    while _deferred:
        pid, error, fatal, handling = _deferred.pop()
        if pid == os.getpid():
            _record(error, fatal, not went_on and (fatal or handling["exits"]), handling)


def _record(error: object, fatal: bool, ends_job: bool = False, handling: Any = None) -> None:
    if isinstance(error, Exception):
        BackwardPasses.current().leave_fast_path(mid_pass=True)
        if fatal:
            current_session().publish(events.fatal_error, error)
        from ..postmortem.report import record

        # Where the job has used up its memory, the outline that is saved first must do.
        with _disable_current_modes(), contextlib.suppress(MemoryError):
            record(error, fatal, ends_job, handling)
        current_session().publish(events.error_recorded, error, fatal)


def _unlink_probe_frames(error: BaseException | None) -> None:
    """Before Python 3.11 a wrapper cannot take its own frame out of a traceback."""
    seen = set()
    while isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        entry: TracebackType | None = error.__traceback__
        while entry and entry.tb_next:
            if is_ours(entry.tb_next.tb_frame.f_code):
                entry.tb_next = entry.tb_next.tb_next
            else:
                entry = entry.tb_next
        error = error.__cause__ or error.__context__
