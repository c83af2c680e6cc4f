"""The one thread that samples the training thread's stack. It adds nothing to a step."""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple, Protocol

from . import threads
from .scheduler import Backoff
from .session import Session, SessionState, forked
from .watcher import Watcher

# Each sample takes the GIL from the job, so the intervals grow with the age of the run.
FIRST_INTERVAL, FIRST_INTERVAL_IN_TRIAL, LONGEST_INTERVAL = 0.025, 0.01, 0.5
GROWTH = 1 / 150
GROWTH_WITH_RANKS = 1 / 75  # ranks wait for each other, so a sample of any one delays all
# Multiples of these irrational numbers vary the waits, which then cannot align with the steps.
JITTER, UNBIASED_JITTER = 0.6180339887, 0.4142135624
UNBIASED_WAIT = 0.004
SHORT_SWITCH_INTERVAL = 0.0003  # much shorter, and the job would take the GIL back mid-sample


class StackSample(NamedTuple):
    now: float
    seconds: float  # since the previous one
    interval: float  # the usual time between two


class SamplingPause(SessionState):
    """`profile` pauses the counting of samples while its tracer slows Python down tenfold.

    In those steps a healthy dataset would seem to starve the job.
    """

    active = False
    steps = 0  # that passed during pauses


class SampleListener(Protocol):
    watcher: Watcher
    needs_unbiased: bool  # samples must also land on the short runs of Python between operators
    interval_factor: float  # it can do with intervals that are this many times as long

    @property
    def read_stack(self) -> Callable[[FrameType | None], Any]:
        """It is called once for all listeners that share it.

        It must be quick and keep no frame, since a frame keeps the job's variables alive.
        """

    def add_sample(self, reading: Any, sample: StackSample) -> None: ...

    def close(self) -> None:
        """Called once the thread has ended."""


class CpuTimes:
    """The kernel's scheduling times for the thread that made this, or zeros if it has none."""

    def __init__(self) -> None:
        self._path = f"/proc/self/task/{_thread.get_native_id()}/schedstat"

    def read(self) -> tuple[float, float]:
        """The seconds on a core, and the seconds spent waiting for one."""
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                ran, queued, _ = os.read(descriptor, 128).split()
            finally:
                os.close(descriptor)
            return int(ran) / 1e9, int(queued) / 1e9
        except (OSError, ValueError):
            return 0.0, 0.0

    def queued(self) -> float:
        return self.read()[1]


class _SamplingThread:
    def __init__(self, session: Session) -> None:
        self._pid = os.getpid()
        self._listeners: list[SampleListener] = []
        self._sampled_thread = 0
        self._began = 0.0
        self._stopped = False
        first = FIRST_INTERVAL_IN_TRIAL if session.settings.is_trial else FIRST_INTERVAL
        growth = GROWTH_WITH_RANKS if session.progress.world() > 1 else GROWTH
        self._intervals = Backoff(first, growth)
        self._usual_switch_interval: float | None = None
        self._running, self._done = _thread.allocate_lock(), _thread.allocate_lock()

    @property
    def is_alive(self) -> bool:
        return self._pid == os.getpid() and not self._stopped and bool(self._enabled())

    def add(self, listener: SampleListener) -> None:
        self._sampled_thread, self._began = _thread.get_ident(), perf_counter()
        self._listeners.append(listener)
        listener.watcher.subscribe(forked, self._restore_switch_interval)
        listener.watcher.at_end(lambda: self._stop(listener))
        if len(self._listeners) == 1:
            self._running.acquire()
            self._done.acquire()
            threads.start(self._run)

    def _enabled(self) -> list[SampleListener]:
        return [each for each in self._listeners if each.watcher.enabled]

    def _stop(self, listener: SampleListener) -> None:
        if os.getpid() != self._pid:
            return
        if not self._stopped:
            self._stopped = True
            self._running.release()
        if self._done.acquire(timeout=1):
            self._done.release()
            listener.close()

    def _run(self) -> None:
        last, count = perf_counter(), 0
        head_start = self._intervals.first / self._intervals.growth  # the gaps grow at once
        try:
            threads.block_signals()
            while listeners := self._enabled():
                count += 1
                interval = self._intervals.gap(head_start + last - self._began)
                interval *= min(each.interval_factor for each in listeners)
                interval = min(interval, LONGEST_INTERVAL)
                if self._is_stopped_within(interval * (0.5 + count * JITTER % 1)):
                    break
                if any(each.needs_unbiased for each in listeners) and self._wait_again(count):
                    break
                before, last = last, perf_counter()
                self._sample(listeners, StackSample(last, last - before, interval))
        finally:
            self._done.release()

    def _is_stopped_within(self, seconds: float) -> bool:
        return self._running.acquire(timeout=seconds)

    def _wait_again(self, count: int) -> bool:
        """A waking thread gets the GIL in the job's next long operator, and so never sees the
        Python between two. It therefore sleeps once more, and this time the job must yield at once.
        """
        self._usual_switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(SHORT_SWITCH_INTERVAL)
        try:
            return self._is_stopped_within(UNBIASED_WAIT * (0.25 + count * UNBIASED_JITTER % 1))
        finally:
            self._restore_switch_interval()

    def _restore_switch_interval(self) -> None:
        usual, self._usual_switch_interval = self._usual_switch_interval, None
        # The job may have set its own since.
        if usual and abs(sys.getswitchinterval() - SHORT_SWITCH_INTERVAL) < 2e-6:
            sys.setswitchinterval(usual + 1e-7)  # it is cut down to whole microseconds

    def _sample(self, listeners: list[SampleListener], sample: StackSample) -> None:
        each = listeners[0]
        try:
            frame = threads.frame_of(self._sampled_thread)
            readings = {}
            for each in listeners:
                if each.read_stack not in readings:
                    readings[each.read_stack] = each.read_stack(frame)
            del frame
            for each in listeners:
                each.add_sample(readings[each.read_stack], sample)
        except Exception as error:
            each.watcher.fail(error)


class StackSampler(SessionState):
    _thread: _SamplingThread | None = None

    def listen(self, listener: SampleListener) -> None:
        """Give `listener` samples of the calling thread's stack from now on."""
        if not (self._thread and self._thread.is_alive):
            self._thread = _SamplingThread(listener.watcher.session)
        self._thread.add(listener)
