"""Follows the job's Python calls for a moment.

A hook on a module would be pickled with it, and make torch.compile start again.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ..frames import drop_snapshot
from ..watcher import Watcher

MODULE_CALL = torch.nn.Module._call_impl.__code__
MOST_EVENTS = 100_000  # what the tracer waits for may never come
_COMPILER = "torch._dynamo.convert_frame"
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
DROPOUT_CALLS = {getattr(torch.nn.functional, name).__code__ for name in _DROPOUTS}

Handler = Callable[[FrameType, str], object]


class Tracer:
    """The handler gets each call. If it returns True, it gets that frame's other events too."""

    def __init__(self, watcher: Watcher) -> None:
        self._handler: Handler | None = None
        self._events = 0
        self._watcher = watcher
        self._frame: FrameType | None = None  # whose event is being handled
        # Guarded apart: once `watcher` has failed, the trace function must still take itself off.
        self._hook = Watcher(watcher.name).guard(self._traced)
        watcher.keep(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.stop)

    def start(self, handler: Handler, running: Callable[[FrameType], bool] | None = None) -> bool:
        """`running` picks frames that have already begun. A debugger has the first claim."""
        if sys.gettrace() is not None:
            return False
        self._handler, self._events = handler, 0
        frame: FrameType | None = sys._getframe(1)
        while frame and running:
            if running(frame):
                frame.f_trace = self._hook
            frame = frame.f_back
        sys.settrace(self._hook)
        return True

    def follows(self, handler: Handler) -> bool:
        return self._handler == handler

    def stop(self) -> Handler | None:
        """Returns the handler, if it has seen everything since its start."""
        handler, self._handler = self._handler, None
        if sys.gettrace() is not self._hook:
            return None
        sys.settrace(None)
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if frame.f_trace is self._hook:
                frame.f_trace = None
                if frame is not self._frame:
                    drop_snapshot(frame)
            frame = frame.f_back
        return handler

    def _traced(self, frame: FrameType, event: str, _: Any) -> Any:
        self._events += 1
        compiling = event == "call" and frame.f_globals.get("__name__") == _COMPILER
        wanted = self._watcher.on and self._events <= MOST_EVENTS and not compiling
        self._frame = frame
        try:
            if self._handler and wanted:
                return self._hook if self._handler(frame, event) else None
            self.stop()
        except BaseException as error:
            self.stop()
            if not isinstance(error, Exception):
                raise
            self._watcher.fail(error)
        finally:
            self._frame = None
        return None
