"""Passes non-finite values on to the modules that record them, which a healthy job never loads."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from ...core import device_values, optimizers
from ...core.optimizers import OptimizerState
from ...core.watcher import Watcher
from .state import NumericsState, SkippedPasses

if TYPE_CHECKING:
    from .incidents import Incidents
    from .skipped_batches import SkippedBatches


class Faults:
    def __init__(self, watcher: Watcher, state: NumericsState) -> None:
        self.incidents: Incidents | None = None
        self.skipped: SkippedBatches | None = None
        self._watcher, self._state = watcher, state

    def load_incidents(self) -> Incidents:
        from .incidents import Incidents

        self.incidents = self.incidents or Incidents(self._watcher, self._state)
        return self.incidents

    @property
    def has_open_incident(self) -> bool:
        return bool(self.incidents and self.incidents.open)

    def add_skipped(self, passes: SkippedPasses) -> None:
        if self.has_open_incident:
            return  # that is why they were skipped
        if self.skipped is None:
            from .skipped_batches import SkippedBatches

            state = self._state
            owner = (state.optimizer if passes.estimated else None) or state.expected_optimizer()
            owner = owner and optimizers.started(owner)
            self.skipped = SkippedBatches(self._watcher, state, owner, passes.first)
        self.skipped.add(passes)

    def forget_skipped(self) -> None:
        """The job did step with the passes that seemed skipped."""
        if self.skipped:
            self.skipped.retract()
            self.skipped = None

    def drop_skipped_before(self, newer: OptimizerState) -> bool:
        """Return whether batches were being skipped for an older model, which this one replaces."""
        older = self.skipped and self.skipped.optimizer
        if not (self.skipped and older and older.modules_before < newer.modules_before):
            return False
        self.skipped.save_if_many(dropped=True)
        self.skipped = None
        return True

    def finish(self) -> None:
        if self.incidents:
            self.incidents.finish()
        self._state.checks.collect_last()
        if self.skipped:
            self.skipped.save_if_many()
        if (owner := self._state.optimizer) and _has_nan_weights(owner):
            self.load_incidents().report_final_weights(owner)


def _has_nan_weights(owner: OptimizerState) -> bool:
    """No later loss shows what the last steps did. Infinity is left alone: it may be a mask."""
    if (optimizer := owner.reference()) is None or torch._C._len_torch_dispatch_stack():
        return False
    parameters = optimizers.parameters(optimizer)
    plain = (p.detach() for p in parameters if type(p) is torch.nn.Parameter and p.is_cpu)
    dense = (p for p in plain if p.is_floating_point() and device_values.has_values(p))
    return any(math.isnan(p.sum().item()) and p.isnan().any() for p in dense)
