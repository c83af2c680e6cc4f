"""Notes, from samples of its stack, whether this rank works or waits for the others."""

from __future__ import annotations

import itertools
import statistics
import sys
from collections import defaultdict, deque
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

import torch

from ...core.own_code import Site, frame_at, site_of
from ...core.session import current_session
from ...core.sheet import Sheet
from ...core.stack_sampler import CpuTimes, StackSample
from ...core.watcher import Watcher

STRETCH_STEPS, STRETCH_SECONDS = 8, 0.25
MAX_STRETCHES, MAX_LINES = 32, 12
PAUSE = 3  # a step with this many times the usual work or batches has saved, logged or evaluated
WRITE_SHARE, LONGEST_WRITE_INTERVAL = 0.1, 60.0  # of the time so far
WORKING, LOADING, WAITING = "working", "loading", "waiting"
_LOADER = "torch.utils.data.dataloader"
_WAITS_IN = ("torch.distributed.", "torch.nn.parallel.distributed", "torch.autograd.graph")


class Step(NamedTuple):
    events: int  # before it
    seconds: defaultdict[tuple[str, Site | None], float]

    def spent(self, activity: str) -> float:
        return sum(seconds for (doing, _), seconds in self.seconds.items() if doing == activity)


class Pacer:
    sharp, patience = False, 1.0

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._schedule = CpuTimes()
        self._sheet = Sheet("paces")
        self._world = current_session().progress.world()
        self._steps: dict[int, Step] = {}
        self._start: tuple[int, float, float] | None = None  # step, time and time in the queue
        self._stretches: list[dict[str, float]] = []
        self._lines: dict[tuple[str, Site | None], float] = {}
        self._batches: deque[int] = deque(maxlen=64)  # of the latest steps
        self._looks = 0
        self._merged = 1  # how many stretches make one
        self._began = self._write_at = perf_counter()

    def read(self, frame: FrameType | None) -> tuple[str, Site | None]:
        return _doing(frame)

    def note(self, doing: tuple[str, Site | None], look: StackSample) -> None:
        step, now = current_session().progress.steps, look.now
        self._looks += 1
        if step not in self._steps:
            start = self._start = self._start or (step, now, self._queued())
            if step - start[0] >= STRETCH_STEPS and now - start[1] >= STRETCH_SECONDS:
                self._close(start, step, now, look.interval)
            self._steps[step] = Step(current_session().progress.events, defaultdict(float))
        self._steps[step].seconds[doing] += look.seconds

    def close(self) -> None:
        self._write()

    def _queued(self) -> float:
        return self._schedule.read()[1]

    def _close(self, start: tuple[int, float, float], step: int, now: float, gap: float) -> None:
        seen, self._steps = self._steps, {}
        self._start = step, now, self._queued()
        steps = step - start[0]
        unseen = [0.0] * min(steps - len(seen), len(seen) + 1)
        usual = statistics.median([*unseen, *(each.spent(WORKING) for each in seen.values())])
        stretch = {"steps": steps, "seconds": now - start[1], "queued": self._start[2] - start[2]}
        stretch.update({WORKING: 0, LOADING: 0, WAITING: 0, "parts": 1})
        ends = [
            *((number, each.events) for number, each in seen.items()),
            (step, current_session().progress.events),
        ]
        batches = [(b[1] - a[1]) // (b[0] - a[0]) for a, b in itertools.pairwise(ends)]
        self._batches.extend(batches)
        most_batches = PAUSE * statistics.median(self._batches or [0])
        for each, taken in zip(seen.values(), batches, strict=True):
            paused = each.spent(WORKING) > PAUSE * (usual + gap)
            for (doing, site), seconds in each.seconds.items():
                if doing == WAITING or not (taken > most_batches or (paused and doing == WORKING)):
                    stretch[doing] += seconds
                    self._lines[doing, site] = self._lines.get((doing, site), 0) + seconds
        self._keep(stretch)
        if now >= self._write_at:
            self._write()
            self._write_at = now + min((now - self._began) * WRITE_SHARE, LONGEST_WRITE_INTERVAL)

    def _keep(self, stretch: dict[str, float]) -> None:
        """The stretches grow with the run, so that a few of them cover all of it evenly."""
        kept = self._stretches
        if kept and kept[-1]["parts"] < self._merged:
            stretch = _joined(kept.pop(), stretch)
        elif len(kept) == MAX_STRETCHES:
            kept[:] = map(_joined, kept[::2], kept[1::2])
            self._merged *= 2
        kept.append(stretch)

    def _write(self) -> None:
        if not self._stretches:
            return
        longest = sorted(self._lines.items(), key=lambda pair: -pair[1])[:MAX_LINES]
        record: dict[str, Any] = {
            "world": self._world,
            "looks": self._looks,
            "on_device": torch.cuda.is_initialized() or _has_other_device(),
            "stretches": self._stretches,
            "lines": [
                {"doing": doing, "frame": frame_at(site), "seconds": seconds}
                for (doing, site), seconds in longest
            ],
        }
        self._sheet.write([record])


def _joined(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {name: first[name] + second[name] for name in first}


def _has_other_device() -> bool:
    started = getattr(getattr(torch, "xpu", None), "is_initialized", bool)
    return bool(started()) or "torch_xla" in sys.modules or "torch_npu" in sys.modules


def _doing(frame: FrameType | None) -> tuple[str, Site | None]:
    """A backward pass counts as waiting: that is where DDP waits for the slowest rank."""
    site = site_of(frame)
    if frame and str(frame.f_globals.get("__name__")).startswith(_WAITS_IN):
        return WAITING, site
    while frame:
        if frame.f_globals.get("__name__") == _LOADER:
            return LOADING, site
        frame = frame.f_back
    return WORKING, site
