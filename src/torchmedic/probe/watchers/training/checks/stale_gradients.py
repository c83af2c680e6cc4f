"""Finds an optimizer that steps again with gradients that it has already used.

Accumulation adds up passes between two steps, and is no concern here.
"""

from __future__ import annotations

from typing import Any

import torch

from ....core.optimizers import OptimizerState
from ....core.own_code import Site, frame_at
from ....schema.training import StaleGradients
from .. import tensor_samples
from ..check import Check, current_line, optimizer_info
from ..inspection import Backward, InspectionState, Step
from ..tensor_samples import smallest_readable

STEPS_TO_CONFIRM = 2  # in a row


class UnclearedGradients:
    """The gradients of one optimizer's last step that nothing has cleared yet."""

    def __init__(self, held: list[Any], streak: int) -> None:
        self.versions = {id(p): p.grad._version for p in held if p.grad is not None}
        # `.data.zero_()` leaves the version as it was, so the values are read too.
        self.nonzero: dict[int, list[torch.Tensor]] = {}
        self.streak = streak  # steps in a row that used old gradients
        self.site: Site | None = None


class StaleGradientsCheck(Check[StaleGradients]):
    def __init__(self, inspection: InspectionState) -> None:
        super().__init__(inspection)
        self._uncleared: dict[OptimizerState, UnclearedGradients] = {}

    def before_backward(self, backward: Backward) -> None:
        for left in self._uncleared.values():
            held = (p for p in map(backward.held.get, left.versions) if p is not None)
            kept = [p for p in held if getattr(p.grad, "_version", None) == left.versions[id(p)]]
            left.versions = {id(p): p.grad._version for p in kept}
            already_read = [p for p in kept if id(p) in left.nonzero]
            reached = (p for p in kept if id(p) in backward.reached)
            for p in already_read or smallest_readable(reached):
                dense = p.grad._values() if p.grad.is_sparse else tensor_samples.dense(p.grad)
                if dense is not None:
                    left.nonzero.setdefault(id(p), []).append(dense.any())
                    left.site = backward.site

    def after_backward(self, backward: Backward) -> None:
        for left in self._uncleared.values():
            gradients = ((key, backward.held[key].grad) for key in left.versions)
            left.versions = {key: grad._version for key, grad in gradients if grad is not None}

    def after_step(self, step: Step) -> None:
        left = self._uncleared.get(step.state)
        cause = step.state.built, step.backward
        if not step.follows_pass or cause in self.facts:
            return
        stale = [p for p in step.trained if left and id(p) in left.versions]
        proven = left and any(all(left.nonzero.get(id(p), [False])) for p in stale)
        streak = left.streak + 1 if left and proven else 0
        self._uncleared[step.state] = UnclearedGradients(step.held, streak)
        if left and streak >= STEPS_TO_CONFIRM:
            del self._uncleared[step.state]
            fact = StaleGradients(
                origin=self.origin(step.optimizer, steps_ago=streak - 1),
                optimizer=optimizer_info(step.optimizer),
                backward=frame_at(left.site),
                stepped=current_line(),
                stale=len(stale),
                trained=len(step.trained),
                layers=self.tree.layers_of(stale) if len(stale) < len(step.trained) else (),
            )
            self.report(cause, fact)
        self.undecided = any(each.streak for each in self._uncleared.values())

    def inspection_ended(self) -> None:
        self._uncleared.clear()
