"""How far this process has got, kept on disk so that it outlasts a SIGKILL."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from time import perf_counter

import torch

from . import journal

# Each step is written down, unless there are many and they are quicker than this.
EXACT_STEPS, QUICK_SECONDS = 200, 0.02
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


class Progress:
    def __init__(self) -> None:
        self.steps = 0
        self.events = 0  # steps, batches and epoch ends: any sign that the job went on
        self.passes = 0  # backward passes before the first step
        self._rank: int | None = None
        self._slate: journal.Slate | None = None
        self._began = perf_counter()
        self._saved_at = 0.0
        self._alarms: list[tuple[int, Callable[[], object]]] = []
        self._next_alarm = sys.maxsize

    def step(self) -> None:
        self.steps += 1
        self.events += 1
        if self.steps <= EXACT_STEPS or perf_counter() - self._saved_at > QUICK_SECONDS:
            self.save()
        if self.steps >= self._next_alarm:
            self._ring()

    def backward_before_first_step(self) -> None:
        """A job may update its weights by hand, or never."""
        self.passes += 1
        if self.passes <= EXACT_STEPS or perf_counter() - self._saved_at > QUICK_SECONDS:
            self.save()

    def after(self, steps: int, hook: Callable[[], object]) -> None:
        """Call a guarded hook once, that many steps from now. Waiting costs a step nothing."""
        self._alarms.append((self.steps + steps, hook))
        self._next_alarm = min(self._next_alarm, self.steps + steps)

    def _ring(self) -> None:
        due = [hook for step, hook in self._alarms if step <= self.steps]
        self._alarms = [alarm for alarm in self._alarms if alarm[0] > self.steps]
        self._next_alarm = min((step for step, _ in self._alarms), default=sys.maxsize)
        for hook in due:
            hook()

    def seconds(self) -> float:
        return perf_counter() - self._began

    def world(self) -> int:
        grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_world_size() if grouped else 1

    def rank(self) -> int | None:
        """Remembered, because a failing rank often leaves its group before it reports."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank = torch.distributed.get_rank()
        elif self._rank is None:
            given = (os.environ.get(name, "") for name in _RANK_VARIABLES)
            self._rank = next((int(text) for text in given if text.isdecimal()), None)
        return self._rank

    def save(self) -> None:
        if self._slate is None:
            self._slate = journal.Slate("progress")
            self.rank()
        self._saved_at = perf_counter()
        rank = -1 if self._rank is None else self._rank
        self._slate.write(b"%15d %15d %8d %15d\n" % (self.steps, self.events, rank, self.passes))

    def forget_parent(self) -> None:
        self._alarms = [(step - self.steps, hook) for step, hook in self._alarms]
        self.steps = self.events = self.passes = self._next_alarm = 0
        self._slate = None


progress = Progress()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=progress.forget_parent)
