"""The probe in a process that was already running, and that goes on after it: `watch`."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from ...core.sheet import call_after
from ...core.watcher import Watcher
from ...postmortem.recorder import ErrorRecorder
from ...startup import start_session
from . import adoption, children, strays
from .adoption import Heirlooms

LOOK_SECONDS = 1.0

Args = tuple[Any, ...]


class Hosted:
    """Attaches when it is made."""

    def __init__(self, for_children: Mapping[str, str], heirlooms: Heirlooms | None) -> None:
        self._pid = os.getpid()
        # IPython swaps this hook around each cell, so a wrapper could not be taken off again.
        hooks = sys.excepthook, sys.__excepthook__
        self._session = start_session({**os.environ, **for_children})
        sys.excepthook, sys.__excepthook__ = hooks
        atexit.unregister(self._session.finish)  # the host ends the watch
        self._watcher = Watcher("watch")
        adopting, following = Watcher("adoption"), Watcher("children")
        adopting.guard(adoption.adopt)(adopting, heirlooms)
        following.guard(children.follow)(following, for_children)

    @property
    def has_trained(self) -> bool:
        """Or loaded a batch."""
        return bool(self._session.progress.events)

    def report_to(self, look: Callable[[], object], warned: Callable[[str], object]) -> None:
        """Call `look` when the bell rings and about once a second, between two steps."""

        def rung(*_: object) -> None:
            if os.getpid() == self._pid:
                look()

        def tick(steps: int, since: float) -> None:
            rung()
            quick = perf_counter() - since < LOOK_SECONDS
            steps, now = 2 * steps if quick else max(steps // 2, 1), perf_counter()
            call_after(steps, self._watcher.guard(lambda: tick(steps, now)))

        def warning(args: Args, _: object) -> None:
            told = args[0]
            warned(warnings.formatwarning(told.message, told.category, told.filename, told.lineno))

        self._watcher.wrap(self._session.writer, "notify_supervisor", after=rung)
        self._watcher.guard(tick)(1, -LOOK_SECONDS)
        if hasattr(warnings, "_showwarnmsg"):  # `catch_warnings` swaps the public one
            self._watcher.wrap(warnings, "_showwarnmsg", after=warning)

    def detach(self, error: BaseException | None) -> Heirlooms:
        """`error` has ended the watched code."""
        session = self._session
        try:
            ErrorRecorder.current().end_watched_code(error)
            session.finish()
            if session.progress.events:
                session.progress.save()
            return adoption.bequeath()
        finally:
            session.close()
            strays.recall()
