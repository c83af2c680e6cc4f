"""The one thread that samples the training thread's stack. It adds nothing to a step."""

from __future__ import annotations

import _thread
import os
import signal
import sys
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple, Protocol

from .. import TRIAL
from . import threads
from .session import SessionState, current_session
from .watcher import Watcher

# Each look takes the GIL from the job, so they get rarer: an older run has had enough of them.
FIRST_INTERVAL, TRIAL_INTERVAL, LAST_INTERVAL, SHARE_OF_AGE = 0.025, 0.01, 0.5, 1 / 150
SHARE_AMONG_RANKS = 1 / 75  # they keep step, so a look at any of them delays all
GOLDEN, SILVER = 0.6180339887, 0.4142135624  # uneven intervals cannot keep time with the steps
SHARP_SWITCH, SHARP_SECONDS = 0.0003, 0.004  # the job must not take the GIL back within a look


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


class Listener(Protocol):
    watcher: Watcher
    sharp: bool  # it needs looks that land fairly on short stretches of Python
    patience: float  # it can do with looks that are this many times as rare

    def read(self, frame: FrameType | None) -> Any:
        """Must be quick and keep no frame: a frame keeps the job's variables alive."""

    def note(self, reading: Any, look: StackSample) -> None: ...

    def close(self) -> None:
        """Called once the thread has ended."""


class CpuTimes:
    """What the kernel did with the thread that made this. All zero where it does not tell."""

    def __init__(self) -> None:
        self._path = f"/proc/self/task/{_thread.get_native_id()}/schedstat"

    def read(self) -> tuple[float, float]:
        """The seconds on a core, and those for which it could have run and had none."""
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                ran, queued, _ = os.read(descriptor, 128).split()
            finally:
                os.close(descriptor)
            return int(ran) / 1e9, int(queued) / 1e9
        except (OSError, ValueError):
            return 0.0, 0.0


class _Sampler:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.listeners: list[Listener] = []
        self.thread = 0
        self.began = 0.0
        self.stopped = False
        self._share = SHARE_AMONG_RANKS if current_session().progress.world() > 1 else SHARE_OF_AGE
        self._usual_switch: float | None = None
        self._running, self._done = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self) -> None:
        self._running.acquire()
        self._done.acquire()
        threads.start(self._run)

    def stop(self, listener: Listener) -> None:
        if os.getpid() != self.pid:
            return
        if not self.stopped:
            self.stopped = True
            self._running.release()
        if self._done.acquire(timeout=1):
            self._done.release()
            listener.close()

    def _run(self) -> None:
        first = TRIAL_INTERVAL if os.environ.get(TRIAL) else FIRST_INTERVAL
        last, looks = perf_counter(), 0
        try:
            if hasattr(signal, "pthread_sigmask"):  # the job's signals must interrupt the job
                signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
            while listeners := [each for each in self.listeners if each.watcher.enabled]:
                looks += 1
                interval = first + (last - self.began) * self._share
                interval = min(interval * min(each.patience for each in listeners), LAST_INTERVAL)
                if self._running.acquire(timeout=interval * (0.5 + looks * GOLDEN % 1)):
                    break
                if any(each.sharp for each in listeners) and self._sharpen(looks):
                    break
                before, last = last, perf_counter()
                self._look(listeners, StackSample(last, last - before, interval))
        finally:
            self._done.release()

    def _sharpen(self, looks: int) -> bool:
        """A waking thread gets the GIL in the job's next long operation, and so never sees the
        Python between two. So it wakes once more, and this time the job must yield at once.
        """
        self._usual_switch = sys.getswitchinterval()
        sys.setswitchinterval(SHARP_SWITCH)
        try:
            return self._running.acquire(timeout=SHARP_SECONDS * (0.25 + looks * SILVER % 1))
        finally:
            self.restore_switch()

    def restore_switch(self) -> None:
        usual, self._usual_switch = self._usual_switch, None
        if usual and abs(sys.getswitchinterval() - SHARP_SWITCH) < 2e-6:  # else the job set its own
            sys.setswitchinterval(usual + 1e-7)  # it is cut down to whole microseconds

    def _look(self, listeners: list[Listener], look: StackSample) -> None:
        each = listeners[0]
        try:
            frame = threads.frame_of(self.thread)
            readings = []
            for each in listeners:
                readings.append(each.read(frame))
            del frame
            for each, reading in zip(listeners, readings, strict=True):
                each.note(reading, look)
        except Exception as error:
            each.watcher.fail(error)


_current: _Sampler | None = None


def listen(listener: Listener) -> None:
    """Show `listener` the calling thread's stack from now on."""
    global _current
    sampler = _current
    if sampler is None or sampler.stopped or not any(e.watcher.enabled for e in sampler.listeners):
        sampler = _current = _Sampler()
    sampler.thread, sampler.began = _thread.get_ident(), perf_counter()
    sampler.listeners.append(listener)
    if len(sampler.listeners) == 1:
        sampler.start()
    listener.watcher.at_end(lambda: sampler.stop(listener))


def _forget_parent() -> None:
    global _current
    if _current:
        _current.restore_switch()
    _current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
