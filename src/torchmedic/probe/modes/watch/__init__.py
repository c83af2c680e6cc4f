"""A session in a process that was already running, and that goes on after it: `watch`."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from time import perf_counter

from ...core.events import Args
from ...core.watcher import Watcher
from ...startup import start_session
from . import copied_wrappers, older_objects, spawned_children
from .older_objects import CarriedOver

POLL_SECONDS = 1.0


class WatchSession:
    """It starts to record when it is made. `variables` are the probe's settings."""

    def __init__(self, variables: Mapping[str, str], earlier: CarriedOver | None) -> None:
        self._pid = os.getpid()
        # IPython swaps this hook around each cell, so a wrapper could not be taken off again.
        hooks = sys.excepthook, sys.__excepthook__
        self.session = start_session({**os.environ, **variables}, earlier.states if earlier else {})
        sys.excepthook, sys.__excepthook__ = hooks
        atexit.unregister(self.session.finish)  # the `watch` block ends it
        self._watcher = Watcher("watch")
        older, children = Watcher("older objects"), Watcher("children")
        older.guard(older_objects.introduce)(older, earlier)
        children.guard(spawned_children.follow)(children, variables)

    def report_to(self, poll: Callable[[], object], warned: Callable[[str], object]) -> None:
        """Call `poll` when there are new facts, and about once a second between two steps."""

        def notified(*_: object) -> None:
            if os.getpid() == self._pid:
                poll()

        def tick(steps: int, since: float) -> None:
            notified()
            quick = perf_counter() - since < POLL_SECONDS
            steps, now = 2 * steps if quick else max(steps // 2, 1), perf_counter()
            self._watcher.after(steps, lambda: tick(steps, now))

        def warning(args: Args, _: object) -> None:
            it = args[0]
            warned(warnings.formatwarning(it.message, it.category, it.filename, it.lineno))

        self._watcher.wrap(self.session.writer, "notify_supervisor", after=notified)
        self._watcher.guard(tick)(1, -POLL_SECONDS)
        if hasattr(warnings, "_showwarnmsg"):  # `catch_warnings` swaps the public one
            self._watcher.wrap(warnings, "_showwarnmsg", after=warning)

    def close(self, error: BaseException | None) -> CarriedOver:
        """`error` has ended the watched code."""
        session = self.session
        try:
            if session.is_enabled("errors"):  # else this torch may lack what it imports
                from ...postmortem.recorder import ErrorRecorder

                ErrorRecorder.current().end_watched_code(error)
            session.finish()
            if session.progress.events:
                session.progress.save()
            return older_objects.carried_over(session)
        finally:
            session.close()
            copied_wrappers.restore_originals()
