"""Which line switched autograd's anomaly detection on, and the least that it costs."""

from __future__ import annotations

import math
import traceback
from time import thread_time

import torch
from torch._C._autograd import _get_sequence_nr

from ...core import integration
from ...core.own_code import Site, is_own, site_of
from ...core.probe_frames import calling_frame
from ...core.scheduler import Backoff
from ...core.stack_sampler import SamplingPause
from ...core.watcher import Watcher

COUNT_STEPS = Backoff(2, growth=0.25)


class AnomalySwitch:
    def __init__(self) -> None:
        self.site: Site | None = None
        self.library = ""  # the module that switched it on, if the user's line did not

    def note_caller(self) -> None:
        if frame := calling_frame():
            module = "" if is_own(frame) else str(frame.f_globals.get("__name__"))
            if not module.startswith("torch."):  # the compiler uses it while it traces
                self.site, self.library = site_of(frame), module

    def responsible_line(self) -> Site | None:
        if (site := self.site) is None:
            return None
        option = integration.ask(lambda it: it.line_of_option("detect_anomaly", self.library, site))
        return option or site


class RecordedStacks:
    """Counts the ops whose stack autograd recorded, and times a stack as short as the loop's.

    Samples alone can miss this work: a sampler that shares a core with the job gets the GIL only
    inside long operators.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._pause = SamplingPause.current()
        self._ops, self._seconds_each = 0, math.inf
        self._last: tuple[int, int] | None = None  # the next op's number, and the paused steps
        watcher.repeat(COUNT_STEPS, self._count)

    @property
    def least_seconds(self) -> float:
        return self._ops * self._seconds_each if self._ops else 0.0

    def _count(self) -> None:
        last, self._last = self._last, None
        if not torch.is_anomaly_enabled() or self._pause.active:
            return
        frame, began = calling_frame(), thread_time()
        traceback.format_stack(frame)
        self._seconds_each = min(self._seconds_each, thread_time() - began)
        self._last = _get_sequence_nr(), self._pause.steps
        if last and last[1] == self._pause.steps:
            self._ops += max(self._last[0] - last[0], 0)
