"""An optimizer holds nothing but frozen parameters, and no other trains the model.

PyTorch refuses a backward pass only if the whole model is frozen. One forgotten layer is enough
for it to run.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.own_code import frame_at
from ...core.session import current_session
from . import values
from .census import Layer, Record
from .check import Backward, Check, Step

STEPS_TO_CONVICT = 3


class Case(NamedTuple):
    fact: Record
    prints: dict[int, values.Print]


class Frozen(Check):
    SHEET = "frozen_optimizers"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._cases: dict[Layer, Case] = {}  # by model
        self._untrained: set[Layer] = set()  # models that a pass reached which trained nothing
        self._acquitted: set[Layer] = set()  # for this look

    def after(self, backward: Backward) -> None:
        models = self.census.models_of(backward.reached)
        is_meant = backward.trained or backward.follows_inputs
        (self._acquitted if is_meant else self._untrained).update(models)
        for model in models & self._cases.keys():
            if model in self._acquitted or self._decide(self._cases[model], backward):
                del self._cases[model]
                self._acquitted.add(model)
        self.undecided = bool(self._cases)

    def _decide(self, case: Case, backward: Backward) -> bool:
        """False while it is too early to tell."""
        reached = list(backward.reached.values())
        if not case.prints:
            case.prints.update(values.fingerprints(values.witnesses(reached)))
        if current_session().progress.steps - case.fact["origin"]["step"] < STEPS_TO_CONVICT:
            return False
        if values.are_unchanged(case.prints, reached):  # else they are updated by hand
            details = {"others": self.census.records(reached), "backward": frame_at(backward.site)}
            self.state(str(case.fact["optimizer"]), {**case.fact, **details})
        return True

    def stepped(self, step: Step) -> None:
        if not self._untrained or any(p.requires_grad or p.grad is not None for p in step.held):
            return
        optimizer = self.describe(step.optimizer)
        if self.census.sharded or str(optimizer) in self.facts:
            return
        # Master weights and a placeholder's are part of no model.
        for model in self.census.models_of(map(id, step.held)) & self._untrained:
            if model not in self._acquitted and model not in self._cases:
                self.undecided = True
                fact = {
                    "origin": self.origin(step.optimizer),
                    "optimizer": optimizer,
                    "layers": self.census.records(step.held),
                    "stepped": self.here(),
                }
                self._cases[model] = Case(fact, {})
                return

    def rest(self) -> None:
        super().rest()
        self._cases, self._untrained, self._acquitted = {}, set(), set()
