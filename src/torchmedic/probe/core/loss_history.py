"""The latest losses and learning rates, and the model that each belongs to."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import deque
from typing import Any

from .session import SessionState

LENGTH = 256

StepValue = tuple[int, Any]


class LossHistory(SessionState):
    """A loss belongs to the model whose optimizer takes the next step."""

    def __init__(self) -> None:
        self.losses: deque[StepValue] = deque(maxlen=LENGTH)  # the finite ones
        self.rates: deque[StepValue] = deque(maxlen=LENGTH)
        # Each step at which another optimizer took over, and its model.
        self.switches: deque[tuple[int, int | None]] = deque(maxlen=2 * LENGTH)

    def by_model(self, values: list[StepValue]) -> dict[int | None, list[StepValue]]:
        switches = list(self.switches)
        if not switches or not values or switches[-1][0] <= values[0][0]:
            return {switches[-1][1] if switches else None: values}
        steps = [step for step, _ in switches]
        parts: dict[int | None, list[StepValue]] = {}
        for value in values:
            model = switches[max(bisect_right(steps, value[0]) - 1, 0)][1]
            parts.setdefault(model, []).append(value)
        return parts

    def rows(self, model: int | None, first: int, last: int) -> list[tuple[int, float, Any]]:
        """Return one model's step, loss and learning rate, from step `first` to step `last`."""
        parts = self.by_model(list(self.losses))
        rates = {step: float(rate) for step, rate in self.rates if is_plain_rate(rate)}
        losses = parts.get(model) or parts.get(None, [])
        return [(step, loss, rates.get(step)) for step, loss in losses if first <= step <= last]


def is_plain_rate(rate: object) -> bool:
    """JSON has no NaN. A tensor is changed in place, so its past values are gone."""
    return isinstance(rate, (int, float)) and math.isfinite(rate)
