"""Fits a loss curve of any length into a fixed number of points, and keeps its extremes.

The readers of logged curves use it too, so it must not import torch.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import Any, NamedTuple

from ..schema.base import Origin
from ..schema.curves import Curve, Point

MAX_MAGNITUDE = 1e300  # JSON has no infinity, which a sum or a rounding could reach


class Bucket(NamedTuple):
    step: int
    losses: int  # how many
    total: float
    low: float
    high: float
    high_step: int
    rate: float | None

    def joined(self, later: Bucket) -> Bucket:
        top = later if later.high > self.high else self
        return Bucket(
            self.step,
            self.losses + later.losses,
            self.total + later.total,
            min(self.low, later.low),
            top.high,
            top.high_step,
            later.rate if self.rate is None else self.rate,
        )


class Downsampler:
    def __init__(self, max_points: int) -> None:
        self.max_points = max_points
        self.width = 1  # steps to a bucket
        self.buckets: list[Bucket] = []

    def extend(self, losses: list[tuple[int, float]], rates: list[tuple[int, Any]]) -> None:
        """Both are in the order of their steps. No Python code runs for a single loss."""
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
            self._add(Bucket(step, len(part), sum(part), min(part), high, high_step, rate))
            start = end
            while len(self.buckets) > self.max_points:
                self.width *= 2
                finer, self.buckets = self.buckets, []
                for bucket in finer:
                    self._add(bucket)

    def _add(self, bucket: Bucket) -> None:
        if self.buckets and self.buckets[-1].step // self.width >= bucket.step // self.width:
            self.buckets[-1] = self.buckets[-1].joined(bucket)
        else:
            self.buckets.append(bucket)

    def as_fact(self, model: int | None) -> Curve:
        points = tuple(map(_point, self.buckets))
        counts = sorted(bucket.losses for bucket in self.buckets) or [0]
        passes = max(1, round(counts[len(counts) // 2] / self.width))
        return Curve(points=points, width=self.width, passes=passes, origin=Origin(model=model))


def _rate_between(rates: list[tuple[int, Any]], first: int, limit: int) -> float | None:
    at = bisect_left(rates, (first,))
    rate = rates[at][1] if at < len(rates) and rates[at][0] < limit else None
    return _rounded(rate) if isinstance(rate, (int, float)) and math.isfinite(rate) else None


def _point(bucket: Bucket) -> Point:
    low = mean = high = _rounded(bucket.low)
    if bucket.high != bucket.low:
        high = _rounded(bucket.high)
        mean = min(high, max(low, _rounded(bucket.total / bucket.losses)))
    return Point(bucket.step, mean, low, high, bucket.high_step, bucket.rate)


def _rounded(value: float) -> float:
    bounded = value if abs(value) < MAX_MAGNITUDE else math.copysign(MAX_MAGNITUDE, value)
    return float(f"{bounded:.5g}")
