"""Every learning rate is 0, and stays there. A warm-up may start at 0, and a decay end there."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...core import model_numbers, optimizers
from ...core.optimizers import OptimizerState
from ...core.own_code import Site
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.side_table import SideTable
from . import values
from .census import Record
from .check import Check, is_preflight

ZERO = 1e-12  # no float32 weight moves by less
FEWEST_STEPS = 6
# A schedule that counts epochs spends its first at 0. Reading a batch at a time makes no epoch.
EPOCHS_TO_CONVICT, STEPS_TO_CONVICT = 2, 32
FIRST_GAP, GAP_SHARE = 4, 0.25  # between two readings of a rate that is not 0
READS_AFTER_ZERO = 64  # other optimizers may step before that one steps again
MAX_STREAKS = 8


def rates_of(optimizer: Any) -> list[float]:
    """NaN for a rate that the optimizer finds by itself, or keeps on a device."""
    rates = (group.get("lr") for group in optimizer.param_groups if group["params"])
    return [float(rate) if _is_number(rate) else math.nan for rate in rates]


def _is_number(rate: object) -> bool:
    if isinstance(rate, torch.Tensor):
        return rate.is_cpu and rate.numel() == 1 and not rate.requires_grad
    return isinstance(rate, int | float)


class Streak:
    """The steps that one model has taken at a rate of 0."""

    def __init__(self, fact: Record, cause: object, epochs: int, earlier_steps: int) -> None:
        self.fact = fact
        self.cause = cause
        self.epochs = epochs  # that had begun before
        self.earlier_steps = earlier_steps  # that may have been this model's
        self.steps = 0
        self.prints: dict[int, values.Print] = {}
        self.sampled: OptimizerState | None = None  # the optimizer that `prints` are of
        self.interrupted = False  # another model has trained since its latest step
        self.excused = self.reported = False


class Rates(Check):
    """Reads the rates in a look and every so often, and in each step while they are 0."""

    SHEET = "zero_rates"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._streaks: dict[int, Streak] = {}  # by model
        self._history: SideTable[float] = SideTable()  # each optimizer's last rate above 0
        self._lines_that_train: set[Site | None] = set()  # that built an optimizer with a rate
        self._models_that_train: set[int] = set()  # the first of each such line
        self._reads_left = 0
        self._guarded = self.inspector.watcher.guard(self._due)
        call_after(FIRST_GAP, self._guarded)

    @property
    def reading(self) -> bool:
        return self._reads_left > 0

    def _due(self) -> None:
        self._reads_left = max(self._reads_left, 1)
        self.inspector.listen()
        call_after(max(FIRST_GAP, int(current_session().progress.steps * GAP_SHARE)), self._guarded)

    def read(self, optimizer: Any) -> None:
        """It has just stepped."""
        self._reads_left = max(self._reads_left - 1, 0)
        rates = rates_of(optimizer)
        if not (rates and all(abs(rate) < ZERO for rate in rates)):
            self._interrupt(optimizer, rates)
        elif streak := self._streak_of(optimizer, max(rates)):
            self._follow(streak, optimizer)

    def _interrupt(self, optimizer: Any, rates: list[float]) -> None:
        if positive := [rate for rate in rates if rate >= ZERO]:
            self._history.put(optimizer, max(positive))
        if (line := optimizers.state_of(optimizer).built) not in self._lines_that_train:
            self._lines_that_train.add(line)
            self._models_that_train.add(model_numbers.model_of(optimizer))
        if self._streaks and (own := self._streaks.pop(model_numbers.model_of(optimizer), None)):
            self._retract(own)
        for streak in self._streaks.values():
            streak.interrupted = True

    def _streak_of(self, optimizer: Any, rate: float) -> Streak | None:
        known = optimizers.state_of(optimizer)
        if own := next((s for s in self._streaks.values() if s.sampled is known), None):
            return own
        if len(self._streaks) >= MAX_STREAKS:
            oldest = next(iter(self._streaks))
            if not self._streaks[oldest].interrupted:
                return None
            del self._streaks[oldest]
        model = model_numbers.model_of(optimizer)
        if model not in self._streaks:
            fact = {
                "origin": self.origin(optimizer),
                "optimizer": self.describe(optimizer),
                "stepped": self.here(),
                "rate": rate,
                "earlier": self._history.get(optimizer),
                "scheduled": any(group.get("initial_lr") for group in optimizer.param_groups),
            }
            goes_on = model in self._models_that_train or known.built in self._lines_that_train
            trained = current_session().progress.steps if goes_on else 0
            epochs = self.inspector.epochs + (trained > 0)
            self._streaks[model] = Streak(fact, known.built, epochs, trained)
        return self._streaks[model]

    def _follow(self, streak: Streak, optimizer: Any) -> None:
        if streak.interrupted:  # a rate of 0 may freeze one part while another trains
            streak.excused = True
            self._retract(streak)
        if streak.excused:
            return
        self._reads_left = READS_AFTER_ZERO
        streak.steps += 1
        known = optimizers.state_of(optimizer)
        if streak.steps <= FEWEST_STEPS // 2:
            streak.sampled = known
        if streak.steps == FEWEST_STEPS // 2:
            held = optimizers.parameters(optimizer)
            trained = [p for p in held if p.grad is not None] or held
            streak.prints = values.fingerprints(values.witnesses(trained))
        elif streak.steps >= FEWEST_STEPS and streak.prints and streak.sampled is known:
            prints, streak.prints = streak.prints, {}
            # Some optimizers do without the rate.
            streak.excused = not values.are_unchanged(prints, optimizers.parameters(optimizer))
        epochs = self.inspector.epochs - streak.epochs
        is_sure = epochs >= EPOCHS_TO_CONVICT and streak.steps >= STEPS_TO_CONVICT
        if is_sure and streak.cause not in self.facts:
            self._report(streak, ring=True)

    def _report(self, streak: Streak, ring: bool) -> None:
        streak.reported = True
        counts = {"steps": streak.steps, "cut_short": is_preflight() and not ring}
        self.state(streak.cause, {**streak.fact, **counts}, ring=ring)

    def _retract(self, streak: Streak) -> None:
        if streak.reported:
            streak.reported = False
            self.withdraw(streak.cause)

    def end(self) -> None:
        for streak in self._streaks.values():
            span = current_session().progress.steps - streak.fact["origin"]["step"]
            lasted = streak.steps >= FEWEST_STEPS and span > streak.earlier_steps
            is_new = lasted and streak.cause not in self.facts
            if streak.reported or (is_new and not (streak.excused or self._is_stale(streak))):
                self._report(streak, ring=False)

    def _is_stale(self, streak: Streak) -> bool:
        """In federated learning each round's copies are new models, and the first may warm up."""
        return streak.interrupted and streak.cause in self._lines_that_train
