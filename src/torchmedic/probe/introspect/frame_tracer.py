"""Follows the job's Python calls for a moment.

A hook on a module would be pickled with it, and make torch.compile start again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ..core import events
from ..core.hidden_hook import HiddenHook, running_frames
from ..core.probe_frames import Hook, hidden_from_compiler, is_ours
from ..core.session import SessionState
from ..core.watcher import Watcher
from .frame_locals import MAY_DROP_WHILE_TRACED, drop_snapshot

MODULE_CALL = torch.nn.Module._call_impl.__code__
MAX_EVENTS, MAX_CALLS = 100_000, 30_000  # what the tracer waits for may never come
_COMPILER = "torch._dynamo.convert_frame"
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
DROPOUT_CALLS = {getattr(torch.nn.functional, name).__code__ for name in _DROPOUTS}

Handler = Callable[[FrameType, str], object]


class _Tracers(SessionState):
    def __init__(self) -> None:
        self.all: weakref.WeakSet[FrameTracer] = weakref.WeakSet()


def stop_all() -> None:
    """Frees this thread's trace function, if one of the probe's has it."""
    for tracer in list(_Tracers.current().all):
        if tracer._trace.is_installed:
            tracer._give_up()


def _calls_and_returns(hook: Hook, followed: dict[int, int]) -> Hook:
    """Most of a profile function's events are other returns and calls of C, so this is short."""

    def filtered(frame: FrameType, event: str, returned: Any) -> None:
        if event == "call" or (event == "return" and id(frame) in followed):
            hook(frame, event, returned)

    return hidden_from_compiler(filtered)


class FrameTracer:
    """The handler gets each call. If it returns True, it gets that frame's other events too.

    A debugger or a coverage tool keeps the trace function. The profile function serves then,
    which shows only those lines that call something.

    A tracer with `interrupted` shows only calls and returns. It takes the profile function first,
    gives way to any other, and calls `interrupted` when it has stopped without being told to.
    """

    def __init__(self, watcher: Watcher, interrupted: Callable[[], object] | None = None) -> None:
        self.returned: Any = None  # the value, while the handler has a "return" event
        self._handler: Handler | None = None
        self.events = 0  # since the start
        self._interrupted = interrupted and watcher.guard(interrupted)
        self._watcher = watcher
        self._frame: FrameType | None = None  # whose event is being handled
        self._lines: dict[int, int] = {}  # of each frame that the profile function follows
        # Guarded apart: once `watcher` has failed, the trace function must still take itself off.
        own_watcher = Watcher(watcher.name)
        self._hook = own_watcher.guard(self._on_event)
        profile = _calls_and_returns(self._hook, self._lines) if interrupted else self._hook
        self._trace = HiddenHook("trace", self._hook)
        self._profile = HiddenHook("profile", profile)
        self._slots = (self._trace, self._profile)
        self._max_events = MAX_CALLS if interrupted else MAX_EVENTS
        if interrupted:
            self._slots = (self._profile, self._trace)
            vars(self._hook)["give_way"] = vars(profile)["give_way"] = self._give_up
        self._slot = self._slots[0]
        _Tracers.current().all.add(self)
        watcher.keep(self.stop)
        own_watcher.subscribe(events.forked, self.stop)

    @property
    def sees_every_line(self) -> bool:
        return self._slot is self._trace

    def start(self, handler: Handler, running: Callable[[FrameType], bool] | None = None) -> bool:
        """Also follow the frames that have already begun and that `running` picks.

        Returns False if this tracer is busy, or the thread has a trace and a profile function.
        """
        free = [slot for slot in self._slots if slot.is_free]
        if self._slot.is_installed or not free:
            return False
        self.stop()
        self._handler, self.events, self._slot = handler, 0, free[0]
        frames = list(filter(running, running_frames())) if running else []
        if self.sees_every_line:
            self._trace.install(frames)
        else:
            self._lines.update(dict.fromkeys(map(id, frames), 0))
            self._profile.install()
        return True

    def follows(self, handler: Handler) -> bool:
        return self._handler == handler

    def stop(self) -> Handler | None:
        """Returns the handler, if it has seen everything since its start."""
        whole = self._slot.remove()  # first: this call is itself an event
        handler, self._handler = self._handler, None
        self._lines.clear()
        followed = self._trace.release_frames() if handler or whole else []
        if whole and not (MAY_DROP_WHILE_TRACED or self.sees_every_line):
            # Python 3.10 copies the variables at every event. This frame, in its own list, would
            # keep the job's frames alive.
            followed = [frame for frame in running_frames() if not is_ours(frame.f_code)]
        for frame in followed:
            if whole and frame is not self._frame:
                drop_snapshot(frame)
        return handler if whole else None

    def _give_up(self) -> None:
        if self.stop() and self._interrupted:
            self._interrupted()

    def _on_event(self, frame: FrameType, event: str, returned: Any) -> Any:
        self.events += 1
        if self._interrupted and event not in ("call", "return"):
            return None
        compiling = event == "call" and frame.f_globals.get("__name__") == _COMPILER
        wanted = self._watcher.enabled and self.events <= self._max_events and not compiling
        self._frame, self.returned = frame, returned
        try:
            handler = self._handler
            if handler is None or not wanted:
                self._give_up()
                return None
            if event == "call":
                self._slot.hide_in(frame.f_globals)
            if self._slot is self._profile:
                self._on_profile_event(handler, frame, event)
            elif handler(frame, event) and self.follows(handler):
                frame.f_trace_lines = not (self._interrupted or frame.f_code is MODULE_CALL)
                return self._hook
        except BaseException as error:
            self.stop()
            if not isinstance(error, Exception):
                raise
            self._watcher.fail(error)
        finally:
            self._frame = self.returned = None
        return None

    def _on_profile_event(self, handler: Handler, frame: FrameType, event: str) -> None:
        """Gives the handler the events that a trace function would."""
        caller = frame.f_back if event == "call" else frame
        line = None if self._interrupted else self._lines.get(id(caller))
        if caller and line not in (None, caller.f_lineno) and caller.f_code is not MODULE_CALL:
            self._lines[id(caller)] = caller.f_lineno
            handler(caller, "line")
        if event == "call" and self._handler and handler(frame, event):
            self._lines[id(frame)] = 0
        elif event == "return" and self._lines.pop(id(frame), None) is not None:
            handler(frame, event)
