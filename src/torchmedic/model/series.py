"""A number that a job reports step after step."""

from __future__ import annotations

from typing import Literal

from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.record import Record

Quantity = Literal["loss", "evaluation loss", "gradient"]


class MetricValue(Record):
    value: str  # as printed: "0.2051", "nan"
    step: int | None = None
    epoch: str = ""  # as printed; some trainers count in fractions


class Series(Fact):
    """A loss or a gradient norm that was not finite at some point.

    A spell is an unbroken run of such readings. `origin` and `text` are those of `onset`.
    """

    name: str  # as printed: "test_loss", "grad_norm"
    quantity: Quantity
    onset: MetricValue  # the first reading that was not finite
    earlier: tuple[MetricValue, ...] = ()  # the last few finite ones before it, oldest first
    count: int = 1  # readings that were not finite
    spell: int = 1  # those of the latest spell
    relapse: MetricValue | None = None  # the start of the latest spell, if that is not the first
    recovered: bool = False  # a finite reading followed the latest spell
    loss_beside: str = ""  # the total loss, where it was finite beside the spell's last reading
    text: str = ""
