"""Keeps the loss and the learning rate for the report page. Nothing here runs in every step."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ...core.sheet import call_after
from ...core.watcher import Watcher
from ..numerics import sentry

if TYPE_CHECKING:
    from .recorder import Recorder

FIRST_STEPS = 2


def install(watcher: Watcher) -> None:
    recorder: Recorder | None = None
    before = sentry.losses[-1] if sentry.losses else None  # of an earlier watch in this process

    def own_recorder() -> Recorder:
        nonlocal recorder
        if recorder is None or recorder.pid != os.getpid():
            from .recorder import Recorder

            inherited = sentry.losses[-1] if recorder and sentry.losses else before
            recorder = Recorder(inherited)
        return recorder

    def copy() -> None:
        if (own := own_recorder()).wanted:
            call_after(own.copy(), guarded_copy)

    def finish() -> None:
        if recorder and recorder.pid == os.getpid() and recorder.wanted:
            sentry.drain()  # readings that are still on their way from a device
            recorder.copy()
            recorder.save()

    guarded_copy = watcher.guard(copy)
    call_after(FIRST_STEPS, guarded_copy)
    watcher.at_end(finish)
