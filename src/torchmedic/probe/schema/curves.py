"""A job's loss and learning rate, step after step."""

from __future__ import annotations

from typing import Literal, NamedTuple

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
    """The losses that one process called `backward` on, for one model, or those that a job logged.

    A logged curve has a `name`. Its points are in rising order, but need not be evenly spaced, and
    each logged value may be one batch's loss or a mean of many. Of a long curve a point may
    summarise only some of the values.
    """

    points: tuple[Point, ...]
    width: int = 1  # steps to a point
    passes: int = 1  # backward passes in a usual step; each may have got only its share of the loss
    last_step: int | None = None  # of a logged curve, whose last point may start earlier
    name: str = ""  # as logged: "train_loss"; empty where the probe saw the losses
    evaluation: bool = False  # a validation or test loss
    is_term: bool = False  # one of several logged training losses, and not known to be their total
    run: str = ""  # tells apart the runs that one file holds side by side
    # What `Point.step` counts. "value": the file numbers nothing, so the logged values are counted.
    unit: Literal["step", "epoch", "value"] = "step"
