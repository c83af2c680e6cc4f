"""Keeps a check's cost to a share of the run: always at first, then as often as that allows."""

from __future__ import annotations

from time import perf_counter


class Allowance:
    __slots__ = ("_credit", "_share", "due_at")

    def __init__(self, free_seconds: float, share: float) -> None:
        self._credit = free_seconds
        self._share = share
        self.due_at = 0.0  # on `perf_counter`

    def spend(self, started: float) -> None:
        now = perf_counter()
        self._credit -= now - started
        if self._credit < 0:
            self.due_at = now + (now - started) / self._share
