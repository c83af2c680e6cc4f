"""Notices memory that grows from step to step, and finds what holds it when it runs out."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING

from ...core import events
from ...core.watcher import Watcher, once_per_process

if TYPE_CHECKING:
    from .monitor import MemoryMonitor

OUT_OF_MEMORY = r"out of memory|DefaultCPUAllocator|bad_alloc|Cannot allocate memory"
MAX_HANDLED_ERRORS = 2  # that are examined: a search for the batch size may run out many times


def install(watcher: Watcher) -> None:
    if watcher.session.settings.is_relaunch:  # a scan would distort its timings
        return
    examined: list[tuple[int, int]] = []

    @once_per_process
    def monitor() -> MemoryMonitor:
        from .monitor import MemoryMonitor

        return MemoryMonitor(watcher)

    def poll() -> None:
        steps = 1
        with contextlib.suppress(MemoryError):  # the job is about to meet it too
            steps = monitor().poll()
        watcher.after(steps, poll)

    def error_recorded(error: Exception, fatal: bool) -> None:
        identity = id(error), watcher.session.progress.events
        if identity in examined or not (fatal or len(examined) < MAX_HANDLED_ERRORS):
            return
        message = next((text for text in error.args if type(text) is str), "")
        if isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY, message):
            examined.append(identity)
            with contextlib.suppress(MemoryError):
                monitor().examine(error)

    watcher.after(1, poll)
    watcher.subscribe(events.error_recorded, error_recorded)
