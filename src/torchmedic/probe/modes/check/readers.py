"""Runs the walks: in this process or, where the loader has workers, in as many of our own.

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
from ...postmortem.guarded_child import no_child_signals
from ...postmortem.stack import dumped_frames
from .ledger import Ledger
from .reading import BATCH, NO_ROW, REPORT_SECONDS, ROW, Walk

STUCK_SECONDS = 30.0  # on one sample
SLOWER_THAN_OTHERS = 50  # times; less is a slow dataset
MAX_DEATHS = 100
LAST_WORD_SECONDS = 5.0  # after the budget, for a batch that is being read


def read_all(walk: Walk, loader: Any, ledger: Ledger, deadline: float) -> None:
    def stops() -> bool:
        return time.monotonic() > deadline or ledger.is_hopeless

    with no_child_signals():  # the job's own workers may be dying of what they prefetched
        if loader.num_workers:
            with contextlib.suppress(_CannotStart):
                return _in_workers(walk, loader, ledger, stops)
        return _here(walk, ledger, stops)


class _CannotStart(Exception):
    """As when Python is shutting down, or the dataset cannot be pickled."""


class _Stuck(BaseException):
    pass


class _Clock:
    """Tells how long a reader has been at one sample."""

    def __init__(self, cursor: Any, ledger: Ledger) -> None:
        self._cursor, self._ledger = cursor, ledger
        self._at, self._since = tuple(cursor), time.monotonic()

    def still(self) -> float:
        if tuple(self._cursor) != self._at:
            self._at, self._since = tuple(self._cursor), time.monotonic()
        return time.monotonic() - self._since

    def is_stuck(self) -> bool:
        still, read = self.still(), self._ledger.read
        others = (self._ledger.seconds - still) / read if read else STUCK_SECONDS
        started = self._at[BATCH] >= 0 and self._at[ROW] != NO_ROW
        return started and still > max(STUCK_SECONDS, SLOWER_THAN_OTHERS * others)


def _here(walk: Walk, ledger: Ledger, stops: Callable[[], bool]) -> None:
    cursor = [-1, NO_ROW]
    clock = _Clock(cursor, ledger)

    def tell(upcoming: int, read: int, events: list[Any]) -> None:
        walk.start = upcoming
        ledger.take(read, events)

    def look(*_: object) -> None:
        if clock.is_stuck() or (stops() and clock.still() > LAST_WORD_SECONDS):
            raise _Stuck

    while True:
        try:
            with _every_second(look):
                ledger.cut_short |= not walk.go(cursor, tell, stops)
            return
        except _Stuck as stuck:
            if not clock.is_stuck():
                ledger.cut_short = True
                return
            ledger.stuck(_leave_out(walk, *cursor), clock.still(), stuck)
            cursor[:] = -1, NO_ROW


@contextlib.contextmanager
def _every_second(look: Callable[..., None]) -> Iterator[None]:
    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _leave_out(walk: Walk, batch: int, row: int) -> Any:
    """Returns the sample's index."""
    walk.careful.add(batch)
    walk.skipped.add((batch, row))
    if walk.order is None or row == NO_ROW:
        return None
    given = walk.order.batch(batch)[0]
    return given[row] if walk.batched else given


class _Reader:
    def __init__(self, walk: Walk, loader: Any, ledger: Ledger) -> None:
        context = loader.multiprocessing_context or torch.multiprocessing
        self.walk = walk
        self.cursor = context.RawArray("q", [-1, NO_ROW])
        self.clock = _Clock(self.cursor, ledger)
        self.pipe, theirs = context.Pipe(duplex=False)
        given = walk, loader.worker_init_fn, self.cursor, theirs, os.getpid()
        self.process = context.Process(target=_serve, args=given, daemon=True)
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


def _serve(walk: Walk, initialise: Any, cursor: Any, pipe: Any, parent: int) -> None:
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
    orphaned = os.getppid()
    walk.go(cursor, lambda *told: pipe.send(told), lambda: os.getppid() not in (parent, orphaned))
    pipe.send(None)


def _in_workers(whole: Walk, loader: Any, ledger: Ledger, stops: Callable[[], bool]) -> None:
    readers: list[_Reader] = []
    try:
        for number in range(count := loader.num_workers):
            share = dataclasses.replace(whole, reader=number, readers=count, start=number)
            readers.append(_Reader(share, loader, ledger))
        while readers and not stops() and ledger.deaths < MAX_DEATHS:
            ready = wait([reader.pipe for reader in readers], REPORT_SECONDS)
            for reader in list(readers):
                ending = _hear(reader, ledger) if reader.pipe in ready else ""
                if ending or (reader.clock.is_stuck() and (ending := "hangs")):
                    readers.remove(reader)
                    reader.end()
                    if ending != "finishes" and _after_death(reader, ending, ledger):
                        readers.append(_Reader(reader.walk, loader, ledger))
        ledger.cut_short |= bool(readers)
    finally:
        for reader in readers:
            reader.end()


def _hear(reader: _Reader, ledger: Ledger) -> str:
    """Returns how it ended, if it has."""
    try:
        told = reader.pipe.recv()
    except (EOFError, OSError):
        reader.process.join(LAST_WORD_SECONDS)
        return "dies"
    if told is None:
        return "finishes"
    reader.walk.start = told[0]
    ledger.take(*told[1:])
    return ""


def _after_death(reader: _Reader, ending: str, ledger: Ledger) -> bool:
    """Returns whether to go on. A sample is to blame only if it kills a second reader too."""
    walk, (batch, row) = reader.walk, reader.cursor
    ledger.deaths += 1
    dump = (
        current_session()
        .writer.read(crash_stacks.CRASH, reader.process.pid)
        .decode(errors="replace")
    )
    current_session().writer.remove(
        crash_stacks.CRASH, reader.process.pid
    )  # or it would be taken for the job's
    can_go_on = walk.order is not None and batch >= 0
    if ending == "hangs":
        ledger.stuck(_leave_out(walk, batch, row), reader.clock.still(), None)
    elif can_go_on and batch not in walk.careful:
        walk.careful.add(batch)
    elif batch >= 0:
        status, frames = reader.process.exitcode, dumped_frames(dump)
        ledger.died(_leave_out(walk, batch, row), walk.reader, status, frames)
    if not can_go_on:
        ledger.broke_off()
    return can_go_on
