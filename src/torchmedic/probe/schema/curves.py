"""A job's loss and learning rate, step after step."""

from __future__ import annotations

from typing import NamedTuple

from .base import Fact


class Point(NamedTuple):
    """A summary of the finite losses of consecutive steps."""

    step: int  # the first
    mean: float
    low: float
    high: float
    high_step: int
    rate: float | None = None  # the learning rate of the first parameter group


class Curve(Fact, file="curves"):
    """The losses that one process called `backward` on, for one model."""

    points: tuple[Point, ...]
    width: int = 1  # steps to a point
