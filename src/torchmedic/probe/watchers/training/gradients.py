"""An optimizer steps again with gradients that it has already used.

Accumulation adds up passes between two steps, and is no concern here.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core.optimizers import OptimizerState
from ...core.own_code import Site, frame_at
from ...core.session import current_session
from . import values
from .check import Backward, Check, Step

STEPS_TO_CONVICT = 2  # in a row


class Leftovers:
    """The gradients of one optimizer's last step that nothing has cleared yet."""

    def __init__(self, held: list[Any], streak: int) -> None:
        self.versions = {id(p): p.grad._version for p in held if p.grad is not None}
        # `.data.zero_()` leaves the version as it was, so the values have the last word.
        self.filled: dict[int, list[torch.Tensor]] = {}
        self.streak = streak
        self.site: Site | None = None


class Gradients(Check):
    SHEET = "stale_gradients"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._left: dict[OptimizerState, Leftovers] = {}

    def before(self, backward: Backward) -> None:
        for left in self._left.values():
            kept = [
                p
                for key, version in left.versions.items()
                if (p := backward.held.get(key)) is not None
                and p.grad is not None
                and p.grad._version == version
            ]
            left.versions = {id(p): p.grad._version for p in kept}
            known = [p for p in kept if id(p) in left.filled]
            for p in known or values.witnesses(p for p in kept if id(p) in backward.reached):
                dense = p.grad._values() if p.grad.is_sparse else values.plain(p.grad)
                if dense is not None:
                    left.filled.setdefault(id(p), []).append(dense.any())
                    left.site = backward.site

    def after(self, backward: Backward) -> None:
        for left in self._left.values():
            gradients = ((key, backward.held[key].grad) for key in left.versions)
            left.versions = {key: grad._version for key, grad in gradients if grad is not None}

    def stepped(self, step: Step) -> None:
        left = self._left.get(step.known)
        cause = step.known.built, step.backward
        if not step.follows_pass or cause in self.facts:
            return
        stale = [p for p in step.trained if left and id(p) in left.versions]
        proven = left and any(all(left.filled.get(id(p), [False])) for p in stale)
        streak = left.streak + 1 if left and proven else 0
        self._left[step.known] = Leftovers(step.held, streak)
        if left and streak >= STEPS_TO_CONVICT:
            del self._left[step.known]
            fact = {
                "origin": self.origin(
                    step.optimizer, current_session().progress.steps - streak + 1
                ),
                "optimizer": self.describe(step.optimizer),
                "backward": frame_at(left.site),
                "stepped": self.here(),
                "stale": len(stale),
                "trained": len(step.trained),
                "layers": self.census.records(stale) if len(stale) < len(step.trained) else [],
            }
            self.state(cause, fact)
        self.undecided = any(each.streak for each in self._left.values())

    def rest(self) -> None:
        super().rest()
        self._left.clear()
