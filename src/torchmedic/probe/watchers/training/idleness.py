"""An optimizer's parameters get gradients, and it never steps.

For a while that is healthy: accumulation, a scaler that is finding its scale, a generator that
waits for its critic, or gradients that only measure the weights' importance.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch

from ...core import model_numbers, optimizers
from ...core.optimizers import OptimizerState
from ...core.own_code import Site, frame_at, is_own
from ...core.session import current_session
from . import values
from .check import Backward, Check, Step, is_preflight
from .precision import is_scaling

FEWEST_PASSES = 6
SKIPPED_BY_SCALER = 32  # steps in a row, after which its scale would be useless
EPOCHS_TO_CONVICT, PASSES_TO_CONVICT = 2, 32
MAX_FOLLOWED = 64  # optimizers at a time


class Idle:
    def __init__(self, optimizer: Any, backward: Site | None, epochs: int) -> None:
        self.kind = type(optimizer).__name__
        self.backward = backward
        self.model: int | None = None
        self.epochs = epochs
        self.passes = self.discards = 0
        self.prints: dict[int, values.Print] = {}
        self.version: int | None = None  # of one gradient, after the latest pass
        self.unchanged = self.acquitted = self.told = False
        self.reported = False
        # For a job that ends after a few passes: samples of the weights and of a gradient.
        self.first: dict[int, values.Print] = {}
        self.latest: dict[int, values.Print] = {}
        self.gradient: torch.Tensor | None = None


class Idleness(Check):
    SHEET = "idle_optimizers"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._idle: dict[OptimizerState, Idle] = {}

    def _waiting(self, backward: Backward) -> list[tuple[Any, OptimizerState, list[Any]]]:
        reached = (optimizers.state_of(backward.holders[key]) for key in backward.trained)
        unused = [known for known in dict.fromkeys([*self._idle, *reached]) if known.inner is None]
        if not unused:
            return []
        used = (each for each in backward.optimizers if optimizers.state_of(each).inner is not None)
        served = {id(p) for optimizer in used for p in optimizers.parameters(optimizer)}
        found = []
        for known in unused:
            optimizer = known.reference()
            if optimizer is not None and not (known in self._idle and self._idle[known].acquitted):
                held = optimizers.parameters(optimizer)
                if any(id(p) in served for p in held):  # it waits for a later stage
                    self._forget(known)
                elif trained := [p for p in held if id(p) in backward.reached]:
                    found.append((optimizer, known, trained))
        return found

    def before(self, backward: Backward) -> None:
        for _, known, trained in self._waiting(backward):
            idle, gradient = self._idle.get(known), trained[0].grad
            if idle and idle.version is not None:
                idle.discards += gradient is None or gradient._version != idle.version

    def after(self, backward: Backward) -> None:
        self._forget_stepped()
        for optimizer, known, trained in self._waiting(backward):
            roots = self.census.models_of(map(id, trained))
            if backward.follows_inputs or not all(root.training for root in roots):
                continue
            if known not in self._idle:
                if len(self._idle) >= MAX_FOLLOWED:
                    continue
                self._idle[known] = Idle(optimizer, backward.site, self.inspector.epochs)
            self._follow(known, self._idle[known], trained)
        self.undecided = any(not (each.acquitted or each.told) for each in self._idle.values())

    def stepped(self, step: Step) -> None:
        self._forget(step.known)
        self.undecided = self.undecided and bool(self._idle)

    def _follow(self, known: OptimizerState, idle: Idle, trained: list[Any]) -> None:
        idle.passes += 1
        gradient = trained[0].grad
        idle.version = None if gradient is None else gradient._version
        if idle.passes < FEWEST_PASSES and not current_session().progress.steps:
            self._sample(idle, trained)
        if idle.passes == 2:
            idle.prints = values.fingerprints(values.witnesses(trained))
        elif idle.passes >= FEWEST_PASSES and (idle.discards or idle.passes % FEWEST_PASSES == 0):
            dense = values.plain(gradient)
            idle.unchanged = values.are_unchanged(idle.prints, trained)
            idle.acquitted = not idle.unchanged  # by hand, by another optimizer, or compiled
            idle.unchanged &= dense is not None and bool(dense.isfinite().all())
        if idle.acquitted:
            self._retract(known, idle)
        elif not (current_session().progress.steps or idle.told):
            epochs = self.inspector.epochs - idle.epochs
            idle.told = epochs >= EPOCHS_TO_CONVICT and idle.passes >= PASSES_TO_CONVICT
            idle.told &= idle.unchanged
            if idle.told or idle.discards >= 2 * SKIPPED_BY_SCALER:  # the job may be killed
                self._report(known, idle, sure=idle.told)

    def _sample(self, idle: Idle, trained: list[Any]) -> None:
        """So few passes may only measure gradients, unless the code there has a step as well."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_own(frame))
        if "step" in next((frame.f_code.co_names for frame in frames), ()):
            idle.latest = values.fingerprints(values.witnesses(trained))
            idle.first = idle.first or idle.latest
            dense = values.plain(trained[0].grad)
            idle.gradient = None if dense is None else values.sample(dense)

    def _forget_stepped(self) -> None:
        """And those that were dropped before they had shown anything."""
        for known, idle in list(self._idle.items()):
            dropped = known.reference() is None and not (idle.unchanged or idle.first)
            if known.inner is not None or dropped:
                self._forget(known)

    def _forget(self, known: OptimizerState) -> None:
        if idle := self._idle.pop(known, None):
            self._retract(known, idle)

    def _retract(self, known: OptimizerState, idle: Idle) -> None:
        if idle.reported:
            idle.reported = False
            self.withdraw((known.built, idle.backward))

    def _report(self, known: OptimizerState, idle: Idle, sure: bool) -> None:
        cause = known.built, idle.backward
        if idle.unchanged and (idle.reported or cause not in self.facts):
            if (optimizer := known.reference()) is not None:
                idle.model = model_numbers.model_of(optimizer)
            idle.reported = True
            fact = {
                "origin": {"model": idle.model},
                "optimizer": {"kind": idle.kind, "built": frame_at(known.built)},
                "backward": frame_at(idle.backward),
                "passes": idle.passes,
                "discards": idle.discards,
                "sure": sure,
                "alone": not current_session().progress.steps,
            }
            self.state(cause, fact, ring=idle.told)

    def end(self) -> None:
        self._forget_stepped()
        cut_short = is_preflight() or hasattr(sys, "last_value")
        for known, idle in self._idle.items():
            optimizer = known.reference()
            held = optimizers.parameters(optimizer) if optimizer is not None else None
            if idle.passes < FEWEST_PASSES and not (
                current_session().progress.steps or cut_short or is_scaling()
            ):
                idle.prints, idle.unchanged = idle.first, _stayed_the_same(idle)
            if idle.told or not idle.unchanged:
                continue
            if held and not values.are_unchanged(idle.prints, held):
                self._retract(known, idle)
            elif is_scaling() and idle.passes < SKIPPED_BY_SCALER:
                continue
            elif not cut_short or (
                idle.discards >= FEWEST_PASSES - 1 and not current_session().progress.steps
            ):
                self._report(known, idle, sure=False)


def _stayed_the_same(idle: Idle) -> bool:
    """A step that was skipped for a NaN is another fault."""
    finite = idle.gradient is not None and bool(idle.gradient.isfinite().all())
    return finite and values.are_equal(idle.first, idle.latest)
