"""The latest losses and learning rates, and the model that each belongs to."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from typing import Any

from .session import SessionState

LENGTH = 256

Reading = tuple[int, Any]  # the step, and the value


class LossHistory(SessionState):
    """A loss belongs to the model whose optimizer takes the next step."""

    def __init__(self) -> None:
        self.losses: deque[Reading] = deque(maxlen=LENGTH)  # the finite ones
        self.rates: deque[Reading] = deque(maxlen=LENGTH)
        # Each step from which on another optimizer was stepping, and its model.
        self.turns: deque[tuple[int, int | None]] = deque(maxlen=2 * LENGTH)

    def by_model(self, readings: list[Reading]) -> dict[int | None, list[Reading]]:
        turns = list(self.turns)
        if not turns or not readings or turns[-1][0] <= readings[0][0]:
            return {turns[-1][1] if turns else None: readings}
        steps = [step for step, _ in turns]
        parts: dict[int | None, list[Reading]] = {}
        for reading in readings:
            model = turns[max(bisect_right(steps, reading[0]) - 1, 0)][1]
            parts.setdefault(model, []).append(reading)
        return parts

    def rows(self, model: int | None, first: int, last: int) -> list[tuple[int, float, Any]]:
        """One model's step, loss and learning rate, from step `first` to step `last`."""
        parts = self.by_model(list(self.losses))
        rates = {step: float(rate) for step, rate in self.rates if isinstance(rate, (int, float))}
        losses = parts.get(model) or parts.get(None, [])
        return [(step, loss, rates.get(step)) for step, loss in losses if first <= step <= last]
