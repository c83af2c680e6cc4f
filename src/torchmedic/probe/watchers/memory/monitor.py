"""Decides when to read the memory in use and when to scan the variables, and writes both down.

A reading takes microseconds and a scan milliseconds, so scans come ever more rarely, unless the
readings rise.
"""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING

import torch

from ...core.backward_passes import BackwardPasses
from ...core.fact_file import FactFile
from ...core.probe_frames import calling_frame
from ...core.scheduler import Backoff
from ...core.watcher import Watcher
from ...schema.base import Origin
from ...schema.memory import HOST, GrowingVariable, MemoryBreakdown, MemoryUse
from . import usage

if TYPE_CHECKING:
    from .growth_tracker import GrowthTracker

FIRST_SCAN_STEP, SCAN_STEPS = 8, Backoff(0, growth=0.5)
UNBUDGETED_STEPS = 160  # so that a busy machine does not change the findings for a short job
POLL_STEPS = Backoff(1, growth=0.25)
POLL_SECONDS = 2.0  # a kill leaves figures that are no older than this, or than one step
RISE_BYTES, RISE_SHARE = 48 << 20, 0.1  # a rise of both brings a scan forward
LARGE_BYTES = 768 << 20  # a smaller process that does not grow is not worth a breakdown
QUICK_SCAN, THOROUGH_SCAN, FAILURE_SCAN = 1_200, 30_000, 300_000  # objects in one scan
ALARMING_BYTES = 256 << 20
HISTORY_STEPS, MAX_HISTORY = Backoff(0, growth=0.2), 24


class MemoryMonitor:
    def __init__(self, watcher: Watcher) -> None:
        self._writer, self._progress = watcher.session.writer, watcher.session.progress
        self._passes = BackwardPasses.current()
        self._use_file, self._growth_file = FactFile(MemoryUse), FactFile(GrowingVariable)
        self._budget = watcher.budget("scan", free_seconds=0.05, share=0.0005)
        self._tracker: GrowthTracker | None = None
        self._growing: list[GrowingVariable] = []
        self._breakdowns: dict[str, MemoryBreakdown] = {}
        self._history: dict[str, list[tuple[int, int]]] = {}
        self._baseline: dict[str, int] = {}  # the readings at the last thorough scan
        self._next_scan = FIRST_SCAN_STEP
        self._last_poll = (0, self._progress.seconds())
        self._written_at = 0.0
        self._has_notified = False
        watcher.at_end(self._write_final)

    def poll(self) -> int:
        """Returns the number of steps until the next poll."""
        started, step, used = perf_counter(), self._progress.steps, usage.in_use()
        for device, breakdown in self._breakdowns.items():
            if breakdown.at_failure:  # the job has gone on
                self._breakdowns[device] = replace(breakdown, at_failure=False)
        if not self._baseline:
            self._baseline = {device: size * (size < LARGE_BYTES) for device, size in used.items()}
        rose = any(_has_risen(self._baseline.get(device, 0), size) for device, size in used.items())
        affordable = step <= UNBUDGETED_STEPS or self._budget.is_due()
        if rose or (step >= self._next_scan and affordable):
            self._scan(_outwards_from(calling_frame()), THOROUGH_SCAN if rose else QUICK_SCAN)
            for device, size in used.items() if rose else ():
                self._baseline[device] = max(size, self._baseline.get(device, 0))
            self._next_scan = max(step + int(SCAN_STEPS.gap(step)), FIRST_SCAN_STEP)
            self._budget.spend(started)
        if rose or started > self._written_at + POLL_SECONDS:
            self._write_use(used)
        now = self._progress.seconds()
        (earlier, then), self._last_poll = self._last_poll, (step, now)
        in_time = (step - earlier) * POLL_SECONDS / max(now - then, 1e-9)
        until_scan = self._next_scan - step if self._next_scan > step else step
        return max(1, int(min(POLL_STEPS.gap(step), in_time, until_scan)))

    def examine(self, error: BaseException) -> None:
        """The frames of an out-of-memory error still hold what the job held."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        callers = _outwards_from(frames[0].f_back if frames else None)
        used = usage.in_use()
        self._scan([*reversed(frames), *callers], FAILURE_SCAN)
        self._write_use(used)

    def _write_final(self) -> None:
        if self._growing:
            with contextlib.suppress(MemoryError):
                self._growth_file.write(replace(fact, final=True) for fact in self._growing)

    def _scan(self, frames: Iterable[FrameType], max_objects: int) -> None:
        from . import growth_facts
        from .growth_tracker import GrowthTracker, ScanTime
        from .variable_scan import VariableScan

        self._tracker = self._tracker or GrowthTracker()
        step, epochs = self._progress.steps, self._passes.epochs
        is_thorough, at_failure = max_objects > QUICK_SCAN, max_objects == FAILURE_SCAN
        with torch._C.DisableTorchFunction():
            scan = VariableScan(frames, max_objects)
            now = ScanTime(step, self._progress.seconds(), epochs[0].ordinal if epochs else None)
            self._tracker.update(scan, now, is_thorough)
            if is_thorough:
                from . import breakdown

                self._breakdowns = breakdown.by_device(scan, max_objects, step, at_failure)
        growing = growth_facts.facts(self._tracker, scan.files)
        if growing or self._growing:
            self._growing = growing
            self._write_use(usage.in_use())
            self._growth_file.write(growing)
        is_urgent = any(fact.bytes > ALARMING_BYTES and fact.step_nodes for fact in growing)
        if is_urgent and not (self._has_notified or at_failure):
            self._has_notified = True
            self._writer.notify_supervisor()

    def _write_use(self, used: dict[str, int]) -> None:
        self._written_at = perf_counter()
        devices = {**dict.fromkeys(self._breakdowns, 0), **used}
        self._use_file.write([self._use_of(device, size) for device, size in devices.items()])

    def _use_of(self, device: str, used: int) -> MemoryUse:
        step, history = self._progress.steps, self._history.setdefault(device, [])
        if len(history) > 1 and not HISTORY_STEPS.is_due(history[-2][0], history[-1][0]):
            history.pop()
        history.append((step, used))
        limit = usage.nearest_limit(device, used) if used else None
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        if limit and limit.kind in ("ram", "cgroup") and ranks.isdecimal():
            limit = replace(limit, sharers=int(ranks))
        pids = (pid for epoch in self._passes.epochs for pid in epoch.loader.pids)
        return MemoryUse(
            origin=Origin(step=step),
            device=device,
            used=used,
            history=tuple(history[-MAX_HISTORY:]),
            room=limit,
            workers=tuple(filter(None, map(usage.resident, pids))) if device == HOST else (),
            breakdown=self._breakdowns.get(device),
        )


def _outwards_from(frame: FrameType | None) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def _has_risen(before: int, now: int) -> bool:
    return now - before > max(RISE_BYTES, RISE_SHARE * before)
