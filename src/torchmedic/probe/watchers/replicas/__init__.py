"""Follows each model that DDP wraps: are its gradients averaged, and do its copies stay equal?

Each rank only writes down a few sums of its own weights. Nothing is sent between the ranks.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core.watcher import Watcher


def install(watcher: Watcher) -> None:
    def wrapped(args: tuple[Any, ...], _: None) -> None:
        from .ledger import ledger

        ledger.enter(args[0], watcher)

    if torch.distributed.is_available():
        watcher.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", after=wrapped)
