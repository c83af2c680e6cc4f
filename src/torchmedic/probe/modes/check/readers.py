"""Reads a dataset in this process or, where the loader has workers, in as many of our own.

Unlike torch's workers they send back only what they find, and one that dies is started again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any

import torch
from torch.utils.data._utils import signal_handling, worker

from ...core import crash_stacks
from ...core.session import current_session
from ...postmortem.guarded_child import ChildEnding, is_stuck, no_child_signals
from ...postmortem.stack import Stack, crash_frames
from ...schema.base import Frame
from ...schema.error_context import LoadFailure, ReloadResult
from .dataset_walk import BATCH, NO_ROW, REPORT_SECONDS, ROW, DatasetWalk
from .results import ScanResults, Update

STUCK_SECONDS = 30.0  # on one sample
MAX_DEATHS = 100
GRACE_SECONDS = 5.0  # after the budget, for a batch that is being read


def read_all(walk: DatasetWalk, loader: Any, results: ScanResults, deadline: float) -> None:
    def is_over() -> bool:
        return time.monotonic() > deadline or results.is_hopeless

    with no_child_signals():  # the job's own workers may be dying of what they prefetched
        if loader.num_workers:
            with contextlib.suppress(_CannotStart):
                return _in_workers(walk, loader, results, is_over)
        return _in_this_process(walk, results, is_over)


class _CannotStart(Exception):
    """No worker starts, as when Python is shutting down or the dataset cannot be pickled."""


class _Stuck(BaseException):
    """Interrupts a sample that takes too long, past any `except Exception` of the job's."""


class _SampleTimer:
    """Tells how long a reader has been at one sample."""

    def __init__(self, cursor: Any, results: ScanResults) -> None:
        self._cursor, self._results = cursor, results
        self._at, self._since = tuple(cursor), time.monotonic()

    def seconds_on_sample(self) -> float:
        if tuple(self._cursor) != self._at:
            self._at, self._since = tuple(self._cursor), time.monotonic()
        return time.monotonic() - self._since

    def is_stuck(self) -> bool:
        seconds, read = self.seconds_on_sample(), self._results.read
        usual = (self._results.seconds - seconds) / read if read else STUCK_SECONDS
        started = self._at[BATCH] >= 0 and self._at[ROW] != NO_ROW
        return started and seconds > STUCK_SECONDS and is_stuck(seconds, usual)


def _in_this_process(walk: DatasetWalk, results: ScanResults, is_over: Callable[[], bool]) -> None:
    cursor = [-1, NO_ROW]
    timer = _SampleTimer(cursor, results)

    def report(upcoming: int, read: int, updates: list[Update]) -> None:
        walk.start = upcoming
        results.apply(read, updates)

    def check_progress(*_: object) -> None:
        if timer.is_stuck() or (is_over() and timer.seconds_on_sample() > GRACE_SECONDS):
            raise _Stuck

    while True:
        try:
            with _every_second(check_progress):
                results.cut_short |= not walk.run(cursor, report, is_over)
            return
        except _Stuck as stuck:
            if not timer.is_stuck():
                results.cut_short = True
                return
            frames = Stack(stuck).records(with_values=False)
            _note_stuck(results, _leave_out(walk, *cursor), timer, frames)
            cursor[:] = -1, NO_ROW


@contextlib.contextmanager
def _every_second(check_progress: Callable[..., None]) -> Iterator[None]:
    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, check_progress)
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _leave_out(walk: DatasetWalk, batch: int, row: int) -> Any:
    """Has the walk skip this sample from here on, and returns its index."""
    walk.one_at_a_time.add(batch)
    walk.skipped.add((batch, row))
    if walk.order is None or row == NO_ROW:
        return None
    given = walk.order.batch(batch)[0]
    return given[row] if walk.batched else given


def _note_stuck(
    results: ScanResults, name: Any, timer: _SampleTimer, frames: tuple[Frame, ...] = ()
) -> None:
    reload = ReloadResult(result="hangs", seconds=round(timer.seconds_on_sample()))
    failure = LoadFailure(stage="sample", frames=frames, reloaded=reload)
    results.stuck.add(name)
    results.stuck.failure = results.stuck.failure or failure


class _WorkerReader:
    def __init__(self, walk: DatasetWalk, loader: Any, results: ScanResults) -> None:
        context = loader.multiprocessing_context or torch.multiprocessing
        self.walk = walk
        self.cursor = context.RawArray("q", [-1, NO_ROW])
        self.timer = _SampleTimer(self.cursor, results)
        self.pipe, theirs = context.Pipe(duplex=False)
        given = walk, loader.worker_init_fn, self.cursor, theirs, os.getpid()
        self.process = context.Process(target=_run_worker, args=given, daemon=True)
        try:
            self.process.start()
        except Exception as error:
            raise _CannotStart from error
        finally:
            theirs.close()

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _run_worker(walk: DatasetWalk, initialise: Any, cursor: Any, pipe: Any, parent: int) -> None:
    """Sets the process up as torch does for a worker."""
    signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]
    torch.set_num_threads(1)
    seed = (torch.initial_seed() + 1 + walk.reader) % 2**32
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    worker._worker_info = worker.WorkerInfo(
        id=walk.reader, num_workers=walk.readers, seed=seed, dataset=walk.dataset
    )
    if initialise:
        initialise(walk.reader)
    parents = parent, os.getppid()  # it stops once it is orphaned
    walk.run(cursor, lambda *message: pipe.send(message), lambda: os.getppid() not in parents)
    pipe.send(None)


def _in_workers(
    whole: DatasetWalk, loader: Any, results: ScanResults, is_over: Callable[[], bool]
) -> None:
    readers: list[_WorkerReader] = []
    try:
        for number in range(count := loader.num_workers):
            share = dataclasses.replace(whole, reader=number, readers=count, start=number)
            readers.append(_WorkerReader(share, loader, results))
        while readers and not is_over() and results.deaths < MAX_DEATHS:
            ready = wait([reader.pipe for reader in readers], REPORT_SECONDS)
            for reader in list(readers):
                ending = _receive(reader, results) if reader.pipe in ready else None
                if ending := ending or ("hangs" if reader.timer.is_stuck() else None):
                    readers.remove(reader)
                    reader.end()
                    if ending != "finishes" and _after_death(reader, ending, results):
                        readers.append(_WorkerReader(reader.walk, loader, results))
        results.cut_short |= bool(readers)
    finally:
        for reader in readers:
            reader.end()


def _receive(reader: _WorkerReader, results: ScanResults) -> ChildEnding | None:
    """Returns how it ended, if it has."""
    try:
        message = reader.pipe.recv()
    except (EOFError, OSError):
        reader.process.join(GRACE_SECONDS)
        return "dies"
    if message is None:
        return "finishes"
    reader.walk.start = message[0]
    results.apply(*message[1:])
    return None


def _after_death(reader: _WorkerReader, ending: ChildEnding, results: ScanResults) -> bool:
    """Returns whether to go on. A sample is to blame only if it kills a second reader too."""
    walk, (batch, row) = reader.walk, reader.cursor
    results.deaths += 1
    frames = crash_frames(pid := reader.process.pid)
    current_session().writer.remove(crash_stacks.CRASH, pid)  # or it would be taken for the job's
    can_go_on = walk.order is not None and batch >= 0
    if ending == "hangs":
        _note_stuck(results, _leave_out(walk, batch, row), reader.timer)
    elif can_go_on and batch not in walk.one_at_a_time:
        walk.one_at_a_time.add(batch)
    elif batch >= 0:
        results.fatal.add(_leave_out(walk, batch, row))
        results.fatal.failure = results.fatal.failure or LoadFailure(
            stage="sample",
            worker=walk.reader,
            worker_died=True,
            exit_status=reader.process.exitcode,
            frames=frames,
        )
    results.broke_off |= not can_go_on
    return can_go_on
