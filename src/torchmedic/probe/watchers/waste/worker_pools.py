"""Follows each start of a loader's workers, and gathers what their first worker reports."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import Counter
from typing import Any

from ...core.loaders import Loaders
from ...core.own_code import Site, frame_at
from ...core.session import Session
from ...core.stack_sampler import CpuTimes
from ...core.writer import Writer
from ...introspect.stack_activity import AWAITING_WORKERS, STOPPING_WORKERS, DatasetLine
from ...schema.waste import DataWait, LoaderTiming, Respawns, TrainingSpan
from .dataset_lines import slowest_lines
from .totals import Totals
from .worker_timing import REPORT_FILE, read_report

MAX_LOADERS = 16
_START_METHODS = ("forkserver", "spawn", "fork")

# The first worker's `work` and lines, and the seconds of each "first start" and "restart".
Sums = Counter[Any]


class _PoolStart:
    """One start of a loader's workers."""

    def __init__(self, iterator: Any, began: float, queued: float, is_first: bool) -> None:
        self._began, self._queued, self._launched = began, queued, time.time()
        self._kind = "first start" if is_first else "restart"
        self.pid: int = iterator._workers[0].pid
        self.freed: list[object] = []
        # Never called: the sampling thread must not become the iterator's last owner.
        self._iterator = weakref.ref(iterator, self.freed.append)

    def sums(self, writer: Writer) -> Sums:
        report = read_report(writer, self.pid)
        seconds = max(self._launched, report.ready) - self._began
        unqueued = max(seconds - self._queued - report.start_queued, 0.0)
        sums: Sums = Counter()
        sums.update({self._kind: seconds, f"{self._kind} unqueued": unqueued, **report.work})
        for (line, entry, callee), spent in report.lines:
            sums.update({DatasetLine(line and Site(*line), entry and Site(*entry), callee): spent})
        return sums


class _Pool:
    """The loaders that one line built for one kind of dataset, with the same workers."""

    def __init__(self, session: Session, loader: Any, built: Site | None, iterable: bool) -> None:
        self._writer = session.writer
        self.built, self.iterable = built, iterable
        self.workers: int = loader.num_workers
        self.persistent = bool(loader.persistent_workers)
        self.start_method = ""
        self.epoch_batches: int | None = None
        self.starts = self.loader_count = 0
        self._loaders: list[weakref.ref[Any]] = []
        self._running: list[_PoolStart] = []
        self._ended: Sums = Counter()
        if session.settings.is_trial and not iterable:  # a trial may end within the first epoch
            with contextlib.suppress(Exception):
                self.epoch_batches = len(loader)

    def add_start(self, iterator: Any, loader: Any, began: float, queued: float) -> None:
        for start in [start for start in self._running if start.freed]:
            self._running.remove(start)
            self._ended.update(start.sums(self._writer))
            self._writer.remove(REPORT_FILE, start.pid)
        self._running.append(_PoolStart(iterator, began, queued, self._is_first_start(loader)))
        self.starts += 1

    def _is_first_start(self, loader: Any) -> bool:
        """A helper that builds a loader for each split restarts nothing. One in a loop does."""
        alive = [each for each in self._loaders if each() is not None]
        is_new = not any(each() is loader for each in alive)
        replaces_another = len(alive) < len(self._loaders)
        if is_new:
            self.loader_count += 1
            self._loaders = [*alive, weakref.ref(loader)]
        return is_new and not replaces_another and self.starts < MAX_LOADERS

    def sums(self) -> Sums:
        sums = self._ended.copy()
        for start in self._running:
            sums.update(start.sums(self._writer))
        return sums


class WorkerPools:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._pools: dict[tuple[Site | None, str], _Pool] = {}
        self._starting: tuple[int, float, float] | None = None
        self._lock = threading.RLock()

    def starting(self, iterator: Any) -> None:
        self._starting = id(iterator), time.time(), CpuTimes().queued()

    def started(self, iterator: Any, loader: Any) -> None:
        starting, self._starting = self._starting, None
        if starting is None or starting[0] != id(iterator):  # persistent workers go on
            return
        queued = CpuTimes().queued() - starting[2]
        state = Loaders.current().state_of(iterator)
        process = type(iterator._workers[0]).__name__.lower()
        kind = f"{type(loader.dataset).__name__} by {loader.num_workers} {process}"
        key = state.built if state else None, kind
        with self._lock:
            if key not in self._pools and len(self._pools) >= MAX_LOADERS:
                key = next(reversed(self._pools))
            if key not in self._pools:
                iterable = bool(iterator._dataset_kind)
                self._pools[key] = _Pool(self._session, loader, key[0], iterable)
            pool = self._pools[key]
            pool.start_method = next((each for each in _START_METHODS if each in process), "")
            pool.add_start(iterator, loader, starting[1], queued)

    def facts(
        self, span: TrainingSpan, totals: Totals, longest_wait: float
    ) -> tuple[list[DataWait], list[Respawns]]:
        """The wait for workers, and their restarts. Neither exceeds what the samples saw."""
        with self._lock:
            pools = [(pool, pool.sums()) for pool in self._pools.values()]
        if not pools:
            return [], []
        starting = sum(sums["restart"] for _, sums in pools)
        starting += sum(sums["first start"] for _, sums in pools[1:])  # a validation loader's
        slowest_first = sorted(pools, key=lambda pair: -pair[1]["seconds"])
        wait = DataWait(
            span=span,
            seconds=max(totals.total(AWAITING_WORKERS) - starting, 0.0),
            longest=longest_wait,
            loop=frame_at(totals.top(AWAITING_WORKERS)),
            loaders=tuple(_loader_timing(pool, sums) for pool, sums in slowest_first),
        )
        return [wait], [_respawns(span, pools, totals)]


def _loader_timing(pool: _Pool, sums: Sums) -> LoaderTiming:
    samples = [(key, float(spent)) for key, spent in sums.items() if isinstance(key, DatasetLine)]
    return LoaderTiming(
        built=frame_at(pool.built),
        workers=pool.workers,
        iterable=pool.iterable,
        lines=slowest_lines(samples),
        batches=sums["batches"],
        seconds=sums["seconds"],
        ran=sums["ran"],
        queued=sums["queued"],
    )


def _respawns(span: TrainingSpan, pools: list[tuple[_Pool, Sums]], totals: Totals) -> Respawns:
    (pool, slowest), *others = sorted(pools, key=lambda pair: -pair[1]["restart"])
    restarting = sum(sums["restart"] for _, sums in pools)
    unqueued = sum(sums["restart unqueued"] for _, sums in pools)
    seconds = min(restarting, totals.total(AWAITING_WORKERS)) + totals.total(STOPPING_WORKERS)
    other_loaders = (frame_at(other.built) for other, sums in others if sums["restart"])
    return Respawns(
        span=span,
        seconds=seconds if restarting else 0.0,
        quiet_seconds=seconds * unqueued / restarting if restarting else 0.0,
        built=frame_at(pool.built),
        loop=frame_at(totals.top(AWAITING_WORKERS)),
        workers=pool.workers,
        method=pool.start_method,
        starts=pool.starts,
        rebuilt=pool.loader_count == pool.starts and bool(slowest["restart"]),
        persistent=pool.persistent,
        first_seconds=slowest["first start unqueued"],
        epoch_batches=pool.epoch_batches,
        other_loaders=tuple(filter(None, other_loaders)),
    )
