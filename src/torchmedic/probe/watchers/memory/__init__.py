"""Notices memory that grows from step to step, and takes a census when it runs out."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from ... import REPLAY, TRIAL
from ...core import events
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.watcher import Watcher
from .. import errors as errors

RAN_OUT = r"out of memory|DefaultCPUAllocator|bad_alloc|Cannot allocate memory"
HANDLED_EXAMINED = 2  # a search for the batch size may run out many times


def install(watcher: Watcher) -> None:
    if os.environ.get(REPLAY) or os.environ.get(TRIAL):  # a survey would spoil their timings
        return
    keepers: dict[int, Any] = {}  # by process: a fork starts afresh
    examined: list[tuple[int, int]] = []

    def keeper() -> Any:
        if os.getpid() not in keepers:
            from .keeper import Keeper

            keepers[os.getpid()] = Keeper()
        return keepers[os.getpid()]

    def look() -> None:
        steps = 1
        with contextlib.suppress(MemoryError):  # the job is about to meet it too
            steps = keeper().look()
        call_after(steps, guarded_look)

    def failed(error: Exception, fatal: bool) -> None:
        identity = id(error), current_session().progress.events
        if identity in examined or not (fatal or len(examined) < HANDLED_EXAMINED):
            return
        message = next((text for text in error.args if type(text) is str), "")
        if isinstance(error, MemoryError) or re.search(RAN_OUT, message):
            examined.append(identity)
            with contextlib.suppress(MemoryError):
                keeper().ran_out(error)

    def end() -> None:
        if os.getpid() in keepers:
            with contextlib.suppress(MemoryError):
                keeper().end()

    guarded_look = watcher.guard(look)
    call_after(1, guarded_look)
    watcher.subscribe(events.error_recorded, failed)
    watcher.at_end(end)
