"""Decides when the checks run that are too costly for every step: often at first, then rarely."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

# Of a run's time, for all timed checks together. If they ask for more, each gets less.
MAX_RUN_SHARE = 0.015


class Backoff(NamedTuple):
    """Gaps that grow with the age of a run, in steps or in seconds."""

    first: float
    growth: float = 1.0  # the gap, as a share of the age
    longest: float = math.inf

    def gap(self, age: float) -> float:
        return min(max(self.first, age * self.growth), self.longest)

    def is_due(self, last: float, now: float) -> bool:
        return now - last >= self.gap(last)


class TimeBudget:
    """A check runs freely for `free_seconds` in all, and then only within `share` of the time."""

    __slots__ = ("_credit", "due_at", "share")

    def __init__(self, free_seconds: float, share: float) -> None:
        self._credit = free_seconds
        self.share = share
        self.due_at = 0.0  # on `perf_counter`

    def is_due(self) -> bool:
        return perf_counter() >= self.due_at

    def spend(self, started: float) -> None:
        now = perf_counter()
        self._credit -= now - started
        if self._credit < 0:
            self.due_at = now + (now - started) / self.share


class Scheduler:
    def __init__(self) -> None:
        self.next_step = sys.maxsize  # at which a call is due
        self._calls: list[tuple[int, Callable[[], object]]] = []
        self._budgets: dict[str, tuple[TimeBudget, float]] = {}

    def budget(self, check: str, free_seconds: float, share: float) -> TimeBudget:
        """A budget for this check, as its part of `MAX_RUN_SHARE`."""
        made = TimeBudget(free_seconds, share)
        self._budgets[check] = made, share
        asked = sum(wanted for _, wanted in self._budgets.values())
        for budget, wanted in self._budgets.values():
            budget.share = wanted * min(1.0, MAX_RUN_SHARE / asked)
        return made

    def call_at(self, step: int, hook: Callable[[], object]) -> None:
        self._calls.append((step, hook))
        self.next_step = min(self.next_step, step)

    def run_due(self, step: int) -> None:
        due = [hook for at, hook in self._calls if at <= step]
        self._calls = [call for call in self._calls if call[0] > step]
        self.next_step = min((at for at, _ in self._calls), default=sys.maxsize)
        for hook in due:
            hook()

    def restart_count(self, steps_so_far: int) -> None:
        self._calls = [(at - steps_so_far, hook) for at, hook in self._calls]
        self.next_step = 0

    def clear(self) -> None:
        self._calls.clear()
