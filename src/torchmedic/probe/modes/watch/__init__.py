"""The probe in a process that was already running, and that goes on after it: `watch`."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from ... import attach
from ...core import journal, watcher
from ...core.progress import progress
from ...core.watcher import Watcher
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
        attach()
        sys.excepthook, sys.__excepthook__ = hooks
        atexit.unregister(watcher.wind_up)  # the host ends the watch
        self._watcher = Watcher("watch")
        adopting, following = Watcher("adoption"), Watcher("children")
        adopting.guard(adoption.adopt)(adopting, heirlooms)
        following.guard(children.follow)(following, for_children)

    @property
    def has_trained(self) -> bool:
        """Or loaded a batch."""
        return bool(progress.events)

    def report_to(self, look: Callable[[], object], warned: Callable[[str], object]) -> None:
        """Call `look` when the bell rings and about once a second, between two steps."""

        def rung(*_: object) -> None:
            if os.getpid() == self._pid:
                look()

        def tick(steps: int, since: float) -> None:
            rung()
            quick = perf_counter() - since < LOOK_SECONDS
            steps, now = 2 * steps if quick else max(steps // 2, 1), perf_counter()
            progress.after(steps, self._watcher.guard(lambda: tick(steps, now)))

        def warning(args: Args, _: object) -> None:
            told = args[0]
            warned(warnings.formatwarning(told.message, told.category, told.filename, told.lineno))

        self._watcher.wrap(journal, "ring_bell", after=rung)
        self._watcher.guard(tick)(1, -LOOK_SECONDS)
        if hasattr(warnings, "_showwarnmsg"):  # `catch_warnings` swaps the public one
            self._watcher.wrap(warnings, "_showwarnmsg", after=warning)

    def detach(self, error: BaseException | None) -> Heirlooms:
        """`error` has ended the watched code."""
        try:
            for errors in watcher.named("errors"):
                module = importlib.import_module("..watchers.errors", __name__)
                errors.guard(module._unlink_probe_frames)(error)
                errors.guard(module._record)(error, True, True)  # fatal, and it ends the job
                errors.switch_off()  # at the end it would take an earlier cell's error for ours
            watcher.wind_up()
            if progress.events:
                progress.save()
        finally:
            watcher.detach()
            strays.recall()
        return adoption.bequeath()
