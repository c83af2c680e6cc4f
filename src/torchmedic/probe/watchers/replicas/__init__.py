"""Follows each model that DDP wraps: are its gradients averaged, and do its copies stay equal?

Each rank only writes down a few sums of its own weights. Nothing is sent between the ranks.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core import events
from ...core.watcher import Watcher, once_per_process

if TYPE_CHECKING:
    from .tracker import ReplicaTracker


def install(watcher: Watcher) -> None:
    @once_per_process
    def tracker() -> ReplicaTracker:
        from .tracker import ReplicaTracker

        return ReplicaTracker(watcher)

    watcher.subscribe(events.ddp_built, lambda wrapper: tracker().add(wrapper))
