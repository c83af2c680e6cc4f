"""Divides this rank's time into work, loading and waiting, in windows of some steps."""

from __future__ import annotations

import itertools
import statistics
import sys
from collections import defaultdict, deque
from time import perf_counter
from typing import Literal, NamedTuple

import torch

from ...core.fact_file import FactFile
from ...core.own_code import Site, frame_at
from ...core.scheduler import Backoff
from ...core.stack_sampler import CpuTimes, StackSample
from ...core.watcher import Watcher
from ...introspect.stack_activity import StackActivity, classify
from ...schema.replicas import LineTime, RankTiming, TimingWindow

MIN_WINDOW_STEPS, MIN_WINDOW_SECONDS = 8, 0.25
MAX_WINDOWS, MAX_LINES = 32, 12
PAUSE = 3  # a step with this many times the usual work or batches has saved, logged or evaluated
WRITE_INTERVALS = Backoff(0.5, growth=0.2, longest=60.0)

Doing = Literal["working", "loading", "waiting"]


class _SampledStep(NamedTuple):
    events_before: int
    seconds: defaultdict[tuple[Doing, Site | None], float]

    def working_seconds(self) -> float:
        return sum(seconds for (doing, _), seconds in self.seconds.items() if doing == "working")


class _WindowStart(NamedTuple):
    step: int
    time: float
    queued: float


class RankTimer:
    needs_unbiased, interval_factor = False, 1.0
    read_stack = staticmethod(classify)

    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self._progress = watcher, watcher.session.progress
        self._cpu_times = CpuTimes()
        self._file = FactFile(RankTiming)
        self._world = self._progress.world()
        self._steps: dict[int, _SampledStep] = {}  # of the open window
        self._start: _WindowStart | None = None
        self._windows: list[TimingWindow] = []
        self._parts_per_window, self._parts_in_last = 1, 0
        self._lines: defaultdict[tuple[Doing, Site | None], float] = defaultdict(float)
        self._recent_batch_counts: deque[int] = deque(maxlen=64)
        self._samples = 0
        self._began = self._write_at = perf_counter()

    def add_sample(self, activity: StackActivity, sample: StackSample) -> None:
        step, now = self._progress.steps, sample.now
        self._samples += 1
        if step not in self._steps:
            start = self._start = self._start or _WindowStart(step, now, self._cpu_times.queued())
            if step - start.step >= MIN_WINDOW_STEPS and now - start.time >= MIN_WINDOW_SECONDS:
                self._start = _WindowStart(step, now, self._cpu_times.queued())
                self._keep(self._close_window(start, self._start, sample.interval))
                if now >= self._write_at:
                    self._write()
                    self._write_at = now + WRITE_INTERVALS.gap(now - self._began)
            self._steps[step] = _SampledStep(self._progress.events, defaultdict(float))
        self._steps[step].seconds[_doing(activity), activity.innermost_site] += sample.seconds

    def close(self) -> None:
        self._write()

    def _close_window(self, start: _WindowStart, end: _WindowStart, gap: float) -> TimingWindow:
        """`gap` is the time between two samples, by which a step's work may be overcounted."""
        sampled, self._steps = self._steps, {}
        steps = end.step - start.step
        unsampled = [0.0] * min(steps - len(sampled), len(sampled) + 1)
        usual = statistics.median([*unsampled, *(s.working_seconds() for s in sampled.values())])
        events = [(number, each.events_before) for number, each in sampled.items()]
        events.append((end.step, self._progress.events))
        batch_counts = [(b[1] - a[1]) // (b[0] - a[0]) for a, b in itertools.pairwise(events)]
        self._recent_batch_counts.extend(batch_counts)
        max_batches = PAUSE * statistics.median(self._recent_batch_counts or [0])
        spent: defaultdict[Doing, float] = defaultdict(float)
        for each, batches in zip(sampled.values(), batch_counts, strict=True):
            paused = each.working_seconds() > PAUSE * (usual + gap)
            for (doing, site), seconds in each.seconds.items():
                is_pause = batches > max_batches or (paused and doing == "working")
                if doing == "waiting" or not is_pause:
                    spent[doing] += seconds
                    self._lines[doing, site] += seconds
        return TimingWindow(
            steps=steps,
            seconds=end.time - start.time,
            queued=end.queued - start.queued,
            working=spent["working"],
            loading=spent["loading"],
            waiting=spent["waiting"],
        )

    def _keep(self, window: TimingWindow) -> None:
        """Windows are merged as the run grows, so that a few of them cover all of it evenly."""
        kept = self._windows
        if kept and self._parts_in_last < self._parts_per_window:
            kept[-1] = _merged(kept[-1], window)
            self._parts_in_last += 1
            return
        if len(kept) == MAX_WINDOWS:
            kept[:] = map(_merged, kept[::2], kept[1::2])
            self._parts_per_window *= 2
        kept.append(window)
        self._parts_in_last = 1

    def _write(self) -> None:
        if not self._windows:
            return
        slowest = sorted(self._lines.items(), key=lambda pair: -pair[1])[:MAX_LINES]
        timing = RankTiming(
            world=self._world,
            stack_samples=self._samples,
            on_device=_uses_accelerator(),
            windows=tuple(self._windows),
            lines=tuple(
                LineTime(doing=doing, frame=frame_at(site), seconds=seconds)
                for (doing, site), seconds in slowest
            ),
        )
        self._file.write([timing])


def _doing(activity: StackActivity) -> Doing:
    if activity.may_wait_for_ranks:
        return "waiting"
    return "loading" if activity.in_data_loader else "working"


def _merged(first: TimingWindow, second: TimingWindow) -> TimingWindow:
    sums = {name: value + getattr(second, name) for name, value in vars(first).items()}
    return TimingWindow(**sums)


def _uses_accelerator() -> bool:
    backends = (torch.cuda, getattr(torch, "xpu", None))
    started = any(getattr(backend, "is_initialized", bool)() for backend in backends)
    return started or "torch_xla" in sys.modules or "torch_npu" in sys.modules
