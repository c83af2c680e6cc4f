"""A loss curve of any length in a fixed number of points, each of which keeps its extremes."""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import Any, NamedTuple

LARGEST = 1e300  # JSON has no infinity, which a sum or a rounding could reach


class Point(NamedTuple):
    step: int
    readings: int
    total: float
    low: float
    high: float
    high_step: int
    rate: float | None

    def joined(self, later: Point) -> Point:
        top = later if later.high > self.high else self
        return Point(
            self.step,
            self.readings + later.readings,
            self.total + later.total,
            min(self.low, later.low),
            top.high,
            top.high_step,
            later.rate if self.rate is None else self.rate,
        )


class Curve:
    def __init__(self, most_points: int) -> None:
        self.most_points = most_points
        self.width = 1
        self.points: list[Point] = []

    def extend(self, losses: list[tuple[int, float]], rates: list[tuple[int, Any]]) -> None:
        """Both are in the order of their steps. No Python code runs for a single reading."""
        steps, values = zip(*losses, strict=True)
        start = 0
        while start < len(steps):
            step = steps[start]
            limit = step - step % self.width + self.width
            end = bisect_left(steps, limit, start + 1)
            part = values[start:end]
            high = max(part)
            high_step = steps[start + part.index(high)]
            rate = _rate_between(rates, step, limit)
            self._add(Point(step, len(part), sum(part), min(part), high, high_step, rate))
            start = end
            while len(self.points) > self.most_points:
                self.width *= 2
                finer, self.points = self.points, []
                for point in finer:
                    self._add(point)

    def _add(self, point: Point) -> None:
        if self.points and self.points[-1].step // self.width >= point.step // self.width:
            self.points[-1] = self.points[-1].joined(point)
        else:
            self.points.append(point)

    def as_fact(self) -> dict[str, Any]:
        return {"width": self.width, "points": list(map(_row, self.points))}


def _rate_between(rates: list[tuple[int, Any]], first: int, limit: int) -> float | None:
    at = bisect_left(rates, (first,))
    rate = rates[at][1] if at < len(rates) and rates[at][0] < limit else None
    # A tensor is changed in place, so its past values are gone.
    return _rounded(rate) if isinstance(rate, (int, float)) and math.isfinite(rate) else None


def _row(point: Point) -> tuple[object, ...]:
    low = mean = high = _rounded(point.low)
    if point.high != point.low:
        high = _rounded(point.high)
        mean = min(high, max(low, _rounded(point.total / point.readings)))
    return point.step, mean, low, high, point.high_step, point.rate


def _rounded(value: float) -> float:
    return float(f"{value if abs(value) < LARGEST else math.copysign(LARGEST, value):.5g}")
