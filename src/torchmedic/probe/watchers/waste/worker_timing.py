"""A loader's first worker times its own batches, and leaves a report for the training process."""

from __future__ import annotations

import functools
import json
import time
from collections import defaultdict
from time import perf_counter, thread_time

from torch.utils.data._utils import fetch

from ...core.scheduler import Backoff
from ...core.stack_sampler import CpuTimes, StackSample, StackSampler
from ...core.watcher import Watcher
from ...core.writer import Writer
from ...introspect.stack_activity import AWAITING_WORKERS, DatasetLine, StackActivity, classify
from ...schema.record import to_json
from ...schema.worker_report import WorkerReport

REPORT_FILE = "work.scratch"  # files with this suffix are removed when the job ends
QUICK_BATCH_SECONDS = 0.001  # asking the kernel about each such batch would slow it down
# The stack is sampled once batches take this long each, and this long in all.
SLOW_BATCH_SECONDS, MIN_TOTAL_SECONDS = 0.003, 0.05
WRITE_INTERVALS = Backoff(0, growth=0.1, longest=10.0)
MAX_REPORTED_LINES = 20


class WorkerTimer:
    needs_unbiased, interval_factor = True, 1.0
    read_stack = staticmethod(functools.partial(classify, in_worker=True))

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._cpu_times = CpuTimes()
        self._file, self._length = watcher.session.writer.open_in_place(REPORT_FILE), 0
        self._ready, self._start_queued = time.time(), self._cpu_times.queued()
        self._batches, self._seconds, self._ran, self._queued = 0, 0.0, 0.0, 0.0
        self._fetch_began: tuple[float, float, float | None] = (0.0, 0.0, None)
        self._lines: defaultdict[DatasetLine, float] = defaultdict(float)
        self._is_sampled = False
        self._began = self._write_at = perf_counter()
        self._write()
        for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            watcher.wrap(kind, "fetch", before=self._fetching, after=self._fetched)

    def _fetching(self, _args: object, _keywords: object) -> None:
        is_slow = self._seconds >= QUICK_BATCH_SECONDS * self._batches
        queued = self._cpu_times.queued() if is_slow else None
        self._fetch_began = perf_counter(), thread_time(), queued

    def _fetched(self, _args: object, _batch: object) -> None:
        now, (began, began_running, queued) = perf_counter(), self._fetch_began
        seconds, ran = now - began, thread_time() - began_running
        self._batches += 1
        self._seconds += seconds
        self._ran += ran
        idle = max(seconds - ran, 0.0)
        self._queued += idle if queued is None else min(idle, self._cpu_times.queued() - queued)
        enough = max(MIN_TOTAL_SECONDS, SLOW_BATCH_SECONDS * self._batches)
        if not self._is_sampled and self._seconds - self._queued >= enough:
            self._is_sampled = True
            StackSampler.current().listen(self)
        if now >= self._write_at:
            self._write()
            self._write_at = now + WRITE_INTERVALS.gap(now - self._began)

    def add_sample(self, activity: StackActivity, sample: StackSample) -> None:
        if activity.dataset_line and activity.kind != AWAITING_WORKERS:
            self._lines[activity.dataset_line] += sample.seconds

    def close(self) -> None:
        self._write()

    def _write(self) -> None:
        lines = sorted(self._lines.copy().items(), key=lambda pair: -pair[1])
        work = {"batches": self._batches, "seconds": self._seconds, "ran": self._ran}
        report = WorkerReport(
            ready=self._ready,
            start_queued=self._start_queued,
            work={**work, "queued": self._queued},
            lines=lines[:MAX_REPORTED_LINES],
        )
        data = to_json(report).encode().ljust(self._length)
        self._length = len(data)
        self._file.write(data)


def read_report(writer: Writer, pid: int) -> WorkerReport:
    """It is empty before the worker is ready, and while the worker is writing."""
    try:
        return WorkerReport(**json.loads(writer.read(REPORT_FILE, pid)))
    except ValueError:
        return WorkerReport(work={})
