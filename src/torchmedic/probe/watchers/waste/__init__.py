"""Notices time that the job wastes. Only rare events are hooked; the rest is seen in samples."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import dataloader, get_worker_info

from ...core import events
from ...core.watcher import Watcher, once_per_process

if TYPE_CHECKING:
    from .anomaly import AnomalySwitch
    from .worker_pools import WorkerPools


def install(watcher: Watcher) -> None:
    with_workers = dataloader._MultiProcessingDataLoaderIter

    @functools.cache  # a forked child inherits anomaly mode, and so this too
    def anomaly_switch() -> AnomalySwitch:
        from .anomaly import AnomalySwitch

        return AnomalySwitch()

    @once_per_process
    def pools() -> WorkerPools:
        from .worker_pools import WorkerPools

        return WorkerPools(watcher.session)

    @once_per_process
    def start_sampling() -> None:
        from ...core.stack_sampler import StackSampler
        from .time_breakdown import TimeBreakdown

        StackSampler.current().listen(TimeBreakdown(watcher, anomaly_switch(), pools()))

    @once_per_process
    def time_batches() -> None:
        from .worker_timing import WorkerTimer

        WorkerTimer(watcher)

    def anomaly_mode_set(*_: object) -> None:
        if torch.is_anomaly_enabled():
            anomaly_switch().note_caller()

    def iterator_built(iterator: Any, _loader: object) -> None:
        if isinstance(iterator, with_workers):
            pools().starting(iterator)

    def fetcher_built(_fetcher: object) -> None:
        if (worker := get_worker_info()) and worker.id == 0:
            time_batches()

    watcher.wrap(torch.autograd.set_detect_anomaly, "__init__", after=anomaly_mode_set)
    watcher.wrap(torch.autograd.detect_anomaly, "__enter__", after=anomaly_mode_set)
    watcher.wrap(with_workers, "_reset", after=lambda args, _: pools().started(*args[:2]))
    watcher.subscribe(events.iterator_built, iterator_built)
    watcher.subscribe(events.fetcher_built, fetcher_built)
    watcher.subscribe(events.forked, lambda: watcher.after(1, start_sampling))
    watcher.after(1, start_sampling)
