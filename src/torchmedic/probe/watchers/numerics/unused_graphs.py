"""Notices autograd graphs that get no backward pass, by counting the nodes that torch has made."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from torch._C._autograd import _get_sequence_nr

from ...core import optimizers
from ...core.backward_passes import Epoch
from ...core.watcher import Watcher
from .faults import Faults
from .state import NumericsState

if TYPE_CHECKING:
    from .discarded_losses import DiscardedLosses

# So many autograd nodes after the last pass are worth a search of the heap when training ends.
MIN_UNUSED_NODES, MIN_UNUSED_SHARE = 32, 0.1


class UnusedGraphs:
    def __init__(self, watcher: Watcher, state: NumericsState, faults: Faults) -> None:
        self._watcher, self._state, self._faults = watcher, state, faults
        # At the last unused batch: the passes and the autograd nodes so far.
        self._passes, self._nodes = -1, 0
        self._has_discarded = False  # since the last pass

    @functools.cached_property
    def _discarded(self) -> DiscardedLosses:
        from .discarded_losses import DiscardedLosses

        return DiscardedLosses(self._watcher, self._state, self._faults)

    def batch_unused(self, epoch: Epoch) -> None:
        """Evaluation and reading ahead make no graph between two batches. A skipped batch does."""
        nodes = _get_sequence_nr()
        if self._passes != self._state.passes:
            self._has_discarded = False
        elif nodes > self._nodes:
            self._discarded.batch_discarded(epoch, self._nodes, is_first=not self._has_discarded)
            self._has_discarded = True
        self._passes, self._nodes = self._state.passes, nodes

    def check_last_graph(self) -> None:
        """Called when an optimizer is freed and at the end, while the last loss may still exist."""
        state, skipped = self._state, self._faults.skipped
        first, nodes = state.next_node, _get_sequence_nr()
        owner = state.optimizer or optimizers.newest()
        if nodes <= first or owner is None or (skipped and skipped.is_ongoing):
            return
        from .nan_handling import leaves_at_nan

        may_leave = leaves_at_nan(owner)
        if may_leave or nodes - first > max(MIN_UNUSED_SHARE * nodes, MIN_UNUSED_NODES):
            state.next_node = nodes
            self._discarded.check_last_loss(first, may_leave)
