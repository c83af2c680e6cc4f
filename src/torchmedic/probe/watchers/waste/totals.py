"""Sums that count only once another step has followed: what comes after training is no waste."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ...core.stack_sampler import SamplingPause

MAX_LINES = 5  # in one fact

Key = tuple[str, Any]  # what is counted, and where or for whom


class Totals:
    def __init__(self) -> None:
        self._pause = SamplingPause.current()
        self._pending: defaultdict[Key, float] = defaultdict(float)
        self._committed: defaultdict[Key, float] = defaultdict(float)

    def add(self, what: str, amount: float, where: object = None) -> None:
        """Any thread may call this. A race with `commit` loses one amount at most."""
        if not self._pause.active:
            self._pending[what, where] += amount

    def commit(self) -> None:
        pending, self._pending = self._pending, defaultdict(float)
        for key, amount in pending.copy().items():
            self._committed[key] += amount

    def of(self, what: str, where: object = None) -> float:
        return self._committed.get((what, where), 0.0)

    def ranked(self, what: str) -> list[tuple[Any, float]]:
        """Lists each place with its amount, the largest first."""
        amounts = self._committed.copy().items()
        found = [(where, amount) for (counted, where), amount in amounts if counted == what]
        return sorted(found, key=lambda pair: -pair[1])

    def total(self, what: str) -> float:
        return sum(amount for _, amount in self.ranked(what))

    def top(self, what: str) -> Any:
        return next((where for where, _ in self.ranked(what)), None)
