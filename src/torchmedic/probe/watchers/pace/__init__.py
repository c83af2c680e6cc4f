"""In a job with several ranks, has a thread note whether this one works or waits for the others."""

from __future__ import annotations

import os
from typing import Any

import torch

from ...core.session import current_session
from ...core.sheet import Sheet, call_after
from ...core.watcher import Watcher

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second


def install(watcher: Watcher) -> None:
    started_in: set[int] = set()

    def warmed_up() -> None:
        from ...core import stack_sampler
        from .rank_timing import Pacer

        if os.getpid() in started_in:  # not in a forked child, which inherits the alarm
            stack_sampler.listen(Pacer(watcher))

    def about_to_train(_args: tuple[Any, ...], _: None) -> None:
        if os.getpid() not in started_in and current_session().progress.world() > 1:
            started_in.add(os.getpid())
            call_after(WARM_UP_STEPS, watcher.guard(warmed_up))

    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    if restarts.isdecimal() and int(restarts):
        Sheet("restarts").write([{"restarts": int(restarts)}])
    if torch.distributed.is_available():
        watcher.wrap(torch.optim.Optimizer, "__init__", after=about_to_train)
        watcher.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", after=about_to_train)
