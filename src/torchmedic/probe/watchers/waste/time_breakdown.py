"""Adds up where the training thread's time goes, and keeps the facts about waste up to date."""

from __future__ import annotations

import os
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch

from ...core.fact_file import FactFile
from ...core.loaders import Loaders
from ...core.own_code import Site, frame_at
from ...core.scheduler import Backoff
from ...core.stack_sampler import CpuTimes, SamplingPause, StackSample
from ...core.watcher import Watcher
from ...introspect import stack_activity
from ...introspect.stack_activity import AWAITING_WORKERS, LOADING, RECORDING_STACKS, StackActivity
from ...schema.waste import WASTE_FACTS, AnomalyMode, DataWait, LoaderTiming, TrainingSpan, Waste
from .anomaly import AnomalySwitch, RecordedStacks
from .dataset_lines import slowest_lines
from .host_reads import HostReadCounter
from .hot_lines import HotLines
from .loading_overlap import LoadingOverlap
from .printing import PrintTimer
from .recompiles import RecompileLog
from .totals import Totals
from .worker_pools import WorkerPools

WRITE_INTERVALS = Backoff(0.5, growth=0.2, longest=60.0)
MIN_SHARE = 0.03  # less is not written down
FIRST_UNBIASED_SAMPLES = 40  # whatever they show
# Loading that takes this share of the time, and this long in a step, may come to matter.
NOTABLE_LOADING_SHARE, NOTABLE_LOADING_SECONDS = 0.1, 0.001
QUICK_STEP_SECONDS, QUICK_INTERVAL_FACTOR = 0.002, 6  # such steps can hide no slow loader
MAX_BUSY_INTERVAL_FACTOR = 3
MAX_SECONDS_SINCE_STEP = 1.0  # after more, the kernel's figures are not those of training


class TimeBreakdown:
    read_stack = staticmethod(stack_activity.classify)

    def __init__(self, watcher: Watcher, anomaly: AnomalySwitch, pools: WorkerPools) -> None:
        self.watcher, self._anomaly, self._pools = watcher, anomaly, pools
        progress = self._progress = watcher.session.progress
        self._loaders, self._pause = Loaders.current(), SamplingPause.current()
        totals = self._totals = Totals()
        self._printing, self._reads = PrintTimer(watcher, totals), HostReadCounter(watcher, totals)
        self._recompiles, self._overlap = RecompileLog(totals), LoadingOverlap(watcher, totals)
        self._recorded = RecordedStacks(watcher)
        self._files: dict[type, FactFile[Any]] = {kind: FactFile(kind) for kind in WASTE_FACTS}
        self._written: set[type] = set()
        self._cpu_times = CpuTimes()
        self._began = self._stepped_at = self._sampled_at = perf_counter()
        self._write_at = self._began + WRITE_INTERVALS.first
        self._first_step, self._first_event = progress.steps, progress.events
        self._steps = self._events = self._samples = 0
        self._first_cpu_times = self._cpu_times.read()
        self._running_share = self._queued_share = 0.0
        self._world = progress.world()
        self._is_profile = watcher.session.settings.mode == "profile"
        self._hot_lines = None if self._is_profile else HotLines(watcher, totals)
        # Ranks wait for each other, so whatever delays one of them delays all.
        self._first_unbiased = FIRST_UNBIASED_SAMPLES if self._world == 1 else 0
        self._wait_in_step = {LOADING: 0.0, AWAITING_WORKERS: 0.0}
        self._longest_wait = dict(self._wait_in_step)
        self.interval_factor = 1.0
        self.needs_unbiased = bool(self._first_unbiased) or self._is_profile

    def add_sample(self, activity: StackActivity, sample: StackSample) -> None:
        totals, kind, seconds = self._totals, activity.kind, sample.seconds
        self._samples, self._sampled_at = self._samples + 1, sample.now
        in_anomaly_mode = kind != stack_activity.COMPILING and torch.is_anomaly_enabled()
        if kind != stack_activity.MEASURING:
            totals.add("seconds", seconds)
            totals.add("samples", 1)
            if in_anomaly_mode:
                totals.add("anomaly mode", seconds)
        if kind == stack_activity.WORKING:
            if self._hot_lines:
                self._hot_lines.add(activity, seconds)
            if self._reads.on_device and activity.leaf:
                totals.add("leaf", seconds, activity.leaf)
        elif kind != RECORDING_STACKS or in_anomaly_mode:
            totals.add(kind, seconds, activity.loop_site)
        if kind in self._wait_in_step:
            self._wait_in_step[kind] += seconds
        if kind == LOADING:
            totals.add("dataset line", seconds, activity.dataset_line)
            totals.add("loader", seconds, self._loader_without_workers())
            totals.add("all loading", seconds)
        stepped = self._commit_if_stepped(sample.now)
        self._choose_sampling(closely=in_anomaly_mode or self._is_profile)
        if stepped and sample.now >= self._write_at:
            self._write()
            self._write_at = sample.now + WRITE_INTERVALS.gap(sample.now - self._began)

    def close(self) -> None:
        now = perf_counter()
        self._totals.add("seconds", now - self._sampled_at)
        if torch.is_anomaly_enabled():
            self._totals.add("anomaly mode", now - self._sampled_at)
        self._commit_if_stepped(now)
        self._write()
        if self._hot_lines:
            self._hot_lines.check()

    def _loader_without_workers(self) -> tuple[Site | None, bool] | None:
        running = (each for each in list(self._loaders.recent) if each.iterator and not each.ended)
        found = [(loader.built, loader.iterable) for loader in running if not loader.workers]
        return found[-1] if found else None

    def _commit_if_stepped(self, now: float) -> bool:
        steps = self._progress.steps - self._first_step
        if steps == self._steps:
            return False
        self._steps, self._events = steps, self._progress.events - self._first_event
        self._stepped_at = now
        self._totals.commit()
        for kind, seconds in self._wait_in_step.items():
            self._longest_wait[kind] = max(self._longest_wait[kind], seconds)
            self._wait_in_step[kind] = 0.0
        self._recompiles.catch_up()
        return True

    def _choose_sampling(self, closely: bool) -> None:
        seconds, loading = self._totals.of("seconds"), self._totals.of("all loading")
        unqueued = 1 - self._queued_share
        is_quick = seconds * unqueued < QUICK_STEP_SECONDS * self._steps and not closely
        loads_slowly = (
            loading > NOTABLE_LOADING_SHARE * seconds
            and loading * unqueued > NOTABLE_LOADING_SECONDS * self._steps
        )
        is_early = self._samples < self._first_unbiased
        self.needs_unbiased = closely or loads_slowly or (is_early and not is_quick)
        # On a busy machine the same work takes longer, and needs no more samples for that.
        slowdown = 1 / max(unqueued, 1 / MAX_BUSY_INTERVAL_FACTOR)
        self.interval_factor = QUICK_INTERVAL_FACTOR if is_quick else slowdown

    def _write(self) -> None:
        if not self._totals.of("seconds"):
            return
        span = self._span()
        longest_wait = self._longest_wait[AWAITING_WORKERS]
        waits, respawns = self._pools.facts(span, self._totals, longest_wait)
        waits = [] if self._overlap.hides_loading else [*waits, self._loading(span)]
        facts = [
            *_notable([*self._printing.facts(span), *waits]),
            *(respawns if self._is_profile else _notable(respawns)),
            *self._anomaly_mode(span),
            *self._reads.facts(span),
            *self._recompiles.facts(span),
        ]
        self._written.update(map(type, facts))
        for kind in self._written:
            self._files[kind].write(fact for fact in facts if type(fact) is kind)

    def _span(self) -> TrainingSpan:
        now, seconds = perf_counter(), self._totals.of("seconds")
        is_training = now - self._stepped_at < MAX_SECONDS_SINCE_STEP
        if is_training or not (self._running_share or self._queued_share):
            pairs = zip(self._cpu_times.read(), self._first_cpu_times, strict=True)
            shares = (max(late - early, 0) / (now - self._began) for late, early in pairs)
            self._running_share, self._queued_share = shares
        counted = max(self._steps - self._pause.steps, 0)
        return TrainingSpan(
            seconds=seconds,
            steps=counted,
            batches=max(self._steps, self._events - self._steps) * counted // max(self._steps, 1),
            stack_samples=int(self._totals.of("samples")),
            ran=self._running_share * seconds,
            queued=self._queued_share * seconds,
            cores=_cores_per_rank(),
            world=self._world,
            on_device=self._reads.on_device,
            cut_short=self._is_profile,
        )

    def _anomaly_mode(self, span: TrainingSpan) -> list[AnomalyMode]:
        if not (self._totals.of("anomaly mode") or self._anomaly.site):
            return []
        fact = AnomalyMode(
            span=span,
            seconds=max(self._totals.total(RECORDING_STACKS), self._recorded.least_seconds),
            on_seconds=self._totals.of("anomaly mode"),
            switched=frame_at(self._anomaly.responsible_line()),
            library=self._anomaly.library,
        )
        return [fact]

    def _loading(self, span: TrainingSpan) -> DataWait:
        totals = self._totals
        built, iterable = totals.top("loader") or (None, False)
        lines = slowest_lines([pair for pair in totals.ranked("dataset line") if pair[0]])
        return DataWait(
            span=span,
            seconds=totals.of("all loading"),
            longest=self._longest_wait[LOADING],
            loop=frame_at(totals.top(LOADING)),
            loaders=(LoaderTiming(built=frame_at(built), iterable=iterable, lines=lines),),
        )


def _notable(facts: Sequence[Waste]) -> list[Waste]:
    return [fact for fact in facts if fact.seconds >= MIN_SHARE * fact.span.seconds]


def _cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max((cores or 1) // (int(ranks) or 1 if ranks.isdecimal() else 1), 1)
