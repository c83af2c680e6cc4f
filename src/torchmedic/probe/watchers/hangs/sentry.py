"""The watching thread's round: write a pulse, and answer the supervisor if it has asked."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import signal
import sys
import threading
import time

from ... import ANSWER, FAREWELL, PULSE, QUESTION, TICK_SECONDS
from ...core.session import current_session
from ...core.writer import InPlaceFile
from . import termination
from .membership import membership

LONGEST_TICK = 2.0  # a longer one means that the job was suspended, which is no stall
PULSE_BYTES = 512
EXIT_WAIT_SECONDS = 2.0

_sleep, _now = time.sleep, time.monotonic  # as they are before a job's tests or gevent patch them


class Sentry:
    def __init__(self) -> None:
        self.forget_parent()

    def forget_parent(self) -> None:
        membership.forget()
        self._started = self._stopped = self._is_worker = False
        self._at_work = _thread.allocate_lock()
        self._pulse: InPlaceFile | None = None
        self._namespace = ""
        self._beats = self._moves = self._events = self._answered = 0
        self._counters: list[object] | None = None
        self._idle = 0.0
        self._left = ""

    def claim(self) -> bool:
        """Whether this process still needs its thread."""
        if self._started:
            return False
        self._started = True
        if not self._is_worker:
            with contextlib.suppress(OSError):
                self._namespace = os.readlink("/proc/self/ns/pid")
            self._pulse = current_session().writer.open_in_place(PULSE)
            self._beat()
        return True

    def become_worker(self) -> None:
        """A loader's worker has no progress of its own."""
        self._is_worker = True
        if self._pulse:
            self._pulse = None
            current_session().writer.remove(PULSE)

    def joined(self) -> None:
        if self._left:
            current_session().writer.remove(FAREWELL)
        self._left, self._idle, self._moves = "", 0.0, self._moves + 1
        self._beat()

    def leave(self, error: BaseException | None) -> None:
        """Say how far this rank came, for the sake of those that will miss it."""
        if membership.size > 1 and not self._left:
            failure = None if isinstance(error, SystemExit) else error
            if failure is not None:  # first, since the rest may outlast the launcher's patience
                termination.keep_stack_of(failure)
            from . import answer

            self._left = "left" if failure is None else "failed"
            self._beat()
            current_session().writer.save(FAREWELL, answer.farewell(failure))

    def stop(self) -> None:
        """A thread that is inside torch while the interpreter shuts down aborts the process."""
        self._stopped = True
        self._at_work.acquire(timeout=EXIT_WAIT_SECONDS)
        self.leave(getattr(sys, "last_value", None))
        self._beat()
        if not self._left:
            current_session().writer.remove(PULSE)

    def keep_watch(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # the job's signals must interrupt the job
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGURG})
        try:
            self._go_round()
        except Exception:
            current_session().writer.remove(PULSE)  # or its silence would be taken for a held GIL
            raise

    def _go_round(self) -> None:
        while True:
            before = _now()
            _sleep(TICK_SECONDS)
            with self._at_work:
                if self._stopped:
                    return
                self._answer()
                self._count(min(_now() - before, LONGEST_TICK))
                self._beat()

    def _count(self, seconds: float) -> None:
        moved = current_session().progress.events != self._events
        self._events = current_session().progress.events
        counters = None
        if not moved and membership.size and not self._left:
            counters = membership.counters()
            moved = self._counters not in (None, counters)
        self._counters = counters
        self._moves += moved
        self._idle = 0.0 if moved else self._idle + seconds

    def _beat(self) -> None:
        if pulse := self._pulse:
            self._beats += 1
            told = {
                "beats": self._beats,
                "moves": self._moves,
                "events": self._events,
                "idle": round(self._idle, 2),
                "namespace": self._namespace,
                "left": self._left,
                "stopped": self._stopped,
                **vars(membership),
            }
            pulse.write(json.dumps(told).ljust(PULSE_BYTES).encode())

    def _answer(self) -> None:
        try:
            question = os.stat(os.path.join(current_session().writer.folder, QUESTION)).st_size
        except OSError:
            return
        if question != self._answered:
            from . import answer

            self._answered = question
            main = threading.main_thread().ident or 0
            told = answer.look(main, self._is_worker, lambda: self._stopped)
            current_session().writer.save(ANSWER, {**told, "question": question})


sentry = Sentry()
