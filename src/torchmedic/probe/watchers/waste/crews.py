"""Follows each start of a loader's workers, and gathers what their first worker reports."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections import Counter
from typing import Any

from ... import TRIAL
from ...core import stack_sampler
from ...core.loaders import Loaders
from ...core.own_code import Site, frame_at
from ...core.session import current_session
from . import stack
from .tally import Tally
from .worker import WORK, report_of

MAX_LOADERS = 16
_METHODS = ("forkserver", "spawn", "fork")


class _Start:
    """One set of workers."""

    def __init__(self, iterator: Any, began: float, queued: float, first: bool) -> None:
        self.began, self.queued, self.first = began, queued, first
        self.launched = time.time()
        self.pid: int = iterator._workers[0].pid
        self.gone: list[object] = []
        # Never called: the sampling thread must not become the iterator's last owner.
        self._watch = weakref.ref(iterator, self.gone.append)

    def sums(self) -> Counter[Any]:
        report = report_of(self.pid) or {}
        seconds = max(self.launched, report.get("ready", 0.0)) - self.began
        quiet = max(seconds - self.queued - report.get("start_queued", 0.0), 0.0)
        which = "first" if self.first else "again"
        sums = Counter({which: seconds, f"{which} quiet": quiet, **report.get("work", {})})
        for (line, entry, callee), spent in report.get("lines", ()):
            sums[stack.Inside(line and Site(*line), entry and Site(*entry), callee)] += spent
        return sums


class _Crew:
    """The loaders that one line built for one kind of dataset, with the same workers."""

    def __init__(self, loader: Any, built: Site | None, iterable: bool) -> None:
        self.built, self.iterable = built, iterable
        self.workers: int = loader.num_workers
        self.persistent = bool(loader.persistent_workers)
        self.method = ""
        self.epoch_batches: int | None = None
        self.starts = self.loaders = 0
        self.seen: list[weakref.ref[Any]] = []
        self.live: list[_Start] = []
        self.past: Counter[Any] = Counter()
        if os.environ.get(TRIAL) and not iterable:  # a trial may end within the first epoch
            with contextlib.suppress(Exception):
                self.epoch_batches = len(loader)

    def is_new(self, loader: Any) -> bool:
        """A helper that builds a loader for each split restarts nothing. One in a loop does."""
        alive = [each for each in self.seen if each() is not None]
        new = not any(each() is loader for each in alive)
        replaces = len(alive) < len(self.seen)
        self.loaders += new
        self.seen = [*alive, weakref.ref(loader)] if new else self.seen
        return new and not replaces and self.starts < MAX_LOADERS

    def put_away(self) -> None:
        for start in [start for start in self.live if start.gone]:
            self.live.remove(start)
            self.past.update(start.sums())
            current_session().writer.remove(WORK, start.pid)

    def sums(self) -> Counter[Any]:
        sums = self.past.copy()
        for start in self.live:
            sums.update(start.sums())
        return sums


class Crews:
    def __init__(self) -> None:
        self._crews: dict[tuple[Site | None, str], _Crew] = {}
        self._starting: tuple[int, float, float] | None = None
        self._lock = threading.RLock()

    def starting(self, iterator: Any) -> None:
        self._starting = id(iterator), time.time(), stack_sampler.CpuTimes().read()[1]

    def started(self, iterator: Any, loader: Any) -> None:
        starting, self._starting = self._starting, None
        if starting is None or starting[0] != id(iterator):  # persistent workers go on
            return
        queued = stack_sampler.CpuTimes().read()[1] - starting[2]
        feed = Loaders.current().state_of(iterator)
        process = type(iterator._workers[0]).__name__.lower()
        kind = f"{type(loader.dataset).__name__} by {loader.num_workers} {process}"
        key = feed.built if feed else None, kind
        with self._lock:
            if key not in self._crews and len(self._crews) >= MAX_LOADERS:
                key = next(reversed(self._crews))
            if key not in self._crews:
                self._crews[key] = _Crew(loader, key[0], bool(iterator._dataset_kind))
            crew = self._crews[key]
            crew.method = next((method for method in _METHODS if method in process), "")
            crew.put_away()
            crew.live.append(_Start(iterator, starting[1], queued, crew.is_new(loader)))
            crew.starts += 1

    def facts(self, tally: Tally) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The wait for workers, and their restarts. Neither exceeds what the samples saw."""
        with self._lock:
            crews = [(crew, crew.sums()) for crew in self._crews.values()]
        if not crews:
            return [], []
        awaited = tally.total(stack.AWAITING)
        again = sum(sums["again"] for _, sums in crews)
        later = sum(sums["first"] for _, sums in crews[1:])  # such as the validation loader's
        wait = {
            "seconds": max(awaited - again - later, 0.0),
            "loop": frame_at(tally.top(stack.AWAITING)),
            "loaders": [
                _loader(crew, sums) for crew, sums in sorted(crews, key=lambda c: -c[1]["seconds"])
            ],
        }
        return [wait], [_respawns(crews, tally)]


def _loader(crew: _Crew, sums: Counter[Any]) -> dict[str, Any]:
    samples = [(key, float(spent)) for key, spent in sums.items() if isinstance(key, stack.Inside)]
    return {
        "built": frame_at(crew.built),
        "workers": crew.workers,
        "iterable": crew.iterable,
        "lines": stack.dearest_lines(samples),
        **{name: sums[name] for name in ("batches", "seconds", "ran", "queued")},
    }


def _respawns(crews: list[tuple[_Crew, Counter[Any]]], tally: Tally) -> dict[str, Any]:
    crews = sorted(crews, key=lambda each: -each[1]["again"])
    crew, dearest = crews[0]
    again, quiet = (sum(sums[name] for _, sums in crews) for name in ("again", "again quiet"))
    seconds = min(again, tally.total(stack.AWAITING)) + tally.total(stack.ENDING) if again else 0.0
    return {
        "seconds": seconds,
        "quiet_seconds": seconds * quiet / again if again else 0.0,
        "built": frame_at(crew.built),
        "loop": frame_at(tally.top(stack.AWAITING)),
        "workers": crew.workers,
        "method": crew.method,
        "starts": crew.starts,
        "rebuilt": crew.loaders == crew.starts and bool(dearest["again"]),
        "persistent": crew.persistent,
        "first_seconds": dearest["first quiet"],
        "epoch_batches": crew.epoch_batches,
        "other_loaders": [
            frame_at(other.built) for other, sums in crews[1:] if other.built and sums["again"]
        ],
    }
