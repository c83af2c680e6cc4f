"""A loader's first worker times its own batches, and leaves that for the training process."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from time import perf_counter, thread_time
from types import FrameType
from typing import Any

from torch.utils.data._utils import fetch

from ...core import stack_sampler
from ...core.session import current_session
from ...core.watcher import Watcher
from ...schema.record import to_json
from . import stack

WORK = "work.trail"  # a trail is removed when the job ends
QUICK_BATCH = 0.001  # seconds; asking the kernel about each such batch would show
SAMPLED_BATCH, SAMPLED_FROM = 0.003, 0.05  # slow enough, and for long enough, to look for the line
WRITE_SHARE, LONGEST_WRITE_INTERVAL = 0.1, 10.0


class Worker:
    sharp, patience = True, 1.0

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._schedule = stack_sampler.CpuTimes()
        self._slate, self._length = current_session().writer.open_in_place(WORK), 0
        self._start = {"ready": time.time(), "start_queued": self._schedule.read()[1]}
        self._batches, self._seconds, self._ran, self._queued = 0, 0.0, 0.0, 0.0
        self._began: tuple[float, float, float | None] = (0.0, 0.0, None)
        self._lines: defaultdict[stack.Inside, float] = defaultdict(float)
        self._sampled = False
        self._born = self._write_at = perf_counter()
        self._write()
        for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            watcher.wrap(kind, "fetch", before=self._fetching, after=self._fetched)

    def _fetching(self, _args: object, _keywords: object) -> None:
        slow = self._seconds >= QUICK_BATCH * self._batches
        queued = self._schedule.read()[1] if slow else None
        self._began = perf_counter(), thread_time(), queued

    def _fetched(self, _args: object, _batch: object) -> None:
        now, (began, began_running, queued) = perf_counter(), self._began
        seconds, ran = now - began, thread_time() - began_running
        self._batches += 1
        self._seconds += seconds
        self._ran += ran
        idle = max(seconds - ran, 0.0)
        self._queued += idle if queued is None else min(idle, self._schedule.read()[1] - queued)
        work = self._seconds - self._queued
        if not self._sampled and work >= max(SAMPLED_FROM, SAMPLED_BATCH * self._batches):
            self._sampled = True
            stack_sampler.listen(self)
        if now >= self._write_at:
            self._write()
            self._write_at = now + min((now - self._born) * WRITE_SHARE, LONGEST_WRITE_INTERVAL)

    def read(self, frame: FrameType | None) -> stack.Inside | None:
        reading = stack.read(frame, in_worker=True)
        return reading.inside if reading.doing != stack.AWAITING else None

    def note(self, inside: stack.Inside | None, look: stack_sampler.StackSample) -> None:
        if inside:
            self._lines[inside] += look.seconds

    def close(self) -> None:
        self._write()

    def _write(self) -> None:
        work = {"batches": self._batches, "seconds": self._seconds, "ran": self._ran}
        lines = list(self._lines.copy().items())
        lines = sorted(lines, key=lambda pair: -pair[1])[: 4 * stack.MAX_LINES]
        told = {**self._start, "work": {**work, "queued": self._queued}, "lines": lines}
        data = to_json(told).encode().ljust(self._length)
        self._length = len(data)
        self._slate.write(data)


def report_of(pid: int) -> dict[str, Any] | None:
    """None before the worker is ready, and while it is writing."""
    try:
        return dict(json.loads(current_session().writer.read(WORK, pid)))
    except ValueError:
        return None
