"""Adds up where the training thread's time goes, and keeps the sheets of waste up to date."""

from __future__ import annotations

import os
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from ... import TRIAL
from ...core import stack_sampler
from ...core.loaders import Loaders
from ...core.own_code import frame_at
from ...core.session import current_session
from ...core.sheet import Sheet
from ...core.watcher import Watcher
from . import stack
from .anomaly import Switch
from .compiles import Compiles
from .crews import Crews
from .overlap import Overlap
from .printing import Printing
from .reads import Reads
from .tally import Tally

FIRST_WRITE, WRITE_SHARE, LONGEST_WRITE_INTERVAL = 0.5, 0.2, 60.0
MIN_SHARE = 0.03  # less is not written down
SHARP_LOOKS = 40  # at first, whatever they show
SHARP_SHARE, SHARP_STEP_SECONDS = 0.1, 0.001  # loading that may come to matter
QUICK_STEP_SECONDS, QUICK_PATIENCE = 0.002, 6  # such steps can hide no slow loader
BUSY_PATIENCE = 3
SHORT_TAIL = 1.0  # seconds after the last step that do not falsify the kernel's figures

Facts = list[dict[str, Any]]


class Ledger:
    def __init__(self, watcher: Watcher, switch: Switch, crews: Crews) -> None:
        self.watcher, self._switch, self._crews = watcher, switch, crews
        self._tally = tally = Tally()
        self._printing, self._reads = Printing(watcher, tally), Reads(watcher, tally)
        self._compiles, self._overlap = Compiles(tally), Overlap(watcher, tally)
        self._sheets: dict[str, Sheet] = {}
        self._schedule = stack_sampler.CpuTimes()
        self._began = self._stepped_at = self._looked_at = perf_counter()
        self._write_at = self._began + FIRST_WRITE
        self._first = self._latest = (
            current_session().progress.steps,
            current_session().progress.events,
        )
        self._first_schedule = self._schedule.read()
        self._scheduled = [0.0, 0.0]  # the shares of the time on a core, and in the queue
        self._world = current_session().progress.world()
        self._cut_short = _is_profile()
        # Ranks keep step, so whatever delays one of them delays all.
        self._sharp_looks = SHARP_LOOKS if self._world == 1 else 0
        self._looks = 0
        self._waited = {stack.LOADING: 0.0, stack.AWAITING: 0.0}  # since the latest step
        self._longest = dict(self._waited)
        self.patience = 1.0
        self.sharp = bool(self._sharp_looks) or self._cut_short

    def read(self, frame: FrameType | None) -> stack.Reading:
        return stack.read(frame)

    def note(self, reading: stack.Reading, look: stack_sampler.StackSample) -> None:
        tally, doing, seconds = self._tally, reading.doing, look.seconds
        self._looks, self._looked_at = self._looks + 1, look.now
        anomalous = doing != stack.COMPILING and torch.is_anomaly_enabled()
        if doing != stack.MEASURING:
            tally.add("seconds", seconds)
            tally.add("looks", 1)
            if anomalous:
                tally.add("anomalous", seconds)
        if doing == stack.WORKING:
            if self._reads.on_device and reading.leaf:
                tally.add("leaf", seconds, reading.leaf)
        elif doing != stack.RECORDING or anomalous:
            tally.add(doing, seconds, reading.site)
        if doing in self._waited:
            self._waited[doing] += seconds
        if doing == stack.LOADING:
            tally.add("inside", seconds, reading.inside)
            tally.add("loader", seconds, _loader_at_work())
            tally.add("loaded", seconds)
        stepped = self._commit(look.now)
        self._choose_pace(closely=anomalous or self._cut_short)
        if stepped and look.now >= self._write_at:
            self._write()
            interval = max((look.now - self._began) * WRITE_SHARE, FIRST_WRITE)
            self._write_at = look.now + min(interval, LONGEST_WRITE_INTERVAL)

    def close(self) -> None:
        now = perf_counter()
        self._tally.add("seconds", now - self._looked_at)
        if torch.is_anomaly_enabled():
            self._tally.add("anomalous", now - self._looked_at)
        self._commit(now)
        self._write()

    def _commit(self, now: float) -> bool:
        if current_session().progress.steps == self._latest[0]:
            return False
        self._latest, self._stepped_at = (
            (current_session().progress.steps, current_session().progress.events),
            now,
        )
        self._tally.commit()
        for doing, seconds in self._waited.items():
            self._longest[doing], self._waited[doing] = max(self._longest[doing], seconds), 0.0
        self._compiles.catch_up()
        return True

    def _choose_pace(self, closely: bool) -> None:
        steps, seconds = self._latest[0] - self._first[0], self._tally.of("seconds")
        loaded, unqueued = self._tally.of("loaded"), 1 - self._scheduled[1]
        quick = seconds * unqueued < QUICK_STEP_SECONDS * steps and not closely
        loads = loaded > SHARP_SHARE * seconds and loaded * unqueued > SHARP_STEP_SECONDS * steps
        self.sharp = closely or loads or (self._looks < self._sharp_looks and not quick)
        # On a busy machine the same work takes longer, and needs no more looks for that.
        self.patience = QUICK_PATIENCE if quick else 1 / max(unqueued, 1 / BUSY_PATIENCE)

    def _write(self) -> None:
        tally = self._tally
        if not tally.of("seconds"):
            return
        least = MIN_SHARE * tally.of("seconds")
        awaited, respawns = self._crews.facts(tally)
        waits = [{**fact, "longest": self._longest[stack.AWAITING]} for fact in awaited]
        waits.append({**self._loading(), "longest": self._longest[stack.LOADING]})
        if self._overlap.hides_loading:
            waits = []
        sheets = {
            "anomaly": self._anomaly(),
            "printing": [fact for fact in self._printing.facts() if fact["seconds"] >= least],
            "syncs": self._reads.facts(),
            "waits": [fact for fact in waits if fact["seconds"] >= least],
            "respawns": [fact for fact in respawns if fact["seconds"] >= least or self._cut_short],
            "recompiles": self._compiles.facts(),
        }
        span = self._span()
        wanted = [kind for kind, facts in sheets.items() if facts or kind in self._sheets]
        for kind in wanted:
            sheet = self._sheets[kind] = self._sheets.get(kind) or Sheet(kind)
            sheet.write([{**fact, "span": span} for fact in sheets[kind]])

    def _span(self) -> dict[str, Any]:
        now, seconds = perf_counter(), self._tally.of("seconds")
        if now - self._stepped_at < SHORT_TAIL or not any(self._scheduled):
            pairs = zip(self._schedule.read(), self._first_schedule, strict=True)
            self._scheduled = [max(late - early, 0) / (now - self._began) for late, early in pairs]
        steps, events = (
            late - early for late, early in zip(self._latest, self._first, strict=True)
        )
        seen = max(steps - stack_sampler.SamplingPause.current().steps, 0)
        return {
            "seconds": seconds,
            "steps": seen,
            "batches": max(steps, events - steps) * seen // max(steps, 1),
            "looks": int(self._tally.of("looks")),
            "ran": self._scheduled[0] * seconds,
            "queued": self._scheduled[1] * seconds,
            "cores": _cores(),
            "world": self._world,
            "on_device": self._reads.on_device,
            "cut_short": self._cut_short,
        }

    def _anomaly(self) -> Facts:
        on = self._tally.of("anomalous")
        spent = {"seconds": self._tally.total(stack.RECORDING), "on_seconds": on}
        return [{**spent, **self._switch.describe()}] if on or self._switch.site else []

    def _loading(self) -> dict[str, Any]:
        tally = self._tally
        built, iterable = tally.top("loader") or (None, False)
        lines = stack.dearest_lines([pair for pair in tally.ranked("inside") if pair[0]])
        loader = {"built": frame_at(built), "iterable": iterable, "lines": lines}
        loop = frame_at(tally.top(stack.LOADING))
        return {"seconds": tally.of("loaded"), "loop": loop, "loaders": [loader]}


def _is_profile() -> bool:
    if not os.environ.get(TRIAL):
        return False

    return bool(current_session().settings.plan["kind"] == "profile")


def _loader_at_work() -> tuple[object, bool] | None:
    feeds = (
        feed for feed in list(Loaders.current().recent)[::-1] if feed.iterator and not feed.ended
    )
    return next(((feed.built, feed.iterable) for feed in feeds if not feed.workers), None)


def _cores() -> int:
    """This rank's part of them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max((cores or 1) // (int(ranks) or 1 if ranks.isdecimal() else 1), 1)
