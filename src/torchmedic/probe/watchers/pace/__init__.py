"""In a job with several ranks, samples whether this one works or waits for the others."""

from __future__ import annotations

import os

from ...core import events
from ...core.watcher import Watcher, once_per_process

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second


def install(watcher: Watcher) -> None:
    def start_timing(pid: int) -> None:
        from ...core.stack_sampler import StackSampler
        from .rank_timing import RankTimer

        if os.getpid() == pid:  # a forked child inherits the scheduled call
            StackSampler.current().listen(RankTimer(watcher))

    @once_per_process
    def start_after_warm_up() -> None:
        pid = os.getpid()
        watcher.after(WARM_UP_STEPS, lambda: start_timing(pid))

    def about_to_train(_built: object) -> None:
        if watcher.session.progress.world() > 1:
            start_after_warm_up()

    _record_restarts()
    watcher.subscribe(events.optimizer_built, about_to_train)
    watcher.subscribe(events.ddp_built, about_to_train)


def _record_restarts() -> None:
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    if restarts.isdecimal() and int(restarts):
        from ...core.fact_file import FactFile
        from ...schema.replicas import Restarted

        FactFile(Restarted).write([Restarted(restarts=int(restarts))])
